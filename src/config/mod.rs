//! The configuration file and its environment overrides, checked as far as needs no server.

mod keys;
mod live;
mod map;
mod postgres_url;
mod reader;
mod redis_url;
mod settings;
#[cfg(test)]
mod tests;
mod url;
mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use keys::{PlainKeys, Segment, parse_pattern};
pub use live::LiveConfig;
pub use map::{AlsoEvictOn, MapConfig, Member, Mode, OnDel, Shape, TableName};
pub use postgres_url::{PostgresUrl, SslMode};
pub use redis_url::{RedisUrl, Topology};

use crate::net::Address;

/// A fault that the operator must fix: where it is, its cause and the remedy. It exits with 2.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub fn new(message: String) -> Self {
        Self(message)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub listen: Address,
    pub http_listen: Option<String>,
    pub allow_non_atomic_multi: bool,
    pub threads: Option<usize>,
    pub shutdown_timeout: Duration,
    pub tls: Option<ListenerTls>,
    pub log: LogConfig,
    pub limits: Limits,
    pub redis: RedisConfig,
    pub postgres: PostgresConfig,
    pub changes: Changes,
    pub local_cache: LocalCacheConfig,
    pub plain_keys: PlainKeys,
    pub maps: Vec<MapConfig>,
}

impl Config {
    /// Whether any map keeps acknowledged writes in Redis.
    pub fn queues_writes(&self) -> bool {
        self.maps.iter().any(|map| map.mode.queues_writes())
    }

    /// Reads the file, then applies the `THROUGHLINE_*` environment variables.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(path).map_err(|error| {
            ConfigError(format!(
                "{}: cannot read the configuration: {error}; pass a UTF-8 TOML file as --config, \
                 or write one with `throughline init`",
                path.display()
            ))
        })?;
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        settings::read(&reader::Document::new(path, &text, environment))
    }

    /// Reads `text` as if it were the file at `path`, ignoring the environment.
    pub fn parse(path: &Path, text: &str) -> Result<Self, ConfigError> {
        settings::read(&reader::Document::new(path, text, Default::default()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// When set, clients must show a certificate signed by one of these authorities.
    pub client_ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogConfig {
    pub format: LogFormat,
    pub level: tracing::Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_clients: usize,
    pub max_bulk: usize,
    pub max_request_buffer: usize,
    pub max_reply_buffer: usize,
    /// The most that one write may put in one key of a row.
    pub max_value: usize,
    /// How many keys the write-behind queue may hold.
    pub max_backlog: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisConfig {
    pub url: RedisUrl,
    /// Bounds connecting, and each of the cache's own calls.
    pub timeout: Duration,
    /// Bounds silence on a connection that clients share.
    pub command_timeout: Duration,
    pub key_prefix: String,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PostgresConfig {
    pub url: PostgresUrl,
    pub replication_url: Option<PostgresUrl>,
    pub replica_url: Option<PostgresUrl>,
    pub pool_size: usize,
    pub timeout: Duration,
    pub idle_timeout: Duration,
    pub publication: String,
    /// `url` leads through a transaction pooler: no session state and no named statements.
    pub pooler: bool,
}

impl Changes {
    pub fn follows_wal(&self) -> bool {
        self.source == Source::Wal
    }

    pub fn heartbeat_interval(&self) -> Duration {
        (self.max_staleness / 8).clamp(Duration::from_millis(5), Duration::from_millis(250))
    }
}

impl PostgresConfig {
    /// `None` if the WAL is read as the role in `url`.
    pub fn replication_role(&self) -> Option<&str> {
        self.replication_url.as_ref()?.parameters.get_user()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Changes {
    pub source: Source,
    pub max_staleness: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Wal,
    ProxyOnly,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalCacheConfig {
    pub max_memory: u64,
    pub read_lease: Duration,
}
