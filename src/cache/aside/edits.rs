//! What a run of commands makes of `aside` keys, given what their copies are taken to be. No I/O.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;

use super::ledger::absent;
use crate::cache::{Entry, unix_millis};
use crate::mapping::map::Key;
use crate::mapping::ops::{Edit, Keys, Kind, Value};
use crate::mapping::unit::Step;
use crate::resp::{Protocol, Writer};

/// The commands with which an application answers its miss, whether or not they store.
const FILLS: [&str; 7] = ["set", "setnx", "setex", "psetex", "getset", "mset", "msetnx"];

pub struct Edited<'a> {
    pub key: &'a Key,
    pub before: Entry,
    /// Whether a reply or an edit depends on `before`.
    pub consulted: Cell<bool>,
    /// The new value, if there is one. `Some(None)` deletes.
    pub after: Option<Option<Value>>,
    pub life: Option<Duration>,
    pub answers_miss: bool,
    pub is_miss: bool,
    pub evicts: bool,
}

pub struct Edits<'a> {
    pub keys: IndexMap<&'a Bytes, Edited<'a>>,
    /// One for each command.
    pub replies: Vec<Vec<u8>>,
    now_ms: i64,
}

impl<'a> Edits<'a> {
    /// `copies` are in the order of `keys` of an earlier run. Keys beyond its end are absent.
    pub fn run(steps: &'a [Step], copies: Vec<Entry>, protocol: Protocol) -> Self {
        let mut edits = Self { keys: IndexMap::new(), replies: Vec::new(), now_ms: unix_millis() };
        let mut copies = copies.into_iter();
        for step in steps {
            let place_of = |key: &'a Key| {
                let known = edits.keys.entry(&key.name);
                let place = known.index();
                known.or_insert_with(|| Edited::new(key, copies.next().unwrap_or_else(absent)));
                place
            };
            let places: Vec<_> = step.keys.iter().map(place_of).collect();
            let mut reply = Vec::new();
            if let Err(error) = edits.apply(step, &places, &mut Writer::new(&mut reply, protocol)) {
                reply.clear();
                Writer::new(&mut reply, protocol).error(&error);
            }
            edits.replies.push(reply);
        }
        edits
    }

    fn apply(&mut self, step: &Step, places: &[usize], out: &mut Writer) -> Result<(), String> {
        let op = step.op;
        for (nth, edit) in op.run(step.command.args(), &View { edits: self, places }, out)? {
            self.keys[places[nth]].edit(edit, self.now_ms)?;
        }
        for &place in places {
            let key = &mut self.keys[place];
            key.answers_miss |= FILLS.contains(&op.name);
            key.evicts |= op.kind == Kind::Delete;
            key.is_miss |= (op.kind == Kind::Read || op.name == "getex") && key.value().is_none();
        }
        Ok(())
    }
}

impl<'a> Edited<'a> {
    fn new(key: &'a Key, before: Entry) -> Self {
        Self {
            key,
            before,
            consulted: Cell::new(false),
            after: None,
            life: None,
            answers_miss: false,
            is_miss: false,
            evicts: false,
        }
    }

    fn value(&self) -> Option<&Value> {
        self.consulted.set(self.consulted.get() || self.after.is_none());
        self.after.as_ref().unwrap_or(&self.before.value).as_ref()
    }

    fn edit(&mut self, edit: Edit, now_ms: i64) -> Result<(), String> {
        let map = &self.key.map;
        match edit {
            Edit::Fields(_) => {
                return Err(format!("WRONGTYPE map '{}' holds strings", map.config.key));
            }
            Edit::Delete => (self.after, self.life) = (Some(None), Some(map.fresh_life())),
            Edit::Expire(expiry) => self.life = map.copy_life(expiry, now_ms),
            Edit::Set(value, expiry) => {
                self.after = Some(Some(Value::String(value)));
                self.life = map.copy_life(expiry, now_ms).or(self.life);
            }
        }
        // A deadline in the past.
        if self.life == Some(Duration::ZERO) {
            return self.edit(Edit::Delete, now_ms);
        }
        Ok(())
    }
}

/// The keys of one command.
struct View<'v, 'a> {
    edits: &'v Edits<'a>,
    places: &'v [usize],
}

impl Keys for View<'_, '_> {
    fn now_ms(&self) -> i64 {
        self.edits.now_ms
    }

    fn value(&self, nth: usize) -> Option<&Value> {
        self.edits.keys[self.places[nth]].value()
    }

    fn expires_at(&self, nth: usize) -> Option<i64> {
        let (key, now_ms) = (&self.edits.keys[self.places[nth]], self.edits.now_ms);
        Some(match (key.life, &key.before.value) {
            (None, Some(_)) => key.before.expires_at(now_ms),
            (life, _) => now_ms + life.unwrap_or(key.key.map.config.cache_ttl).as_millis() as i64,
        })
    }

    fn identity(&self, nth: usize) -> usize {
        self.places[nth]
    }
}
