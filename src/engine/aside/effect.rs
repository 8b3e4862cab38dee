//! What `aside` maps need to know about each command, and what it may do to its keys. No I/O.

use crate::redis::commands::{CommandInfo, KeyAccess, Role};
use crate::resp::Args;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Write {
    None,
    /// Changes the key's life or removes it, and so stores nothing that could be stale.
    Life,
    /// Stores a whole value if the key is missing, and otherwise does nothing.
    Add,
    /// Makes a whole value out of whatever is there, as INCR does.
    Update,
    /// A script, whose effect shows only in its result.
    Script,
    /// Stores a part of a value, which other commands may add to. Unknown commands are taken so.
    Step,
    Delete,
    /// Stores a whole value, whatever was there.
    Replace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effect {
    /// How many misses the key's absence is. On a multiplexed connection, each may be a filler's.
    pub reads: usize,
    pub write: Write,
    /// Whether the client declares that what has been read so far is old.
    pub evicts: bool,
    /// Whether it is a client's answer to its miss even if it stores nothing, as a failed SETNX is.
    pub answers: bool,
    /// Whether neither the reply nor the result can reveal the value that was there.
    pub is_blind: bool,
}

/// One row of the table of commands.
pub struct Properties {
    rule: Rule,

    /// The position of the key into which it moves data, leaving none at the source.
    pub moves_into: Option<usize>,
    /// What it answers when it declines to store, if it can.
    pub declines_with: Option<Declined>,
}

/// How to find a command's effect on a key that it writes.
enum Rule {
    Always(Effect),
    BySetOptions,
    /// The destination is the only key that it writes without reading it.
    ReplacesDestination,
}

pub enum Declined {
    Zero,
    /// The zero stands for all its keys, so it is true only if none of them is a plain key.
    ZeroForAllKeys,
    /// Only with NX, and without INCR.
    ZeroIfConditional,
    /// Only with a condition such as NX.
    NilIfConditional,
}

impl Properties {
    /// The table. `name` is in lower case.
    #[inline]
    pub fn of(name: &str) -> Self {
        let with = |rule| Self { rule, moves_into: None, declines_with: None };
        let always = |effect| with(Rule::Always(effect));
        let writes = |write| always(Effect::writing(write));
        let declines = |reply, rest: Self| Self { declines_with: Some(reply), ..rest };
        match name {
            "set" => declines(Declined::NilIfConditional, with(Rule::BySetOptions)),
            "setex" | "psetex" | "mset" => always(Effect::fill(Write::Replace, true)),
            "getset" => always(Effect::fill(Write::Replace, false)),
            "setnx" => declines(Declined::Zero, always(Effect::fill(Write::Add, false))),
            "msetnx" => declines(Declined::ZeroForAllKeys, always(Effect::fill(Write::Add, false))),
            "hsetnx" | "lpushx" | "rpushx" => declines(Declined::Zero, writes(Write::Step)),
            "zadd" => declines(Declined::ZeroIfConditional, writes(Write::Step)),
            "del" | "unlink" => {
                always(Effect { evicts: true, is_blind: true, ..Effect::writing(Write::Delete) })
            }
            "getdel" | "delex" | "delifeq" => {
                always(Effect { evicts: true, ..Effect::writing(Write::Life) })
            }
            "getex" => always(Effect { reads: 1, ..Effect::writing(Write::Life) }),
            "expire" | "pexpire" | "expireat" | "pexpireat" | "persist" => writes(Write::Life),
            "incr" | "decr" | "incrby" | "decrby" | "incrbyfloat" | "hincrby" | "hincrbyfloat"
            | "zincrby" => writes(Write::Update),
            "rename" | "renamenx" => {
                Self { moves_into: Some(2), ..with(Rule::ReplacesDestination) }
            }
            "smove" | "lmove" | "rpoplpush" | "blmove" | "brpoplpush" => {
                Self { moves_into: Some(2), ..writes(Write::Step) }
            }
            "move" => Self { moves_into: Some(1), ..writes(Write::Step) },
            "copy" => declines(Declined::Zero, with(Rule::ReplacesDestination)),
            "restore" | "sort" | "bitop" | "georadius" | "georadiusbymember" | "geosearchstore"
            | "sdiffstore" | "sinterstore" | "sunionstore" | "zdiffstore" | "zinterstore"
            | "zunionstore" | "zrangestore" => with(Rule::ReplacesDestination),
            _ => writes(Write::Step),
        }
    }
}

/// Whether a key that the command finds missing is taken for a list, a set or a hash.
pub fn is_for_collections(info: &CommandInfo) -> bool {
    let is_about = |kind| info.categories.iter().any(|name| name == kind);
    ["list", "set", "sortedset", "hash", "stream", "geo"].into_iter().any(is_about)
}

impl Write {
    /// Its name in lua/aside_check.lua.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Life => "life",
            Self::Add => "add",
            Self::Update => "update",
            Self::Script => "script",
            Self::Step => "step",
            Self::Delete => "delete",
            Self::Replace => "replace",
        }
    }
}

impl Effect {
    const READ: Self = Self { reads: 1, ..Self::writing(Write::None) };

    const fn writing(write: Write) -> Self {
        Self { reads: 0, write, evicts: false, answers: false, is_blind: false }
    }

    /// A client's answer to its miss.
    const fn fill(write: Write, is_blind: bool) -> Self {
        Self { answers: true, is_blind, ..Self::writing(write) }
    }

    pub fn of(info: &CommandInfo, args: Args, access: KeyAccess) -> Self {
        if !access.write {
            return Self::READ;
        }
        if info.role == Role::Script {
            return Self::writing(Write::Script);
        }
        match Properties::of(&info.name).rule {
            Rule::Always(effect) => effect,
            Rule::BySetOptions => Self::of_set(args),
            Rule::ReplacesDestination if !access.read => Self::writing(Write::Replace),
            Rule::ReplacesDestination => Self::writing(Write::Step),
        }
    }

    fn of_set(args: Args) -> Self {
        let has = |option| has_set_option(args, option);
        if has("nx") && !has("get") {
            Self::fill(Write::Add, false)
        } else if is_conditional_set(args) {
            Self::fill(Write::Update, false)
        } else {
            Self::fill(Write::Replace, !has("get") && !has("keepttl"))
        }
    }

    /// Of a key that MOVE or COPY brings in from another database.
    pub fn arriving() -> Self {
        Self::writing(Write::Replace)
    }

    /// The effect of this and then `next`, in one transaction.
    pub fn then(self, next: Self) -> Self {
        let is_whole = matches!(self.write, Write::Delete | Write::Replace);
        let rebuilds = self.write == Write::Delete && next.write > Write::Life;
        let write = match (self.write, next.write) {
            (_, Write::Delete | Write::Replace) => next.write,
            _ if rebuilds => Write::Replace,
            _ if is_whole => self.write,
            // The other command may reveal or change a value that `Add` alone leaves as it is.
            _ if self.write.max(next.write) == Write::Add => Write::Update,
            _ => self.write.max(next.write),
        };
        // DEL and then RPUSH is how a list is filled, and must not outdate its own miss.
        let fills_collection = rebuilds && !next.answers;
        Self {
            reads: self.reads + next.reads,
            write,
            evicts: self.evicts && !fills_collection || next.evicts,
            answers: self.answers || next.answers,
            is_blind: self.is_blind && next.is_blind,
        }
    }
}

/// Whether it is a SET that may decline to store.
pub fn is_conditional_set(args: Args) -> bool {
    ["nx", "xx", "ifeq", "ifne", "ifdeq", "ifdne"].iter().any(|word| has_set_option(args, word))
}

pub fn has_set_option(args: Args, option: &str) -> bool {
    (3..args.len()).any(|at| args.is(at, option))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEL: Effect = Effect { evicts: true, ..Effect::writing(Write::Delete) };
    const SET: Effect = Effect { answers: true, ..Effect::writing(Write::Replace) };
    const SETNX: Effect = Effect { answers: true, ..Effect::writing(Write::Add) };
    const RPUSH: Effect = Effect::writing(Write::Step);
    const EXPIRE: Effect = Effect::writing(Write::Life);

    #[test]
    fn a_transaction_has_one_effect_on_each_key() {
        for (effects, write, evicts) in [
            (&[DEL, RPUSH, RPUSH, EXPIRE][..], Write::Replace, false),
            (&[DEL, SET], Write::Replace, true),
            (&[DEL, EXPIRE], Write::Delete, true),
            (&[RPUSH, DEL], Write::Delete, true),
            (&[RPUSH, EXPIRE], Write::Step, false),
            (&[SET, RPUSH], Write::Replace, false),
            (&[SETNX, Effect::READ], Write::Update, false),
        ] {
            let all = effects.iter().copied().reduce(Effect::then).unwrap();
            assert_eq!((all.write, all.evicts), (write, evicts), "{effects:?}");
        }
    }
}
