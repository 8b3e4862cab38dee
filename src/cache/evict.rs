//! Commands that read, evict or retime copies, and touch no row.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use super::dropping::Dropping;
use super::entry::{Entry, unix_millis};
use super::read::Wanted;
use super::scripts::{EVICT, MAX_KEYS};
use super::shards::{Shard, Shards};
use super::{Cache, Failure};
use crate::mapping::map::Key;
use crate::mapping::ops::Edit;
use crate::mapping::unit::{Seen, Step, Unit, View};
use crate::redis::RedisError;
use crate::resp::{Protocol, Writer};

/// A new life for each key's copy.
struct Lives<'a>(&'a [(&'a Key, Duration)]);

impl Dropping for Lives<'_> {
    /// How many copies were deleted.
    type Output = i64;

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.iter().map(|(key, _)| *key).collect::<Vec<_>>().into_iter()
    }

    async fn run(&self, shards: &Shards) -> Result<i64, RedisError> {
        super::aside::note_evicted(shards, self.keys()).await?;
        let deleted = shards.scatter(self.0.to_vec(), |(key, _)| &key.name, set_lives).await?;
        Ok(deleted.into_iter().sum())
    }
}

async fn set_lives(shard: &Shard, lives: Vec<(&Key, Duration)>) -> Result<Vec<i64>, RedisError> {
    let mut call = shard.call(&EVICT);
    lives.iter().fold(&mut call, |call, (key, life)| call.key(&key.name).number(life.as_millis()));
    Ok(vec![shard.run(&call).await?.integer().unwrap_or(0)])
}

impl Cache {
    /// Drops the keys, and returns how many had a copy.
    pub async fn evict(&self, keys: &[Key]) -> Result<i64, Failure> {
        self.set_lives(&keys.iter().map(|key| (key, Duration::ZERO)).collect::<Vec<_>>()).await
    }

    async fn set_lives(&self, lives: &[(&Key, Duration)]) -> Result<i64, Failure> {
        let mut deleted = 0;
        for chunk in lives.chunks(MAX_KEYS) {
            deleted += self.drop_with(&Lives(chunk)).await?;
        }
        self.outlast_read_leases(Instant::now()).await;
        Ok(deleted)
    }

    /// Runs a unit that needs no transaction, and returns its reply.
    pub(super) async fn run_on_copies(
        &self,
        unit: &Unit,
        protocol: Protocol,
    ) -> Result<Vec<u8>, Failure> {
        let mut out = Vec::new();
        let mut writer = Writer::new(&mut out, protocol);
        unit.open_reply(&mut writer);
        let evicts = |step: &&Step| matches!(step.op.name, "del" | "unlink");
        // Loading a row only to evict it would be waste, and would fail while Postgres is down.
        if unit.steps.iter().all(|step| evicts(&step)) {
            for step in &unit.steps {
                writer.integer(self.evict(&step.keys).await?);
            }
            return Ok(out);
        }
        // A read that follows an eviction must not find the copy, and all are read at one instant.
        for step in unit.steps.iter().filter(evicts) {
            self.evict(&step.keys).await?;
        }
        let wanted: Vec<_> = unit.keys().map(Wanted::from).collect();
        let everything = 0..wanted.len();
        let reads = self.read(&wanted, std::slice::from_ref(&everything)).await;
        let entries = reads.into_iter().collect::<Result<Vec<_>, _>>()?;
        let (mut entries, now_ms) = (entries.iter(), unix_millis());
        let mut lives = IndexMap::new();
        for step in &unit.steps {
            let see = |(key, entry): (_, _)| {
                let (key, entry): (&Key, &Arc<Entry>) = (key, entry);
                let known = lives.entry(&key.name);
                let identity = known.index();
                let life: Option<Duration> = known.or_insert((key, None)).1;
                let set = life
                    .filter(|life| !life.is_zero())
                    .map(|life| now_ms + life.as_millis() as i64);
                Seen {
                    value: entry.value.as_ref(),
                    expires_at: set.or(Some(entry.expires_at(now_ms))),
                    identity,
                }
            };
            let seen: Vec<_> = step.keys.iter().zip(entries.by_ref()).map(see).collect();
            let edits = View { keys: &seen, now_ms }.run(step, &mut writer);
            for (nth, edit) in edits.inspect_err(|error| writer.error(error)).unwrap_or_default() {
                lives[seen[nth].identity].1 = match edit {
                    Edit::Expire(expiry) => step.keys[nth].map.copy_life(expiry, now_ms),
                    _ => Some(Duration::ZERO),
                };
            }
        }
        let lives: Vec<_> =
            lives.into_values().filter_map(|(key, life)| Some((key, life?))).collect();
        if !lives.is_empty() {
            self.set_lives(&lives).await?;
        }
        Ok(out)
    }
}
