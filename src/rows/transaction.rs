//! One transaction that changes rows, guarded so that no stale copy of them outlives it.
//!
//! Each affected key gets an intent in Redis before the COMMIT is sent, and loses it only once the
//! outcome is known. The transaction also names its token in the WAL, so that the follower does not
//! drop the copies that the writer stores.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::round_trip::RoundTrip;
use crate::copies::evictor::Evictor;
use crate::copies::intents::Intents;
use crate::copies::marks::Marks;
use crate::failure::Failure;
use crate::mapping::row_set::{NewCopy, RowSet};
use crate::mapping::row_state::RowStatus;
use crate::postgres::sql::Locking;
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
    pub row_set: RowSet<'a>,
    intents: Intents,
    state: State,
    /// How many round trips have been sent, beside the first and the COMMIT.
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
    pub row_set: RowSet<'a>,
    /// `None` if the COMMIT is in doubt. The intents then keep old values out until they expire.
    intents: Option<Intents>,
}

impl Transactions {
    pub async fn start<'a>(
        &'a self,
        row_set: RowSet<'a>,
        deadline: Instant,
    ) -> Result<Transaction<'a>, DbError> {
        let time_allowed = deadline - Instant::now();
        let session = self.database.session(deadline).await?;
        let intents = Intents::new(self.evictor.clone(), self.is_followed, time_allowed);
        Ok(Transaction {
            source: self,
            session,
            row_set,
            intents,
            state: State::Closed,
            round_trips: 0,
        })
    }
}

impl<'a> Transaction<'a> {
    /// A round trip that starts with BEGIN and these SET LOCAL commands.
    pub fn begin(&mut self, settings: &str) -> RoundTrip {
        let mut round_trip = RoundTrip::default();
        round_trip.push(self.source.database.begin("ISOLATION LEVEL READ COMMITTED", settings));
        self.state = State::Open;
        round_trip
    }

    /// Sends `round_trip`, the token and any blind writes, while Redis takes the intents. The follower
    /// must meet the token before the rows, and the time must be read after any wait for locks.
    pub async fn send_with_intents(
        &mut self,
        mut round_trip: RoundTrip,
    ) -> Result<(), TransactionError> {
        let announces = self.source.is_followed && self.row_set.affected().len() > 0;
        let announcement = round_trip.statements.len();
        round_trip.push(sql::announce(announces.then_some(&self.intents.token)));
        round_trip.overwrite(&self.row_set);
        let begin = self.intents.begin(self.row_set.affected().cloned().collect());
        let (begun, results) = tokio::join!(begin, self.session.run(&round_trip.statements));
        let results = results?;
        begun.map_err(TransactionError::Redis)?;
        let now = results.get(announcement).and_then(|records| records.first()?.integer(0));
        self.row_set.now_ms = now.unwrap_or_else(unix_millis);
        Ok(round_trip.apply_results(&mut self.row_set, &results)?)
    }

    pub async fn send(&mut self, round_trip: &RoundTrip) -> Result<Vec<Vec<Record>>, DbError> {
        self.round_trips += 1;
        let results = self.session.run(&round_trip.statements).await?;
        round_trip.apply_results(&mut self.row_set, &results).map(|()| results)
    }

    /// Sends `round_trip`, and then the changes that Postgres has not seen yet.
    pub async fn flush(&mut self, mut round_trip: RoundTrip) -> Result<(), DbError> {
        round_trip.write(&self.row_set);
        let result = self.send(&round_trip).await.map(drop);
        if result.is_ok() || crate::sabotage::holds("store-committed") {
            self.row_set.flushed(result.is_ok());
        }
        result
    }

    /// Sends changes and reads rows until these rows are `Known`. Mostly there is nothing to do.
    pub async fn make_known(&mut self, indexes: &[usize]) -> Result<(), DbError> {
        if !indexes.is_empty() && self.row_set.must_flush_for(indexes) {
            self.flush(RoundTrip::default()).await?;
        }
        let any_is = |status, row_set: &RowSet| {
            indexes.iter().any(|&index| row_set.states[index].status == status)
        };
        if any_is(RowStatus::Unread, &self.row_set) {
            let mut round_trip = RoundTrip::default();
            round_trip.read(&self.row_set, indexes.iter().copied(), Locking::Wait);
            self.send(&round_trip).await?;
            if any_is(RowStatus::LockedByOther, &self.row_set) {
                return Err(DbError::conflict("another transaction has replaced the row"));
            }
        }
        Ok(())
    }

    /// `on_sending` is called when only the wait for Postgres is left.
    pub async fn commit(&mut self, on_sending: impl FnOnce()) -> Result<(), TransactionError> {
        if !self.row_set.can_commit_with_writes() {
            self.flush(RoundTrip::default()).await?;
        }
        let affected = self.row_set.affected().cloned().collect();
        self.intents.begin(affected).await.map_err(TransactionError::Redis)?;
        let keys_to_unmark: Vec<_> = self.row_set.keys_to_unmark.iter().collect();
        self.source.marks.remove(&keys_to_unmark).await.map_err(TransactionError::Redis)?;
        let now = Instant::now();
        if now >= self.session.deadline {
            return Err(DbError::timed_out().into());
        }
        self.session.deadline = self.session.deadline.max(now + COMMIT_GRACE);
        let mut round_trip = RoundTrip::default();
        round_trip.write(&self.row_set);
        round_trip.push(Statement::command("COMMIT"));
        // A failure to prepare must not be taken for a COMMIT in doubt.
        self.session.prepare(&round_trip.statements).await?;
        on_sending();
        let results = match self.session.run(&round_trip.statements).await {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                self.state = State::InDoubt;
                return Err(TransactionError::InDoubt(error));
            }
            results => results?,
        };
        self.state = State::Closed;
        // It has committed, so a surprise now must not lead to a second attempt.
        let as_expected = round_trip.apply_results(&mut self.row_set, &results).is_ok();
        self.row_set.flushed(as_expected);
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
        Ended { row_set: self.row_set, intents }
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
