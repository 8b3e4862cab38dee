//! Loads that see pending writes. A write drops the key's copy, so every read after it comes here.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::pending::Pending;
use super::queue;
use super::sheet::version;
use crate::batch::Work;
use crate::cache::loader::Loader;
use crate::cache::scripts::MAX_KEYS;
use crate::cache::trust::Trust;
use crate::cache::{Cache, Failure, Loaded};
use crate::mapping::map::Key;
use crate::postgres::DbError;

pub struct Peek(pub Arc<Trust>);

impl Work for Peek {
    /// The keys, and whether they need tickets.
    type Job = (Vec<Bytes>, bool);
    /// The time, and each key's entry or ticket.
    type Output = Result<(i64, Vec<Bytes>), Failure>;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;

    async fn run(&self, jobs: Vec<Self::Job>) -> Vec<Self::Output> {
        let names: Vec<_> = jobs.iter().flat_map(|(names, _)| names).collect();
        let with_tickets = jobs.iter().any(|(_, with_tickets)| *with_tickets);
        let peeked = async {
            Ok(queue::peek(
                &*self.0.links()?,
                names.iter().copied(),
                with_tickets,
                Default::default(),
            )
            .await?)
        };
        match peeked.await {
            Ok(queue::Peeked { now_ms, mut found, .. }) => {
                jobs.iter().map(|job| Ok((now_ms, found.drain(..job.0.len()).collect()))).collect()
            }
            Err(failure) => vec![Err(failure); jobs.len()],
        }
    }
}

impl Cache {
    /// The keys' values as of some time after this call; with `atomic`, all as of the same time.
    pub(in crate::cache) async fn load_current(
        &self,
        loader: &Loader,
        keys: Vec<Key>,
        atomic: bool,
    ) -> Result<Vec<Loaded>, Failure> {
        if keys.iter().any(|key| key.map.writes_behind()) {
            return Box::pin(self.load_over_queue(loader, &keys, atomic && keys.len() > 1)).await;
        }
        loader.load(keys).await.map_err(|error| self.failure(error))
    }

    /// The queue is read first: a write that has left it by then is in Postgres.
    async fn load_over_queue(
        &self,
        loader: &Loader,
        keys: &[Key],
        atomic: bool,
    ) -> Result<Vec<Loaded>, Failure> {
        let started = Instant::now();
        // For each key that has been loaded, the ticket that it had before, and its row.
        let mut rows: Vec<Option<(Bytes, Loaded)>> = vec![None; keys.len()];
        while started.elapsed() < self.database.timeout {
            let (now_ms, found) = self.peek(keys, atomic).await?;
            let mut values = Vec::with_capacity(keys.len());
            for ((key, found), row) in keys.iter().zip(&found).zip(&rows) {
                let pending =
                    Pending::in_full(&key.map, found).transpose().map_err(Failure::new)?;
                let unchanged = row.as_ref().filter(|(ticket, _)| ticket == found);
                let pending = pending.map(|pending| as_loaded(key, &pending, now_ms));
                values.push(pending.or_else(|| unchanged.map(|(_, row)| row.clone())));
            }
            let open: Vec<_> = (0..keys.len()).filter(|&nth| values[nth].is_none()).collect();
            if !open.is_empty() {
                let loaded = loader.load(open.iter().map(|&nth| keys[nth].clone()).collect()).await;
                for (&nth, mut row) in open.iter().zip(loaded.map_err(|e| self.failure(e))?) {
                    if keys[nth].map.writes_behind() {
                        row.version = version(row.value.as_ref());
                    }
                    rows[nth] = Some((found[nth].clone(), row.clone()));
                    values[nth] = Some(row);
                }
            }
            // Rows join entries only once a later look shows that their keys were left alone.
            if open.is_empty() || !atomic {
                return Ok(values.into_iter().flatten().collect());
            }
        }
        Err(DbError::timed_out().into())
    }

    pub(in crate::cache) async fn has_pending_write(&self, key: &Key) -> Result<bool, Failure> {
        let (_, found) = self.peek(std::slice::from_ref(key), false).await?;
        Ok(found.iter().any(|found| Pending::in_full(&key.map, found).is_some()))
    }

    async fn peek(&self, keys: &[Key], with_tickets: bool) -> Result<(i64, Vec<Bytes>), Failure> {
        let (mut now_ms, mut all) = (0, Vec::with_capacity(keys.len()));
        for chunk in keys.chunks(MAX_KEYS) {
            let names = chunk.iter().map(|key| key.name.clone()).collect();
            let peeked = self.behind.peeks.submit((names, with_tickets), chunk.len()).await;
            let found;
            (now_ms, found) = peeked.map_err(|_| Failure::new("ERR shutting down".into()))??;
            all.extend(found);
        }
        Ok((now_ms, all))
    }
}

fn as_loaded(key: &Key, pending: &Pending, now_ms: i64) -> Loaded {
    let row = pending.row.as_ref();
    let value = row.and_then(|row| key.map.value(row, now_ms));
    let row_expiry = row.and_then(|row| key.map.row_expiry(row));
    Loaded { version: version(value.as_ref()), value, row_expiry, now_ms }
}
