//! What a command may do to one of its keys, as far as the ledger needs to know. No I/O.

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

    pub fn of(info: &CommandInfo, args: Args, access: KeyAccess) -> Self {
        let fill = |write, is_blind| Self { answers: true, is_blind, ..Self::writing(write) };
        let has = |option| has_set_option(args, option);
        match info.name.as_str() {
            _ if !access.write => Self::READ,
            _ if info.role == Role::Script => Self::writing(Write::Script),
            "set" if has("nx") && !has("get") => fill(Write::Add, false),
            "set" if is_conditional_set(args) => fill(Write::Update, false),
            "set" => fill(Write::Replace, !has("get") && !has("keepttl")),
            "setex" | "psetex" | "mset" => fill(Write::Replace, true),
            "getset" => fill(Write::Replace, false),
            "setnx" | "msetnx" => fill(Write::Add, false),
            "del" | "unlink" => {
                Self { evicts: true, is_blind: true, ..Self::writing(Write::Delete) }
            }
            "getdel" | "delex" | "delifeq" => Self { evicts: true, ..Self::writing(Write::Life) },
            "getex" => Self { reads: 1, ..Self::writing(Write::Life) },
            "expire" | "pexpire" | "expireat" | "pexpireat" | "persist" => {
                Self::writing(Write::Life)
            }
            "incr" | "decr" | "incrby" | "decrby" | "incrbyfloat" | "hincrby" | "hincrbyfloat"
            | "zincrby" => Self::writing(Write::Update),
            // The destination is the only key that these write without reading it.
            "rename" | "renamenx" | "copy" | "restore" | "sort" | "bitop" | "georadius"
            | "georadiusbymember" | "geosearchstore" | "sdiffstore" | "sinterstore"
            | "sunionstore" | "zdiffstore" | "zinterstore" | "zunionstore" | "zrangestore"
                if !access.read =>
            {
                Self::writing(Write::Replace)
            }
            _ => Self::writing(Write::Step),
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
