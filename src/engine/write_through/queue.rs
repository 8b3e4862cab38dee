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
use super::pace::{Pace, TURN};
use crate::mapping::schema::Schema;
use crate::postgres::sql::Locking;

const MAX_ROWS: usize = 2000;
/// After a blind write has met a lock or a constraint, batches lock their rows first for this long.
const CAUTION: Duration = Duration::from_secs(5);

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
    /// Of the batches that skip locked rows.
    pace: Pace,
    cautious_since: Option<Instant>,
    skipping: usize,
    blocking: usize,
}

/// A batch's hold on its rows.
pub struct Claim {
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
        self.state.lock().cautious_since.is_none_or(|since| since.elapsed() > CAUTION)
    }

    pub(super) fn note_blind_failure(&self) {
        self.state.lock().cautious_since = Some(Instant::now());
    }

    /// Lets the next batch start while this one waits for the disk.
    pub(super) fn pass_turn(&self, claim: &Claim) {
        if claim.locking == Locking::Skip && self.state.lock().pace.pass_turn(claim.started) {
            self.changed.notify_one();
        }
    }

    /// Ends a batch. Its unfinished jobs wait again.
    pub(super) fn release(&self, claim: Claim, unfinished: Vec<Job>) {
        self.pass_turn(&claim);
        let mut state = self.state.lock();
        claim.rows.iter().for_each(|row| _ = state.busy.remove(row));
        *state.in_flight(claim.locking) -= 1;
        if claim.locking == Locking::Skip {
            state.pace.end(claim.jobs, Instant::now());
        }
        // Those that got nowhere keep their place at the front.
        for job in unfinished.into_iter().rev() {
            match state.waiting.front().is_some_and(|next| job.deadline < next.deadline) {
                true => state.waiting.push_front(job),
                false => state.waiting.push_back(job),
            }
        }
        self.changed.notify_one();
    }

    /// Calls `run` with each batch whose time has come.
    pub async fn dispatch(&self, pool_size: usize, run: impl Fn(Claim, Vec<Job>)) {
        // Waiting for locks may take a quarter of the pool, and other writes half.
        let limits =
            [(Locking::Wait, pool_size.div_ceil(4)), (Locking::Skip, pool_size.div_ceil(2))];
        let mut expiry_checked = Instant::now();
        let mut timer = pin!(tokio::time::sleep(TURN));
        loop {
            // Lets the clients that are ready to run join this batch.
            tokio::task::yield_now().await;
            let next_look = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                if now - expiry_checked > TURN {
                    expiry_checked = now;
                    state.expire(now);
                }
                for (locking, limit) in limits {
                    while *state.in_flight(locking) < limit
                        && let Some((claim, jobs)) = state.take(locking, now)
                    {
                        run(claim, jobs);
                    }
                }
                let waiting = state.waiting.len();
                (waiting > 0).then(|| state.pace.held_until(waiting, now).unwrap_or(now + TURN))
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
                    &format!("ERR Postgres: timed out, and nothing was written: {cause}"),
                );
                job.unless_done();
            }
        }
    }

    fn take(&mut self, locking: Locking, now: Instant) -> Option<(Claim, Vec<Job>)> {
        let (jobs, rows) = match locking {
            Locking::Skip if self.pace.held_until(self.waiting.len(), now).is_some() => {
                return None;
            }
            Locking::Skip => self.take_free()?,
            Locking::Wait => self.take_conflicting()?,
        };
        self.busy.extend(rows.iter().map(|&row| (row, locking)));
        *self.in_flight(locking) += 1;
        if locking == Locking::Skip {
            self.pace.start(jobs.len(), now);
        }
        Some((Claim { locking, started: now, jobs: jobs.len(), rows }, jobs))
    }

    fn take_free(&mut self) -> Option<(Vec<Job>, Vec<u64>)> {
        let busy = std::mem::take(&mut self.busy);
        let (mut room, mut rows) = (Room::default(), HashSet::default());
        let share = self.pace.share(self.waiting.len());
        let mut reserved = HashSet::default();
        let jobs = self.extract(|job| {
            let holders = || job.rows.iter().filter_map(|row| busy.get(row));
            if job.conflict.is_some() || holders().any(|&holder| holder == Locking::Wait) {
                return false;
            }
            // Otherwise writes to single rows could keep a write to several waiting for ever.
            if holders().next().is_some() || job.rows.iter().any(|row| reserved.contains(row)) {
                reserved.extend(job.rows.iter().copied().filter(|_| job.rows.len() > 1));
                return false;
            }
            let wanted = room.jobs < share || job.rows.iter().all(|row| rows.contains(row));
            let taken = wanted && room.admit(job);
            rows.extend(job.rows.iter().copied().filter(|_| taken));
            taken
        });
        self.busy = busy;
        (!jobs.is_empty()).then(|| (jobs, rows.into_iter().collect()))
    }

    /// A batch that waits for locks takes only jobs that would wait for the same ones.
    fn take_conflicting(&mut self) -> Option<(Vec<Job>, Vec<u64>)> {
        let is_free = |job: &Job| job.claimed_rows().iter().all(|row| !self.busy.contains_key(row));
        let first = self.waiting.iter().position(|job| job.conflict.is_some() && is_free(job))?;
        let first = self.waiting.remove(first)?;
        let contested: HashSet<_> = first.claimed_rows().into_iter().collect();
        let mut room = Room::default();
        room.admit(&first);
        let mut jobs = vec![first];
        if let Some(only) = contested.iter().next().filter(|_| contested.len() == 1) {
            jobs.extend(
                self.extract(|job| job.rows.iter().all(|row| row == only) && room.admit(job)),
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
struct Room {
    schema: Option<Arc<Schema>>,
    jobs: usize,
    rows: usize,
    bytes: usize,
}

impl Room {
    /// The first job always fits.
    fn admit(&mut self, job: &Job) -> bool {
        let (rows, bytes) = (self.rows + job.rows.len(), self.bytes + job.bytes);
        let fits =
            |schema| Arc::ptr_eq(schema, &job.schema) && rows <= MAX_ROWS && bytes <= MAX_BYTES;
        let admitted = self.schema.as_ref().is_none_or(fits);
        if admitted {
            self.schema.get_or_insert_with(|| job.schema.clone());
            (self.jobs, self.rows, self.bytes) = (self.jobs + 1, rows, bytes);
        }
        admitted
    }
}
