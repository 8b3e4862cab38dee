//! The renewals of copies that GETEX has read from memory. Redis gets them after the reply, so
//! only those are deferred that move a deadline by a moment, long before it comes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::history::History;
use super::ledger::{call, parts, push_key};
use super::scripts::ASIDE_RENEW;
use crate::mapping::map::Key;
use crate::store::scripts::MAX_KEYS;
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
            let keys: Vec<_> = due.iter().map(|(key, _)| key).collect();
            let Some(epoch) = trust.epoch(Instant::now()) else { continue };
            let shards = &epoch.links.shards;
            for part in parts(Some(shards), &keys) {
                let shard = shards.of(&keys[part[0]].name);
                let mut call = call(shard, &ASIDE_RENEW, history.ages());
                call.arg(&epoch.id);
                for (key, deadline) in part.into_iter().map(|place| &due[place]) {
                    push_key(&mut call, key).number((*deadline - Instant::now()).as_millis());
                }
                let _ = shard.run(&call).await;
            }
        }
    }
}
