//! Write-through: commands from any clients become one Postgres transaction, between `begin` and
//! `finish`.

mod batch;
mod flush;
mod intents;
mod queue;
mod transaction;

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

pub use self::flush::Round;
pub use self::intents::Intents;
pub use self::queue::Queue;
use super::Cache;
use crate::mapping::schema::Schema;
use crate::mapping::unit::Unit;
use crate::resp::{Protocol, Writer};

/// Added to the timeout, so that a large write is not refused for its size alone.
const TIME_PER_KEY: Duration = Duration::from_micros(100);
const TIME_PER_KIB: Duration = Duration::from_micros(100);

/// One client's consecutive writes. They commit in order, together or not.
struct Job {
    schema: Arc<Schema>,
    units: VecDeque<Unit>,
    protocol: Protocol,
    /// Hashes of the rows that it names.
    rows: Vec<u64>,
    bytes: usize,
    deadline: Instant,
    /// How many units the next attempt takes. It shrinks to find the one that Postgres rejects.
    window: usize,
    /// Why it must wait its turn for a lock, which only a batch of its own can afford.
    conflict: Option<String>,
    replies: Vec<u8>,
    done: oneshot::Sender<Vec<u8>>,
}

impl Job {
    fn fail_next(&mut self, error: &str) {
        if self.units.pop_front().is_some() {
            Writer::new(&mut self.replies, self.protocol).error(error);
        }
    }

    fn fail_rest(&mut self, error: &str) {
        while !self.units.is_empty() {
            self.fail_next(error);
        }
    }

    fn current(&self) -> impl Iterator<Item = &Unit> {
        self.units.iter().take(self.window)
    }
}

impl Cache {
    /// Commits the units in order, and returns their replies.
    pub(super) async fn write_through(
        &self,
        schema: Arc<Schema>,
        units: Vec<Unit>,
        protocol: Protocol,
    ) -> Vec<u8> {
        let hasher = foldhash::fast::FixedState::default();
        let row = |key: &crate::mapping::map::Key| {
            hasher.hash_one((key.map.lookup.id, key.column_values()))
        };
        let rows: Vec<_> = units.iter().flat_map(Unit::keys).map(row).collect();
        let steps = units.iter().flat_map(|unit| &unit.steps);
        let bytes: usize = steps.map(|step| step.command.args().bytes().len()).sum();
        let allowance = TIME_PER_KEY * rows.len() as u32 + TIME_PER_KIB * (bytes / 1024) as u32;
        let (count, (done, replies)) = (units.len(), oneshot::channel());
        self.writes.push(Job {
            schema,
            window: count,
            units: units.into(),
            protocol,
            rows,
            bytes,
            deadline: Instant::now() + self.database.timeout + allowance,
            conflict: None,
            replies: Vec::new(),
            done,
        });
        replies.await.unwrap_or_else(|_| b"-ERR outcome unknown: shutting down\r\n".repeat(count))
    }
}
