//! What the function of each command is given, and what it returns.

use std::borrow::Cow;

use bytes::Bytes;

use super::value::{Edit, Keys, Value};
use crate::resp::{Args, Writer, parse_integer};

/// Redis's default `proto-max-bulk-len`, which bounds what a short command can make us allocate.
pub(super) const MAX_ALLOCATION: usize = 512 << 20;

pub(super) const WRONG_TYPE: &str =
    "WRONGTYPE Operation against a key holding the wrong kind of value";
pub(super) const SYNTAX: &str = "ERR syntax error";
pub(super) const NOT_AN_INTEGER: &str = "ERR value is not an integer or out of range";
pub(super) const OVERFLOW: &str = "ERR increment or decrement would overflow";

/// An error as Redis words it, starting with a code such as WRONGTYPE.
pub type ErrorLine = Cow<'static, str>;
/// In order, each with the position of its key among the command's keys.
pub type Edits = Vec<(usize, Edit)>;
pub(super) type OpResult = Result<Edits, ErrorLine>;

/// One run of an op. Redis's order of checks shows in its errors, so each op keeps that order.
pub(super) struct Call<'a, 'w> {
    pub name: &'static str,
    pub args: Args<'a>,
    pub keys: &'a dyn Keys,
    pub out: &'a mut Writer<'w>,
}

impl<'a> Call<'a, '_> {
    pub(super) fn exists(&self) -> bool {
        self.keys.value(0).is_some()
    }

    pub(super) fn string(&self) -> Result<Option<&'a [u8]>, ErrorLine> {
        match self.keys.value(0) {
            None => Ok(None),
            Some(Value::String(value)) => Ok(Some(value)),
            Some(Value::Hash(_)) => Err(WRONG_TYPE.into()),
        }
    }

    /// Empty for a missing key.
    pub(super) fn hash(&self) -> Result<&'a [(Bytes, Bytes)], ErrorLine> {
        match self.keys.value(0) {
            None => Ok(&[]),
            Some(Value::Hash(fields)) => Ok(fields),
            Some(Value::String(_)) => Err(WRONG_TYPE.into()),
        }
    }

    pub(super) fn integer(&self, position: usize) -> Result<i64, ErrorLine> {
        let text = self.args.get(position).ok_or(SYNTAX)?;
        Ok(parse_integer(text).ok_or(NOT_AN_INTEGER)?)
    }

    pub(super) fn owned(&self, position: usize) -> Bytes {
        Bytes::copy_from_slice(&self.args[position])
    }

    pub(super) fn wrong_arity(&self) -> ErrorLine {
        format!("ERR wrong number of arguments for '{}' command", self.name).into()
    }

    pub(super) fn bulk_or_nil(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.out.bulk(value),
            None => self.out.nil(),
        }
    }

    pub(super) fn count(&mut self, count: usize) {
        self.out.integer(count as i64);
    }

    /// Answers 1 if there is an edit to make, and 0 if not.
    pub(super) fn edit_and_count(&mut self, edit: Option<Edit>) -> OpResult {
        self.count(edit.is_some().into());
        edit.map_or_else(unchanged, edited)
    }
}

pub(super) fn unchanged() -> OpResult {
    Ok(Vec::new())
}

pub(super) fn edited(edit: Edit) -> OpResult {
    Ok(vec![(0, edit)])
}
