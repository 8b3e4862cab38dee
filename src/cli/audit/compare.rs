//! Looks at a key in Redis and then in Postgres, and tells a mismatch from a write in flight.

use std::collections::{BTreeMap, HashMap};

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::backends::Backends;
use crate::copies::scripts::EVICT;
use crate::mapping::map::Key;
use crate::mapping::ops::Value;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::rows::loader::{Loaded, Loader};
use crate::store::shards::{Shard, Shards};

#[derive(PartialEq, Eq)]
enum Content {
    String(Bytes),
    Hash(BTreeMap<Bytes, Bytes>),
    Absent,
    WrongType,
}

impl From<Option<Value>> for Content {
    fn from(value: Option<Value>) -> Self {
        match value {
            Some(Value::String(string)) => Self::String(string),
            Some(Value::Hash(fields)) => Self::Hash(fields.into_iter().collect()),
            None => Self::Absent,
        }
    }
}

pub struct Observation {
    key: Key,
    copy: Content,
    /// Jittered, so it tells one copy from the next.
    deadline_ms: i64,
    row: Content,
    /// The transaction that wrote the row, or 0 if there is no row.
    version: u32,
    /// A write was queued, so the copy may run ahead of the row.
    pub is_pending: bool,
}

impl Observation {
    pub fn discrepancy(&self) -> Option<&'static str> {
        match (&self.copy, &self.row) {
            (copy, row) if copy == row || self.is_pending => None,
            (Content::WrongType, _) => Some("has the wrong Redis type"),
            (Content::Absent, _) => Some("is cached as absent, but Postgres has it"),
            (_, Content::Absent) => Some("is cached, but Postgres does not have it"),
            _ => Some("differs from Postgres"),
        }
    }

    /// A busy key can differ at both looks, each time by a moment. It is wrong only if one copy, or
    /// one version of the row, has lasted from the first to the second.
    fn has_lasted_since(&self, earlier: &Self) -> bool {
        let same_copy = self.copy == earlier.copy && self.deadline_ms == earlier.deadline_ms;
        let same_row = self.version != 0 && self.version == earlier.version;
        // Queued writes that Postgres rejects or that cancel out leave the row as it was.
        same_copy || (same_row && !self.key.map.queues_writes())
    }
}

pub struct Auditor {
    pub backends: Backends,
    loader: Loader,
    pub shards: Shards,
}

impl Auditor {
    pub async fn connect(backends: Backends) -> anyhow::Result<Self> {
        backends.schema.rebind().await.context("Postgres")?;
        let shards =
            Shards::open(&backends.endpoint, &backends.names, backends.endpoint.timeout, None);
        Ok(Self {
            loader: Loader::new(backends.databases.primary.clone(), None),
            shards: shards.await.context("Redis")?,
            backends,
        })
    }

    /// Leaves out the keys that are no longer cached.
    pub async fn observe(&self, keys: &[Key]) -> anyhow::Result<Vec<Observation>> {
        let now_ms = self.redis_time_ms().await.context("Redis")?;
        let copies = try_join_all(keys.iter().map(|key| self.read_copy(key, now_ms)))
            .await
            .context("Redis")?;
        // Between the two: a write that the copy shows and that has left the queue is in the row.
        let pending =
            try_join_all(keys.iter().map(|key| self.is_pending(key))).await.context("Redis")?;
        let rows = self.loader.load(keys.to_vec()).await.context("Postgres")?;
        let observation = |(((key, copy), is_pending), row): (((&Key, Option<_>), _), Loaded)| {
            let (copy, deadline_ms) = copy?;
            Some(Observation {
                key: key.clone(),
                copy,
                deadline_ms,
                row: row.value.into(),
                version: row.version,
                is_pending,
            })
        };
        Ok(keys.iter().zip(copies).zip(pending).zip(rows).filter_map(observation).collect())
    }

    /// Looks again, and returns the suspects that are really wrong.
    pub async fn confirm(
        &self,
        suspects: &[Observation],
    ) -> anyhow::Result<Vec<(Key, &'static str)>> {
        let keys: Vec<_> = suspects.iter().map(|suspect| suspect.key.clone()).collect();
        let earlier: HashMap<_, _> =
            suspects.iter().map(|suspect| (&suspect.key.name, suspect)).collect();
        let confirmed = |again: Observation| {
            let discrepancy = again.discrepancy()?;
            again.has_lasted_since(earlier[&again.key.name]).then_some((again.key, discrepancy))
        };
        Ok(self.observe(&keys).await?.into_iter().filter_map(confirmed).collect())
    }

    pub async fn evict(&self, keys: impl Iterator<Item = &Key>) -> anyhow::Result<()> {
        for key in keys {
            let shard = self.shards.of(&key.name);
            let mut call = shard.call(&EVICT);
            call.argument("ack_request", "").key(&key.name).argument("life_ms", 0_u64);
            shard.run(&call).await.context("Redis")?;
        }
        Ok(())
    }

    async fn is_pending(&self, key: &Key) -> Result<bool, RedisError> {
        if !key.map.queues_writes() {
            return Ok(false);
        }
        let Shard { link, names, .. } = self.shards.home();
        let [_, pending, ..] = names.queue_keys();
        Ok(link.call(&[b"HEXISTS", pending.as_bytes(), &key.name]).await?.integer() == Some(1))
    }

    async fn redis_time_ms(&self) -> Result<i64, RedisError> {
        let time = self.shards.home().link.call(&["TIME"]).await?;
        let part = |nth: usize| time.items().get(nth).and_then(Frame::integer).unwrap_or(0);
        Ok(part(0) * 1000 + part(1) / 1000)
    }

    /// The copy or cached absence, and its deadline.
    async fn read_copy(
        &self,
        key: &Key,
        now_ms: i64,
    ) -> Result<Option<(Content, i64)>, RedisError> {
        let Shard { link, names, .. } = self.shards.of(&key.name);
        let read: &[u8] = if key.map.is_hash() { b"HGETALL" } else { b"GET" };
        let content = match link.call(&[read, &key.name]).await {
            Ok(Frame::String(string)) => Content::String(string),
            Ok(Frame::Array(items)) if !items.is_empty() => {
                let field = |pair: &[Frame]| {
                    Some((pair[0].bytes()?.clone(), pair.get(1)?.bytes()?.clone()))
                };
                Content::Hash(items.chunks(2).filter_map(field).collect())
            }
            Ok(_) => {
                let absent = names.absent.as_bytes();
                let until = link.call(&[b"HGET", absent, &key.name]).await?.integer();
                return Ok(until
                    .filter(|&until| until > now_ms)
                    .map(|until| (Content::Absent, until)));
            }
            Err(error) if error.has_code(&["WRONGTYPE"]) => Content::WrongType,
            Err(error) => return Err(error),
        };
        let deadline = link.call(&[&b"PEXPIRETIME"[..], &key.name]).await?.integer();
        // -2 says that the key has gone since it was read; -1, that it never expires.
        Ok(deadline.filter(|&deadline| deadline != -2).map(|deadline| (content, deadline)))
    }
}
