//! One transaction that changes rows, guarded so that no stale copy of them outlives it.
//!
//! Each affected key gets an intent in Redis before the COMMIT is sent, and loses it only once the
//! outcome is known. The transaction also names its token in the WAL, so that the follower does not
//! drop the copies that the writer stores.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::round::Round;
use crate::copies::evictor::Evictor;
use crate::copies::intents::Intents;
use crate::copies::marks::Marks;
use crate::failure::Failure;
use crate::mapping::draft::{Draft, NewCopy};
use crate::postgres::statement::{Record, Statement};
use crate::postgres::{Database, DbError, ErrorKind, Session, sql};
use crate::trust::unix_millis;

/// A COMMIT sent just before the deadline would have an unknown outcome for no good reason.
const COMMIT_GRACE: Duration = Duration::from_millis(250);

pub enum TransactionError {
    /// Redis failed, and nothing was committed.
    Redis(Failure),
    /// Nothing was committed.
    Postgres(DbError),
    /// COMMIT was sent, and no verdict came.
    InDoubt(DbError),
}

impl From<DbError> for TransactionError {
    fn from(error: DbError) -> Self {
        Self::Postgres(error)
    }
}

/// Starts transactions.
pub struct Transactions {
    pub database: Database,
    pub evictor: Arc<Evictor>,
    pub marks: Arc<Marks>,
    /// Whether a follower reads the WAL.
    pub is_followed: bool,
}

pub struct Transaction<'a> {
    source: &'a Transactions,
    pub session: Session,
    pub draft: Draft<'a>,
    intents: Intents,
    state: State,
    /// How many rounds have been sent, beside the first and the COMMIT.
    pub round_trips: usize,
}

#[derive(PartialEq)]
enum State {
    Closed,
    Open,
    InDoubt,
}

/// A transaction that has given its connection back, and still holds its intents.
pub struct Ended<'a> {
    pub draft: Draft<'a>,
    /// `None` if the COMMIT is in doubt. The intents then keep old values out until they expire.
    intents: Option<Intents>,
}

impl Transactions {
    pub async fn start<'a>(
        &'a self,
        draft: Draft<'a>,
        deadline: Instant,
    ) -> Result<Transaction<'a>, DbError> {
        let time_allowed = deadline - Instant::now();
        let session = self.database.session(deadline).await?;
        let intents = Intents::new(self.evictor.clone(), self.is_followed, time_allowed);
        Ok(Transaction {
            source: self,
            session,
            draft,
            intents,
            state: State::Closed,
            round_trips: 0,
        })
    }
}

impl<'a> Transaction<'a> {
    /// A round that starts with BEGIN and these SET LOCAL commands.
    pub fn first_round(&mut self, settings: &str) -> Round {
        let mut round = Round::default();
        round.push(self.source.database.begin("ISOLATION LEVEL READ COMMITTED", settings));
        self.state = State::Open;
        round
    }

    /// Sends `round`, the token and any blind writes, while Redis takes the intents. The follower
    /// must meet the token before the rows, and the time must be read after any wait for locks.
    pub async fn send_with_intents(&mut self, mut round: Round) -> Result<(), TransactionError> {
        let announces = self.source.is_followed && self.draft.affected().len() > 0;
        let announcement = round.statements.len();
        round.push(sql::announce(announces.then_some(&self.intents.token)));
        round.overwrite(&self.draft);
        let begin = self.intents.begin(self.draft.affected().cloned().collect());
        let (begun, results) = tokio::join!(begin, self.session.run(&round.statements));
        let results = results?;
        begun.map_err(TransactionError::Redis)?;
        let now = results.get(announcement).and_then(|records| records.first()?.integer(0));
        self.draft.now_ms = now.unwrap_or_else(unix_millis);
        Ok(round.absorb(&mut self.draft, &results)?)
    }

    pub async fn send(&mut self, round: &Round) -> Result<Vec<Vec<Record>>, DbError> {
        self.round_trips += 1;
        let results = self.session.run(&round.statements).await?;
        round.absorb(&mut self.draft, &results).map(|()| results)
    }

    /// Sends `round`, and then the changes that Postgres has not seen yet.
    pub async fn flush(&mut self, mut round: Round) -> Result<(), DbError> {
        round.write(&self.draft);
        let result = self.send(&round).await.map(drop);
        if result.is_ok() || crate::sabotage::holds("store-committed") {
            self.draft.flushed(result.is_ok());
        }
        result
    }

    /// `on_sending` is called when only the wait for Postgres is left.
    pub async fn commit(&mut self, on_sending: impl FnOnce()) -> Result<(), TransactionError> {
        if !self.draft.can_commit_unseen() {
            self.flush(Round::default()).await?;
        }
        let affected = self.draft.affected().cloned().collect();
        self.intents.begin(affected).await.map_err(TransactionError::Redis)?;
        let traceless: Vec<_> = self.draft.traceless.iter().collect();
        self.source.marks.remove(&traceless).await.map_err(TransactionError::Redis)?;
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
        on_sending();
        let results = match self.session.run(&round.statements).await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.state = State::InDoubt;
                return Err(TransactionError::InDoubt(error));
            }
            results => results?,
        };
        self.state = State::Closed;
        // It has committed, so a surprise now must not lead to a second attempt.
        let as_expected = round.absorb(&mut self.draft, &results).is_ok();
        self.draft.flushed(as_expected);
        Ok(())
    }

    /// Rolls back whatever has not committed. `error` is the one from Postgres, if there was one.
    pub async fn end(mut self, error: Option<&DbError>) -> Ended<'a> {
        if error.is_some_and(DbError::spoils_connection) {
            self.session.discard();
        } else if self.state != State::Closed {
            // If this fails, the connection is closed, to the same effect.
            let _ = self.session.run(&[Statement::command("ROLLBACK")]).await;
        }
        let intents = (self.state != State::InDoubt).then_some(self.intents);
        Ended { draft: self.draft, intents }
    }
}

impl Ended<'_> {
    /// Stores these copies of the affected keys, and drops the keys beyond their end.
    pub async fn finish(self, copies: &[Option<NewCopy>]) {
        if let Some(intents) = self.intents {
            intents.finish(copies).await;
        }
    }
}
