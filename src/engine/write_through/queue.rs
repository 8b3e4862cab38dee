//! Decides which waiting writes form the next transaction.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::job::{Job, MAX_BYTES};
use super::timing::{BatchTiming, MAX_TURN};
use crate::failure::Failure;
use crate::mapping::schema::Schema;
use crate::postgres::sql::Locking;

const MAX_ROWS: usize = 2000;
/// After a blind write has met a lock or a constraint, batches lock their rows first for this long.
const BLIND_WRITE_PAUSE: Duration = Duration::from_secs(5);

/// Bounded by the number of clients, each of which waits for its own job.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    /// Rows of the batches in flight. Later writes to them wait here, and so go in one batch.
    busy: HashMap<u64, Locking>,
    /// Applies only to the batches that skip locked rows.
    timing: BatchTiming,
    blind_failed_at: Option<Instant>,
    skipping: usize,
    blocking: usize,
}

/// Keeps other batches of this proxy off the rows of a batch in flight.
pub struct Reservation {
    pub locking: Locking,
    started: Instant,
    jobs: usize,
    rows: Vec<u64>,
}

impl Queue {
    pub(super) fn push(&self, job: Job) {
        self.state.lock().waiting.push_back(job);
        self.changed.notify_one();
    }

    pub(super) fn may_write_blind(&self) -> bool {
        self.state.lock().blind_failed_at.is_none_or(|since| since.elapsed() > BLIND_WRITE_PAUSE)
    }

    pub(super) fn note_blind_failure(&self) {
        self.state.lock().blind_failed_at = Some(Instant::now());
    }

    /// Lets the next batch start while this one waits for the disk.
    pub(super) fn pass_turn(&self, reservation: &Reservation) {
        if reservation.locking == Locking::Skip
            && self.state.lock().timing.pass_turn(reservation.started)
        {
            self.changed.notify_one();
        }
    }

    /// Ends a batch. Its unfinished jobs wait again.
    pub(super) fn release(&self, reservation: Reservation, unfinished: Vec<Job>) {
        self.pass_turn(&reservation);
        let mut state = self.state.lock();
        reservation.rows.iter().for_each(|row| _ = state.busy.remove(row));
        *state.in_flight(reservation.locking) -= 1;
        if reservation.locking == Locking::Skip {
            state.timing.end(reservation.jobs, Instant::now());
        }
        // A job that made no progress has the earliest deadline, and goes back to the front.
        for job in unfinished.into_iter().rev() {
            match state.waiting.front().is_some_and(|next| job.deadline < next.deadline) {
                true => state.waiting.push_front(job),
                false => state.waiting.push_back(job),
            }
        }
        self.changed.notify_one();
    }

    /// Calls `run` with each batch whose time has come.
    pub async fn dispatch(&self, pool_size: usize, run: impl Fn(Reservation, Vec<Job>)) {
        // Waiting for locks may take a quarter of the pool, and other writes half.
        let limits =
            [(Locking::Wait, pool_size.div_ceil(4)), (Locking::Skip, pool_size.div_ceil(2))];
        let mut expiry_checked = Instant::now();
        let mut timer = pin!(tokio::time::sleep(MAX_TURN));
        loop {
            // Lets the clients that are ready to run join this batch.
            tokio::task::yield_now().await;
            let next_look = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if now - expiry_checked > MAX_TURN {
                    expiry_checked = now;
                    state.expire(now);
                }
                for (locking, limit) in limits {
                    while *state.in_flight(locking) < limit
                        && let Some((reservation, jobs)) = state.take(locking, now)
                    {
                        run(reservation, jobs);
                    }
                }
                let waiting = state.waiting.len();
                (waiting > 0)
                    .then(|| state.timing.held_until(waiting, now).unwrap_or(now + MAX_TURN))
            };
            next_look.inspect(|&at| timer.as_mut().reset(at));
            tokio::select! {
                biased;
                () = self.changed.notified() => {}
                () = &mut timer, if next_look.is_some() => {}
            }
        }
    }
}

impl State {
    fn in_flight(&mut self, locking: Locking) -> &mut usize {
        match locking {
            Locking::Skip => &mut self.skipping,
            Locking::Wait => &mut self.blocking,
        }
    }

    fn expire(&mut self, now: Instant) {
        if self.waiting.iter().any(|job| job.deadline <= now) {
            for mut job in self.extract(|job| job.deadline <= now) {
                let conflict = job.conflict.take();
                let cause =
                    conflict.as_ref().map_or("earlier writes are still waiting", |c| &c.cause);
                job.fail(
                    usize::MAX,
                    Failure::new(format!("Postgres: timed out, and nothing was written: {cause}")),
                );
                job.finish_if_done();
            }
        }
    }

    fn take(&mut self, locking: Locking, now: Instant) -> Option<(Reservation, Vec<Job>)> {
        let (jobs, rows) = match locking {
            Locking::Skip if self.timing.held_until(self.waiting.len(), now).is_some() => {
                return None;
            }
            Locking::Skip => self.take_free()?,
            Locking::Wait => self.take_conflicting()?,
        };
        self.busy.extend(rows.iter().map(|&row| (row, locking)));
        *self.in_flight(locking) += 1;
        if locking == Locking::Skip {
            self.timing.start(jobs.len(), now);
        }
        Some((Reservation { locking, started: now, jobs: jobs.len(), rows }, jobs))
    }

    fn take_free(&mut self) -> Option<(Vec<Job>, Vec<u64>)> {
        let busy = std::mem::take(&mut self.busy);
        let (mut size, mut rows) = (BatchSize::default(), HashSet::default());
        let max_jobs = self.timing.max_jobs(self.waiting.len());
        let mut awaited = HashSet::default();
        let jobs = self.extract(|job| {
            let holders = || job.rows.iter().filter_map(|row| busy.get(row));
            if job.conflict.is_some() || holders().any(|&holder| holder == Locking::Wait) {
                return false;
            }
            // A waiting job with several rows keeps later jobs off them, or else it could starve.
            if holders().next().is_some() || job.rows.iter().any(|row| awaited.contains(row)) {
                awaited.extend(job.rows.iter().copied().filter(|_| job.rows.len() > 1));
                return false;
            }
            let wanted = size.jobs < max_jobs || job.rows.iter().all(|row| rows.contains(row));
            let taken = wanted && size.admit(job);
            rows.extend(job.rows.iter().copied().filter(|_| taken));
            taken
        });
        self.busy = busy;
        (!jobs.is_empty()).then(|| (jobs, rows.into_iter().collect()))
    }

    /// A batch that waits for locks takes only jobs that would wait for the same ones.
    fn take_conflicting(&mut self) -> Option<(Vec<Job>, Vec<u64>)> {
        let is_free =
            |job: &Job| job.rows_to_reserve().iter().all(|row| !self.busy.contains_key(row));
        let first = self.waiting.iter().position(|job| job.conflict.is_some() && is_free(job))?;
        let first = self.waiting.remove(first)?;
        let contested: HashSet<_> = first.rows_to_reserve().into_iter().collect();
        let mut size = BatchSize::default();
        size.admit(&first);
        let mut jobs = vec![first];
        if let Some(only) = contested.iter().next().filter(|_| contested.len() == 1) {
            jobs.extend(
                self.extract(|job| job.rows.iter().all(|row| row == only) && size.admit(job)),
            );
        }
        Some((jobs, contested.into_iter().collect()))
    }

    fn extract(&mut self, mut wanted: impl FnMut(&Job) -> bool) -> Vec<Job> {
        let (taken, left): (Vec<_>, Vec<_>) = self.waiting.drain(..).partition(|job| wanted(job));
        self.waiting.extend(left);
        taken
    }
}

/// What a batch has taken so far.
#[derive(Default)]
struct BatchSize {
    schema: Option<Arc<Schema>>,
    jobs: usize,
    rows: usize,
    bytes: usize,
}

impl BatchSize {
    /// The first job always fits.
    fn admit(&mut self, job: &Job) -> bool {
        let (rows, bytes) = (self.rows + job.rows.len(), self.bytes + job.bytes);
        let fits =
            |schema| Arc::ptr_eq(schema, &job.schema) && rows <= MAX_ROWS && bytes <= MAX_BYTES;
        let admitted = self.schema.as_ref().is_none_or(fits);
        if admitted {
            self.schema.get_or_insert_with(|| job.schema.clone());
            self.jobs += 1;
            self.rows = rows;
            self.bytes = bytes;
        }
        admitted
    }
}
