//! WATCH on mapped keys. It compares the version of the key's row, but a row that appears and goes
//! again leaves no version behind. So such a key also gets a mark in Redis, which EXEC must find
//! unchanged. model/watch.pml checks this.
//!
//! A writer that takes a row away removes the mark, between its lock and its commit. The follower
//! does so for every change in the WAL. A mark that Redis loses fails the watch, which is safe.
//!
//! A write-behind key's version is its value, since draining changes its row. A value can return, so
//! it always gets a mark, which each queued write removes.

use std::hash::BuildHasher;
use std::time::Instant;

use bytes::Bytes;
use foldhash::HashMap;

use super::scripts::{END_WATCHES, MAX_KEYS, WATCH, new_token};
use super::shards::Shard;
use super::trust::Trust;
use super::{Cache, Failure};
use crate::config::Source;
use crate::mapping::map::Key;
use crate::mapping::unit::{Mark, Unit, Watch};
use crate::redis::RedisError;
use crate::resp::Frame;
use crate::sabotage;

/// Returns what EXEC must find for each key.
pub async fn start(cache: &Cache, keys: &[Key]) -> Result<Vec<Watch>, Failure> {
    let rows = cache.load_current(&cache.loader, keys.to_vec(), true).await?;
    let mut watches: Vec<_> =
        rows.into_iter().map(|row| Watch { version: row.version, mark: None }).collect();
    let (to_mark, marked): (Vec<_>, Vec<_>) =
        keys.iter().zip(&mut watches).filter(|(key, watch)| needs_mark(key, watch)).unzip();
    if !to_mark.is_empty() {
        // Otherwise a change from before the WATCH could still remove the mark.
        let_follower_catch_up(cache, to_mark.iter().copied()).await;
        let marks = run_watch(&cache.trust, &to_mark, &new_token()).await?;
        // Only a version that is read after the mark is set leaves no gap between the two.
        let again = to_mark.into_iter().cloned().collect();
        let rows = cache.load_current(&cache.loader, again, true).await?;
        for ((watch, mark), row) in marked.into_iter().zip(marks).zip(rows) {
            *watch = Watch { version: row.version, mark };
        }
    }
    cache.outlast_read_leases(Instant::now()).await;
    Ok(watches)
}

fn needs_mark(key: &Key, watch: &Watch) -> bool {
    let compares_values = key.map.writes_behind() || !key.map.lookup.relation.has_row_versions();
    (watch.version == 0 || compares_values) && sabotage::holds("watch-mark")
}

/// Returns once the SQL writes that have committed have removed the marks of the units' watches.
pub(super) async fn await_sql_writes(cache: &Cache, units: &[Unit]) {
    let keys: Vec<_> = units.iter().flat_map(Unit::marked_keys).collect();
    let_follower_catch_up(cache, keys.into_iter()).await;
}

async fn let_follower_catch_up<'a>(cache: &Cache, mut keys: impl Iterator<Item = &'a Key>) {
    if keys.any(|key| !key.map.writes_behind() && following_epoch(&cache.trust, key).is_some())
        && cache.config().changes.source == Source::Wal
    {
        Box::pin(cache.wait_for_changes()).await;
    }
}

fn following_epoch(trust: &Trust, key: &Key) -> Option<String> {
    let epoch = trust.epoch(Instant::now())?;
    epoch.vouches_for(&key.map).then(|| epoch.id.clone())
}

/// The marks that the keys have now. Call it once no other write to them can come before EXEC's.
pub(super) async fn marks(trust: &Trust, keys: Vec<&Key>) -> Result<HashMap<Bytes, Mark>, Failure> {
    let marks = run_watch(trust, &keys, "").await?;
    Ok(keys.iter().zip(marks).filter_map(|(&key, mark)| Some((key.name.clone(), mark?))).collect())
}

/// Removes the keys' marks.
pub(super) async fn end(cache: &Cache, keys: &[&Key]) -> Result<(), Failure> {
    for keys in keys.chunks(MAX_KEYS) {
        cache.trust.links()?.shards.scatter(keys.to_vec(), |key| &key.name, end_on).await?;
    }
    Ok(())
}

async fn end_on(shard: &Shard, keys: Vec<&Key>) -> Result<Vec<()>, RedisError> {
    let mut call = shard.call(&END_WATCHES);
    keys.iter().for_each(|key| _ = call.key(&key.name));
    shard.run(&call).await.map(|_| Vec::new())
}

async fn run_watch(
    trust: &Trust,
    keys: &[&Key],
    token: &str,
) -> Result<Vec<Option<Mark>>, Failure> {
    let mut marks = Vec::with_capacity(keys.len());
    for keys in keys.chunks(MAX_KEYS) {
        let links = trust.links()?;
        let run = |shard, keys| run_watch_on(shard, keys, token);
        let found = links.shards.scatter(keys.to_vec(), |key| &key.name, run).await?;
        // A change may have gone unseen between two epochs, so a mark holds only within one.
        let mark = |(key, token): (&&Key, &Frame)| {
            let identity = (token.bytes()?, following_epoch(trust, key));
            Some(Mark(foldhash::quality::FixedState::default().hash_one(identity)))
        };
        marks.extend(keys.iter().zip(&found).map(mark));
    }
    Ok(marks)
}

async fn run_watch_on(
    shard: &Shard,
    keys: Vec<&Key>,
    token: &str,
) -> Result<Vec<Frame>, RedisError> {
    let mut call = shard.call(&WATCH);
    let is_behind: Vec<_> =
        keys.iter().map(|key| b'0' + u8::from(key.map.writes_behind())).collect();
    call.arg(token).arg(is_behind);
    keys.iter().for_each(|key| _ = call.key(&key.name));
    match shard.run(&call).await? {
        Frame::Array(marks) if marks.len() == keys.len() => Ok(marks),
        _ => Err(RedisError::unavailable("an odd reply to the watch script")),
    }
}
