//! Loads from a standby, when it has every commit that the primary had as the load began.

use std::time::Duration;

use metrics::counter;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::postgres::statement::{Param, Record, Statement};
use crate::postgres::{Database, DbError};

/// Under steady writes a healthy standby is always a moment behind.
const ATTEMPTS: usize = 3;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(1);
/// How long loads go straight to the primary, so that few of them pay for asking.
const REST_WHEN_BEHIND: Duration = Duration::from_millis(100);
const REST_WHEN_DOWN: Duration = Duration::from_secs(1);

/// WAL positions compare only within one timeline of one cluster. The insert position also covers
/// asynchronous commits, which are visible before they are written.
const POSITION: &str = "SELECT lsn::text, concat_ws(' ', system_identifier, \
    ('x' || left(pg_walfile_name(lsn), 8))::bit(32)::int4, current_database()) \
    FROM pg_current_wal_insert_lsn() AS lsn, pg_control_system()";
const HAS_REPLAYED: &str = "SELECT pg_is_in_recovery() AND concat_ws(' ', system_identifier, \
    greatest(timeline_id, min_recovery_end_timeline), current_database()) = $2[1], \
    pg_last_wal_replay_lsn() >= $1[1]::pg_lsn \
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery()";

pub struct Standby {
    pub database: Database,
    resting_until: Mutex<Instant>,
    /// What was last logged, so that an outage is not logged at each attempt.
    complaint: Mutex<Option<String>>,
}

impl Standby {
    pub fn new(database: Database) -> Self {
        Self { database, resting_until: Mutex::new(Instant::now()), complaint: Mutex::new(None) }
    }

    pub fn is_resting(&self) -> bool {
        Instant::now() < *self.resting_until.lock()
    }

    /// Runs the statements on one snapshot. `None` if they must go to the primary.
    pub async fn snapshot(
        &self,
        primary: &Database,
        statements: Vec<Statement>,
    ) -> Option<Vec<Vec<Record>>> {
        // Most of the time allowed is left for the primary.
        let deadline = Instant::now() + primary.timeout / 4;
        let result = self.select(primary, statements, deadline).await;
        let (outcome, rest) = match &result {
            Ok(Some(_)) => ("used", None),
            Ok(None) => ("behind", Some(REST_WHEN_BEHIND)),
            Err(_) => ("failed", Some(REST_WHEN_DOWN)),
        };
        counter!("throughline_standby_loads_total", "outcome" => outcome).increment(1);
        if let Some(rest) = rest {
            *self.resting_until.lock() = Instant::now() + rest;
        }
        let complaint = result.as_ref().err().map(DbError::to_string);
        if std::mem::replace(&mut *self.complaint.lock(), complaint.clone()) != complaint
            && let Some(cause) = complaint
        {
            tracing::warn!("loading from the primary instead of postgres.replica_url: {cause}");
        }
        result.ok()?
    }

    async fn select(
        &self,
        primary: &Database,
        selects: Vec<Statement>,
        deadline: Instant,
    ) -> Result<Option<Vec<Vec<Record>>>, DbError> {
        let position =
            primary.snapshot(vec![Statement::new(POSITION, Vec::new())], deadline).await?;
        let position = position.first().and_then(|records| records.first());
        let params = [0, 1].map(|nth| Param::one(position.and_then(|p| p.text(nth)).unwrap_or("")));
        // The snapshot must be taken after the check, so in a second transaction. That starts in
        // the message that ends the first, which keeps a pooler on the same server.
        let begin = self.database.begin("ISOLATION LEVEL REPEATABLE READ", "");
        let mut statements = vec![
            Statement::command("BEGIN"),
            Statement::new(HAS_REPLAYED, params.into()),
            Statement::command(format!("COMMIT; {}", begin.sql)),
        ];
        let (first, count) = (statements.len(), selects.len());
        statements.extend(selects.into_iter().chain([Statement::command("COMMIT")]));
        let mut session = self.database.session(deadline).await?;
        for _ in 0..ATTEMPTS {
            let mut results = session.run(&statements).await?;
            match results[1].first().map(|check| (check.is_true(0), check.is_true(1))) {
                Some((true, true)) => {
                    return Ok(Some(results.drain(first..first + count).collect()));
                }
                Some((true, false)) => tokio::time::sleep(ATTEMPT_PAUSE).await,
                _ => {
                    return Err(DbError::rejected(
                        "it is not a standby of this primary's database",
                    ));
                }
            }
        }
        Ok(None)
    }
}
