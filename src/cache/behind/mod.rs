//! Write-behind: a write is acknowledged once Redis holds it, and reaches Postgres later.
//!
//! `enqueue` runs commands on a `sheet` of `pending` entries and stores them in the `queue`. Reads
//! see them through the `overlay`. Any proxy may `drain` them, one `delivery` at a time.
//! An entry of `format2` is made of `part`s, and Postgres notes which have `landed`. While the
//! `fleet` has an older proxy, entries are of `format1`.

mod columns;
mod connection;
mod decimal;
mod delivery;
mod drain;
mod enqueue;
pub(super) mod fleet;
mod format1;
mod format2;
pub mod landed;
mod numbering;
mod overlay;
mod part;
mod pending;
pub mod queue;
mod rejection;
mod sheet;

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use self::connection::CurrentConnection;
pub(super) use self::drain::Drainer;
use self::queue::Backlog;
use super::links::Links;
use super::scripts::MAX_KEYS;
use super::trust::Trust;
use super::{Cache, Failure};
use crate::batch::Batcher;
use crate::config::{Config, Mode};
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::mapping::unit::{Reach, Step, Unit};
use crate::redis::RedisError;
use crate::resp::{Protocol, Writer};

const LONGEST_WAIT_PAUSE: Duration = Duration::from_millis(32);

pub struct Behind {
    writes: Batcher<enqueue::Enqueue>,
    looks: Batcher<overlay::Look>,
    /// As last surveyed.
    backlog: Arc<ArcSwap<Backlog>>,
    connection: Arc<CurrentConnection>,
    drain_wanted: Notify,
}

impl Behind {
    pub fn new(cache: Weak<Cache>, trust: &Arc<Trust>, config: &Config) -> Self {
        let backlog = Arc::<ArcSwap<Backlog>>::default();
        let connection = Arc::<CurrentConnection>::default();
        Self {
            writes: Batcher::new(enqueue::Enqueue {
                cache,
                trust: trust.clone(),
                backlog: backlog.clone(),
                max_backlog: config.limits.max_backlog,
                connection: connection.clone(),
                format: fleet::FormatChoice::default(),
            }),
            looks: Batcher::new(overlay::Look(trust.clone())),
            backlog,
            connection,
            drain_wanted: Notify::new(),
        }
    }
}

impl Cache {
    /// Whether any map is write-behind.
    pub fn writes_behind(&self) -> bool {
        self.config().maps.iter().any(|map| map.mode == Mode::WriteBehind)
    }

    pub fn backlog(&self) -> Arc<Backlog> {
        self.behind.backlog.load_full()
    }

    /// Commits or queues the units in order, as their maps say, and returns their replies.
    pub async fn write(
        &self,
        schema: Arc<Schema>,
        units: Vec<Unit>,
        protocol: Protocol,
    ) -> Vec<u8> {
        if !units.iter().any(is_behind) {
            return self.write_through(schema, units, protocol).await;
        }
        let (mut units, mut replies) = (units.into_iter().peekable(), Vec::new());
        while let Some(first) = units.next() {
            let (behind, mut keys) = (is_behind(&first), first.keys().count());
            if let Some(error) = behind.then(|| refusal(&first)).flatten() {
                Writer::new(&mut replies, protocol).error(&error);
                continue;
            }
            let mut run = vec![first];
            run.extend(std::iter::from_fn(|| {
                units.next_if(|unit| {
                    keys += unit.keys().count();
                    is_behind(unit) == behind
                        && !(behind && (keys > MAX_KEYS || refusal(unit).is_some()))
                })
            }));
            replies.extend(match behind {
                true => self.enqueue(run, protocol).await,
                false => self.write_through(schema.clone(), run, protocol).await,
            });
        }
        replies
    }

    /// Returns once Postgres has committed or rejected every write queued before the call.
    pub async fn wait_for_queue(&self) -> Result<(), Failure> {
        if !self.writes_behind() {
            return Ok(());
        }
        let mut backlog = self.survey().await?;
        let (last, mut pause) = (backlog.clock, Duration::from_millis(1));
        while backlog.oldest.is_some_and(|oldest| oldest <= last) {
            self.behind.drain_wanted.notify_one();
            tokio::time::sleep(pause).await;
            pause = LONGEST_WAIT_PAUSE.min(pause * 2);
            backlog = self.survey().await?;
        }
        Ok(())
    }

    async fn survey(&self) -> Result<Arc<Backlog>, Failure> {
        let links = self.trust.links()?;
        let backlog = Arc::new(Backlog::read(&links.home().link, &links.home().names).await?);
        self.behind.connection.of(&links).note_clock(backlog.clock);
        self.behind.backlog.store(backlog.clone());
        Ok(backlog)
    }
}

/// Why this Redis cannot hold the queue for these maps, if it cannot.
pub async fn fault(links: &Links, schema: &Schema) -> Result<Option<String>, RedisError> {
    let needed = schema.routes.iter().any(|route| route.config.mode == Mode::WriteBehind);
    if needed
        && let Err(RedisError::Refused(refusal)) = fleet::has_older_proxies(links.home()).await
    {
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

/// Whether Redis may hold a queue. Other proxies may have a write-behind map that this one lacks.
pub async fn may_have_queue(cache: &Cache) -> bool {
    if cache.writes_behind() {
        return true;
    }
    match cache.trust.links() {
        Ok(links) if links.shards.layout.is_none() => queue::exists(&links).await.unwrap_or(true),
        _ => false,
    }
}

fn is_behind(unit: &Unit) -> bool {
    unit.keys().any(|key| key.map.writes_behind())
}

/// Why a unit that names a write-behind key cannot be queued as one step.
fn refusal(unit: &Unit) -> Option<String> {
    let is_foreign = |key: &Key| !key.map.writes_behind();
    let more_than_reads = |step: &Step| {
        let is_read =
            |key: &Key| key.map.loads_rows() && key.map.reach(step.op) == Ok(Reach::Nothing);
        step.keys.iter().any(|key| is_foreign(key) && !is_read(key))
    };
    if unit.steps.iter().any(more_than_reads) || unit.watched.iter().any(|(key, _)| is_foreign(key))
    {
        return Some(
            "ERR a command or MULTI that names a write-behind key cannot write or watch keys of \
             other modes atomically; split it"
                .into(),
        );
    }
    (unit.keys().count() > MAX_KEYS)
        .then(|| format!("ERR a write-behind command or MULTI takes at most {MAX_KEYS} keys"))
}
