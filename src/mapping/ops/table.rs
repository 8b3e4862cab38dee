//! Every command that has a meaning on a row, and its properties.

use std::iter::StepBy;
use std::ops::Range;

use self::KeyLayout::{All, First, FirstTwo, Pairs};
use self::Kind::{Delete, Expire, Read, ReadExpiry, Write};
use super::call::{Call, OpResult};
use super::expiry::TimeUnit::{Milliseconds, Seconds, UnixMilliseconds, UnixSeconds};
use super::value::Keys;
use super::{expiry, generic, hash, lcs, set, string};
use crate::resp::{Args, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    ReadExpiry,
    Write,
    Delete,
    Expire,
}

/// A command is blind if it replaces values, and neither its reply nor its effect depends on the
/// old ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blindness {
    NotBlind,
    SetsValue,
    SetsValueAndExpiry,
}

/// Which arguments are keys.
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
    /// It adds to a number, so write-behind queues the difference and not the sum.
    pub is_increment: bool,
    /// It deletes its keys whatever they hold, so evicting a copy with it needs no row.
    pub is_plain_delete: bool,
    /// It only reads, and a string's value and expiry are enough to answer it from memory.
    pub is_string_read: bool,
    blindness: fn(Args) -> Blindness,
    /// For a write, whether it creates a missing key when given these arguments.
    creates: fn(Args) -> bool,
    layout: KeyLayout,
    run: fn(&mut Call) -> OpResult,
}

impl Op {
    pub fn find(lower_case_name: &[u8]) -> Option<&'static Op> {
        Self::all().iter().find(|op| op.name.as_bytes() == lower_case_name)
    }

    pub fn all() -> &'static [Op] {
        OPS
    }

    pub fn arity_fits(&self, argc: usize) -> bool {
        arity_fits(self.arity, argc)
    }

    pub fn blindness(&self, args: Args) -> Blindness {
        (self.blindness)(args)
    }

    /// Whether a key that was missing is sure to exist after the command, unless that fails.
    pub fn creates_missing_key(&self, args: Args) -> bool {
        self.kind == Write && (self.creates)(args)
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
    pub fn run(&self, args: Args, keys: &dyn Keys, out: &mut Writer) -> OpResult {
        (self.run)(&mut Call { name: self.name, args, keys, out })
    }
}

#[inline]
pub fn arity_fits(arity: i64, argc: usize) -> bool {
    if arity < 0 { argc as u64 >= arity.unsigned_abs() } else { argc as i64 == arity }
}

static OPS: &[Op] = &[
    op("get", 2, Read, First, string::get).string_read(),
    op("mget", -2, Read, All, string::mget).string_read(),
    op("strlen", 2, Read, First, string::strlen).string_read(),
    op("getrange", 4, Read, First, string::getrange).string_read(),
    op("substr", 4, Read, First, string::getrange).string_read(),
    op("lcs", -3, Read, FirstTwo, lcs::lcs),
    op("append", 3, Write, First, string::append),
    op("setrange", 4, Write, First, string::setrange).creates(|_| false),
    op("incr", 2, Write, First, |call| string::add(call, 1)).increment(),
    op("decr", 2, Write, First, |call| string::add(call, -1)).increment(),
    op("incrby", 3, Write, First, |call| string::add(call, call.integer(2)?)).increment(),
    op("decrby", 3, Write, First, string::decrby).increment(),
    op("incrbyfloat", 3, Write, First, string::incrbyfloat).increment(),
    op("getdel", 2, Delete, First, string::getdel),
    op("set", -3, Write, First, set::set).blind(set_blindness).creates(set_creates),
    op("setnx", 3, Write, First, set::setnx),
    op("setex", 4, Write, First, |call| set::setex(call, Seconds))
        .blind(|_| Blindness::SetsValueAndExpiry),
    op("psetex", 4, Write, First, |call| set::setex(call, Milliseconds))
        .blind(|_| Blindness::SetsValueAndExpiry),
    op("getset", 3, Write, First, set::getset),
    op("getex", -2, Expire, First, set::getex),
    op("mset", -3, Write, Pairs, set::mset).blind(|_| Blindness::SetsValue),
    op("msetnx", -3, Write, Pairs, set::msetnx),
    op("cas", -4, Write, First, set::cas).creates(|_| false),
    op("cad", 3, Delete, First, generic::cad),
    op("delex", -2, Delete, First, generic::delex),
    op("delifeq", 3, Delete, First, generic::delifeq),
    op("hget", 3, Read, First, hash::hget),
    op("hmget", -3, Read, First, hash::hmget),
    op("hgetall", 2, Read, First, hash::hgetall),
    op("hkeys", 2, Read, First, |call| hash::list(call, |(name, _)| name)),
    op("hvals", 2, Read, First, |call| hash::list(call, |(_, value)| value)),
    op("hlen", 2, Read, First, hash::hlen),
    op("hexists", 3, Read, First, hash::hexists),
    op("hstrlen", 3, Read, First, hash::hstrlen),
    op("hrandfield", -2, Read, First, hash::hrandfield),
    op("hscan", -3, Read, First, hash::hscan),
    op("hset", -4, Write, First, hash::hset),
    op("hmset", -4, Write, First, hash::hmset),
    op("hsetnx", 4, Write, First, hash::hsetnx),
    op("hincrby", 4, Write, First, hash::hincrby).increment(),
    op("hincrbyfloat", 4, Write, First, hash::hincrbyfloat).increment(),
    op("hdel", -3, Write, First, hash::hdel).creates(|_| false),
    op("hgetdel", -5, Write, First, hash::hgetdel).creates(|_| false),
    op("exists", -2, Read, All, generic::exists).string_read(),
    op("touch", -2, Read, All, generic::exists).string_read(),
    op("type", 2, Read, First, generic::type_name),
    op("del", -2, Delete, All, generic::del).plain_delete(),
    op("unlink", -2, Delete, All, generic::del).plain_delete(),
    op("ttl", 2, ReadExpiry, First, |call| expiry::ttl(call, Seconds)).string_read(),
    op("pttl", 2, ReadExpiry, First, |call| expiry::ttl(call, Milliseconds)).string_read(),
    op("expiretime", 2, ReadExpiry, First, |call| expiry::ttl(call, UnixSeconds)),
    op("pexpiretime", 2, ReadExpiry, First, |call| expiry::ttl(call, UnixMilliseconds)),
    op("expire", -3, Expire, First, |call| expiry::expire(call, Seconds)),
    op("pexpire", -3, Expire, First, |call| expiry::expire(call, Milliseconds)),
    op("expireat", -3, Expire, First, |call| expiry::expire(call, UnixSeconds)),
    op("pexpireat", -3, Expire, First, |call| expiry::expire(call, UnixMilliseconds)),
    op("persist", 2, Expire, First, expiry::persist),
];

/// A command with none of the properties that the methods below add.
const fn op(
    name: &'static str,
    arity: i64,
    kind: Kind,
    layout: KeyLayout,
    run: fn(&mut Call) -> OpResult,
) -> Op {
    Op {
        name,
        kind,
        arity,
        is_increment: false,
        is_plain_delete: false,
        is_string_read: false,
        blindness: |_| Blindness::NotBlind,
        creates: |_| true,
        layout,
        run,
    }
}

impl Op {
    const fn increment(self) -> Self {
        Self { is_increment: true, ..self }
    }

    const fn plain_delete(self) -> Self {
        Self { is_plain_delete: true, ..self }
    }

    const fn string_read(self) -> Self {
        Self { is_string_read: true, ..self }
    }

    const fn blind(self, blindness: fn(Args) -> Blindness) -> Self {
        Self { blindness, ..self }
    }

    const fn creates(self, creates: fn(Args) -> bool) -> Self {
        Self { creates, ..self }
    }
}

fn set_blindness(args: Args) -> Blindness {
    match args.len() {
        3 => Blindness::SetsValue,
        5 if args.is(3, "ex") || args.is(3, "px") => Blindness::SetsValueAndExpiry,
        _ => Blindness::NotBlind,
    }
}

fn set_creates(args: Args) -> bool {
    !(3..args.len()).any(|at| args.is(at, "xx") || args.is(at, "ifeq"))
}
