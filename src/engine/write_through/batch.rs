//! Sees a batch through. One bad write, or one locked row, must not fail or stall the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Histogram, counter};

use super::attempt::{Manner, Setback, attempt};
use super::job::{Conflict, Job};
use super::plan::Progress;
use super::queue::{Claim, Queue};
use crate::failure::Failure;
use crate::postgres::ErrorKind;
use crate::postgres::sql::Locking;
use crate::rows::LiveSchema;
use crate::rows::transaction::Transactions;

/// Keeps a conflict that never clears from spinning until its deadline.
const CONFLICT_PAUSE: Duration = Duration::from_millis(2);

/// What every batch works with.
pub struct Writing {
    pub queue: Queue,
    pub transactions: Arc<Transactions>,
    pub schema: Arc<LiveSchema>,
    pub latency: Histogram,
}

pub struct Batch<'a> {
    writing: &'a Writing,
    claim: &'a Claim,
    /// Groups of jobs still to try, the next one last.
    groups: Vec<Vec<Job>>,
    /// Jobs that go back to the queue.
    deferred: Vec<Job>,
}

impl Batch<'_> {
    pub(super) async fn run(writing: Arc<Writing>, claim: Claim, jobs: Vec<Job>) {
        let started = Instant::now();
        let mut batch =
            Batch { writing: &writing, claim: &claim, groups: vec![jobs], deferred: Vec::new() };
        while let Some(jobs) = batch.groups.pop() {
            batch.attempt(jobs).await;
        }
        let deferred = batch.deferred;
        writing.latency.record(started.elapsed());
        if claim.locking == Locking::Wait && deferred.iter().any(|job| job.conflict.is_some()) {
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        writing.queue.release(claim, deferred);
    }

    async fn attempt(&mut self, mut jobs: Vec<Job>) {
        let try_with = |manner| {
            let Writing { queue, transactions, schema, .. } = self.writing;
            attempt(transactions, schema, (queue, self.claim), &jobs, manner)
        };
        let blind = self.claim.locking == Locking::Skip && self.writing.queue.may_write_blind();
        let mut outcome = try_with(if blind { Manner::Blind } else { Manner::Usual }).await;
        if let Err(Setback::Blind(_)) = outcome {
            self.writing.queue.note_blind_failure();
            outcome = try_with(Manner::Usual).await;
        }
        // A command that Postgres rejects fails alone, as one that Redis rejects does in a MULTI.
        if let (Err(Setback::Postgres(error)), [job]) = (&outcome, &jobs[..])
            && error.kind == ErrorKind::Rejected
            && job.window == 1
            && job.current().all(|unit| unit.is_multi)
        {
            outcome = try_with(Manner::Careful).await;
        }
        let error = match outcome {
            Ok(progress) => {
                return jobs.into_iter().zip(progress).for_each(|(job, p)| self.advance(job, p));
            }
            Err(Setback::Postgres(error)) if error.kind != ErrorKind::Unavailable => error,
            Err(setback) => return self.fail(jobs, setback),
        };
        if error.kind == ErrorKind::Conflict && self.claim.locking == Locking::Wait {
            for mut job in jobs {
                // Of several locked rows, some may be free by now, and only a new look tells which.
                let keys = job.conflict.take().map(|conflict| conflict.keys).unwrap_or_default();
                let cause = error.to_string();
                job.conflict = (keys.len() <= 1).then(|| Box::new(Conflict { cause, keys }));
                self.deferred.push(job);
            }
            return;
        }
        if jobs.len() > 1 {
            let second_half = jobs.split_off(jobs.len() / 2);
            return self.groups.extend([second_half, jobs]);
        }
        let Some(mut job) = jobs.pop() else { return };
        if job.window > 1 {
            job.set_window(job.window / 2);
            self.groups.push(vec![job]);
        } else if error.kind == ErrorKind::Conflict {
            job.conflict = Some(Box::new(Conflict { cause: error.to_string(), keys: Vec::new() }));
            self.deferred.push(job);
        } else {
            job.fail(1, &self.writing.schema.note_failure(error).line());
            job.conflict = None;
            self.requeue(job, 1, true);
        }
    }

    fn advance(&mut self, mut job: Job, Progress { units, replies, locked }: Progress) {
        job.answer(units, replies);
        let window = if locked.is_empty() { units * 2 } else { 1 };
        let cause = "another transaction has locked the row";
        job.conflict =
            (!locked.is_empty()).then(|| Box::new(Conflict { cause: cause.into(), keys: locked }));
        self.requeue(job, window, units > 0);
    }

    fn requeue(&mut self, job: Job, window: usize, progressed: bool) {
        if let Some(mut job) = job.unless_done() {
            job.set_window(window);
            // The units that are left have waited for those before them, not for Postgres.
            if progressed {
                job.allow(self.writing.transactions.database.timeout);
            }
            self.deferred.push(job);
        }
    }

    fn fail(&mut self, jobs: Vec<Job>, setback: Setback) {
        if !matches!(setback, Setback::Redis(_)) {
            counter!("throughline_errors_total", "backend" => "postgres").increment(1);
        }
        let failure = match setback {
            Setback::Redis(failure) => failure.and_nothing_written(),
            Setback::Postgres(error) | Setback::Blind(error) => {
                Failure::from(error).and_nothing_written()
            }
            Setback::Unknown(error) => {
                Failure::outcome_unknown(format!("the write may have committed: {error}"))
            }
        };
        for mut job in jobs {
            job.fail(job.window, &failure.line());
            job.fail(
                usize::MAX,
                "ERR an earlier write on this connection failed; nothing was written",
            );
            job.unless_done();
        }
    }
}
