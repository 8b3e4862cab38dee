//! Runs a batch until each job has an answer or is queued again. A batch that fails is halved and
//! retried, so that one bad write, or one locked row, does not fail or stall the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Histogram, counter};

use super::attempt::{AttemptError, LockStrategy, attempt};
use super::job::{Conflict, Job};
use super::plan::Progress;
use super::queue::{Queue, Reservation};
use crate::failure::Failure;
use crate::postgres::ErrorKind;
use crate::postgres::sql::Locking;
use crate::rows::LiveSchema;
use crate::rows::transaction::Transactions;

/// Keeps a conflict that never clears from spinning until its deadline.
const CONFLICT_PAUSE: Duration = Duration::from_millis(2);

/// What every batch works with.
pub struct BatchContext {
    pub queue: Queue,
    pub transactions: Arc<Transactions>,
    pub schema: Arc<LiveSchema>,
    pub latency: Histogram,
}

pub struct Batch<'a> {
    context: &'a BatchContext,
    reservation: &'a Reservation,
    /// The sets of jobs still to try, the next one last.
    subsets: Vec<Vec<Job>>,
    /// Jobs that go back to the queue.
    deferred: Vec<Job>,
}

impl Batch<'_> {
    pub(super) async fn run(context: Arc<BatchContext>, reservation: Reservation, jobs: Vec<Job>) {
        let started = Instant::now();
        let mut batch = Batch {
            context: &context,
            reservation: &reservation,
            subsets: vec![jobs],
            deferred: Vec::new(),
        };
        while let Some(jobs) = batch.subsets.pop() {
            batch.attempt(jobs).await;
        }
        let deferred = batch.deferred;
        context.latency.record(started.elapsed());
        if reservation.locking == Locking::Wait && deferred.iter().any(|job| job.conflict.is_some())
        {
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        context.queue.release(reservation, deferred);
    }

    async fn attempt(&mut self, mut jobs: Vec<Job>) {
        let try_with = |strategy| {
            let BatchContext { queue, transactions, schema, .. } = self.context;
            attempt(transactions, schema, queue, self.reservation, &jobs, strategy)
        };
        let blind =
            self.reservation.locking == Locking::Skip && self.context.queue.may_write_blind();
        let mut outcome =
            try_with(if blind { LockStrategy::Blind } else { LockStrategy::LockFirst }).await;
        if let Err(AttemptError::Blind(_)) = outcome {
            self.context.queue.note_blind_failure();
            outcome = try_with(LockStrategy::LockFirst).await;
        }
        // A command that Postgres rejects fails alone, as one that Redis rejects does in a MULTI.
        if let (Err(AttemptError::Postgres(error)), [job]) = (&outcome, &jobs[..])
            && error.kind == ErrorKind::Rejected
            && job.attempt_size == 1
            && job.current().all(|group| group.is_multi)
        {
            outcome = try_with(LockStrategy::SavepointPerCommand).await;
        }
        let error = match outcome {
            Ok(progress) => {
                for (job, progress) in jobs.into_iter().zip(progress) {
                    self.advance(job, progress);
                }
                return;
            }
            Err(AttemptError::Postgres(error)) if error.kind != ErrorKind::Unavailable => error,
            Err(error) => return self.fail(jobs, error),
        };
        if error.kind == ErrorKind::Conflict && self.reservation.locking == Locking::Wait {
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
            return self.subsets.extend([second_half, jobs]);
        }
        let Some(mut job) = jobs.pop() else { return };
        if job.attempt_size > 1 {
            job.set_attempt_size(job.attempt_size / 2);
            self.subsets.push(vec![job]);
        } else if error.kind == ErrorKind::Conflict {
            job.conflict = Some(Box::new(Conflict { cause: error.to_string(), keys: Vec::new() }));
            self.deferred.push(job);
        } else {
            job.fail(1, self.context.schema.note_failure(error));
            job.conflict = None;
            self.requeue(job, 1, true);
        }
    }

    fn advance(&mut self, mut job: Job, Progress { outcomes, locked }: Progress) {
        let groups = outcomes.len();
        job.answer(outcomes);
        let attempt_size = if locked.is_empty() { groups * 2 } else { 1 };
        let cause = "another transaction has locked the row";
        job.conflict =
            (!locked.is_empty()).then(|| Box::new(Conflict { cause: cause.into(), keys: locked }));
        self.requeue(job, attempt_size, groups > 0);
    }

    fn requeue(&mut self, job: Job, attempt_size: usize, progressed: bool) {
        if let Some(mut job) = job.finish_if_done() {
            job.set_attempt_size(attempt_size);
            // Time spent on earlier groups does not count against the timeout of the rest.
            if progressed {
                job.extend_deadline(self.context.transactions.database.timeout);
            }
            self.deferred.push(job);
        }
    }

    fn fail(&mut self, jobs: Vec<Job>, error: AttemptError) {
        if !matches!(error, AttemptError::Redis(_)) {
            counter!("throughline_errors_total", "backend" => "postgres").increment(1);
        }
        let failure = match error {
            AttemptError::Redis(failure) => failure.and_nothing_written(),
            AttemptError::Postgres(error) | AttemptError::Blind(error) => {
                Failure::from(error).and_nothing_written()
            }
            AttemptError::InDoubt(error) => {
                Failure::outcome_unknown(format!("the write may have committed: {error}"))
            }
        };
        for mut job in jobs {
            job.fail(job.attempt_size, failure.clone());
            let skipped = Failure::new("an earlier write on this connection failed");
            job.fail(usize::MAX, skipped.and_nothing_written());
            job.finish_if_done();
        }
    }
}
