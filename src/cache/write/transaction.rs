//! One attempt at a batch: lock the rows, run the commands on them, write, commit.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use super::flush::Round;
use super::intents::Intents;
use super::plan::{self, Planned, Progress};
use super::queue::Claim;
use super::{Job, MAX_BYTES};
use crate::cache::{Cache, Failure, unix_millis, watches};
use crate::config::Source;
use crate::mapping::draft::Draft;
use crate::mapping::map::Key;
use crate::mapping::slot::Knowledge;
use crate::mapping::unit::{Mark, Reach, Watch};
use crate::postgres::sql::{self, Locking};
use crate::postgres::statement::Statement;
use crate::postgres::{DbError, ErrorKind, Session};
use crate::resp::{Protocol, Writer};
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
/// A COMMIT sent just before the deadline would have an unknown outcome for no good reason.
const COMMIT_GRACE: Duration = Duration::from_millis(250);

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

pub struct Transaction<'a> {
    cache: &'a Cache,
    claim: &'a Claim,
    session: Session,
    draft: Draft<'a>,
    intents: Intents,
    /// Those of the watched keys, as read once their rows were held.
    marks: HashMap<Bytes, Mark>,
    manner: Manner,
    open: bool,
    round_trips: usize,
}

impl<'a> Transaction<'a> {
    pub(super) async fn attempt(
        cache: &'a Arc<Cache>,
        claim: &'a Claim,
        jobs: &'a [Job],
        manner: Manner,
    ) -> Result<Vec<Progress>, Setback> {
        let now = Instant::now();
        let deadline = jobs.iter().fold(now, |latest, job| latest.max(job.deadline));
        let mut draft = Draft::new(&jobs[0].schema);
        let plans = plan::plan(&mut draft, jobs);
        let session = cache.database.session(deadline).await?;
        let intents = Intents::new(cache.clone(), deadline - now);
        let mut transaction = Transaction {
            cache,
            claim,
            session,
            draft,
            intents,
            marks: HashMap::default(),
            manner,
            open: false,
            round_trips: 0,
        };
        let outcome = transaction.run(jobs, &plans).await;
        if let Err(setback) = &outcome {
            transaction.roll_back(setback).await;
        }
        let Transaction { session, draft, intents, .. } = transaction;
        drop(session);
        match &outcome {
            // Only the intents keep the old value out now, until they expire.
            Err(Setback::Unknown(_)) => {}
            Err(_) if sabotage::holds("store-committed") => intents.finish(&[]).await,
            _ => intents.finish(&draft.copies()).await,
        }
        outcome
    }

    async fn run(
        &mut self,
        jobs: &[Job],
        plans: &[Vec<Planned<'_>>],
    ) -> Result<Vec<Progress>, Setback> {
        let blind =
            (self.manner == Manner::Blind).then(|| plan::run_blind(&mut self.draft, jobs, plans));
        let progress = match blind.flatten() {
            Some(progress) => match self.open(true).await {
                Err(Setback::Postgres(error)) if error.kind != ErrorKind::Unavailable => {
                    return Err(Setback::Blind(error));
                }
                opened => opened.map(|()| progress)?,
            },
            None => self.run_under_locks(jobs, plans).await?,
        };
        self.commit().await?;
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
        self.marks = watches::marks(&self.cache.trust, marked).await.map_err(Setback::Redis)?;
        let mut progress = Vec::with_capacity(jobs.len());
        for (job, plan) in jobs.iter().zip(plans) {
            let mut done = Progress::default();
            for planned in plan {
                let is_locked =
                    |(_, slot): &(_, usize)| self.draft.slots[*slot].knowledge == Knowledge::Locked;
                let locked = planned.unit.keys().zip(planned.slots()).filter(is_locked);
                done.locked = locked.map(|(key, _)| key.clone()).collect();
                let is_full =
                    self.round_trips >= MAX_ROUND_TRIPS || self.draft.assigned_bytes >= MAX_BYTES;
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
        let slots: Vec<_> = conflict.keys.iter().map(|key| self.draft.slot_of(key)).collect();
        let limit = format!("SET LOCAL lock_timeout = {}", WAITING_LOCK_TIMEOUT.as_millis());
        let mut round = Round::default();
        round.push(self.cache.database.begin("ISOLATION LEVEL READ COMMITTED", &limit));
        round.read(&self.draft, slots.into_iter(), Locking::Wait);
        round.push(Statement::command("ROLLBACK"));
        self.open = true;
        self.session.run(&round.statements).await.map(drop)
    }

    /// `begin` need only precede the commit, so it shares a round trip with the locks.
    async fn open(&mut self, blind: bool) -> Result<(), Setback> {
        let lock_timeout = match self.claim.locking {
            _ if blind => BLIND_LOCK_TIMEOUT,
            Locking::Skip => SKIPPING_LOCK_TIMEOUT,
            Locking::Wait => WAITING_LOCK_TIMEOUT,
        };
        let mut limits = format!("SET LOCAL lock_timeout = {}", lock_timeout.as_millis());
        let time_left = self.session.deadline - Instant::now();
        if time_left > self.cache.database.timeout * 5 / 4 {
            limits += &format!("; SET LOCAL statement_timeout = {}", time_left.as_millis());
        }
        let followed = self.cache.config().changes.source == Source::Wal;
        let announces = followed && self.draft.affected().len() > 0;
        let mut round = Round::default();
        round.push(self.cache.database.begin("ISOLATION LEVEL READ COMMITTED", &limits));
        // The follower must meet the token before the rows. A wait for locks must precede the time.
        if !blind {
            round.read(&self.draft, 0..self.draft.slots.len(), self.claim.locking);
        }
        let announced = round.statements.len();
        round.push(sql::announce(announces.then_some(&self.intents.token)));
        round.overwrite(&self.draft);
        self.open = true;
        let begin = self.intents.begin(self.draft.affected().cloned().collect());
        let (begun, results) = tokio::join!(begin, self.session.run(&round.statements));
        let results = results?;
        begun.map_err(Setback::Redis)?;
        let now = results.get(announced).and_then(|records| records.first()?.integer(0));
        self.draft.now_ms = now.unwrap_or_else(unix_millis);
        Ok(round.absorb(&mut self.draft, &results)?)
    }

    /// A missing row cannot be locked, so this locks out inserts into its table.
    async fn hold_absent_rows(&mut self, plans: &[Vec<Planned<'_>>]) -> Result<(), DbError> {
        let mut absent: Vec<_> =
            plans.iter().flat_map(|plan| plan::must_stay_absent(plan)).collect();
        absent.retain(|&slot| {
            let slot = &self.draft.slots[slot];
            slot.row.is_none() && slot.knowledge == Knowledge::Exact && slot.lookup.relation.written
        });
        if absent.is_empty() {
            return Ok(());
        }
        let table_of = |&slot: &usize| self.draft.slots[slot].lookup.relation.table.oid;
        absent.sort_by_key(table_of);
        let mut round = Round::default();
        for table in absent.chunk_by(|a, b| table_of(a) == table_of(b)) {
            round.push(sql::lock_absence(&self.draft.slots[table[0]].lookup.relation, true));
        }
        absent.iter().for_each(|&slot| self.draft.slots[slot].knowledge = Knowledge::Unread);
        round.read(&self.draft, absent.into_iter(), self.claim.locking);
        self.send(&round).await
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
            self.draft.run(step, slots, out, protocol);
            if self.manner == Manner::Careful
                && let Some(refusal) = self.flush_under_savepoint().await?
            {
                out.truncate(start);
                Writer::new(out, protocol).error(&self.cache.failure(refusal).0);
            }
        }
        Ok(())
    }

    fn is_unchanged(&self, key: &Key, watch: &Watch, slot: usize) -> bool {
        // This batch removes marks only as it commits.
        let mark = self.marks.get(&key.name).filter(|_| !self.draft.traceless.contains(key));
        watch.holds(self.draft.version(key, slot), mark.copied())
    }

    /// Makes the slots exact, which mostly they are already.
    async fn settle(&mut self, slots: &[usize]) -> Result<(), DbError> {
        if !slots.is_empty() && self.draft.must_flush_for(slots) {
            self.flush(Round::default()).await?;
        }
        if slots.iter().any(|&slot| self.draft.slots[slot].knowledge == Knowledge::Unread) {
            let mut round = Round::default();
            round.read(&self.draft, slots.iter().copied(), Locking::Wait);
            self.send(&round).await?;
            if slots.iter().any(|&slot| self.draft.slots[slot].knowledge == Knowledge::Locked) {
                return Err(DbError::conflict("another transaction has replaced the row"));
            }
        }
        Ok(())
    }

    async fn flush(&mut self, mut round: Round) -> Result<(), DbError> {
        round.write(&self.draft);
        let result = self.send(&round).await;
        if result.is_ok() || sabotage::holds("store-committed") {
            self.draft.flushed(result.is_ok());
        }
        result
    }

    /// Returns the reason, if Postgres rejected the change and it was undone.
    async fn flush_under_savepoint(&mut self) -> Result<Option<DbError>, DbError> {
        if self.draft.changed().is_empty() {
            return Ok(None);
        }
        let mut round = Round::default();
        round.push(Statement::command("SAVEPOINT command"));
        let refusal = match self.flush(round).await {
            Err(error) if error.kind == ErrorKind::Rejected => Some(error),
            other => other.map(|()| None)?,
        };
        let end = if refusal.is_some() {
            "ROLLBACK TO command; RELEASE command"
        } else {
            "RELEASE command"
        };
        self.session.run(&[Statement::command(end)]).await?;
        Ok(refusal)
    }

    async fn commit(&mut self) -> Result<(), Setback> {
        if !self.draft.can_commit_unseen() {
            self.flush(Round::default()).await?;
        }
        let affected = self.draft.affected().cloned().collect();
        self.intents.begin(affected).await.map_err(Setback::Redis)?;
        let traceless: Vec<_> = self.draft.traceless.iter().collect();
        watches::end(self.cache, &traceless).await.map_err(Setback::Redis)?;
        let now = Instant::now();
        if now >= self.session.deadline {
            return Err(DbError::timed_out().into());
        }
        self.session.deadline = self.session.deadline.max(now + COMMIT_GRACE);
        let mut round = Round::default();
        round.write(&self.draft);
        round.push(Statement::command("COMMIT"));
        // A failure to prepare must not be taken for a COMMIT in doubt.
        self.session.prepare(&round.statements).await?;
        self.cache.writes.pass_turn(self.claim);
        let results =
            self.session.run(&round.statements).await.map_err(|error| match error.kind {
                ErrorKind::Unavailable => Setback::Unknown(error),
                _ => Setback::Postgres(error),
            })?;
        self.open = false;
        // It has committed, so a surprise now must not lead to a second attempt.
        let as_expected = round.absorb(&mut self.draft, &results).is_ok();
        self.draft.flushed(as_expected);
        Ok(())
    }

    async fn send(&mut self, round: &Round) -> Result<(), DbError> {
        self.round_trips += 1;
        let results = self.session.run(&round.statements).await?;
        round.absorb(&mut self.draft, &results)
    }

    async fn roll_back(&mut self, setback: &Setback) {
        match setback {
            Setback::Postgres(error) | Setback::Blind(error) | Setback::Unknown(error)
                if error.spoils_connection() =>
            {
                self.session.discard();
            }
            // If this fails, the connection is closed, to the same effect.
            _ if self.open => _ = self.session.run(&[Statement::command("ROLLBACK")]).await,
            _ => {}
        }
    }
}
