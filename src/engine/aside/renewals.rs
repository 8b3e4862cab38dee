//! The renewals of copies that GETEX has read from memory. Redis gets them after the reply, so
//! only those are deferred that move a deadline by a moment, long before it comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::history::{Ages, History};
use super::ledger::{call, push_key};
use super::scripts::ASIDE_RENEW;
use crate::mapping::map::Key;
use crate::redis::RedisError;
use crate::store::MAX_KEYS;
use crate::store::shards::Shard;
use crate::trust::{Entry, Trust};

/// `MOMENT` in lua/ledger.lua is the same.
const MOMENT: Duration = Duration::from_millis(250);
const SHORTEST_LIFE: Duration = Duration::from_secs(5);
/// How long renewals gather, so that a hot key's many become one.
const GATHERING: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Renewals {
    deadlines: Mutex<HashMap<Bytes, (Key, Instant)>>,
    due: Notify,
}

pub fn can_defer(entry: &Entry, life: Duration) -> bool {
    let gain = (Instant::now() + life).checked_duration_since(entry.deadline);
    life >= SHORTEST_LIFE && gain.is_some_and(|gain| gain <= MOMENT)
}

impl Renewals {
    /// Returns whether it has taken the renewal on.
    pub fn defer(&self, key: &Key, entry: &Entry, life: Duration) -> bool {
        let mut deadlines = self.deadlines.lock();
        let taken = deadlines.len() < MAX_KEYS && can_defer(entry, life);
        if taken {
            deadlines.insert(key.name.clone(), (key.clone(), Instant::now() + life));
            self.due.notify_one();
        }
        taken
    }

    /// One that fails is not repeated: its copy only expires a moment early.
    pub async fn send(self: Arc<Self>, trust: Arc<Trust>, history: Arc<History>) {
        loop {
            self.due.notified().await;
            tokio::time::sleep(GATHERING).await;
            let due: Vec<_> = self.deadlines.lock().drain().map(|(_, due)| due).collect();
            let Some(epoch) = trust.epoch(Instant::now()) else { continue };
            let renew = |shard, due| renew_on(shard, &epoch.id, history.ages(), due);
            let _ = epoch.links.shards.scatter(due, |(key, _)| &key.name, renew).await;
        }
    }
}

async fn renew_on(
    shard: &Shard,
    epoch: &str,
    ages: Ages,
    due: Vec<(Key, Instant)>,
) -> Result<Vec<()>, RedisError> {
    let mut call = call(shard, &ASIDE_RENEW, ages);
    call.argument("epoch", epoch);
    for (key, deadline) in due {
        push_key(&mut call, &key).argument("life_ms", deadline - Instant::now());
    }
    shard.run(&call).await.map(|_| Vec::new())
}
