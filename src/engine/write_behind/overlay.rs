//! Loads that see pending writes. A write drops the key's copy, so every read after it comes here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::entry::QueueEntry;
use super::format::STAMP;
use super::queue;
use super::queued_rows::version;
use crate::batch::{Batcher, Work};
use crate::engine::read_through::PendingWrites;
use crate::failure::Failure;
use crate::mapping::map::{Key, Map};
use crate::postgres::DbError;
use crate::rows::LiveSchema;
use crate::rows::loader::{Loaded, Loader};
use crate::sabotage;
use crate::store::MAX_KEYS;
use crate::trust::Trust;

struct QueueReader(Arc<Trust>);

impl Work for QueueReader {
    /// The keys, and whether they need tickets.
    type Job = (Vec<Bytes>, bool);
    /// The time, and each key's entry or ticket.
    type Output = Result<(i64, Vec<Bytes>), Failure>;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;

    async fn run(&self, jobs: Vec<Self::Job>) -> Vec<Self::Output> {
        let names: Vec<_> = jobs.iter().flat_map(|(names, _)| names).collect();
        let with_tickets = jobs.iter().any(|(_, with_tickets)| *with_tickets);
        let looked = async { Ok(queue::look(&*self.0.links()?, &names, with_tickets).await?) };
        match looked.await {
            Ok((now_ms, mut found)) => {
                jobs.iter().map(|job| Ok((now_ms, found.drain(..job.0.len()).collect()))).collect()
            }
            Err(failure) => vec![Err(failure); jobs.len()],
        }
    }
}

/// One read of the queue, and then of the rows of the keys that had no entry.
struct Reading {
    /// For each key, its entry's stamp or its ticket.
    stamps: Vec<Bytes>,
    values: Vec<Loaded>,
}

pub struct Overlay {
    reader: Batcher<QueueReader>,
    schema: Arc<LiveSchema>,
    /// `postgres.timeout`.
    timeout: Duration,
}

impl PendingWrites for Overlay {
    fn covers(&self, map: &Map) -> bool {
        map.queues_writes()
    }

    fn load<'a>(
        &'a self,
        loader: &'a Loader,
        keys: &'a [Key],
        atomic: bool,
    ) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>> {
        Box::pin(self.load_over_queue(loader, keys, atomic))
    }
}

impl Overlay {
    pub fn new(trust: &Arc<Trust>, schema: &Arc<LiveSchema>, timeout: Duration) -> Self {
        Self { reader: Batcher::new(QueueReader(trust.clone())), schema: schema.clone(), timeout }
    }

    /// The queue is read first: a write that has left it by then is in Postgres.
    ///
    /// Redis and Postgres cannot be read at one instant. So for `atomic`, this reads them in turn
    /// until one of them is the same before and after a reading of the other.
    async fn load_over_queue(
        &self,
        loader: &Loader,
        keys: &[Key],
        atomic: bool,
    ) -> Result<Vec<Loaded>, Failure> {
        let started = Instant::now();
        let is_other_mode = |nth: &usize| !keys[*nth].map.queues_writes();
        let mut earlier: Option<Reading> = None;
        while started.elapsed() < self.timeout {
            let (now_ms, found) = self.look(keys, atomic).await?;
            let stamps: Vec<_> = found.iter().map(|f| f.slice(..STAMP.min(f.len()))).collect();
            let stood_still = |earlier: &mut Reading| {
                (0..keys.len()).all(|nth| is_other_mode(&nth) || earlier.stamps[nth] == stamps[nth])
                    || !sabotage::holds("behind-one-instant")
            };
            if let Some(earlier) = earlier.take_if(stood_still) {
                return Ok(earlier.values);
            }

            let mut values = Vec::with_capacity(keys.len());
            for (nth, (key, found)) in keys.iter().zip(&found).enumerate() {
                let pending = QueueEntry::decode_complete(key, found).transpose()?;
                values.push(match (pending, &earlier) {
                    (Some(pending), _) => Some(as_loaded(key, &pending, now_ms)),
                    // The ticket is still there, so the key has not been written since its load.
                    (None, Some(earlier)) if earlier.stamps[nth] == stamps[nth] => {
                        Some(earlier.values[nth].clone()).filter(|_| !is_other_mode(&nth))
                    }
                    (None, _) => None,
                });
            }
            let open: Vec<_> = (0..keys.len()).filter(|&nth| values[nth].is_none()).collect();
            if !open.is_empty() {
                let loaded = loader.load(open.iter().map(|&nth| keys[nth].clone()).collect()).await;
                for (&nth, mut row) in
                    open.iter().zip(loaded.map_err(|e| self.schema.note_failure(e))?)
                {
                    if keys[nth].map.queues_writes() {
                        row.version = version(row.value.as_ref());
                    }
                    values[nth] = Some(row);
                }
            }
            let values: Vec<_> = values.into_iter().flatten().collect();
            let held_across_look = |nth: &usize| {
                let is_same = |earlier: &Reading| is_same_row(&earlier.values[*nth], &values[*nth]);
                is_other_mode(nth) && earlier.as_ref().is_some_and(is_same)
            };
            if !atomic || open.iter().all(held_across_look) {
                return Ok(values);
            }
            earlier = Some(Reading { stamps, values });
        }
        Err(DbError::timed_out().into())
    }

    pub async fn has_pending_write(&self, key: &Key) -> Result<bool, Failure> {
        let (_, found) = self.look(std::slice::from_ref(key), false).await?;
        Ok(found.iter().any(|found| QueueEntry::decode_complete(key, found).is_some()))
    }

    async fn look(&self, keys: &[Key], with_tickets: bool) -> Result<(i64, Vec<Bytes>), Failure> {
        let names = keys.iter().map(|key| key.name.clone()).collect();
        let looked = self.reader.submit((names, with_tickets), keys.len()).await;
        looked.map_err(|_| Failure::new("shutting down"))?
    }
}

fn is_same_row(before: &Loaded, after: &Loaded) -> bool {
    before.version == after.version && before.value == after.value
}

fn as_loaded(key: &Key, pending: &QueueEntry, now_ms: i64) -> Loaded {
    let row = pending.row();
    let value = row.and_then(|row| key.map.value(row, now_ms));
    let row_expiry = row.and_then(|row| key.map.row_expiry(row));
    Loaded { version: version(value.as_ref()), value, row_expiry, now_ms }
}
