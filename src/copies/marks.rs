//! The marks of watched keys. WATCH compares the version of the key's row, but a row that appears
//! and goes again leaves no version behind. So such a key also gets a mark in Redis, which EXEC
//! must find unchanged. model/watch.pml checks this.
//!
//! A writer that takes a row away removes the mark, between its lock and its commit. The follower
//! does so for every change in the WAL. A mark that Redis loses fails the watch, which is safe.
//!
//! A write-behind key's version is its value, since draining changes its row. A value can return,
//! so it always gets a mark, which each queued write removes.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashMap;

use super::scripts::{END_WATCHES, WATCH};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::watch::Mark;
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::store::new_token;
use crate::store::shards::Shard;
use crate::trust::Trust;
use crate::trust::heartbeat::Heartbeats;

pub struct Marks {
    pub trust: Arc<Trust>,
    /// `None` if no follower reads the WAL.
    heartbeats: Option<Arc<Heartbeats>>,
}

impl Marks {
    pub fn new(trust: &Arc<Trust>, heartbeats: Option<Arc<Heartbeats>>) -> Self {
        Self { trust: trust.clone(), heartbeats }
    }

    /// Marks the keys that have no mark, and returns each key's.
    pub async fn set(&self, keys: &[&Key]) -> Result<Vec<Option<Mark>>, Failure> {
        // Otherwise a change from before the WATCH could still remove the mark.
        self.await_sql_writes(keys).await;
        run_watch(&self.trust, keys, Some(&new_token())).await
    }

    /// Returns once the SQL writes that have committed have removed these keys' marks.
    pub async fn await_sql_writes(&self, keys: &[&Key]) {
        let is_followed =
            |key: &&Key| !key.map.queues_writes() && following_epoch(&self.trust, key).is_some();
        if let Some(heartbeats) = self.heartbeats.as_ref().filter(|_| keys.iter().any(is_followed))
        {
            Box::pin(heartbeats.wait_for_changes()).await;
        }
    }

    /// The marks that the keys have now. Call it once no other write to them can come before
    /// EXEC's.
    pub async fn read(&self, keys: Vec<&Key>) -> Result<HashMap<Bytes, Mark>, Failure> {
        let marks = run_watch(&self.trust, &keys, None).await?;
        Ok(keys
            .iter()
            .zip(marks)
            .filter_map(|(&key, mark)| Some((key.name.clone(), mark?)))
            .collect())
    }

    pub async fn remove(&self, keys: &[&Key]) -> Result<(), Failure> {
        if !keys.is_empty() {
            self.trust.links()?.shards.scatter(keys.to_vec(), |key| &key.name, end_on).await?;
        }
        Ok(())
    }
}

fn following_epoch(trust: &Trust, key: &Key) -> Option<String> {
    let epoch = trust.epoch(Instant::now())?;
    epoch.trusts(&key.map).then(|| epoch.id.clone())
}

async fn end_on(shard: &Shard, keys: Vec<&Key>) -> Result<Vec<()>, RedisError> {
    let mut call = shard.call(&END_WATCHES);
    call.keys(keys.iter().map(|key| &key.name));
    shard.run(&call).await.map(|_| Vec::new())
}

async fn run_watch(
    trust: &Trust,
    keys: &[&Key],
    new_mark: Option<&str>,
) -> Result<Vec<Option<Mark>>, Failure> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let links = trust.links()?;
    let run = |shard, keys| run_watch_on(shard, keys, new_mark);
    let tokens = links.shards.scatter(keys.to_vec(), |key| &key.name, run).await?;
    // A change may have gone unseen between two epochs, so a mark holds only within one.
    let mark = |(key, token): (&&Key, Option<Bytes>)| {
        let identity = (token?, following_epoch(trust, key));
        Some(Mark(foldhash::quality::FixedState::default().hash_one(identity)))
    };
    Ok(keys.iter().zip(tokens).map(mark).collect())
}

async fn run_watch_on(
    shard: &Shard,
    keys: Vec<&Key>,
    new_mark: Option<&str>,
) -> Result<Vec<Option<Bytes>>, RedisError> {
    let mut call = shard.call(&WATCH);
    call.argument("new_mark", new_mark);
    call.flags("write_behind", keys.iter().map(|key| key.map.queues_writes()));
    call.keys(keys.iter().map(|key| &key.name));
    match shard.run(&call).await? {
        Frame::Array(marks) if marks.len() == keys.len() => {
            Ok(marks.iter().map(|mark| mark.bytes().cloned()).collect())
        }
        _ => Err(RedisError::unavailable("an odd reply to the watch script")),
    }
}
