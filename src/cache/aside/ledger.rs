//! What the calls to the ledger's scripts have in common.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Aside;
use crate::cache::epoch::Epoch;
use crate::cache::links::Links;
use crate::cache::scripts::MAX_KEYS;
use crate::cache::shards::{Shard, Shards};
use crate::cache::{Cache, Entry, Failure};
use crate::mapping::map::{Key, Map};
use crate::mapping::ops::Value;
use crate::redis::{Call, Script};
use crate::resp::Frame;

impl Aside {
    /// How long ago this proxy last answered a miss that Redis did not record.
    pub(super) fn unrecorded_miss(&self) -> Option<Duration> {
        self.unrecorded_miss.lock().map(|at| at.elapsed())
    }

    pub(super) fn note_unrecorded_miss(&self) {
        *self.unrecorded_miss.lock() = Some(Instant::now());
    }
}

impl Cache {
    /// The epoch in which all these keys' copies may be used now.
    pub(super) fn epoch_for(&self, keys: &[&Key]) -> Option<Arc<Epoch>> {
        self.aside.was_in_use.store(true, SeqCst);
        let epoch = self.trust.epoch(Instant::now());
        epoch.filter(|epoch| keys.iter().all(|key| epoch.vouches_for(&key.map)))
    }

    /// An epoch's name means nothing on another connection than its own.
    pub(super) fn links_in(
        &self,
        epoch: Option<&Epoch>,
        keys: &[&Key],
    ) -> Result<Arc<Links>, Failure> {
        match epoch {
            Some(epoch) => Ok(epoch.links.clone()),
            None => self.trust.links_for(keys.iter().copied()),
        }
    }

    pub(super) fn parts(&self, keys: &[&Key]) -> Vec<Vec<usize>> {
        parts(self.trust.links().ok().as_ref().map(|links| &links.shards), keys)
    }
}

/// The positions of the keys, in groups that one call can take.
pub fn parts(shards: Option<&Shards>, keys: &[&Key]) -> Vec<Vec<usize>> {
    let shard_of = |&place: &usize| shards.map(|shards| shards.place(&keys[place].name));
    let mut places: Vec<_> = (0..keys.len()).collect();
    places.sort_by_key(shard_of);
    let by_shard = places.chunk_by(|a, b| shard_of(a) == shard_of(b));
    by_shard.flat_map(|places| places.chunks(MAX_KEYS)).map(<[usize]>::to_vec).collect()
}

pub fn call(shard: &Shard, script: &'static Script, unrecorded_miss: Option<Duration>) -> Call {
    let mut call = shard.call(script);
    call.key(&shard.names.ledger);
    match unrecorded_miss {
        Some(age) => call.number(age.as_millis()),
        None => call.arg(""),
    };
    call
}

pub fn push_map<'a>(call: &'a mut Call, map: &Map) -> &'a mut Call {
    call.arg(&map.config.key).number(map.config.fill_timeout.as_millis())
}

pub fn push_key<'a>(call: &'a mut Call, key: &Key) -> &'a mut Call {
    push_map(call.key(&key.name), &key.map)
}

pub fn absent() -> Entry {
    Entry { value: None, deadline: Instant::now() }
}

/// The copies in a script's reply. Their bytes are copied, so that none keeps the reply alive.
pub fn copies(reply: &Frame, asked: Instant) -> impl Iterator<Item = Entry> {
    reply.items().chunks_exact(2).map(move |pair| Entry {
        value: pair[0].bytes().map(|value| Value::String(Bytes::copy_from_slice(value))),
        deadline: asked + Duration::from_millis(pair[1].integer().unwrap_or(0).max(0) as u64),
    })
}
