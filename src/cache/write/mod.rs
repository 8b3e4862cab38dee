//! Write-through: commands from any clients become one Postgres transaction, between `begin` and
//! `finish`.

mod batch;
mod flush;
mod intents;
mod job;
mod pace;
mod plan;
mod queue;
mod transaction;

use std::sync::Arc;

pub use self::flush::Round;
pub use self::intents::Intents;
use self::job::Job;
pub use self::queue::Queue;
use super::{Cache, watches};
use crate::mapping::schema::Schema;
use crate::mapping::unit::Unit;
use crate::resp::Protocol;

/// A batch takes no further write once it has this much to send.
const MAX_BYTES: usize = 4 << 20;

impl Cache {
    /// Commits the units in order, and returns their replies.
    pub(super) async fn write_through(
        &self,
        schema: Arc<Schema>,
        units: Vec<Unit>,
        protocol: Protocol,
    ) -> Vec<u8> {
        let count = units.len();
        watches::await_sql_writes(self, &units).await;
        let (job, replies) = Job::new(schema, units, protocol, self.database.timeout);
        self.writes.push(job);
        replies.await.unwrap_or_else(|_| b"-ERR outcome unknown: shutting down\r\n".repeat(count))
    }
}
