//! Queues writes: reads the keys' entries, runs the commands on them, and stores the results
//! unless another proxy was quicker. The writes of all clients share those two calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::columns::empty_row;
use super::connection::Connection;
use super::format_choice::FormatChoice;
use super::pending::{Pending, Terms};
use super::queue::{self, ENQUEUE, PROXY_NAME};
use super::sheet::{Line, Sheet, is_blind};
use super::survey::Survey;
use crate::batch::{Batcher, Work};
use crate::config::Config;
use crate::copies::marks::Marks;
use crate::engine::read_through::ReadThrough;
use crate::failure::Failure;
use crate::mapping::map::{Key, Row};
use crate::mapping::ops::Value;
use crate::mapping::unit::{Reach, Unit};
use crate::redis::RedisError;
use crate::resp::{Frame, Protocol};
use crate::sabotage;
use crate::store::encoding::decode_copy;
use crate::store::{MAX_KEYS, new_token};
use crate::trust::Trust;
use crate::trust::links::ShardLinks;

/// Another proxy's turn mostly ends within a few round trips, which is finer than a timer.
const EAGER_ATTEMPTS: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(1);
/// A key that is written without pause never leaves the queue. So when an older proxy turns up, a
/// write waits this long for its key's entry of format 2 to be drained.
const WAIT_FOR_FORMAT_1: Duration = Duration::from_millis(500);

/// The script's verdicts. Any other means that the writes must be tried again.
const QUEUED: i64 = 0;
const FULL: i64 = 2;

/// One client's consecutive writes.
struct Job {
    units: Vec<Unit>,
    protocol: Protocol,
    started: Instant,
    /// The rows of keys that had no entry, each read after its ticket was seen.
    rows: HashMap<Bytes, (Bytes, Result<Option<Row>, Failure>)>,
}

enum Outcome {
    Replies(Vec<u8>),
    /// These keys have no entry, and these tickets. Their rows are read outside the batch, so that a
    /// slow Postgres holds up only those who need it.
    NeedsRows(Vec<(Key, Bytes)>),
    Overtaken,
    Failed(Failure),
}

/// Sees one client's writes into the queue, in as many batches as that takes.
pub struct Enqueuer {
    batches: Batcher<Enqueue>,
    trust: Arc<Trust>,
    rows: Arc<ReadThrough>,
    patience: Duration,
}

struct Enqueue {
    trust: Arc<Trust>,
    survey: Arc<Survey>,
    rows: Arc<ReadThrough>,
    marks: Arc<Marks>,
    max_backlog: usize,
    format: FormatChoice,
}

impl Job {
    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.units.iter().flat_map(Unit::keys)
    }
}

impl Enqueuer {
    pub fn new(
        config: &Config,
        survey: &Arc<Survey>,
        rows: &Arc<ReadThrough>,
        marks: &Arc<Marks>,
    ) -> Self {
        let batches = Batcher::new(Enqueue {
            trust: survey.trust.clone(),
            survey: survey.clone(),
            rows: rows.clone(),
            marks: marks.clone(),
            max_backlog: config.limits.max_backlog,
            format: FormatChoice::default(),
        });
        let patience = config.redis.timeout + config.postgres.timeout;
        Self { batches, trust: survey.trust.clone(), rows: rows.clone(), patience }
    }

    pub async fn enqueue(&self, units: Vec<Unit>, protocol: Protocol) -> Result<Vec<u8>, Failure> {
        let mut job = Job { units, protocol, started: Instant::now(), rows: HashMap::default() };
        self.trust.links_for(job.keys()).map_err(unwritten)?;
        let (weight, started) = (job.keys().count(), job.started);
        for attempt in 0.. {
            let outcome;
            (job, outcome) = (self.batches.submit(job, weight).await)
                .map_err(|_| Failure::outcome_unknown("shutting down"))?;
            match outcome {
                Outcome::Replies(replies) => {
                    let steps = job.units.iter().flat_map(|unit| &unit.steps);
                    let writes = steps.filter(|step| step.reach() == Reach::Row);
                    writes.flat_map(|step| &step.keys).for_each(|key| key.map.stats.writes.add(1));
                    self.trust.outlast_read_leases(Instant::now()).await;
                    return Ok(replies);
                }
                Outcome::Failed(failure) => return Err(failure),
                _ if started.elapsed() > self.patience => break,
                Outcome::NeedsRows(wanted) => self.read_rows(wanted, &mut job).await,
                Outcome::Overtaken if attempt < EAGER_ATTEMPTS => {}
                Outcome::Overtaken => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        Err(unwritten(Failure::new("timed out behind other writes to the same keys")))
    }

    /// Not from the local cache, which under a read lease may be behind the ticket.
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

fn row_of(key: &Key, value: Option<&Value>, expiry: Option<i64>) -> Result<Option<Row>, Failure> {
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

fn unwritten(failure: Failure) -> Failure {
    failure.and_nothing_written()
}

impl Work for Enqueue {
    type Job = Job;
    type Output = (Job, Outcome);

    const MAX_WEIGHT: usize = MAX_KEYS;
    // Two batches at once would only overtake each other.
    const MAX_SLOW: usize = 0;

    async fn run(&self, jobs: Vec<Job>) -> Vec<Self::Output> {
        let outcomes = self.attempt(&jobs).await.unwrap_or_else(|failure| {
            jobs.iter().map(|_| Outcome::Failed(unwritten(failure.clone()))).collect()
        });
        jobs.into_iter().zip(outcomes).collect()
    }
}

impl Enqueue {
    async fn attempt(&self, jobs: &[Job]) -> Result<Vec<Outcome>, Failure> {
        if let Some(hazard) = &self.survey.latest().hazard {
            return Err(Failure::new(hazard));
        }
        let links = self.trust.links()?;
        let mut keys = IndexMap::<_, _, foldhash::fast::RandomState>::default();
        let mut place_of = |key| {
            let key: &Key = key;
            keys.insert_full(&key.name, key).0
        };
        let places: Vec<Vec<_>> =
            jobs.iter().map(|job| job.keys().map(&mut place_of).collect()).collect();
        let connection = self.survey.connection.of(&links);
        let mut sheet = self.read(&links, &connection, keys.into_values().collect()).await?;
        self.reload_other_modes(&mut sheet, jobs).await;
        // A write that comes after these are read takes the ticket or changes the stamp.
        let marked = jobs.iter().flat_map(|job| &job.units).flat_map(Unit::marked_keys).collect();
        let marks = self.marks.read(marked).await?;
        sheet.lines.iter_mut().for_each(|line| line.mark = marks.get(&line.key.name).copied());
        let mut outcomes: Vec<_> = jobs
            .iter()
            .zip(&places)
            .map(|(job, places)| run_job(&mut sheet, job, places))
            .collect();

        let mut ran: Vec<_> = outcomes.iter_mut().zip(&places).collect();
        ran.retain(|(outcome, _)| matches!(outcome, Outcome::Replies(_)));
        let mut used: Vec<_> = ran.iter().flat_map(|(_, places)| places.iter().copied()).collect();
        used.sort_unstable();
        used.dedup();
        if used.is_empty() {
            return Ok(outcomes);
        }
        let verdicts = self.store(&links, &connection, &sheet, &used).await;
        for (outcome, places) in ran {
            let nth = places.first().and_then(|place| used.binary_search(place).ok()).unwrap_or(0);
            *outcome = match verdicts.as_ref().map(|all| all.items().get(nth)?.integer()) {
                Ok(Some(QUEUED)) => continue,
                Ok(Some(FULL)) => Outcome::Failed(unwritten(Failure::new(
                    "the write-behind backlog has reached limits.max_backlog",
                ))),
                Ok(_) => Outcome::Overtaken,
                Err(error @ RedisError::Refused(_)) => {
                    Outcome::Failed(unwritten(error.clone().into()))
                }
                Err(error) => Outcome::Failed(Failure::outcome_unknown(format!(
                    "the write may have been queued: Redis: {error}"
                ))),
            };
        }
        Ok(outcomes)
    }

    /// Trusted copies come with the entries, which spares most writes a separate read.
    async fn read<'a>(
        &self,
        links: &Arc<ShardLinks>,
        connection: &Connection,
        keys: Vec<&'a Key>,
    ) -> Result<Sheet<'a>, Failure> {
        let epoch = self.trust.epoch(Instant::now()).filter(|e| Arc::ptr_eq(&e.links, links));
        let shape = |Key { map, .. }: &Key| match &epoch {
            Some(epoch) if epoch.trusts(map) && map.expires_at.is_none() => {
                if map.is_hash() {
                    b'h'
                } else {
                    b's'
                }
            }
            _ => b'-',
        };
        let shapes: Vec<_> = keys.iter().copied().map(shape).collect();
        let wanted = (epoch.as_ref().map_or("", |epoch| &epoch.id), &shapes[..]);
        let seen_clock = connection.seen_clock();
        // The two share a round trip.
        let (peeked, format) = tokio::try_join!(
            queue::peek(links, keys.iter().map(|key| &key.name), wanted, &seen_clock),
            self.format.choose(links.home(), connection),
        )?;
        connection.note_checked_clock(peeked.clock);
        let terms = Terms { format, clock: peeked.clock, fence: peeked.fence };
        let mut sheet = Sheet::new(keys.into_iter(), &peeked.found, peeked.now_ms, terms);
        for (line, copy) in sheet.lines.iter_mut().zip(&peeked.copies) {
            // Redis gives a hash with no copy as an empty one.
            if *copy != Frame::Array(Vec::new())
                && let Some(value) = decode_copy(line.key, copy)
                && let Ok(row) = row_of(line.key, Some(&value), None)
            {
                line.state = Some(Ok(Pending::of(row)));
            }
        }
        Ok(sheet)
    }

    /// A MULTI may read keys of other modes. Tickets say nothing of writes to those, so a row that
    /// was read before the `peek` could be older than the entries. Read now, it is from a time when
    /// they stood as they do, or else `store` fails.
    ///
    /// This holds up the batch, so it is done only for a key with no copy that Postgres has just
    /// answered for.
    async fn reload_other_modes(&self, sheet: &mut Sheet<'_>, jobs: &[Job]) {
        let mut lines: Vec<_> =
            sheet.lines.iter_mut().filter(|line| !line.key.map.queues_writes()).collect();
        let was_read =
            |job: &Job, key: &Key| job.rows.get(&key.name).is_some_and(|row| row.1.is_ok());
        let is_doubtful = |line: &&mut Line| {
            line.state.is_none() && jobs.iter().any(|job| was_read(job, line.key))
        };
        if !lines.iter().any(is_doubtful) || !sabotage::holds("behind-reload") {
            return;
        }
        let keys = lines.iter().map(|line| line.key.clone()).collect();
        let loaded = self.rows.load_committed(keys).await;
        for (nth, line) in lines.iter_mut().enumerate() {
            let loaded = loaded.as_ref().map(|rows| &rows[nth]).map_err(Failure::clone);
            let row = loaded.and_then(|row| row_of(line.key, row.value.as_ref(), row.row_expiry));
            line.state = Some(row.map(Pending::of).map_err(|failure| unwritten(failure).line()));
        }
    }

    async fn store(
        &self,
        links: &ShardLinks,
        connection: &Connection,
        sheet: &Sheet<'_>,
        places: &[usize],
    ) -> Result<Frame, RedisError> {
        let (mut call, stamp) = (queue::call(&links.home().names, &ENQUEUE), new_token());
        call.arg(&*PROXY_NAME).number(self.max_backlog);
        // Each new part's id, and the position of its key in the call.
        let mut issued = Vec::new();
        for (nth, &place) in places.iter().enumerate() {
            let line = &sheet.lines[place];
            let new_id = || {
                let id = connection.numbering.lock().take();
                issued.push((id.clone(), nth));
                id
            };
            call.key(&line.key.name).number(sheet.group_of(place)).arg(&line.seen);
            match line.pending().filter(|_| line.written) {
                Some(pending) => call.arg(pending.encode(&line.key.map, stamp.as_bytes(), new_id)),
                None => call.arg(if line.evicted { "-" } else { "" }),
            };
        }
        let verdicts = links.home().run(&call).await?;
        for (id, nth) in issued {
            if verdicts.items().get(nth).and_then(Frame::integer).is_some_and(|v| v != QUEUED) {
                connection.numbering.lock().give_back(&id);
            }
        }
        Ok(verdicts)
    }
}

/// `places` has the line of each of the job's keys.
fn run_job(sheet: &mut Sheet, job: &Job, places: &[usize]) -> Outcome {
    if places.iter().any(|&place| sheet.shuts_out_older_proxy(place))
        && job.started.elapsed() < WAIT_FOR_FORMAT_1
    {
        return Outcome::Overtaken;
    }
    let mut wanted = IndexMap::new();
    for (unit, places) in by_unit(job, places) {
        let needs_rows = !unit.watched.is_empty() || !unit.steps.iter().all(is_blind);
        for &place in places.iter().filter(|_| needs_rows) {
            let line = &mut sheet.lines[place];
            match job.rows.get(&line.key.name) {
                _ if line.state.is_some() => {}
                Some((ticket, Ok(row))) if *ticket == line.seen => {
                    line.state = Some(Ok(Pending::of(row.clone())));
                }
                Some((_, Err(failure))) => {
                    line.state = Some(Err(unwritten(failure.clone()).line()))
                }
                _ => _ = wanted.insert(place, (line.key.clone(), line.seen.clone())),
            }
        }
    }
    if !wanted.is_empty() {
        return Outcome::NeedsRows(wanted.into_values().collect());
    }
    let mut replies = Vec::new();
    sheet.tie(places);
    by_unit(job, places)
        .for_each(|(unit, places)| sheet.run(unit, places, &mut replies, job.protocol));
    Outcome::Replies(replies)
}

fn by_unit<'a>(
    job: &'a Job,
    mut places: &'a [usize],
) -> impl Iterator<Item = (&'a Unit, &'a [usize])> {
    job.units
        .iter()
        .map(move |unit| (unit, places.split_off(..unit.keys().count()).unwrap_or_default()))
}
