//! A writer's two scripts: `begin` before the commit, and `finish` after it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::evictor::{DropOperation, Evictor};
use super::scripts::{BEGIN, FINISH, FINISH_BY_DROPPING};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::mapping::row_set::NewCopy;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::encoding::{Copy, push_copies};
use crate::store::shards::{Shard, Shards};
use crate::store::{MAX_KEYS, new_token, split_into_calls};
use crate::trust::Entry;
use crate::trust::epoch::Epoch;

const SHORTEST_INTENT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Past this many, a failed `finish` is left to its intents' expiry.
static RETRIES: Semaphore = Semaphore::const_new(1024);

pub struct Intents {
    evictor: Arc<Evictor>,
    /// Whether a follower will see the commit.
    is_followed: bool,
    pub token: String,
    life: Duration,
    epoch: Option<Arc<Epoch>>,
    keys: Vec<Key>,
    /// For each key, its shard's time at `begin`.
    begun_at_ms: Vec<i64>,
    /// For each key, whether this proxy had it in memory.
    was_local: Vec<bool>,
    started: Instant,
}

impl Intents {
    /// The intents outlast by far a transaction that is given `timeout`.
    pub fn new(evictor: Arc<Evictor>, is_followed: bool, timeout: Duration) -> Self {
        Self {
            token: new_token(),
            life: SHORTEST_INTENT.max(timeout * 10),
            epoch: evictor.trust.latest_epoch(),
            keys: Vec::new(),
            begun_at_ms: Vec::new(),
            was_local: Vec::new(),
            started: Instant::now(),
            evictor,
            is_followed,
        }
    }

    /// `affected` only grows from call to call; this begins the keys that are new. Once it returns, no
    /// proxy has them in memory, so the commit cannot show on one proxy before another.
    pub async fn begin(&mut self, affected: Vec<Key>) -> Result<(), Failure> {
        let new = &affected[self.keys.len()..];
        if !new.is_empty() {
            self.evictor.trust.links_for(new.iter())?;
        }
        for keys in new.chunks(MAX_KEYS) {
            self.keys.extend_from_slice(keys);
            let local = self.epoch.as_ref().and_then(|epoch| epoch.local.as_ref());
            let is_local =
                |key: &Key| local.is_some_and(|local| local.view().get(&key.name).is_some());
            self.was_local.extend(keys.iter().map(is_local));
            let times = self.evictor.drop_with(&Begin { intents: self, keys }).await?;
            self.begun_at_ms.extend(times);
        }
        Ok(())
    }

    /// `copies` has what to store for each key; keys beyond its end are dropped. Once this returns,
    /// no proxy answers with what the keys held before.
    pub async fn finish(self, copies: &[Option<NewCopy>]) {
        match self.try_finish(copies).await {
            Ok(0) => {}
            Ok(_lost) => self.evictor.trust.wait_for_all_readers().await,
            Err(_) => self.retry_in_background(),
        }
    }

    /// Returns how many intents Redis had lost.
    async fn try_finish(&self, copies: &[Option<NewCopy>]) -> Result<usize, Failure> {
        let mut lost = 0;
        let value = |nth: usize| copies.get(nth)?.as_ref()?.value.as_ref();
        let sizes = (0..self.keys.len()).map(|nth| value(nth).map_or(0, Value::size));
        for range in split_into_calls(sizes) {
            lost += self.evictor.drop_with(&Finish { intents: self, range, copies }).await?;
        }
        Ok(lost)
    }

    /// Until that succeeds, the intents keep readers from storing the old values.
    fn retry_in_background(self) {
        let Ok(permit) = RETRIES.try_acquire() else { return };
        tokio::spawn(async move {
            while self.started.elapsed() < self.life {
                tokio::time::sleep(RETRY_PAUSE).await;
                if self.try_finish(&[]).await.is_ok() {
                    break;
                }
            }
            drop(permit);
        });
    }
}

struct Begin<'a> {
    intents: &'a Intents,
    keys: &'a [Key],
}

impl DropOperation for Begin<'_> {
    /// For each key, its shard's time.
    type Output = Vec<i64>;

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter()
    }

    async fn run(&self, shards: &Shards, ack_request: &str) -> Result<Vec<i64>, RedisError> {
        let send = |shard, keys| self.send(shard, keys, ack_request);
        shards.scatter(self.keys.iter().collect(), |key: &&Key| &key.name, send).await
    }
}

impl Begin<'_> {
    async fn send(
        &self,
        shard: &Shard,
        keys: Vec<&Key>,
        ack_request: &str,
    ) -> Result<Vec<i64>, RedisError> {
        let mut call = shard.call(&BEGIN);
        call.argument("token", &self.intents.token).argument("life_ms", self.intents.life);
        call.argument("ack_request", ack_request);
        call.keys(keys.iter().map(|key| &key.name));
        Ok(vec![shard.run(&call).await?.integer().unwrap_or(0); keys.len()])
    }
}

struct Finish<'a> {
    intents: &'a Intents,
    /// Positions in the intents' keys, and in `copies`.
    range: Range<usize>,
    copies: &'a [Option<NewCopy>],
}

impl DropOperation for Finish<'_> {
    /// How many intents Redis had lost.
    type Output = usize;

    /// The intents have kept the keys out of memory since `begin`.
    const NEEDS_ACKS: bool = false;

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.intents.keys[self.range.clone()].iter()
    }

    async fn run(&self, shards: &Shards, _: &str) -> Result<usize, RedisError> {
        self.intents
            .evictor
            .listener
            .changed(shards, &self.intents.keys[self.range.clone()])
            .await?;
        // Stores only on the epoch's own connections. On new ones, Redis may have been restored
        // from a snapshot that has the same epoch.
        let epoch = self.intents.epoch.as_deref();
        let epoch = epoch.filter(|epoch| std::ptr::eq(&epoch.links.shards, shards));
        let finish = |shard, keys| self.finish(shard, keys, epoch);
        let keys = self.range.clone().zip(self.keys()).collect();
        Ok(shards.scatter(keys, |(_, key): &(_, &Key)| &key.name, finish).await?.into_iter().sum())
    }
}

impl Finish<'_> {
    async fn finish(
        &self,
        shard: &Shard,
        keys: Vec<(usize, &Key)>,
        epoch: Option<&Epoch>,
    ) -> Result<Vec<usize>, RedisError> {
        let reply = match self.send(shard, &keys, self.copies, epoch).await {
            Err(error) if error.has_code(&["OOM"]) => self.send(shard, &keys, &[], epoch).await?,
            result => result?,
        };
        for (_, key) in reply.refused.iter().filter_map(|&place| keys.get(place)) {
            key.map.stats.refused_stores.add(1);
        }
        Ok(vec![reply.lost_intents])
    }

    async fn send(
        &self,
        shard: &Shard,
        keys: &[(usize, &Key)],
        copies: &[Option<NewCopy>],
        epoch: Option<&Epoch>,
    ) -> Result<Finished, RedisError> {
        let Intents { is_followed, token, begun_at_ms, was_local, started, .. } = self.intents;
        let mut call = shard.call(if copies.is_empty() { &FINISH_BY_DROPPING } else { &FINISH });
        let written =
            |nth: usize| copies.get(nth).and_then(Option::as_ref).is_some_and(|copy| copy.written);
        call.argument("token", token).argument("epoch", epoch.map(|epoch| &epoch.id));
        call.flags("followed", keys.iter().map(|&(nth, _)| *is_followed && written(nth)));
        // A map that is not trusted may have a new trigger, which can change any of the rows.
        let all = &self.intents.keys;
        let trusted = epoch.is_some_and(|epoch| all.iter().all(|key| epoch.trusts(&key.map)));
        let copy_of = |&(nth, key): &(usize, _)| {
            let copy = copies.get(nth).and_then(Option::as_ref).filter(|_| trusted);
            let copy =
                copy.zip(begun_at_ms.get(nth)).map(|(NewCopy { value, life, .. }, begun)| Copy {
                    value: value.as_ref(),
                    deadline_ms: begun + life.as_millis() as i64,
                });
            (key, copy)
        };
        push_copies(&mut call, keys.iter().map(copy_of).collect());
        let local = epoch.and_then(|epoch| epoch.local.as_ref()).filter(|_| trusted);
        let local = local.map(|local| (local, local.stamp()));
        let finished = Finished::parse(&shard.run(&call).await?);
        // A key that was hot stays in memory, as if a reader had fetched the copy just stored.
        for (place, &(nth, key)) in keys.iter().enumerate() {
            if let Some((local, stamp)) = local
                && let Some(Some(NewCopy { value, life, .. })) = copies.get(nth)
                && was_local[nth]
                && !key.map.queues_writes()
                && finished.refused.binary_search(&place).is_err()
            {
                let value = value.as_ref().map(Value::detached);
                local.store(
                    &key.name,
                    Arc::new(Entry { value, deadline: *started + *life }),
                    stamp,
                );
            }
        }
        Ok(finished)
    }
}

/// The reply of lua/finish.lua.
struct Finished {
    lost_intents: usize,
    /// The places of the keys whose copies were not stored, in order.
    refused: Vec<usize>,
}

impl Finished {
    fn parse(reply: &Frame) -> Self {
        let mut numbers = reply.items().iter().filter_map(Frame::integer).map(|n| n as usize);
        let lost_intents = numbers.next().unwrap_or(0);
        // Lua counts from 1.
        Self { lost_intents, refused: numbers.filter_map(|n| n.checked_sub(1)).collect() }
    }
}
