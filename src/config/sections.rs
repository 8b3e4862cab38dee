//! The settings of each section of the file.

use std::path::PathBuf;
use std::time::Duration;

use super::postgres_url::PostgresUrl;
use super::redis_url::RedisUrl;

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

impl Changes {
    pub fn follows_wal(&self) -> bool {
        self.source == Source::Wal
    }

    pub fn heartbeat_interval(&self) -> Duration {
        (self.max_staleness / 8).clamp(Duration::from_millis(5), Duration::from_millis(250))
    }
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
    /// The lease that a proxy of the first release takes under the same file. Its default is none.
    pub older_read_lease: Duration,
}
