//! The cache protocol: reads, writes, and the trust that both depend on.

pub mod aside;
mod barrier;
pub mod behind;
mod binding;
mod copies;
mod dropping;
mod entry;
mod epoch;
mod evict;
mod fetch;
mod flushes;
pub mod heartbeat;
mod inspect;
pub mod key_scan;
pub mod links;
mod loader;
mod local;
pub mod ownership;
mod read;
mod recent_drops;
pub mod record;
pub mod scripts;
pub mod shards;
mod standby;
mod tracking;
pub mod trust;
mod watcher;
pub mod watches;
mod write;

use std::sync::Arc;
use std::time::Instant;

use arc_swap::{ArcSwap, Guard};
use metrics::{Histogram, histogram};
use tokio::sync::{Mutex, Notify};

pub use self::entry::{Entry, unix_millis};
pub use self::inspect::Census;
pub use self::loader::Loaded;
pub use self::read::{Read, Wanted};
use self::scripts::Names;
use self::trust::Trust;
use crate::batch::Batcher;
use crate::config::{Config, ConfigError};
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::mapping::unit::Unit;
use crate::postgres::{Database, DbError};
use crate::redis::{Endpoint, RedisError};
use crate::resp::{Protocol, Writer};

/// Heartbeats and catalog reads have connections of their own, so that load cannot starve them.
const CONTROL_CONNECTIONS: usize = 2;

/// An error line for a client.
#[derive(Clone, Debug)]
pub struct Failure(pub Arc<str>);

impl Failure {
    pub fn new(line: String) -> Self {
        Self(line.into())
    }

    /// From one of Redis's error replies.
    pub fn decode(reply: &[u8]) -> Self {
        Self(String::from_utf8_lossy(reply.get(1..).unwrap_or_default().trim_ascii_end()).into())
    }

    pub fn if_error(reply: &[u8]) -> Result<(), Self> {
        if reply.starts_with(b"-") { Err(Self::decode(reply)) } else { Ok(()) }
    }

    pub fn encode(&self) -> bytes::Bytes {
        let mut reply = Vec::new();
        Writer::new(&mut reply, Protocol::Resp2).error(&self.0);
        reply.into()
    }
}

impl From<DbError> for Failure {
    fn from(error: DbError) -> Self {
        Self::new(format!("ERR Postgres: {error}"))
    }
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        Self::new(format!("ERR Redis: {error}"))
    }
}

pub struct Cache {
    pub endpoint: Arc<Endpoint>,
    pub names: Arc<Names>,
    pub database: Database,
    pub control: Database,
    pub trust: Arc<Trust>,
    config: ArcSwap<Config>,
    schema: ArcSwap<Schema>,
    binding: Mutex<Option<binding::Binding>>,
    rebind_wanted: Notify,
    maps_changed: Notify,
    pub ownership: ownership::Ownership,
    aside: aside::Aside,
    loader: loader::Loader,
    /// Prefers `replica_url`.
    standby_loader: Option<loader::Loader>,
    fetcher: fetch::Fetcher,
    writes: write::Queue,
    behind: behind::Behind,
    write_latency: Histogram,
    heartbeats: Batcher<heartbeat::Beat>,
    tracking: tracking::Tracking,
}

impl Cache {
    /// Connects to nothing yet.
    pub fn new(config: Config, purge_existing_keys: bool) -> Result<Arc<Self>, ConfigError> {
        let postgres = &config.postgres;
        let database = Database::new(postgres, &postgres.url, postgres.pool_size)?;
        let control = Database::new(postgres, &postgres.url, CONTROL_CONNECTIONS)?;
        let standby = |url| Database::new(postgres, url, postgres.pool_size);
        let standby = postgres.replica_url.as_ref().map(standby).transpose()?;
        let trust = Arc::<Trust>::default();
        let names = Arc::new(Names::new(&config.redis));
        let endpoint = Arc::new(Endpoint::new(&config.redis)?);
        Ok(Arc::new_cyclic(|cache| Self {
            endpoint,
            schema: ArcSwap::from_pointee(Schema::unbound(
                &config.maps,
                "the catalog has not been read yet",
            )),
            binding: Mutex::new(None),
            rebind_wanted: Notify::new(),
            maps_changed: Notify::new(),
            ownership: ownership::Ownership::new(&trust, &config, purge_existing_keys),
            aside: aside::Aside::default(),
            loader: loader::Loader::new(database.clone(), None),
            standby_loader: standby
                .map(|standby| loader::Loader::new(database.clone(), Some(standby))),
            fetcher: fetch::Fetcher::new(cache.clone()),
            writes: write::Queue::default(),
            behind: behind::Behind::new(cache.clone(), &trust, &config),
            write_latency: histogram!("throughline_write_duration_seconds"),
            heartbeats: Batcher::new(heartbeat::Beat {
                trust: trust.clone(),
                database: control.clone(),
                channel: names.channel.clone(),
            }),
            tracking: tracking::Tracking::default(),
            config: ArcSwap::from_pointee(config),
            database,
            control,
            names,
            trust,
        }))
    }

    /// Starts the tasks that keep the cache usable. They last as long as the runtime.
    pub fn start(self: &Arc<Self>) {
        tokio::spawn(watcher::Watcher::run(self.clone()));
        tokio::spawn(self.clone().keep_bound());
        tokio::spawn(ownership::end_abandoned_claims(self.clone()));
        tokio::spawn(self.clone().note_first_use());
        tokio::spawn(self.clone().send_renewals());
        tokio::spawn(write::Queue::dispatch(self.clone()));
        tokio::spawn(behind::Drainer::run(self.clone()));
        tokio::spawn(tracking::Tracking::run(self.clone()));
    }

    pub fn config(&self) -> Guard<Arc<Config>> {
        self.config.load()
    }

    #[inline]
    pub fn schema(&self) -> Arc<Schema> {
        self.schema.load_full()
    }

    /// Runs any unit, and returns its reply.
    pub async fn execute(&self, schema: Arc<Schema>, unit: Unit, protocol: Protocol) -> Vec<u8> {
        if unit.needs_transaction() {
            return self.write(schema, vec![unit], protocol).await;
        }
        self.run_on_copies(&unit, protocol).await.unwrap_or_else(|failure| {
            let mut out = Vec::new();
            Writer::new(&mut out, protocol).error(&failure.0);
            out
        })
    }

    /// The rows as Postgres has them, whatever is queued for them.
    pub async fn load_committed(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, DbError> {
        self.loader.load(keys).await
    }

    pub fn standby(&self) -> Option<&Database> {
        Some(&self.standby_loader.as_ref()?.standby.as_ref()?.database)
    }

    /// Returns once no proxy can still answer under a read lease taken before `since`.
    async fn outlast_read_leases(&self, since: Instant) {
        let lease = self.config().local_cache.read_lease;
        if !lease.is_zero() {
            tokio::time::sleep_until((since + lease).into()).await;
        }
    }

    fn failure(&self, error: DbError) -> Failure {
        if error.suggests_ddl() {
            self.rebind_wanted.notify_one();
        }
        error.into()
    }
}
