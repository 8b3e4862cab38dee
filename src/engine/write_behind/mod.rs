//! Write-behind: a write is acknowledged once Redis holds it, and reaches Postgres later.
//!
//! `enqueue` runs commands on a `sheet` of `pending` entries and stores them in the `queue`. Reads
//! see them through the `overlay`. Any proxy may `drain` them, one `delivery` at a time.
//! An entry of `format2` is made of `part`s, and Postgres notes which have `landed`. While the
//! fleet has an older proxy, entries are of `format1`.

mod columns;
mod connection;
mod decimal;
mod delivery;
mod drain;
mod enqueue;
mod format1;
mod format2;
mod format_choice;
pub mod landed;
mod numbering;
mod overlay;
mod part;
mod pending;
pub mod queue;
mod rejection;
mod sheet;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use self::drain::Drainer;
use self::enqueue::Enqueuer;
pub use self::overlay::Overlay;
use self::queue::Backlog;
use self::survey::Survey;
use super::read_through::ReadThrough;
use crate::backends::Backends;
use crate::config::LiveConfig;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::mapping::unit::{Reach, Step, Unit};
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
    survey: Arc<Survey>,
    config: Arc<LiveConfig>,
    trust: Arc<Trust>,
}

impl WriteBehind {
    pub fn new(backends: &Backends, rows: &Arc<ReadThrough>, transactions: &Transactions) -> Self {
        let survey = Arc::new(Survey::new(&backends.trust));
        let enqueuer = Enqueuer::new(&backends.config.get(), &survey, rows, &transactions.marks);
        Self { enqueuer, survey, config: backends.config.clone(), trust: backends.trust.clone() }
    }

    pub fn start(&self, backends: &Backends, transactions: &Arc<Transactions>) {
        tokio::spawn(Drainer::new(backends, transactions, &self.survey).run());
    }

    /// Queues the units in order, and returns their replies. None of them has a `refusal`, and
    /// together they name at most `MAX_KEYS` keys.
    pub async fn write(&self, units: Vec<Unit>, protocol: Protocol) -> Vec<u8> {
        let count = units.len();
        let queued = self.enqueuer.enqueue(units, protocol).await;
        queued.unwrap_or_else(|failure| failure.encode().repeat(count))
    }

    /// As last surveyed.
    pub fn backlog(&self) -> Arc<Backlog> {
        self.survey.latest()
    }

    /// Returns once Postgres has committed or rejected every write queued before the call.
    pub async fn wait_for_queue(&self) -> Result<(), Failure> {
        if !self.config.get().queues_writes() {
            return Ok(());
        }
        let mut backlog = self.survey.take().await?;
        let (last, mut pause) = (backlog.clock, Duration::from_millis(1));
        while backlog.oldest.is_some_and(|oldest| oldest <= last) {
            self.survey.drain_wanted.notify_one();
            tokio::time::sleep(pause).await;
            pause = LONGEST_WAIT_PAUSE.min(pause * 2);
            backlog = self.survey.take().await?;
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

/// Why a unit that names a write-behind key cannot be queued as one step.
pub fn refusal(unit: &Unit) -> Option<Failure> {
    let is_foreign = |key: &Key| !key.map.queues_writes();
    let more_than_reads = |step: &Step| {
        let is_read =
            |key: &Key| key.map.loads_rows() && key.map.reach(step.op) == Ok(Reach::Nothing);
        step.keys.iter().any(|key| is_foreign(key) && !is_read(key))
    };
    if unit.steps.iter().any(more_than_reads) || unit.watched.iter().any(|(key, _)| is_foreign(key))
    {
        return Some(Failure::new(
            "a command or MULTI that names a write-behind key cannot write or watch keys of \
             other modes atomically; split it",
        ));
    }
    (unit.keys().count() > MAX_KEYS).then(|| {
        Failure::new(format!("a write-behind command or MULTI takes at most {MAX_KEYS} keys"))
    })
}
