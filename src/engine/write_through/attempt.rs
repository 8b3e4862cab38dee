//! One attempt at a batch: lock the rows, run the commands on them, write, commit.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::job::{Job, MAX_BYTES};
use super::plan::{self, Planned, Progress};
use super::queue::{Claim, Queue};
use crate::failure::Failure;
use crate::mapping::draft::Draft;
use crate::mapping::map::Key;
use crate::mapping::slot::Knowledge;
use crate::mapping::unit::{Mark, Reach, Watch};
use crate::postgres::sql::{self, Locking};
use crate::postgres::statement::Statement;
use crate::postgres::{DbError, ErrorKind};
use crate::resp::{Protocol, Writer};
use crate::rows::LiveSchema;
use crate::rows::round::Round;
use crate::rows::transaction::{Transaction, TransactionError, Transactions};
use crate::sabotage;

/// A batch that skips locked rows can still meet a lock in an index or a foreign key.
const SKIPPING_LOCK_TIMEOUT: Duration = Duration::from_millis(20);
/// A blind UPDATE cannot skip a locked row, but may wait out another proxy's commit.
const BLIND_LOCK_TIMEOUT: Duration = Duration::from_millis(5);
/// A batch that waits for locks does so in spells, so that each such batch gets its turn.
const WAITING_LOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// Triggers and constraints make each command a round trip. Past this many, a batch commits what it
/// has, so that the rest take turns with other clients' writes.
const MAX_ROUND_TRIPS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// Writes without locking first, if no command needs to know its row.
    Blind,
    Usual,
    /// Each command has a savepoint of its own.
    Careful,
}

pub enum Setback {
    /// Redis failed before the commit, so nothing was committed.
    Redis(Failure),
    /// Nothing was committed.
    Postgres(DbError),
    /// A blind write failed, and nothing was committed. With locks it may work, or fail alone.
    Blind(DbError),
    /// COMMIT was sent, and no verdict came.
    Unknown(DbError),
}

impl From<DbError> for Setback {
    fn from(error: DbError) -> Self {
        Self::Postgres(error)
    }
}

impl From<TransactionError> for Setback {
    fn from(error: TransactionError) -> Self {
        match error {
            TransactionError::Redis(failure) => Self::Redis(failure),
            TransactionError::Postgres(error) => Self::Postgres(error),
            TransactionError::InDoubt(error) => Self::Unknown(error),
        }
    }
}

struct Attempt<'a> {
    transaction: Transaction<'a>,
    transactions: &'a Transactions,
    schema: &'a LiveSchema,
    queue: &'a Queue,
    claim: &'a Claim,
    /// Those of the watched keys, as read once their rows were held.
    marks: HashMap<Bytes, Mark>,
    manner: Manner,
}

pub async fn attempt(
    transactions: &Transactions,
    schema: &LiveSchema,
    (queue, claim): (&Queue, &Claim),
    jobs: &[Job],
    manner: Manner,
) -> Result<Vec<Progress>, Setback> {
    let deadline = jobs.iter().fold(Instant::now(), |latest, job| latest.max(job.deadline));
    let mut draft = Draft::new(&jobs[0].schema);
    let plans = plan::plan(&mut draft, jobs);
    let transaction = transactions.start(draft, deadline).await?;
    let marks = HashMap::default();
    let mut attempt = Attempt { transaction, transactions, schema, queue, claim, marks, manner };
    let outcome = attempt.run(jobs, &plans).await;
    let error = match &outcome {
        Err(Setback::Postgres(error) | Setback::Blind(error) | Setback::Unknown(error)) => {
            Some(error)
        }
        _ => None,
    };
    let ended = attempt.transaction.end(error).await;
    let stores = outcome.is_ok() || !sabotage::holds("store-committed");
    let copies = if stores { ended.draft.copies() } else { Vec::new() };
    ended.finish(&copies).await;
    outcome
}

impl Attempt<'_> {
    async fn run(
        &mut self,
        jobs: &[Job],
        plans: &[Vec<Planned<'_>>],
    ) -> Result<Vec<Progress>, Setback> {
        let blind = (self.manner == Manner::Blind)
            .then(|| plan::run_blind(&mut self.transaction.draft, jobs, plans));
        let progress = match blind.flatten() {
            Some(progress) => match self.open(true).await {
                Err(Setback::Postgres(error)) if error.kind != ErrorKind::Unavailable => {
                    return Err(Setback::Blind(error));
                }
                opened => opened.map(|()| progress)?,
            },
            None => self.run_under_locks(jobs, plans).await?,
        };
        self.transaction.commit(|| self.queue.pass_turn(self.claim)).await?;
        let committed = plans.iter().zip(&progress).flat_map(|(plan, done)| &plan[..done.units]);
        let writes =
            committed.flat_map(|p| &p.unit.steps).filter(|step| step.reach() == Reach::Row);
        writes.flat_map(|step| &step.keys).for_each(|key| key.map.stats.writes.add(1));
        Ok(progress)
    }

    async fn run_under_locks(
        &mut self,
        jobs: &[Job],
        plans: &[Vec<Planned<'_>>],
    ) -> Result<Vec<Progress>, Setback> {
        self.wait_for_contested(&jobs[0]).await?;
        self.open(false).await?;
        self.hold_absent_rows(plans).await?;
        let marked: Vec<_> = plans.iter().flatten().flat_map(|p| p.unit.marked_keys()).collect();
        self.marks = self.transactions.marks.read(marked).await.map_err(Setback::Redis)?;
        let mut progress = Vec::with_capacity(jobs.len());
        for (job, plan) in jobs.iter().zip(plans) {
            let mut done = Progress::default();
            for planned in plan {
                let is_locked = |(_, slot): &(_, usize)| {
                    self.transaction.draft.slots[*slot].knowledge == Knowledge::Locked
                };
                let locked = planned.unit.keys().zip(planned.slots()).filter(is_locked);
                done.locked = locked.map(|(key, _)| key.clone()).collect();
                let is_full = self.transaction.round_trips >= MAX_ROUND_TRIPS
                    || self.transaction.draft.assigned_bytes >= MAX_BYTES;
                if !done.locked.is_empty() || is_full {
                    break;
                }
                self.run_unit(planned, &mut done.replies, job.protocol).await?;
                done.units += 1;
            }
            progress.push(done);
        }
        Ok(progress)
    }

    /// Waits for the rows that were locked without holding the job's others, and lets them go again:
    /// rows are always locked in one order.
    async fn wait_for_contested(&mut self, job: &Job) -> Result<(), DbError> {
        let Some(conflict) = job.conflict.as_ref().filter(|_| job.rows.len() > 1) else {
            return Ok(());
        };
        let slots: Vec<_> =
            conflict.keys.iter().map(|key| self.transaction.draft.slot_of(key)).collect();
        let limit = format!("SET LOCAL lock_timeout = {}", WAITING_LOCK_TIMEOUT.as_millis());
        let mut round = self.transaction.first_round(&limit);
        round.read(&self.transaction.draft, slots.into_iter(), Locking::Wait);
        round.push(Statement::command("ROLLBACK"));
        self.transaction.session.run(&round.statements).await.map(drop)
    }

    /// `begin` need only precede the commit, so it shares a round trip with the locks.
    async fn open(&mut self, blind: bool) -> Result<(), Setback> {
        let lock_timeout = match self.claim.locking {
            _ if blind => BLIND_LOCK_TIMEOUT,
            Locking::Skip => SKIPPING_LOCK_TIMEOUT,
            Locking::Wait => WAITING_LOCK_TIMEOUT,
        };
        let mut limits = format!("SET LOCAL lock_timeout = {}", lock_timeout.as_millis());
        let time_left = self.transaction.session.deadline - Instant::now();
        if time_left > self.transactions.database.timeout * 5 / 4 {
            limits += &format!("; SET LOCAL statement_timeout = {}", time_left.as_millis());
        }
        let mut round = self.transaction.first_round(&limits);
        if !blind {
            round.read(
                &self.transaction.draft,
                0..self.transaction.draft.slots.len(),
                self.claim.locking,
            );
        }
        Ok(self.transaction.send_with_intents(round).await?)
    }

    /// A missing row cannot be locked, so this locks out inserts into its table.
    async fn hold_absent_rows(&mut self, plans: &[Vec<Planned<'_>>]) -> Result<(), DbError> {
        let mut absent: Vec<_> =
            plans.iter().flat_map(|plan| plan::must_stay_absent(plan)).collect();
        absent.retain(|&slot| {
            let slot = &self.transaction.draft.slots[slot];
            slot.row.is_none() && slot.knowledge == Knowledge::Exact && slot.lookup.relation.written
        });
        if absent.is_empty() {
            return Ok(());
        }
        let table_of = |&slot: &usize| self.transaction.draft.slots[slot].lookup.relation.table.oid;
        absent.sort_by_key(table_of);
        let mut round = Round::default();
        for table in absent.chunk_by(|a, b| table_of(a) == table_of(b)) {
            round.push(sql::lock_absence(
                &self.transaction.draft.slots[table[0]].lookup.relation,
                true,
            ));
        }
        absent
            .iter()
            .for_each(|&slot| self.transaction.draft.slots[slot].knowledge = Knowledge::Unread);
        round.read(&self.transaction.draft, absent.into_iter(), self.claim.locking);
        self.transaction.send(&round).await.map(drop)
    }

    async fn run_unit(
        &mut self,
        planned: &Planned<'_>,
        out: &mut Vec<u8>,
        protocol: Protocol,
    ) -> Result<(), DbError> {
        let Planned { unit, watched, steps } = planned;
        self.settle(watched).await?;
        let mut watches = unit.watched.iter().zip(watched);
        if !watches.all(|((key, watch), &slot)| self.is_unchanged(key, watch, slot)) {
            Writer::new(out, protocol).nil_array();
            return Ok(());
        }
        unit.open_reply(&mut Writer::new(out, protocol));
        for (step, slots) in unit.steps.iter().zip(steps) {
            self.settle(slots).await?;
            let start = out.len();
            self.transaction.draft.run(step, slots, out, protocol);
            if self.manner == Manner::Careful
                && let Some(refusal) = self.flush_under_savepoint().await?
            {
                out.truncate(start);
                Writer::new(out, protocol).error(&self.schema.note_failure(refusal).line());
            }
        }
        Ok(())
    }

    fn is_unchanged(&self, key: &Key, watch: &Watch, slot: usize) -> bool {
        // This batch removes marks only as it commits.
        let mark =
            self.marks.get(&key.name).filter(|_| !self.transaction.draft.traceless.contains(key));
        watch.holds(self.transaction.draft.version(key, slot), mark.copied())
    }

    /// Makes the slots exact, which mostly they are already.
    async fn settle(&mut self, slots: &[usize]) -> Result<(), DbError> {
        if !slots.is_empty() && self.transaction.draft.must_flush_for(slots) {
            self.transaction.flush(Round::default()).await?;
        }
        if slots
            .iter()
            .any(|&slot| self.transaction.draft.slots[slot].knowledge == Knowledge::Unread)
        {
            let mut round = Round::default();
            round.read(&self.transaction.draft, slots.iter().copied(), Locking::Wait);
            self.transaction.send(&round).await?;
            if slots
                .iter()
                .any(|&slot| self.transaction.draft.slots[slot].knowledge == Knowledge::Locked)
            {
                return Err(DbError::conflict("another transaction has replaced the row"));
            }
        }
        Ok(())
    }

    /// Returns the reason, if Postgres rejected the change and it was undone.
    async fn flush_under_savepoint(&mut self) -> Result<Option<DbError>, DbError> {
        if self.transaction.draft.changed().is_empty() {
            return Ok(None);
        }
        let mut round = Round::default();
        round.push(Statement::command("SAVEPOINT command"));
        let refusal = match self.transaction.flush(round).await {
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
