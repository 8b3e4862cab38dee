//! Tells the ledger what makes values stale.

use std::sync::Arc;

use super::history::{Ages, History};
use super::ledger::{call, push_key, push_map};
use super::scripts::{ASIDE_CHANGE, ASIDE_EVICT, ASIDE_PURGE};
use crate::copies::evictor::{ChangeListener, ListenerFuture};
use crate::mapping::map::{Key, Map};
use crate::redis::{RedisError, Script};
use crate::store::shards::{Shard, Shards};

pub struct ChangeLog(pub Arc<History>);

impl ChangeListener for ChangeLog {
    fn changed<'a>(&'a self, shards: &'a Shards, keys: &'a [Key]) -> ListenerFuture<'a> {
        let keys = keys.iter().filter(|key| self.listens_to(&key.map)).collect();
        Box::pin(note(shards, &ASIDE_CHANGE, keys))
    }

    fn evicted<'a>(&'a self, shards: &'a Shards, mut keys: Vec<&'a Key>) -> ListenerFuture<'a> {
        keys.retain(|key| self.listens_to(&key.map));
        Box::pin(note(shards, &ASIDE_EVICT, keys))
    }

    fn purged<'a>(&'a self, shards: &'a Shards, maps: &'a [Arc<Map>]) -> ListenerFuture<'a> {
        Box::pin(async move {
            let never_used = !self.0.was_in_use();
            for map in maps {
                if self.listens_to(map) {
                    let purged = shards.run_on_all(|shard| {
                        let mut call = call(shard, &ASIDE_PURGE, self.0.ages());
                        push_map(call.argument("never_used", never_used), &map.config);
                        call
                    });
                    purged.await?;
                }
            }
            Ok(())
        })
    }

    fn listens_to(&self, map: &Map) -> bool {
        !map.loads_rows()
    }
}

async fn note(shards: &Shards, script: &'static Script, keys: Vec<&Key>) -> Result<(), RedisError> {
    let note = |shard, keys| note_on(shard, script, keys);
    shards.scatter(keys, |key| &key.name, note).await.map(drop)
}

async fn note_on(
    shard: &Shard,
    script: &'static Script,
    keys: Vec<&Key>,
) -> Result<Vec<()>, RedisError> {
    let mut call = call(shard, script, Ages::default());
    for key in keys {
        push_key(&mut call, key);
    }
    shard.run(&call).await.map(|_| Vec::new())
}
