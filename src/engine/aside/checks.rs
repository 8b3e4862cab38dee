//! The script calls that go before and after a client's commands, and what their replies mean.
//! lua/aside_check.lua is the other side. No I/O.

use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;

use super::command::AsideKey;
use super::effect::{Effect, Write};
use super::ledger::{Ledger, push_map};
use super::open_misses::OpenMisses;
use super::scripts::{ASIDE_CHECK, ASIDE_FALLBACK};
use crate::mapping::schema::Route;
use crate::redis::Call;
use crate::resp::Frame;
use crate::store::shards::Shard;
use crate::store::{MAX_KEYS, new_token};

/// Passed as the time already waited, so that the script does not ask the client to wait.
pub const CANNOT_WAIT: Duration = Duration::from_secs(3600);

pub struct Checks<'a> {
    ledger: &'a Ledger,
    pub misses: &'a OpenMisses,
    /// On a Cluster, all in one slot.
    keys: IndexMap<&'a Bytes, (&'a Route, Effect)>,
    token: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Hit,
    Miss,
    Stored,
    Dropped,
    Unaffected,
}

/// Why there are no verdicts. Whatever the commands stored has been dropped.
#[derive(PartialEq, Eq)]
pub enum Unchecked {
    /// Another client is filling a key that these commands read.
    Wait,
    ScriptMissing,
    Failed(String),
}

impl<'a> Checks<'a> {
    pub fn new(
        ledger: &'a Ledger,
        misses: &'a OpenMisses,
        named: impl Iterator<Item = &'a AsideKey<'a>>,
    ) -> Self {
        let mut keys = IndexMap::<_, (_, Effect)>::new();
        for key in named {
            let effect = key.effect;
            keys.entry(&key.name)
                .and_modify(|(_, so_far)| *so_far = so_far.then(effect))
                .or_insert((key.route, effect));
        }
        Self { ledger, misses, keys, token: new_token() }
    }

    pub fn only_read(&self) -> bool {
        self.keys.values().all(|(_, effect)| effect.write == Write::None)
    }

    fn has_notes(&self) -> bool {
        !self.only_read() && !self.keys.values().all(|(_, effect)| effect.is_blind)
    }

    /// `waited` is how long the client has already waited for another's value.
    pub fn before(&self, waited: Duration) -> Vec<Call> {
        match (self.only_read(), self.has_notes()) {
            (true, _) => self.calls("read", waited, ""),
            (false, true) => self.calls("before", waited, ""),
            (false, false) => Vec::new(),
        }
    }

    pub fn after(&self, ack_request: &str) -> Vec<Call> {
        if self.only_read() { Vec::new() } else { self.calls("after", CANNOT_WAIT, ack_request) }
    }

    pub fn written_keys(&self) -> impl Iterator<Item = &'a [u8]> {
        let written = self.keys.iter().filter(|(_, (_, effect))| effect.write != Write::None);
        written.map(|(&name, _)| &name[..])
    }

    /// These change nothing, and say which keys a store would be dropped from.
    pub fn ahead(&self) -> Vec<Call> {
        self.calls("ahead", CANNOT_WAIT, "")
    }

    /// One for each of `after`, to drop its keys if it did not run.
    pub fn fallbacks(&self) -> Vec<Call> {
        let fallback = |(nth, keys): (usize, &Keys)| {
            let names = &self.shard(keys).names;
            let mut call = names.call_without_prelude(&ASIDE_FALLBACK);
            call.key(&names.ledger).argument("notes_field", self.notes_field(nth));
            call.keys(keys.keys());
            call
        };
        self.parts().filter(|_| !self.only_read()).map(fallback).collect()
    }

    pub fn shard(&self, keys: &Keys) -> &'a Shard {
        self.ledger.links.shards.of(keys.first().map_or(&[][..], |(name, _)| name))
    }

    pub fn home(&self) -> &'a Shard {
        self.shard(self.keys.as_slice())
    }

    /// As many keys at a time as one script takes.
    fn parts(&self) -> impl Iterator<Item = (usize, &Keys<'a>)> {
        let part = |start| &self.keys[start..self.keys.len().min(start + MAX_KEYS)];
        (0..self.keys.len()).step_by(MAX_KEYS).map(part).enumerate()
    }

    /// The ledger's field for this transaction. No key's or map's field starts with two NULs.
    fn notes_field(&self, part: usize) -> String {
        format!("\0\0{}{part}", self.token)
    }

    fn calls(&self, phase: &str, waited: Duration, ack_request: &str) -> Vec<Call> {
        let call = |(nth, keys): (usize, &Keys)| {
            let is_last = (nth + 1) * MAX_KEYS >= self.keys.len();
            let mut call = self.ledger.call(self.shard(keys), &ASIDE_CHECK);
            call.argument("phase", phase).argument("epoch", self.ledger.epoch_id());
            call.argument("notes_field", self.notes_field(nth));
            call.argument("has_notes", self.has_notes()).argument("waited_ms", waited);
            call.argument("ack_request", if is_last { ack_request } else { "" });
            call.flags("map_trusted", keys.values().map(|(route, _)| self.ledger.trusts(route)));
            call.flags("hides", keys.values().map(|(_, effect)| effect.write != Write::Add));
            for (name, (route, effect)) in keys {
                push_map(call.key(name), &route.config);
                call.argument("reads", effect.reads).argument("write", effect.write.name());
                let evicts = match effect.evicts {
                    false => "none",
                    true if self.misses.is_filling_collection(name) => "others",
                    true => "all",
                };
                call.argument("evicts", evicts).argument("answers", effect.answers);
                let longest = route.config.cache_ttl;
                let life = route.map.as_ref().map_or(longest, |map| map.fresh_life());
                call.argument("life_ms", life.as_millis().max(1))
                    .argument("longest_life_ms", longest);
            }
            call
        };
        self.parts().map(call).collect()
    }

    /// Reads the replies to the last phase, and counts what they say.
    pub fn verdicts(&self, replies: &[Frame]) -> Result<Verdicts<'a>, Unchecked> {
        let verdicts = parse_verdicts(replies)?;
        for ((name, (route, effect)), &verdict) in self.keys.iter().zip(&verdicts) {
            match verdict {
                Verdict::Miss => self.misses.add(effect.reads),
                Verdict::Stored | Verdict::Dropped => self.misses.answer(name),
                _ if effect.answers => self.misses.answer(name),
                _ if effect.evicts => self.misses.forget_collection(name),
                _ => {}
            }
            let Ok(map) = &route.map else { continue };
            let counter = match verdict {
                Verdict::Hit => &map.stats.redis_hits,
                Verdict::Miss if self.ledger.trusts(route) => &map.stats.loads,
                Verdict::Miss => &map.stats.bypasses,
                Verdict::Stored => &map.stats.writes,
                Verdict::Dropped => &map.stats.refused_stores,
                Verdict::Unaffected => continue,
            };
            counter.add(1);
        }
        Ok(Verdicts(self.keys.keys().copied().zip(verdicts).collect()))
    }
}

type Keys<'a> = indexmap::map::Slice<&'a Bytes, (&'a Route, Effect)>;

#[derive(Default)]
pub struct Verdicts<'a>(foldhash::HashMap<&'a Bytes, Verdict>);

impl Verdicts<'_> {
    /// A key that was not judged has been dropped.
    pub fn of(&self, key: &AsideKey) -> Verdict {
        self.0.get(&key.name).copied().unwrap_or(Verdict::Dropped)
    }
}

pub fn parse_verdicts(replies: &[Frame]) -> Result<Vec<Verdict>, Unchecked> {
    let mut verdicts = Vec::new();
    for reply in replies {
        let letters = match reply {
            Frame::String(letters) => letters,
            Frame::Error(line) if line.starts_with("NOSCRIPT") => {
                return Err(Unchecked::ScriptMissing);
            }
            Frame::Error(line) => return Err(Unchecked::Failed(line.clone())),
            _ => return Err(Unchecked::Wait),
        };
        verdicts.extend(letters.iter().map(|letter| match letter {
            b'h' => Verdict::Hit,
            b'm' => Verdict::Miss,
            b's' => Verdict::Stored,
            b'd' => Verdict::Dropped,
            _ => Verdict::Unaffected,
        }));
    }
    Ok(verdicts)
}
