//! Decides which waiting writes form the next transaction.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::Job;
use super::batch::Batch;
use crate::cache::Cache;
use crate::postgres::sql::Locking;

const MAX_ROWS: usize = 2000;
const MAX_BYTES: usize = 4 * 1024 * 1024;
/// A batch that takes longer than this no longer holds up the next.
const TURN: Duration = Duration::from_millis(3);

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
    busy: HashSet<u64>,
    /// When the batch that has the turn started.
    turn: Option<Instant>,
    skipping: usize,
    blocking: usize,
}

/// A batch's hold on its rows.
pub(super) struct Claim {
    pub locking: Locking,
    started: Instant,
    rows: Vec<u64>,
}

impl Queue {
    pub(super) fn push(&self, job: Job) {
        self.state.lock().waiting.push_back(job);
        self.changed.notify_one();
    }

    /// Lets the next batch start while this one waits for the disk.
    pub(super) fn pass_turn(&self, claim: &Claim) {
        if self.state.lock().turn.take_if(|started| *started == claim.started).is_some() {
            self.changed.notify_one();
        }
    }

    /// Ends a batch. Its unfinished jobs wait again.
    pub(super) fn release(&self, claim: Claim, unfinished: Vec<Job>) {
        self.pass_turn(&claim);
        let mut state = self.state.lock();
        claim.rows.iter().for_each(|row| _ = state.busy.remove(row));
        *state.in_flight(claim.locking) -= 1;
        state.waiting.extend(unfinished);
        self.changed.notify_one();
    }

    pub async fn dispatch(cache: Arc<Cache>) {
        let queue = &cache.writes;
        let pool_size = cache.config().postgres.pool_size;
        // Waiting for locks may take a quarter of the pool, and other writes half.
        let limits =
            [(Locking::Wait, pool_size.div_ceil(4)), (Locking::Skip, pool_size.div_ceil(2))];
        let mut expiry_checked = Instant::now();
        loop {
            // Lets the clients that are ready to run join this batch.
            tokio::task::yield_now().await;
            let idle = {
                let (mut state, now) = (queue.state.lock(), Instant::now());
                if now - expiry_checked > TURN {
                    expiry_checked = now;
                    state.expire(now);
                }
                for (locking, limit) in limits {
                    while *state.in_flight(locking) < limit
                        && let Some((claim, jobs)) = state.take(locking, now)
                    {
                        tokio::spawn(Batch::run(cache.clone(), claim, jobs));
                    }
                }
                state.waiting.is_empty()
            };
            match idle {
                true => queue.changed.notified().await,
                false => _ = tokio::time::timeout(TURN, queue.changed.notified()).await,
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
                let cause = job.conflict.as_deref().unwrap_or("earlier writes are still waiting");
                job.fail_rest(&format!(
                    "ERR Postgres: timed out, and nothing was written: {cause}"
                ));
                let _ = job.done.send(job.replies);
            }
        }
    }

    fn take(&mut self, locking: Locking, now: Instant) -> Option<(Claim, Vec<Job>)> {
        let blocking = locking == Locking::Wait;
        if !blocking && self.turn.is_some_and(|started| now - started < TURN) {
            return None;
        }
        let busy = &self.busy;
        let is_free = |job: &Job| !job.rows.iter().any(|row| busy.contains(row));
        let first =
            self.waiting.iter().find(|job| job.conflict.is_some() == blocking && is_free(job))?;
        let schema = first.schema.clone();
        // A batch that waits for locks takes only jobs that would wait for the same ones.
        let locked: HashSet<_> = first.rows.iter().copied().filter(|_| blocking).collect();
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let busy = std::mem::take(&mut self.busy);
        let jobs = self.extract(|job| {
            let fits = rows.is_empty()
                || rows.len() + job.rows.len() <= MAX_ROWS && bytes + job.bytes <= MAX_BYTES;
            let belongs = match blocking {
                true => job.rows.iter().all(|row| locked.contains(row)),
                false => job.conflict.is_none() && !job.rows.iter().any(|row| busy.contains(row)),
            };
            let taken = fits && belongs && Arc::ptr_eq(&job.schema, &schema);
            if taken {
                rows.extend(&job.rows);
                bytes += job.bytes;
            }
            taken
        });
        self.busy = busy;
        self.busy.extend(&rows);
        *self.in_flight(locking) += 1;
        if !blocking {
            self.turn = Some(now);
        }
        Some((Claim { locking, started: now, rows }, jobs))
    }

    fn extract(&mut self, mut wanted: impl FnMut(&Job) -> bool) -> Vec<Job> {
        let (taken, left): (Vec<_>, Vec<_>) = self.waiting.drain(..).partition(|job| wanted(job));
        self.waiting.extend(left);
        taken
    }
}
