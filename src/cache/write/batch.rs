//! Sees a batch through. One bad write, or one locked row, must not fail or stall the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::counter;

use super::job::{Conflict, Job};
use super::plan::Progress;
use super::queue::Claim;
use super::transaction::{Manner, Setback, Transaction};
use crate::cache::Cache;
use crate::postgres::ErrorKind;
use crate::postgres::sql::Locking;

/// Keeps a conflict that never clears from spinning until its deadline.
const CONFLICT_PAUSE: Duration = Duration::from_millis(2);

pub struct Batch<'a> {
    cache: &'a Arc<Cache>,
    claim: &'a Claim,
    /// Groups of jobs still to try, the next one last.
    groups: Vec<Vec<Job>>,
    /// Jobs that go back to the queue.
    deferred: Vec<Job>,
}

impl Batch<'_> {
    pub(super) async fn run(cache: Arc<Cache>, claim: Claim, jobs: Vec<Job>) {
        let started = Instant::now();
        let mut batch =
            Batch { cache: &cache, claim: &claim, groups: vec![jobs], deferred: Vec::new() };
        while let Some(jobs) = batch.groups.pop() {
            batch.attempt(jobs).await;
        }
        let deferred = batch.deferred;
        cache.write_latency.record(started.elapsed());
        if claim.locking == Locking::Wait && deferred.iter().any(|job| job.conflict.is_some()) {
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        cache.writes.release(claim, deferred);
    }

    async fn attempt(&mut self, mut jobs: Vec<Job>) {
        let attempt = |manner| Transaction::attempt(self.cache, self.claim, &jobs, manner);
        let blind = self.claim.locking == Locking::Skip && self.cache.writes.may_write_blind();
        let mut outcome = attempt(if blind { Manner::Blind } else { Manner::Usual }).await;
        if let Err(Setback::Blind(_)) = outcome {
            self.cache.writes.note_blind_failure();
            outcome = attempt(Manner::Usual).await;
        }
        // A command that Postgres rejects fails alone, as one that Redis rejects does in a MULTI.
        if let (Err(Setback::Postgres(error)), [job]) = (&outcome, &jobs[..])
            && error.kind == ErrorKind::Rejected
            && job.window == 1
            && job.current().all(|unit| unit.is_multi)
        {
            outcome = attempt(Manner::Careful).await;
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
            job.fail(1, &self.cache.failure(error).0);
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
                job.allow(self.cache.database.timeout);
            }
            self.deferred.push(job);
        }
    }

    fn fail(&mut self, jobs: Vec<Job>, setback: Setback) {
        if !matches!(setback, Setback::Redis(_)) {
            counter!("throughline_errors_total", "backend" => "postgres").increment(1);
        }
        let error = match setback {
            Setback::Redis(failure) => format!("{}; nothing was written", failure.0),
            Setback::Postgres(error) | Setback::Blind(error) => {
                format!("ERR Postgres: {error}; nothing was written")
            }
            Setback::Unknown(error) => {
                format!("ERR outcome unknown: the write may have committed: {error}")
            }
        };
        for mut job in jobs {
            job.fail(job.window, &error);
            job.fail(
                usize::MAX,
                "ERR an earlier write on this connection failed; nothing was written",
            );
            job.unless_done();
        }
    }
}
