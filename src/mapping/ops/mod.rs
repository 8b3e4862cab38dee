//! What each command means on a value: Redis's replies and errors, and the edits that follow.

mod expiry;
mod float;
mod generic;
mod hash;
mod lcs;
mod set;
mod string;
mod table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::iter::StepBy;
use std::ops::Range;

use bytes::Bytes;

use crate::resp::{Args, Writer, parse_integer};

/// Redis's default `proto-max-bulk-len`, which bounds what a short command can make us allocate.
const MAX_ALLOCATION: usize = 512 << 20;

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";
const SYNTAX: &str = "ERR syntax error";
const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";
const OVERFLOW: &str = "ERR increment or decrement would overflow";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    String(Bytes),
    /// Never empty.
    Hash(Vec<(Bytes, Bytes)>),
}

impl Value {
    /// The bytes of a string, or of all a hash's values.
    pub fn size(&self) -> usize {
        match self {
            Self::String(string) => string.len(),
            Self::Hash(fields) => fields.iter().map(|(_, value)| value.len()).sum(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Keep,
    Never,
    /// Unix milliseconds.
    At(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Set(Bytes, Expiry),
    /// Each field appears once. `None` removes a field that exists.
    Fields(Vec<(Bytes, Option<Bytes>)>),
    Delete,
    Expire(Expiry),
}

/// The state of a command's keys, numbered in the order that it names them.
pub trait Keys {
    fn now_ms(&self) -> i64;
    fn value(&self, nth: usize) -> Option<&Value>;
    fn expires_at(&self, nth: usize) -> Option<i64>;
    /// Equal for two mentions of one key.
    fn identity(&self, nth: usize) -> usize;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    ReadExpiry,
    Write,
    Delete,
    Expire,
}

type Error = Cow<'static, str>;
type Outcome = Result<Vec<(usize, Edit)>, Error>;

#[derive(Clone, Copy, Debug)]
enum KeyLayout {
    First,
    FirstTwo,
    All,
    Pairs,
}

/// A command that has a meaning on a row.
#[derive(Debug)]
pub struct Op {
    /// In lower case.
    pub name: &'static str,
    pub kind: Kind,
    /// As in Redis: the name counts, and a negative number is a minimum.
    pub arity: i64,
    layout: KeyLayout,
    run: fn(&mut Call) -> Outcome,
}

impl Op {
    pub fn find(lower_case_name: &[u8]) -> Option<&'static Op> {
        Self::all().iter().find(|op| op.name.as_bytes() == lower_case_name)
    }

    pub fn all() -> &'static [Op] {
        table::OPS
    }

    pub fn arity_fits(&self, argc: usize) -> bool {
        arity_fits(self.arity, argc)
    }

    /// Whether it replaces values, and neither its reply nor its effect depends on the old ones.
    pub fn is_blind(&self, args: Args) -> bool {
        let sets_life = || args.len() == 5 && (args.is(3, "ex") || args.is(3, "px"));
        match self.name {
            "set" => args.len() == 3 || sets_life(),
            name => matches!(name, "mset" | "setex" | "psetex"),
        }
    }

    pub fn key_positions(&self, argc: usize) -> StepBy<Range<usize>> {
        match self.layout {
            KeyLayout::First => (1..argc.min(2)).step_by(1),
            KeyLayout::FirstTwo => (1..argc.min(3)).step_by(1),
            KeyLayout::All => (1..argc).step_by(1),
            KeyLayout::Pairs => (1..argc).step_by(2),
        }
    }

    /// Writes the reply and returns the edits, in order, each with its key's number. An error is
    /// the reply's line, and nothing has been written. The arity must fit.
    #[inline]
    pub fn run(&self, args: Args, keys: &dyn Keys, out: &mut Writer) -> Outcome {
        (self.run)(&mut Call { name: self.name, args, keys, out })
    }
}

#[inline]
pub fn arity_fits(arity: i64, argc: usize) -> bool {
    if arity < 0 { argc as u64 >= arity.unsigned_abs() } else { argc as i64 == arity }
}

/// One run of an [`Op`]. Redis's order of checks shows in its errors, so each op keeps that order.
struct Call<'a, 'w> {
    name: &'static str,
    args: Args<'a>,
    keys: &'a dyn Keys,
    out: &'a mut Writer<'w>,
}

impl<'a> Call<'a, '_> {
    fn exists(&self) -> bool {
        self.keys.value(0).is_some()
    }

    fn string(&self) -> Result<Option<&'a [u8]>, Error> {
        match self.keys.value(0) {
            None => Ok(None),
            Some(Value::String(value)) => Ok(Some(value)),
            Some(Value::Hash(_)) => Err(WRONG_TYPE.into()),
        }
    }

    /// Empty for a missing key.
    fn hash(&self) -> Result<&'a [(Bytes, Bytes)], Error> {
        match self.keys.value(0) {
            None => Ok(&[]),
            Some(Value::Hash(fields)) => Ok(fields),
            Some(Value::String(_)) => Err(WRONG_TYPE.into()),
        }
    }

    fn integer(&self, position: usize) -> Result<i64, Error> {
        let text = self.args.get(position).ok_or(SYNTAX)?;
        Ok(parse_integer(text).ok_or(NOT_AN_INTEGER)?)
    }

    fn owned(&self, position: usize) -> Bytes {
        Bytes::copy_from_slice(&self.args[position])
    }

    fn wrong_arity(&self) -> Error {
        format!("ERR wrong number of arguments for '{}' command", self.name).into()
    }

    fn bulk_or_nil(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.out.bulk(value),
            None => self.out.nil(),
        }
    }

    fn count(&mut self, count: usize) {
        self.out.integer(count as i64);
    }

    /// Answers 1 if there is an edit to make, and 0 if not.
    fn edit_and_count(&mut self, edit: Option<Edit>) -> Outcome {
        self.count(edit.is_some().into());
        edit.map_or_else(unchanged, edited)
    }
}

fn unchanged() -> Outcome {
    Ok(Vec::new())
}

fn edited(edit: Edit) -> Outcome {
    Ok(vec![(0, edit)])
}
