//! Heartbeats, and TL.WAIT, which is a heartbeat that someone waits for.
//!
//! A heartbeat is a transactional logical message that holds a reading of Redis's clock. When it
//! comes out of the WAL stream, so has every transaction committed before that reading.

use std::sync::Arc;
use std::time::Duration;

use super::record::Record;
use super::state::Trust;
use crate::batch::{Batcher, Work};
use crate::config::Changes;
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{Database, DbError};
use crate::store::Names;

pub const HEARTBEAT_MESSAGE: &str = "throughline.heartbeat";

/// Tells this fleet's heartbeats from those of another on the same database, and from those that
/// read the clock of an earlier Redis.
pub fn scope(identity: &str, channel: &str) -> String {
    format!("{identity} {channel} ")
}

pub async fn emit(database: &Database, scope: &str, redis_time_us: i64) -> Result<(), DbError> {
    // The commit must reach the disk to be streamed, but need not wait for a standby.
    let sql = format!(
        "SELECT set_config('synchronous_commit', 'local', true), \
         pg_logical_emit_message(true, '{HEARTBEAT_MESSAGE}', $1[1]) IS NULL"
    );
    let content = Param::one(&format!("{scope}{redis_time_us}"));
    database.query(Statement::new(sql, vec![content])).await.map(drop)
}

/// One heartbeat serves every client that was waiting before it.
struct HeartbeatSender {
    trust: Arc<Trust>,
    database: Database,
    channel: String,
}

#[derive(Clone)]
enum Sent {
    Heartbeat {
        identity: String,
        at_us: i64,
    },
    /// Nothing is trusted, and every proxy has been told.
    NoNeed,
    Failed,
}

impl Work for HeartbeatSender {
    type Job = ();
    type Output = Sent;

    const MAX_WEIGHT: usize = usize::MAX;
    const MAX_SLOW: usize = 0;

    async fn run(&self, jobs: Vec<()>) -> Vec<Sent> {
        vec![self.send().await.unwrap_or(Sent::Failed); jobs.len()]
    }
}

impl HeartbeatSender {
    async fn send(&self) -> Option<Sent> {
        let links = self.trust.links().ok()?;
        let record = Record::read(&links.shards).await.ok()?;
        if record.fingerprints.is_empty() {
            return links.shards.announce_new_epoch().await.ok().map(|()| Sent::NoNeed);
        }
        emit(&self.database, &scope(&record.identity, &self.channel), record.now_us).await.ok()?;
        Some(Sent::Heartbeat { identity: record.identity, at_us: record.now_us })
    }
}

/// The heartbeats that clients ask for.
pub struct Heartbeats {
    sender: Batcher<HeartbeatSender>,
    trust: Arc<Trust>,
    changes: Changes,
}

impl Heartbeats {
    pub fn new(trust: &Arc<Trust>, database: &Database, names: &Names, changes: &Changes) -> Self {
        let sender = HeartbeatSender {
            trust: trust.clone(),
            database: database.clone(),
            channel: names.channel.clone(),
        };
        Self { sender: Batcher::new(sender), trust: trust.clone(), changes: *changes }
    }

    /// Returns once every transaction committed before the call shows through every proxy.
    pub async fn wait_for_changes(&self) {
        let followed = async {
            loop {
                match self.sender.submit((), 1).await {
                    Ok(Sent::Heartbeat { identity, at_us }) => {
                        self.trust.reread();
                        // If the stream breaks first, its successor's heartbeats are later still.
                        let seen = |record: &Record| {
                            record.identity == identity && record.as_of_us >= at_us
                        };
                        break self.trust.wait_for(seen).await;
                    }
                    Ok(Sent::NoNeed) => break,
                    _ => tokio::time::sleep(self.changes.heartbeat_interval()).await,
                }
            }
            self.trust.wait_for_all_readers().await;
        };
        // After max_staleness, no proxy trusts a record from before the call.
        let of_follower = self
            .trust
            .latest_record
            .borrow()
            .as_ref()
            .map_or(Duration::ZERO, |record| record.max_staleness);
        let _ = tokio::time::timeout(of_follower.max(self.changes.max_staleness), followed).await;
    }
}
