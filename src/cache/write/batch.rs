//! Sees a batch through. One bad write, or one locked row, must not fail or stall the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::counter;

use super::Job;
use super::queue::Claim;
use super::transaction::{Progress, Setback, Transaction};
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
        if claim.locking == Locking::Wait && !deferred.is_empty() {
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        cache.writes.release(claim, deferred);
    }

    async fn attempt(&mut self, mut jobs: Vec<Job>) {
        let mut outcome = Transaction::attempt(self.cache, self.claim, &jobs, false).await;
        // A command that Postgres rejects fails alone, as one that Redis rejects does in a MULTI.
        if let (Err(Setback::Postgres(error)), [job]) = (&outcome, &jobs[..])
            && error.kind == ErrorKind::Rejected
            && job.window == 1
            && job.current().all(|unit| unit.is_multi)
        {
            outcome = Transaction::attempt(self.cache, self.claim, &jobs, true).await;
        }
        let error = match outcome {
            Ok(progress) => {
                return jobs.into_iter().zip(progress).for_each(|(job, p)| self.advance(job, p));
            }
            Err(Setback::Postgres(error)) if error.kind != ErrorKind::Unavailable => error,
            Err(setback) => return self.fail(jobs, setback),
        };
        if error.kind == ErrorKind::Conflict && self.claim.locking == Locking::Wait {
            jobs.iter_mut().for_each(|job| job.conflict = Some(error.to_string()));
            return self.deferred.append(&mut jobs);
        }
        if jobs.len() > 1 {
            let second_half = jobs.split_off(jobs.len() / 2);
            return self.groups.extend([second_half, jobs]);
        }
        let Some(mut job) = jobs.pop() else { return };
        if error.kind == ErrorKind::Conflict {
            job.conflict = Some(error.to_string());
            return self.deferred.push(job);
        }
        match job.window.min(job.units.len()) {
            1 => job.fail_next(&self.cache.failure(error).0),
            window => job.window = window / 2,
        }
        self.proceed(job);
    }

    fn advance(&mut self, mut job: Job, Progress { units, replies }: Progress) {
        let blocked = units < job.window.min(job.units.len());
        job.units.drain(..units);
        job.replies.extend(replies);
        job.window = job.window.saturating_mul(2);
        if blocked {
            job.conflict = Some("another transaction has locked the row".into());
            return self.deferred.push(job);
        }
        self.proceed(job);
    }

    fn proceed(&mut self, mut job: Job) {
        if job.units.is_empty() {
            let _ = job.done.send(job.replies);
        } else {
            // The units that are left have waited for those before them, not for Postgres.
            job.deadline =
                job.deadline.max(tokio::time::Instant::now() + self.cache.database.timeout / 2);
            self.groups.push(vec![job]);
        }
    }

    fn fail(&mut self, jobs: Vec<Job>, setback: Setback) {
        if !matches!(setback, Setback::Redis(_)) {
            counter!("throughline_errors_total", "backend" => "postgres").increment(1);
        }
        let error = match setback {
            Setback::Redis(failure) => format!("{}; nothing was written", failure.0),
            Setback::Postgres(error) => format!("ERR Postgres: {error}; nothing was written"),
            Setback::Unknown(error) => {
                format!("ERR outcome unknown: the write may have committed: {error}")
            }
        };
        for mut job in jobs {
            (0..job.window.min(job.units.len())).for_each(|_| job.fail_next(&error));
            job.fail_rest("ERR an earlier write on this connection failed; nothing was written");
            self.proceed(job);
        }
    }
}
