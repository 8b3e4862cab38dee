//! Where a command must go. No I/O.

use indexmap::IndexMap;

use super::layout::slot_of;
use super::merge::Merge;
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Command};

pub enum Route {
    /// To the owner of a slot, or with `None`, to the first node that answers.
    One(Option<usize>),
    /// One command for each slot.
    Split(Vec<(usize, Command)>, Merge),
    Everywhere(Merge),
    Scan,
    /// With the error that a standalone server would give.
    Refused(&'static str),
}

impl Route {
    /// `info` is `None` for a command that Redis is not known to have.
    pub fn of(info: Option<&CommandInfo>, args: Args) -> Self {
        let Some(info) = info.filter(|info| info.arity_fits(args.len())) else {
            return Self::One(None);
        };
        let (command, subcommand) = info.name.split_once('|').unwrap_or((&info.name, ""));
        match (command, subcommand) {
            ("mget", _) => split(args, 1, Merge::InOrder),
            ("del" | "unlink" | "exists" | "touch", _) => split(args, 1, |_| Merge::Sum),
            ("mset", _) if args.len() % 2 == 1 => split(args, 2, |_| Merge::Same),
            ("scan", _) => Self::Scan,
            ("dbsize", _) => Self::Everywhere(Merge::Sum),
            ("keys", _) | ("pubsub", "shardchannels") => Self::Everywhere(Merge::Concatenate),
            ("pubsub", "shardnumsub") => Self::Everywhere(Merge::Largest),
            ("randomkey", _) => Self::Everywhere(Merge::Random),
            ("script", "exists") | ("wait" | "waitaof", _) => Self::Everywhere(Merge::Smallest),
            ("script" | "function", "kill") => Self::Everywhere(Merge::AnySuccess),
            ("flushall" | "flushdb" | "save" | "bgsave" | "bgrewriteaof", _)
            | ("script", "load" | "flush")
            | ("client", "pause" | "unpause")
            | ("function", "load" | "delete" | "flush" | "restore")
            | ("acl", "setuser" | "deluser" | "load" | "save")
            | ("config", "set" | "resetstat" | "rewrite") => Self::Everywhere(Merge::Same),
            ("cluster" | "asking" | "readonly" | "readwrite", _) => {
                Self::Refused("ERR This instance has cluster support disabled")
            }
            ("select", _) if !args.is(1, "0") => Self::Refused("ERR DB index is out of range"),
            ("spublish", _) => Self::One(args.get(1).map(slot_of)),
            _ if info.role == Role::Replicate => {
                Self::Refused("ERR a replica cannot follow a Cluster; attach it to one node")
            }
            _ => Self::One(keys(info, args).first().map(|key| slot_of(key))),
        }
    }
}

/// None for a command whose keys are not known. It finds its node by being redirected.
pub fn keys<'a>(info: &CommandInfo, args: Args<'a>) -> Vec<&'a [u8]> {
    let mut keys = Vec::new();
    if info.locates_keys() {
        info.keys(args, |position, _| keys.extend(args.get(position)));
    }
    keys
}

/// Each key takes `width` arguments. `merge` is told which part each key went to.
fn split(args: Args, width: usize, merge: impl FnOnce(Vec<usize>) -> Merge) -> Route {
    if args.len() == 1 + width {
        return Route::One(Some(slot_of(&args[1])));
    }
    let words: Vec<_> = args.iter().collect();
    let mut parts = IndexMap::<usize, Vec<&[u8]>>::new();
    let mut places = Vec::new();
    for group in words[1..].chunks(width) {
        let part = parts.entry(slot_of(group[0]));
        places.push(part.index());
        part.or_insert_with(|| vec![words[0]]).extend(group);
    }
    match parts.first() {
        Some((&slot, _)) if parts.len() == 1 => Route::One(Some(slot)),
        _ => {
            let parts = parts.into_iter().map(|(slot, words)| (slot, Command::new(&words)));
            Route::Split(parts.collect(), merge(places))
        }
    }
}

/// Whether the command changes its connection's state, and so must go to each node that the
/// client uses.
pub fn sets_state(info: &CommandInfo) -> bool {
    matches!(info.role, Role::Auth | Role::Hello | Role::ClientTracking | Role::ClientInfoSetter)
        || matches!(info.name.as_str(), "client|setname" | "client|no-evict" | "client|no-touch")
}
