//! Client-side caching of mapped keys. Redis tells a tracking client when a copy changes, but not
//! when a key with no copy is dropped or the cache loses trust. The proxy then touches the key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::scripts::TOUCH;
use super::state::Trust;
use crate::mapping::map::Key;
use crate::redis::RedisError;
use crate::store::MAX_KEYS;
use crate::store::shards::Shard;

/// Past this many keys, all are invalidated, as Redis does with its own table.
const MAX_TRACKED: usize = 250_000;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Tracking {
    trust: Arc<Trust>,
    in_use: AtomicBool,
    state: Mutex<State>,
    due: Notify,
}

#[derive(Default)]
struct State {
    /// For each key, how clients spelled it, which is what Redis tracks.
    spellings: HashMap<Bytes, Vec<Bytes>>,
    count: usize,
    to_touch: Vec<Bytes>,
}

impl Tracking {
    pub fn new(trust: &Arc<Trust>) -> Self {
        let (in_use, state, due) = Default::default();
        Self { trust: trust.clone(), in_use, state, due }
    }

    /// Call once Redis tracks `spelling` for the client, and before the key is read for it.
    pub fn track(&self, key: &Key, spelling: &[u8]) {
        if !self.trust.owns(&key.map) {
            return;
        }
        self.in_use.store(true, SeqCst);
        let count = {
            let mut state = self.state.lock();
            let spellings = state.spellings.entry(key.name.clone()).or_default();
            if spellings.iter().all(|known| known != spelling) {
                spellings.push(Bytes::copy_from_slice(spelling));
                state.count += 1;
            }
            state.count
        };
        if count > MAX_TRACKED {
            self.drop_all();
        } else if !self.trust.epoch(Instant::now()).is_some_and(|epoch| epoch.trusts(&key.map)) {
            self.dropped(&key.name);
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.in_use.load(SeqCst)
    }

    pub fn dropped(&self, name: &[u8]) {
        if self.is_in_use() {
            let mut state = self.state.lock();
            if let Some(spellings) = state.spellings.remove(name) {
                state.count -= spellings.len();
                self.touch(&mut state, spellings);
            }
        }
    }

    pub fn drop_all(&self) {
        let mut state = self.state.lock();
        let all = std::mem::take(&mut state.spellings);
        state.count = 0;
        self.touch(&mut state, all.into_values().flatten());
    }

    fn touch(&self, state: &mut State, spellings: impl IntoIterator<Item = Bytes>) {
        // The queue fills only while Redis is out of reach, when tracking clients lose their
        // connections and with them their caches.
        let room = (2 * MAX_TRACKED).saturating_sub(state.to_touch.len());
        state.to_touch.extend(spellings.into_iter().take(room));
        if !state.to_touch.is_empty() {
            self.due.notify_one();
        }
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.due.notified().await;
            let names = std::mem::take(&mut self.state.lock().to_touch);
            for chunk in names.chunks(MAX_KEYS) {
                while !touch(&self.trust, chunk).await {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}

/// Returns whether Redis has done it.
async fn touch(trust: &Trust, names: &[Bytes]) -> bool {
    let Ok(links) = trust.links() else { return false };
    links.shards.scatter(names.to_vec(), |name| name, touch_on).await.is_ok()
}

async fn touch_on(shard: &Shard, names: Vec<Bytes>) -> Result<Vec<()>, RedisError> {
    let mut call = shard.call(&TOUCH);
    call.keys(names);
    shard.run(&call).await.map(|_| Vec::new())
}
