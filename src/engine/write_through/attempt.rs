//! One attempt at a batch: lock the rows, run the commands on them, write, commit.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::job::{Job, MAX_BYTES};
use super::plan::{self, PlannedGroup, Progress};
use super::queue::{Queue, Reservation};
use crate::engine::outcome::{Outcome, Replies};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::row_set::RowSet;
use crate::mapping::row_state::RowStatus;
use crate::mapping::watch::{Mark, Watch};
use crate::postgres::sql::{self, Locking};
use crate::postgres::statement::Statement;
use crate::postgres::{DbError, ErrorKind};
use crate::resp::Protocol;
use crate::rows::LiveSchema;
use crate::rows::round_trip::RoundTrip;
use crate::rows::transaction::{Transaction, TransactionError, Transactions};
use crate::sabotage;

/// A batch that skips locked rows can still meet a lock in an index or a foreign key.
const SKIPPING_LOCK_TIMEOUT: Duration = Duration::from_millis(20);
/// A blind UPDATE cannot skip a locked row, but may wait out another proxy's commit.
const BLIND_LOCK_TIMEOUT: Duration = Duration::from_millis(5);
/// A batch that waits for locks gives up after this long and queues again, so that others can wait too.
const WAITING_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// Triggers and constraints make each command a round trip. Past this many, a batch commits what it
/// has, so that the rest take turns with other clients' writes.
const MAX_ROUND_TRIPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockStrategy {
    /// Writes without locking first, if no command needs to know its row.
    Blind,
    /// Locks and reads the rows, and then writes them.
    LockFirst,
    /// The same with a savepoint for each command, so that one of a MULTI can fail alone.
    SavepointPerCommand,
}

pub enum AttemptError {
    /// Redis failed before the commit, so nothing was committed.
    Redis(Failure),
    /// Nothing was committed.
    Postgres(DbError),
    /// A blind write failed, and nothing was committed. With locks it may work, or fail alone.
    Blind(DbError),
    /// COMMIT was sent, and no verdict came.
    InDoubt(DbError),
}

impl From<DbError> for AttemptError {
    fn from(error: DbError) -> Self {
        Self::Postgres(error)
    }
}

impl From<TransactionError> for AttemptError {
    fn from(error: TransactionError) -> Self {
        match error {
            TransactionError::Redis(failure) => Self::Redis(failure),
            TransactionError::Postgres(error) => Self::Postgres(error),
            TransactionError::InDoubt(error) => Self::InDoubt(error),
        }
    }
}

struct Attempt<'a> {
    transaction: Transaction<'a>,
    transactions: &'a Transactions,
    schema: &'a LiveSchema,
    queue: &'a Queue,
    reservation: &'a Reservation,
    /// The marks of the watched keys, read after their rows were locked.
    marks: HashMap<Bytes, Mark>,
    strategy: LockStrategy,
}

pub async fn attempt(
    transactions: &Transactions,
    schema: &LiveSchema,
    queue: &Queue,
    reservation: &Reservation,
    jobs: &[Job],
    strategy: LockStrategy,
) -> Result<Vec<Progress>, AttemptError> {
    let deadline = jobs.iter().fold(Instant::now(), |latest, job| latest.max(job.deadline));
    let mut row_set = RowSet::new(&jobs[0].schema);
    let plans = plan::plan(&mut row_set, jobs);
    let transaction = transactions.start(row_set, deadline).await?;
    let marks = HashMap::default();
    let mut attempt =
        Attempt { transaction, transactions, schema, queue, reservation, marks, strategy };
    let outcome = attempt.run(jobs, &plans).await;
    let error = match &outcome {
        Err(
            AttemptError::Postgres(error)
            | AttemptError::Blind(error)
            | AttemptError::InDoubt(error),
        ) => Some(error),
        _ => None,
    };
    let ended = attempt.transaction.end(error).await;
    let stores = outcome.is_ok() || !sabotage::holds("store-committed");
    let copies = if stores { ended.row_set.copies() } else { Vec::new() };
    ended.finish(&copies).await;
    outcome
}

impl Attempt<'_> {
    async fn run(
        &mut self,
        jobs: &[Job],
        plans: &[Vec<PlannedGroup<'_>>],
    ) -> Result<Vec<Progress>, AttemptError> {
        let blind = (self.strategy == LockStrategy::Blind)
            .then(|| plan::run_blind(&mut self.transaction.row_set, jobs, plans));
        let progress = match blind.flatten() {
            Some(progress) => match self.open(true).await {
                Err(AttemptError::Postgres(error)) if error.kind != ErrorKind::Unavailable => {
                    return Err(AttemptError::Blind(error));
                }
                opened => opened.map(|()| progress)?,
            },
            None => self.run_under_locks(jobs, plans).await?,
        };
        self.transaction.commit(|| self.queue.pass_turn(self.reservation)).await?;
        for (plan, done) in plans.iter().zip(&progress) {
            for planned in &plan[..done.outcomes.len()] {
                planned.group.count_writes();
            }
        }
        Ok(progress)
    }

    async fn run_under_locks(
        &mut self,
        jobs: &[Job],
        plans: &[Vec<PlannedGroup<'_>>],
    ) -> Result<Vec<Progress>, AttemptError> {
        self.wait_for_contested(&jobs[0]).await?;
        self.open(false).await?;
        self.hold_absent_rows(plans).await?;
        let marked: Vec<_> = plans.iter().flatten().flat_map(|p| p.group.marked_keys()).collect();
        self.marks = self.transactions.marks.read(marked).await.map_err(AttemptError::Redis)?;
        let mut progress = Vec::with_capacity(jobs.len());
        for (job, plan) in jobs.iter().zip(plans) {
            let mut done = Progress::default();
            for planned in plan {
                let is_locked = |(_, index): &(_, usize)| {
                    self.transaction.row_set.states[*index].status == RowStatus::LockedByOther
                };
                let locked = planned.group.keys().zip(planned.indexes()).filter(is_locked);
                done.locked = locked.map(|(key, _)| key.clone()).collect();
                let is_full = self.transaction.round_trips >= MAX_ROUND_TRIPS
                    || self.transaction.row_set.assigned_bytes >= MAX_BYTES;
                if !done.locked.is_empty() || is_full {
                    break;
                }
                done.outcomes.push(self.run_group(planned, job.protocol).await?);
            }
            progress.push(done);
        }
        Ok(progress)
    }

    /// Waits until the rows that the job found locked are free, and releases them at once. Holding
    /// them while locking the job's other rows would break the lock order that prevents deadlocks.
    async fn wait_for_contested(&mut self, job: &Job) -> Result<(), DbError> {
        let Some(conflict) = job.conflict.as_ref().filter(|_| job.rows.len() > 1) else {
            return Ok(());
        };
        let indexes: Vec<_> =
            conflict.keys.iter().map(|key| self.transaction.row_set.index_of(key)).collect();
        let limit = format!("SET LOCAL lock_timeout = {}", WAITING_LOCK_TIMEOUT.as_millis());
        let mut round_trip = self.transaction.begin(&limit);
        round_trip.read(&self.transaction.row_set, indexes.into_iter(), Locking::Wait);
        round_trip.push(Statement::command("ROLLBACK"));
        self.transaction.session.run(&round_trip.statements).await.map(drop)
    }

    /// Begins the transaction, and locks the rows or writes them blind. The intents are needed only
    /// by the commit, so Redis takes them meanwhile.
    async fn open(&mut self, blind: bool) -> Result<(), AttemptError> {
        let lock_timeout = match self.reservation.locking {
            _ if blind => BLIND_LOCK_TIMEOUT,
            Locking::Skip => SKIPPING_LOCK_TIMEOUT,
            Locking::Wait => WAITING_LOCK_TIMEOUT,
        };
        let mut limits = format!("SET LOCAL lock_timeout = {}", lock_timeout.as_millis());
        let time_left = self.transaction.session.deadline - Instant::now();
        if time_left > self.transactions.database.timeout * 5 / 4 {
            limits += &format!("; SET LOCAL statement_timeout = {}", time_left.as_millis());
        }
        let mut round_trip = self.transaction.begin(&limits);
        if !blind {
            round_trip.read(
                &self.transaction.row_set,
                0..self.transaction.row_set.states.len(),
                self.reservation.locking,
            );
        }
        Ok(self.transaction.send_with_intents(round_trip).await?)
    }

    /// A missing row cannot be locked, so this locks out inserts into its table.
    async fn hold_absent_rows(&mut self, plans: &[Vec<PlannedGroup<'_>>]) -> Result<(), DbError> {
        let mut absent: Vec<_> =
            plans.iter().flat_map(|plan| plan::must_stay_absent(plan)).collect();
        absent.retain(|&index| {
            let state = &self.transaction.row_set.states[index];
            state.row.is_none() && state.status == RowStatus::Known && state.lookup.relation.written
        });
        if absent.is_empty() {
            return Ok(());
        }
        let table_of =
            |&index: &usize| self.transaction.row_set.states[index].lookup.relation.table.oid;
        absent.sort_by_key(table_of);
        let mut round_trip = RoundTrip::default();
        for table in absent.chunk_by(|a, b| table_of(a) == table_of(b)) {
            round_trip.push(sql::lock_absence(
                &self.transaction.row_set.states[table[0]].lookup.relation,
                true,
            ));
        }
        for &index in &absent {
            self.transaction.row_set.states[index].status = RowStatus::Unread;
        }
        round_trip.read(&self.transaction.row_set, absent.into_iter(), self.reservation.locking);
        self.transaction.send(&round_trip).await.map(drop)
    }

    async fn run_group(
        &mut self,
        planned: &PlannedGroup<'_>,
        protocol: Protocol,
    ) -> Result<Outcome, DbError> {
        let PlannedGroup { group, watched, commands } = planned;
        self.transaction.make_known(watched).await?;
        let mut watches = group.watched.iter().zip(watched);
        if !watches.all(|((key, watch), &index)| self.is_unchanged(key, watch, index)) {
            return Ok(Outcome::WatchFailed);
        }
        let mut replies = Replies::new();
        for (command, indexes) in group.commands.iter().zip(commands) {
            self.transaction.make_known(indexes).await?;
            let mut reply =
                self.transaction.row_set.run(command, indexes, protocol).map_err(Failure::coded);
            if self.strategy == LockStrategy::SavepointPerCommand
                && let Some(refusal) = self.flush_under_savepoint().await?
            {
                reply = Err(self.schema.note_failure(refusal));
            }
            replies.push(reply);
        }
        Ok(Outcome::Ran(replies))
    }

    fn is_unchanged(&self, key: &Key, watch: &Watch, index: usize) -> bool {
        // Marks are removed only at the commit, so count those that earlier groups will remove as gone.
        let mark = self
            .marks
            .get(&key.name)
            .filter(|_| !self.transaction.row_set.keys_to_unmark.contains(key));
        watch.holds(self.transaction.row_set.version(key, index), mark.copied())
    }

    /// Returns the reason, if Postgres rejected the change and it was undone.
    async fn flush_under_savepoint(&mut self) -> Result<Option<DbError>, DbError> {
        if self.transaction.row_set.changed().is_empty() {
            return Ok(None);
        }
        let mut round_trip = RoundTrip::default();
        round_trip.push(Statement::command("SAVEPOINT command"));
        let refusal = match self.transaction.flush(round_trip).await {
            Err(error) if error.kind == ErrorKind::Rejected => Some(error),
            other => other.map(|()| None)?,
        };
        let end = if refusal.is_some() {
            "ROLLBACK TO command; RELEASE command"
        } else {
            "RELEASE command"
        };
        self.transaction.session.run(&[Statement::command(end)]).await?;
        Ok(refusal)
    }
}
