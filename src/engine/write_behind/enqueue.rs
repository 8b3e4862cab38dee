//! Takes one client's writes to the queue, and reads any rows that they turn out to need.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;

use super::enqueue_batch::{EnqueueBatch, Job, JobResult, row_of, unwritten};
use super::monitor::QueueMonitor;
use crate::batch::Batcher;
use crate::config::Config;

use crate::copies::marks::Marks;
use crate::engine::outcome::Outcome;
use crate::engine::read_through::ReadThrough;
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::map::Key;
use crate::resp::Protocol;
use crate::trust::Trust;

/// How many retries go without a pause. Another proxy is mostly done with a key within a few round
/// trips, which is less than a timer can measure.
const EAGER_ATTEMPTS: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// Queues one client's writes, retrying in later batches until Redis takes them.
pub struct Enqueuer {
    batches: Batcher<EnqueueBatch>,
    trust: Arc<Trust>,
    rows: Arc<ReadThrough>,
    timeout: Duration,
}

impl Enqueuer {
    pub fn new(
        config: &Config,
        monitor: &Arc<QueueMonitor>,
        rows: &Arc<ReadThrough>,
        marks: &Arc<Marks>,
    ) -> Self {
        let batches = Batcher::new(EnqueueBatch::new(config, monitor, rows, marks));
        let timeout = config.redis.timeout + config.postgres.timeout;
        Self { batches, trust: monitor.trust.clone(), rows: rows.clone(), timeout }
    }

    pub async fn enqueue(
        &self,
        groups: Vec<AtomicGroup>,
        protocol: Protocol,
    ) -> Result<Vec<Outcome>, Failure> {
        let mut job = Job { groups, protocol, started: Instant::now(), rows: HashMap::default() };
        self.trust.links_for(job.keys()).map_err(unwritten)?;
        let (weight, started) = (job.keys().count(), job.started);
        for attempt in 0.. {
            let (returned, result) = (self.batches.submit(job, weight).await)
                .map_err(|_| Failure::outcome_unknown("shutting down"))?;
            job = returned;
            match result {
                JobResult::Ran(outcomes) => {
                    job.groups.iter().for_each(AtomicGroup::count_writes);
                    self.trust.outlast_older_leases().await;
                    return Ok(outcomes);
                }
                JobResult::Failed(failure) => return Err(failure),
                _ if started.elapsed() > self.timeout => break,
                JobResult::NeedsRows(wanted) => self.read_rows(wanted, &mut job).await,
                JobResult::Overtaken if attempt < EAGER_ATTEMPTS => {}
                JobResult::Overtaken => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        Err(unwritten(Failure::new("timed out behind other writes to the same keys")))
    }

    /// Reads the rows of keys that have no entry. It skips the local cache, which may be older
    /// than the ticket.
    async fn read_rows(&self, wanted: Vec<(Key, Bytes)>, job: &mut Job) {
        // A row's own expiry is not in its copy.
        let (expiring, cached): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|(key, _)| key.map.expires_at.is_some());
        let keys =
            |wanted: &[(Key, Bytes)]| wanted.iter().map(|(key, _)| key.clone()).collect::<Vec<_>>();
        if !cached.is_empty() {
            let reads = self.rows.fetch(&keys(&cached), false).await;
            for ((key, ticket), read) in cached.into_iter().zip(reads) {
                let row = read.and_then(|entry| row_of(&key, entry.value.as_ref(), None));
                job.rows.insert(key.name, (ticket, row));
            }
        }
        if !expiring.is_empty() {
            let loaded = self.rows.load_committed(keys(&expiring)).await;
            for (nth, (key, ticket)) in expiring.into_iter().enumerate() {
                let loaded = loaded.as_ref().map(|rows| &rows[nth]).map_err(Failure::clone);
                let row = loaded.and_then(|row| row_of(&key, row.value.as_ref(), row.row_expiry));
                job.rows.insert(key.name, (ticket, row));
            }
        }
    }
}
