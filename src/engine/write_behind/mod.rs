//! Write-behind: a write is acknowledged once Redis holds it, and reaches Postgres later.
//!
//! `enqueue` runs commands on `queued_rows`, and stores an `entry` for each changed key in the
//! `queue` in Redis. Reads see those entries through the `overlay`. Any proxy may `drain` the
//! queue, and each `delivery` is one Postgres transaction.
//!
//! An entry of `format2` is a list of `part`s. Postgres records which parts have `landed`, so that
//! none is applied twice. While the fleet has an older proxy, entries are of `format1`.

mod columns;
mod connection;
mod decimal;
mod delivery;
mod drain;
mod enqueue;
mod enqueue_batch;
mod entry;
mod format;
mod format1;
mod format2;
mod format_choice;
pub mod landed;
mod monitor;
mod overlay;
mod part;
mod part_ids;
pub mod queue;
mod queued_rows;
mod rejection;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use self::drain::Drainer;
use self::enqueue::Enqueuer;
use self::monitor::QueueMonitor;
pub use self::overlay::Overlay;
use self::queue::Backlog;
use super::outcome::Outcome;
use super::read_through::ReadThrough;
use crate::backends::Backends;
use crate::config::LiveConfig;
use crate::failure::Failure;
use crate::mapping::group::{AtomicGroup, MappedCommand, WriteScope};
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::redis::RedisError;
use crate::resp::Protocol;
use crate::rows::transaction::Transactions;
use crate::store::MAX_KEYS;
use crate::trust::Trust;
use crate::trust::fleet::has_older_proxies;
use crate::trust::links::ShardLinks;

const LONGEST_WAIT_PAUSE: Duration = Duration::from_millis(32);

pub struct WriteBehind {
    enqueuer: Enqueuer,
    monitor: Arc<QueueMonitor>,
    config: Arc<LiveConfig>,
    trust: Arc<Trust>,
}

impl WriteBehind {
    pub fn new(backends: &Backends, rows: &Arc<ReadThrough>, transactions: &Transactions) -> Self {
        let monitor = Arc::new(QueueMonitor::new(&backends.trust));
        let enqueuer = Enqueuer::new(&backends.config.get(), &monitor, rows, &transactions.marks);
        Self { enqueuer, monitor, config: backends.config.clone(), trust: backends.trust.clone() }
    }

    pub fn start(&self, backends: &Backends, transactions: &Arc<Transactions>) {
        tokio::spawn(Drainer::new(backends, transactions, &self.monitor).run());
    }

    /// Queues the groups in order, and returns their outcomes. None of them has a `refusal`, and
    /// together they name at most `MAX_KEYS` keys.
    pub async fn write(&self, groups: Vec<AtomicGroup>, protocol: Protocol) -> Vec<Outcome> {
        let count = groups.len();
        let queued = self.enqueuer.enqueue(groups, protocol).await;
        queued.unwrap_or_else(|failure| vec![Outcome::Failed(failure); count])
    }

    /// The state of the queue when it was last read.
    pub fn backlog(&self) -> Arc<Backlog> {
        self.monitor.latest()
    }

    /// Returns once Postgres has committed or rejected every write queued before the call.
    pub async fn wait_for_queue(&self) -> Result<(), Failure> {
        if !self.config.get().queues_writes() {
            return Ok(());
        }
        let mut backlog = self.monitor.refresh().await?;
        let (last, mut pause) = (backlog.clock, Duration::from_millis(1));
        while backlog.oldest.is_some_and(|oldest| oldest <= last) {
            self.monitor.drain_wanted.notify_one();
            tokio::time::sleep(pause).await;
            pause = LONGEST_WAIT_PAUSE.min(pause * 2);
            backlog = self.monitor.refresh().await?;
        }
        Ok(())
    }

    /// Whether Redis may hold a queue. Other proxies may have a write-behind map that this one lacks.
    pub async fn may_have_queue(&self) -> bool {
        if self.config.get().queues_writes() {
            return true;
        }
        match self.trust.links() {
            Ok(links) if links.shards.layout.is_none() => {
                queue::exists(&links).await.unwrap_or(true)
            }
            _ => false,
        }
    }
}

/// Why this Redis cannot hold the queue for these maps, if it cannot.
pub async fn fault(links: &ShardLinks, schema: &Schema) -> Result<Option<String>, RedisError> {
    let needed = schema.routes.iter().any(|route| route.config.mode.queues_writes());
    if needed && let Err(RedisError::Refused(refusal)) = has_older_proxies(links.home()).await {
        return Ok(Some(format!(
            "write-behind needs PUBSUB NUMSUB, to see whether an older proxy is running; grant \
             the proxy's user +pubsub|numsub. Redis said: {refusal}"
        )));
    }
    match Backlog::read(&links.home().link, &links.home().names).await {
        Ok(backlog) if needed => Ok(backlog.hazard),
        Err(error) if needed && queue::is_unknown_format(&error) => Ok(Some(error.to_string())),
        Err(error) if needed => Err(error),
        Ok(Backlog { pending: pending @ 1.., .. }) => {
            tracing::warn!(
                pending,
                "writes are queued in Redis; only a write-behind map drains them"
            );
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// Why a group that names a write-behind key cannot be queued atomically.
pub fn refusal(group: &AtomicGroup) -> Option<Failure> {
    let is_foreign = |key: &Key| !key.map.queues_writes();
    let more_than_reads = |command: &MappedCommand| {
        let is_read = |key: &Key| {
            key.map.loads_rows() && key.map.write_scope(command.op) == Ok(WriteScope::Nothing)
        };
        command.keys.iter().any(|key| is_foreign(key) && !is_read(key))
    };
    if group.commands.iter().any(more_than_reads)
        || group.watched.iter().any(|(key, _)| is_foreign(key))
    {
        return Some(Failure::new(
            "a command or MULTI that names a write-behind key cannot write or watch keys of \
             other modes atomically; split it",
        ));
    }
    (group.keys().count() > MAX_KEYS).then(|| {
        Failure::new(format!("a write-behind command or MULTI takes at most {MAX_KEYS} keys"))
    })
}
