//! One attempt at queuing a batch of writes: reads the keys' entries, runs the commands on them,
//! and stores the results unless another proxy was quicker. All clients share those two calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::columns::empty_row;
use super::connection::ConnectionState;
use super::entry::QueueEntry;
use super::format::QueueContext;
use super::format_choice::FormatChoice;
use super::monitor::QueueMonitor;
use super::queue::{self, ENQUEUE, PROXY_NAME};
use super::queued_rows::{QueuedRow, QueuedRows, needs_no_row};
use crate::batch::Work;
use crate::config::Config;

use crate::copies::marks::Marks;
use crate::engine::outcome::Outcome;
use crate::engine::read_through::ReadThrough;
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::map::{Key, Row};
use crate::mapping::ops::Value;
use crate::redis::RedisError;
use crate::resp::{Frame, Protocol};
use crate::sabotage;
use crate::store::encoding::{CopyShape, decode_copy};
use crate::store::{MAX_KEYS, new_token};
use crate::trust::Trust;
use crate::trust::links::ShardLinks;

/// A key that is written without pause never leaves the queue. So when an older proxy turns up, a
/// write waits this long for its key's entry of format 2 to be drained.
const WAIT_FOR_FORMAT_1: Duration = Duration::from_millis(500);

/// The script's verdicts. Any other means that the writes must be tried again.
const QUEUED: i64 = 0;
const FULL: i64 = 2;

/// One client's consecutive writes.
pub struct Job {
    pub groups: Vec<AtomicGroup>,
    pub protocol: Protocol,
    pub started: Instant,
    /// The rows of keys that had no entry, each read after its ticket was seen.
    pub rows: HashMap<Bytes, (Bytes, Result<Option<Row>, Failure>)>,
}

pub enum JobResult {
    Ran(Vec<Outcome>),
    /// These keys have no entry, and these tickets. Their rows are read outside the batch, so that a
    /// slow Postgres holds up only those who need it.
    NeedsRows(Vec<(Key, Bytes)>),
    /// Another proxy changed one of the keys first, so the job must run again.
    Overtaken,
    Failed(Failure),
}

pub struct EnqueueBatch {
    trust: Arc<Trust>,
    monitor: Arc<QueueMonitor>,
    rows: Arc<ReadThrough>,
    marks: Arc<Marks>,
    max_backlog: usize,
    format: FormatChoice,
}

impl Job {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.groups.iter().flat_map(AtomicGroup::keys)
    }
}

/// A row that has this value and this expiry, and no other cells.
pub fn row_of(
    key: &Key,
    value: Option<&Value>,
    expiry: Option<i64>,
) -> Result<Option<Row>, Failure> {
    let map = &key.map;
    let mut cells = value.map_or(Ok(Vec::new()), |v| map.cells_of(v)).map_err(Failure::coded)?;
    cells
        .extend(map.expires_at.zip(expiry).map(|(field, at)| (field, Some(at.to_string().into()))));
    let mut row = (!cells.is_empty()).then(|| empty_row(map));
    if let Some(row) = &mut row {
        cells.into_iter().for_each(|(field, cell)| row[field] = cell);
    }
    Ok(row)
}

pub fn unwritten(failure: Failure) -> Failure {
    failure.and_nothing_written()
}

impl Work for EnqueueBatch {
    type Job = Job;
    type Output = (Job, JobResult);

    const MAX_WEIGHT: usize = MAX_KEYS;
    // Two batches at once would only overtake each other.
    const MAX_SLOW: usize = 0;

    async fn run(&self, jobs: Vec<Job>) -> Vec<Self::Output> {
        let results = self.attempt(&jobs).await.unwrap_or_else(|failure| {
            jobs.iter().map(|_| JobResult::Failed(unwritten(failure.clone()))).collect()
        });
        jobs.into_iter().zip(results).collect()
    }
}

impl EnqueueBatch {
    pub fn new(
        config: &Config,
        monitor: &Arc<QueueMonitor>,
        rows: &Arc<ReadThrough>,
        marks: &Arc<Marks>,
    ) -> Self {
        Self {
            trust: monitor.trust.clone(),
            monitor: monitor.clone(),
            rows: rows.clone(),
            marks: marks.clone(),
            max_backlog: config.limits.max_backlog,
            format: FormatChoice::default(),
        }
    }

    async fn attempt(&self, jobs: &[Job]) -> Result<Vec<JobResult>, Failure> {
        if let Some(hazard) = &self.monitor.latest().hazard {
            return Err(Failure::new(hazard));
        }
        let links = self.trust.links()?;
        let mut keys = IndexMap::<_, _, foldhash::fast::RandomState>::default();
        let mut indexes: Vec<Vec<_>> = Vec::with_capacity(jobs.len());
        for job in jobs {
            indexes.push(job.keys().map(|key| keys.insert_full(&key.name, key).0).collect());
        }
        let connection = self.monitor.connection.of(&links);
        let mut queued_rows = self.read(&links, &connection, keys.into_values().collect()).await?;
        self.reload_other_modes(&mut queued_rows, jobs).await;
        // A write that comes after these are read takes the ticket or changes the stamp.
        let marked =
            jobs.iter().flat_map(|job| &job.groups).flat_map(AtomicGroup::marked_keys).collect();
        let marks = self.marks.read(marked).await?;
        queued_rows
            .rows
            .iter_mut()
            .for_each(|queued| queued.mark = marks.get(&queued.key.name).copied());
        let mut results: Vec<_> = jobs
            .iter()
            .zip(&indexes)
            .map(|(job, indexes)| run_job(&mut queued_rows, job, indexes))
            .collect();

        let mut ran: Vec<_> = results.iter_mut().zip(&indexes).collect();
        ran.retain(|(result, _)| matches!(result, JobResult::Ran(_)));
        let mut used: Vec<_> =
            ran.iter().flat_map(|(_, indexes)| indexes.iter().copied()).collect();
        used.sort_unstable();
        used.dedup();
        if used.is_empty() {
            return Ok(results);
        }
        let verdicts = self.store(&links, &connection, &queued_rows, &used).await;
        for (result, indexes) in ran {
            let nth = indexes.first().and_then(|index| used.binary_search(index).ok()).unwrap_or(0);
            *result = match verdicts.as_ref().map(|all| all.items().get(nth)?.integer()) {
                Ok(Some(QUEUED)) => continue,
                Ok(Some(FULL)) => JobResult::Failed(unwritten(Failure::new(
                    "the write-behind backlog has reached limits.max_backlog",
                ))),
                Ok(_) => JobResult::Overtaken,
                Err(error @ RedisError::Refused(_)) => {
                    JobResult::Failed(unwritten(error.clone().into()))
                }
                Err(error) => JobResult::Failed(Failure::outcome_unknown(format!(
                    "the write may have been queued: Redis: {error}"
                ))),
            };
        }
        Ok(results)
    }

    /// Trusted copies come with the entries, which spares most writes a separate read.
    async fn read<'a>(
        &self,
        links: &Arc<ShardLinks>,
        connection: &ConnectionState,
        keys: Vec<&'a Key>,
    ) -> Result<QueuedRows<'a>, Failure> {
        let epoch = self.trust.epoch(Instant::now()).filter(|e| Arc::ptr_eq(&e.links, links));
        let shape = |Key { map, .. }: &Key| match &epoch {
            Some(epoch) if epoch.trusts(map) && map.expires_at.is_none() => CopyShape::of(map),
            _ => CopyShape::NoCopy,
        };
        let shapes: Vec<_> = keys.iter().copied().map(shape).collect();
        let epoch_id = epoch.as_ref().map_or("", |epoch| &epoch.id);
        let seen_clock = connection.seen_clock();
        // The two share a round trip.
        let (peeked, format) = tokio::try_join!(
            queue::peek(links, keys.iter().map(|key| &key.name), epoch_id, &shapes, &seen_clock),
            self.format.choose(links.home(), connection),
        )?;
        connection.note_checked_clock(peeked.clock);
        let context = QueueContext { format, clock: peeked.clock, fence: peeked.fence };
        let mut queued_rows =
            QueuedRows::new(keys.into_iter(), &peeked.found, peeked.now_ms, context);
        for (queued, copy) in queued_rows.rows.iter_mut().zip(&peeked.copies) {
            // Redis gives a hash with no copy as an empty one.
            if *copy != Frame::Array(Vec::new())
                && let Some(value) = decode_copy(queued.key, copy)
                && let Ok(row) = row_of(queued.key, Some(&value), None)
            {
                queued.state = Some(Ok(QueueEntry::of(row)));
            }
        }
        Ok(queued_rows)
    }

    /// A MULTI may read keys of other modes. Tickets say nothing of writes to those, so a row that
    /// was read before the `peek` could be older than the entries. Read now, it is from a time when
    /// they stood as they do, or else `store` fails.
    ///
    /// This holds up the batch, so it is done only for a key with no copy that Postgres has just
    /// answered for.
    async fn reload_other_modes(&self, queued_rows: &mut QueuedRows<'_>, jobs: &[Job]) {
        let mut rows: Vec<_> =
            queued_rows.rows.iter_mut().filter(|queued| !queued.key.map.queues_writes()).collect();
        let was_read =
            |job: &Job, key: &Key| job.rows.get(&key.name).is_some_and(|row| row.1.is_ok());
        let is_doubtful = |queued: &&mut QueuedRow| {
            queued.state.is_none() && jobs.iter().any(|job| was_read(job, queued.key))
        };
        if !rows.iter().any(is_doubtful) || !sabotage::holds("behind-reload") {
            return;
        }
        let keys = rows.iter().map(|queued| queued.key.clone()).collect();
        let loaded = self.rows.load_committed(keys).await;
        for (nth, queued) in rows.iter_mut().enumerate() {
            let loaded = loaded.as_ref().map(|rows| &rows[nth]).map_err(Failure::clone);
            let row = loaded.and_then(|row| row_of(queued.key, row.value.as_ref(), row.row_expiry));
            queued.state = Some(row.map(QueueEntry::of).map_err(unwritten));
        }
    }

    async fn store(
        &self,
        links: &ShardLinks,
        connection: &ConnectionState,
        queued_rows: &QueuedRows<'_>,
        indexes: &[usize],
    ) -> Result<Frame, RedisError> {
        let (mut call, stamp) = (queue::call(&links.home().names, &ENQUEUE), new_token());
        call.argument("proxy", &*PROXY_NAME).argument("max_backlog", self.max_backlog);
        // Each new part's id, and the position of its key in the call.
        let mut issued = Vec::new();
        for (nth, &index) in indexes.iter().enumerate() {
            let queued = &queued_rows.rows[index];
            let new_id = || {
                let id = connection.part_ids.lock().take();
                issued.push((id.clone(), nth));
                id
            };
            call.key(&queued.key.name).argument("bundle", queued_rows.bundle_of(index));
            call.argument("stamp", &queued.stamp);
            match queued.pending().filter(|_| queued.written) {
                Some(pending) => call
                    .argument("entry", pending.encode(&queued.key.map, stamp.as_bytes(), new_id)),
                None => call.argument("entry", if queued.evicted { "-" } else { "" }),
            };
        }
        let verdicts = links.home().run(&call).await?;
        for (id, nth) in issued {
            if verdicts.items().get(nth).and_then(Frame::integer).is_some_and(|v| v != QUEUED) {
                connection.part_ids.lock().give_back(&id);
            }
        }
        Ok(verdicts)
    }
}

/// `indexes` has the row of each of the job's keys.
fn run_job(queued_rows: &mut QueuedRows, job: &Job, indexes: &[usize]) -> JobResult {
    if indexes.iter().any(|&index| queued_rows.shuts_out_older_proxy(index))
        && job.started.elapsed() < WAIT_FOR_FORMAT_1
    {
        return JobResult::Overtaken;
    }
    let mut wanted = IndexMap::new();
    for (group, indexes) in by_group(job, indexes) {
        let needs_rows = !group.watched.is_empty() || !group.commands.iter().all(needs_no_row);
        for &index in indexes.iter().filter(|_| needs_rows) {
            let queued = &mut queued_rows.rows[index];
            match job.rows.get(&queued.key.name) {
                _ if queued.state.is_some() => {}
                Some((ticket, Ok(row))) if *ticket == queued.stamp => {
                    queued.state = Some(Ok(QueueEntry::of(row.clone())));
                }
                Some((_, Err(failure))) => queued.state = Some(Err(unwritten(failure.clone()))),
                _ => _ = wanted.insert(index, (queued.key.clone(), queued.stamp.clone())),
            }
        }
    }
    if !wanted.is_empty() {
        return JobResult::NeedsRows(wanted.into_values().collect());
    }
    queued_rows.bundle(indexes);
    let outcomes = by_group(job, indexes)
        .map(|(group, indexes)| queued_rows.run(group, indexes, job.protocol));
    JobResult::Ran(outcomes.collect())
}

fn by_group<'a>(
    job: &'a Job,
    mut indexes: &'a [usize],
) -> impl Iterator<Item = (&'a AtomicGroup, &'a [usize])> {
    job.groups
        .iter()
        .map(move |group| (group, indexes.split_off(..group.keys().count()).unwrap_or_default()))
}
