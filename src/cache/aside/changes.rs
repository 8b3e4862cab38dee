//! Tells the ledger what makes values stale. Each call ignores keys of other modes, and comes
//! before the copies are dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use bytes::Bytes;

use super::is_aside;
use super::ledger::{History, call, parts, push_key, push_map};
use crate::cache::Cache;
use crate::cache::scripts::{ASIDE_CHANGE, ASIDE_EVICT, ASIDE_PURGE};
use crate::cache::shards::Shards;
use crate::mapping::map::{Key, Map};
use crate::mapping::schema::Schema;
use crate::redis::{RedisError, Script};

/// For the follower, once the changes are visible.
pub async fn note_streamed(
    shards: &Shards,
    schema: &Schema,
    changed: impl Iterator<Item = &Bytes>,
) -> Result<(), RedisError> {
    if !schema.maps().any(|map| is_aside(map)) {
        return Ok(());
    }
    let keys: Vec<_> = changed.filter_map(|name| schema.key(name)).collect();
    note(shards, &ASIDE_CHANGE, keys.iter()).await
}

/// For a writer, after its commit. Until then its intents keep SETs out.
pub async fn note_written(shards: &Shards, keys: &[Key]) -> Result<(), RedisError> {
    note(shards, &ASIDE_CHANGE, keys.iter()).await
}

pub async fn note_evicted(
    shards: &Shards,
    keys: impl Iterator<Item = &Key>,
) -> Result<(), RedisError> {
    note(shards, &ASIDE_EVICT, keys).await
}

async fn note(
    shards: &Shards,
    script: &'static Script,
    keys: impl Iterator<Item = &Key>,
) -> Result<(), RedisError> {
    let keys: Vec<_> = keys.filter(|key| is_aside(&key.map)).collect();
    for part in parts(Some(shards), &keys) {
        let shard = shards.of(&keys[part[0]].name);
        let mut call = call(shard, script, History::default());
        part.into_iter().for_each(|place| _ = push_key(&mut call, keys[place]));
        shard.run(&call).await?;
    }
    Ok(())
}

impl Cache {
    /// For the follower, before it vouches for the maps again.
    pub async fn note_purged(&self, shards: &Shards, maps: &[Arc<Map>]) -> Result<(), RedisError> {
        let unused = u8::from(!self.aside.was_in_use.load(SeqCst));
        for map in maps.iter().filter(|map| is_aside(map)) {
            let purged = shards.run_on_all(|shard| {
                let mut call = call(shard, &ASIDE_PURGE, self.aside.history());
                push_map(call.number(unused), &map.config);
                call
            });
            purged.await?;
        }
        Ok(())
    }

    /// Once any proxy may have served a map, a missing ledger is a lost one.
    pub(in crate::cache) async fn note_first_use(self: Arc<Self>) {
        let mut readings = self.trust.readings();
        let _ = readings.wait_for(|r| r.as_ref().is_ok_and(|r| !r.fingerprints.is_empty())).await;
        self.aside.first_trust.get_or_init(Instant::now);
        self.aside.was_in_use.store(true, SeqCst);
    }
}
