//! A writer's two scripts: `begin` before the commit, and `finish` after it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use crate::cache::epoch::Epoch;
use crate::cache::links::Links;
use crate::cache::scripts::{
    BEGIN, Copy, FINISH, FINISH_BY_DROPPING, MAX_KEYS, new_token, push_copy,
};
use crate::cache::{Cache, Failure};
use crate::config::Source;
use crate::mapping::draft::NewCopy;
use crate::mapping::map::Key;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::sabotage;

const SHORTEST_INTENT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Past this many, a failed `finish` is left to its intents' expiry.
static RETRIES: Semaphore = Semaphore::const_new(1024);

pub struct Intents {
    cache: Arc<Cache>,
    pub token: String,
    life: Duration,
    epoch: Option<Arc<Epoch>>,
    keys: Vec<Key>,
    /// Redis's time at the first `begin`.
    begun_at_ms: Option<i64>,
    /// When the last `begin` returned.
    settled: Instant,
}

impl Intents {
    /// The intents outlast by far a transaction that is given `timeout`.
    pub fn new(cache: Arc<Cache>, timeout: Duration) -> Self {
        Self {
            token: new_token(),
            life: SHORTEST_INTENT.max(timeout * 10),
            epoch: cache.trust.latest_epoch(),
            keys: Vec::new(),
            begun_at_ms: None,
            settled: Instant::now(),
            cache,
        }
    }

    /// `affected` only grows from call to call; this begins the keys that are new.
    pub async fn begin(&mut self, affected: Vec<Key>) -> Result<(), Failure> {
        let new = &affected[self.keys.len()..];
        if new.is_empty() {
            return Ok(());
        }
        let links = self.cache.trust.links_for(new.iter())?;
        for chunk in new.chunks(MAX_KEYS) {
            self.keys.extend_from_slice(chunk);
            let mut call = links.names.call(&BEGIN);
            call.arg(&self.token).number(self.life.as_millis());
            chunk.iter().fold(&mut call, |call, key| call.key(&key.name));
            let now = links.run(&call).await?.integer();
            self.begun_at_ms = self.begun_at_ms.or(now);
        }
        self.settled = Instant::now();
        Ok(())
    }

    /// `copies` has what to store for each key; keys beyond its end are dropped. Once this returns,
    /// no proxy answers with what the keys held before.
    pub async fn finish(self, copies: &[Option<NewCopy>]) {
        if self.keys.is_empty() {
            return;
        }
        if sabotage::holds("writer-wait") {
            self.cache.outlast_read_leases(self.settled).await;
        }
        match self.try_finish(copies).await {
            Ok(0) => {}
            Ok(_lost) => self.cache.outlast_read_leases(Instant::now()).await,
            Err(_) => self.retry_in_background(),
        }
    }

    /// Returns how many intents Redis had lost.
    async fn try_finish(&self, copies: &[Option<NewCopy>]) -> Result<i64, Failure> {
        let links = self.cache.trust.links_for(self.keys.iter())?;
        let mut lost = 0;
        for (nth, keys) in self.keys.chunks(MAX_KEYS).enumerate() {
            let copies = copies.get(nth * MAX_KEYS..).unwrap_or_default();
            let reply = match self.send_finish(&links, keys, copies).await {
                Err(error) if error.has_code(&["OOM"]) => {
                    self.send_finish(&links, keys, &[]).await?
                }
                result => result?,
            };
            let mut numbers = reply.items().iter().filter_map(Frame::integer);
            lost += numbers.next().unwrap_or(0);
            let refused = numbers.filter_map(|position| keys.get(position as usize - 1));
            refused.for_each(|key| key.map.stats.refused_stores.add(1));
        }
        Ok(lost)
    }

    async fn send_finish(
        &self,
        links: &Arc<Links>,
        keys: &[Key],
        copies: &[Option<NewCopy>],
    ) -> Result<Frame, RedisError> {
        // An epoch's name means nothing on another connection: Redis may have been restored.
        let epoch = self.epoch.as_ref().filter(|epoch| Arc::ptr_eq(&epoch.links, links));
        let followed = self.cache.config().changes.source == Source::Wal;
        let mut call =
            links.names.call(if copies.is_empty() { &FINISH_BY_DROPPING } else { &FINISH });
        call.arg(&self.token).arg(epoch.map_or("", |epoch| &epoch.id)).number(u8::from(followed));
        for (nth, key) in keys.iter().enumerate() {
            let trusted = epoch.is_some_and(|epoch| epoch.vouches_for(&key.map));
            let copy = copies.get(nth).and_then(Option::as_ref).filter(|_| trusted);
            let copy = copy.zip(self.begun_at_ms).map(|(NewCopy { value, life }, begun)| Copy {
                value: value.as_ref(),
                deadline_ms: begun + life.as_millis() as i64,
            });
            push_copy(call.key(&key.name), copy);
        }
        links.run(&call).await
    }

    /// Meanwhile the intents keep the old values out.
    fn retry_in_background(self) {
        let Ok(permit) = RETRIES.try_acquire() else { return };
        tokio::spawn(async move {
            while self.settled.elapsed() < self.life {
                tokio::time::sleep(RETRY_PAUSE).await;
                if self.try_finish(&[]).await.is_ok() {
                    break;
                }
            }
            drop(permit);
        });
    }
}
