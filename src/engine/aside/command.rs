//! A client's command that Redis runs, with the `aside` keys that it names. No I/O.

use std::borrow::Cow;

use bytes::Bytes;

use super::effect::{Declined, Effect, Properties, Write, has_set_option, is_conditional_set};
use crate::mapping::schema::{Route, Schema};
use crate::redis::commands::{CommandInfo, Role};
use crate::resp::{Args, Command, Writer, parse_integer};

pub struct AsideKey<'a> {
    /// A route and not a map, since a map that no longer fits its table is merely untrusted.
    pub route: &'a Route,
    pub name: Bytes,
    pub position: usize,
    pub effect: Effect,
}

pub struct AsideCommand<'a> {
    pub info: &'a CommandInfo,
    command: Command,
    /// With each `aside` key in its normal form, unless they all have it already.
    normal: Option<Command>,
    /// Empty for a plain command in a transaction.
    pub keys: Vec<AsideKey<'a>>,
    pub has_plain_keys: bool,
}

impl AsideKey<'_> {
    /// The same key, for a command that will not store under it.
    pub fn as_read_only(&self) -> Self {
        let effect = Effect { write: Write::None, ..self.effect };
        Self { name: self.name.clone(), effect, ..*self }
    }
}

/// Where a command runs, and where the maps are.
#[derive(Clone, Copy)]
pub struct Databases {
    pub selected: u32,
    pub mapped: u32,
}

/// The position of the key that a MOVE or a COPY creates in a database that it names, and that
/// database.
pub fn destination(info: &CommandInfo, args: Args) -> Option<(usize, i64)> {
    let (key, number) = match info.role {
        Role::Move => (1, 2),
        Role::Copy => (2, (3..args.len()).rfind(|&at| args.is(at, "db"))? + 1),
        _ => return None,
    };
    Some((key, parse_integer(args.get(number)?)?))
}

impl<'a> AsideCommand<'a> {
    pub fn new(schema: &'a Schema, info: &'a CommandInfo, args: Args, within: Databases) -> Self {
        let mut named = Vec::new();
        let destination = destination(info, args);
        info.keys(args, |position, access| {
            let is_elsewhere = info.role == Role::Copy && destination.is_some() && position == 2;
            if !is_elsewhere {
                named.push((position, within.selected.into(), Effect::of(info, args, access)));
            }
        });
        named.extend(destination.map(|(at, database)| (at, database, Effect::arriving())));

        let (mut keys, mut respelled) = (Vec::new(), false);
        for &(position, database, effect) in &named {
            let route = schema.route(&args[position]).filter(|(route, _)| {
                !route.config.mode.loads_rows() && database == i64::from(within.mapped)
            });
            if let Some((route, name)) = route {
                respelled |= matches!(name, Cow::Owned(_));
                keys.push(AsideKey { route, name: name.into_owned().into(), position, effect });
            }
        }
        let normal = respelled.then(|| {
            let mut words: Vec<_> = args.iter().collect();
            keys.iter().for_each(|key| words[key.position] = &key.name);
            Command::new(&words)
        });
        let has_plain_keys = keys.len() < named.len();
        Self { info, command: args.to_command(), normal, has_plain_keys, keys }
    }

    /// As Redis is to get it.
    pub fn args(&self) -> Args<'_> {
        self.normal.as_ref().unwrap_or(&self.command).args()
    }

    pub fn as_sent(&self) -> Args<'_> {
        self.command.args()
    }

    /// Whether running it twice does no more than running it once, with an eviction in between.
    pub fn is_repeatable(&self) -> bool {
        let is_blind = !self.has_plain_keys && self.keys.iter().all(|key| key.effect.is_blind);
        self.info.read_only || is_blind
    }

    /// Whether its reply cannot hold a value.
    pub fn has_small_reply(&self) -> bool {
        let mut is_revealing = false;
        self.info.keys(self.args(), |_, access| is_revealing |= access.read);
        !is_revealing
    }

    /// The `aside` key that would hold the only copy of what was plain data.
    pub fn takes_plain_data(&self) -> Option<&AsideKey<'a>> {
        let target = Properties::of(&self.info.name).moves_into?;
        // MOVE names one key for both ends, and only the arriving end replaces it.
        let receives = |key: &&AsideKey| {
            key.position == target && (target == 2 || key.effect.write == Write::Replace)
        };
        self.keys.iter().find(receives).filter(|_| self.has_plain_keys)
    }

    /// Writes what a conditional store answers when it declines, if this is one. `reply` is Redis's.
    pub fn write_not_stored(&self, reply: &[u8], out: &mut Writer) -> bool {
        let args = self.args();
        match Properties::of(&self.info.name).declines_with {
            Some(Declined::NilIfConditional) if !is_conditional_set(args) => return false,
            Some(Declined::NilIfConditional) if !has_set_option(args, "get") => out.nil(),
            // Here nil means "stored", and "not stored" would take an old value.
            Some(Declined::NilIfConditional) if matches!(reply, b"$-1\r\n" | b"_\r\n") => {
                out.error("ERR not stored, since the value may be stale")
            }
            Some(Declined::ZeroIfConditional)
                if reply.starts_with(b":") && (2..args.len()).any(|at| args.is(at, "nx")) =>
            {
                out.integer(0)
            }
            Some(Declined::Zero) => out.integer(0),
            Some(Declined::ZeroForAllKeys) if !self.has_plain_keys => out.integer(0),
            _ => return false,
        }
        true
    }
}
