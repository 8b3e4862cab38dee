//! The whole configuration, and the default of every setting outside the maps.

use std::path::Path;
use std::time::Duration;

use tracing::Level;

use super::address::Address;
use super::error::ConfigError;
use super::keys::PlainKeys;
use super::map::{self, MapConfig, Mode};
use super::postgres_url::PostgresUrl;
use super::reader::{Document, Section};
use super::redis_url::{RedisUrl, Topology};
use super::sections::{
    Changes, Limits, ListenerTls, LocalCacheConfig, LogConfig, LogFormat, PostgresConfig,
    RedisConfig, Source,
};
use super::values::{
    self, boolean, buffer_size, count_up_to, duration, duration_from, host_and_port, one_of,
};

type Result<T> = std::result::Result<T, ConfigError>;

const MIB: usize = 1 << 20;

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
    pub fn load(path: &Path) -> Result<Self> {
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
        read(&Document::new(path, &text, environment))
    }

    /// Reads `text` as if it were the file at `path`, ignoring the environment.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        read(&Document::new(path, text, Default::default()))
    }
}

/// Several heartbeats, each a commit and a round trip to Redis, must fit within the bound.
const LEAST_STALENESS: Duration = Duration::from_millis(50);

pub fn read(document: &Document) -> Result<Config> {
    let root = document.root(&[
        "listen",
        "http_listen",
        "allow_non_atomic_multi",
        "plain_keys",
        "threads",
        "shutdown_timeout",
        "tls",
        "log",
        "limits",
        "redis",
        "postgres",
        "changes",
        "local_cache",
        "map",
    ])?;
    let redis = redis(&root)?;
    let changes = changes(&root)?;
    let plain_keys = PlainKeys::new(root.list("plain_keys", "a list such as [\"sess:*:lock\"]")?);
    let limits = limits(&root)?;
    let mut maps = map::read_all(&root, &redis.key_prefix, &plain_keys)?;
    maps.iter_mut().for_each(|map| map.max_value = limits.max_value);
    if let Some(map) = maps.iter().find(|map| map.mode == Mode::WriteBehind)
        && matches!(redis.url.topology, Topology::Cluster(_))
    {
        return Err(ConfigError::new(format!(
            "{}: mode = \"write-behind\" keeps its queue on one Redis server, so it cannot use a \
             Cluster; use write-through, or a single server or Sentinel",
            map.origin
        )));
    }
    Ok(Config {
        listen: root
            .scalar("listen", listen_address)?
            .unwrap_or_else(|| Address::Tcp("127.0.0.1:6380".to_owned())),
        http_listen: root
            .scalar("http_listen", |text| {
                (!text.is_empty()).then(|| host_and_port(text)).transpose()
            })?
            .unwrap_or_else(|| Some("127.0.0.1:9380".to_owned())),
        allow_non_atomic_multi: root.scalar("allow_non_atomic_multi", boolean)?.unwrap_or(false),
        threads: root.scalar("threads", count_up_to(1024))?,
        shutdown_timeout: root
            .scalar("shutdown_timeout", duration)?
            .unwrap_or(Duration::from_secs(10)),
        tls: listener_tls(&root)?,
        log: log(&root)?,
        limits,
        postgres: postgres(&root)?,
        local_cache: local_cache(&root, &changes)?,
        plain_keys,
        maps,
        redis,
        changes,
    })
}

fn listen_address(text: &str) -> std::result::Result<Address, String> {
    match text.strip_prefix("unix://") {
        Some(path) => values::text(path).map(|path| Address::Unix(path.into())),
        None => host_and_port(text).map(Address::Tcp),
    }
}

fn listener_tls(root: &Section) -> Result<Option<ListenerTls>> {
    let known = ["cert_file", "key_file", "client_ca_file"];
    let tls = root.section("tls", &known)?;
    if !root.has("tls") && !known.iter().any(|name| tls.has(name)) {
        return Ok(None);
    }
    let required =
        |name| tls.file(name)?.ok_or_else(|| tls.missing(name, "set it to the path of a PEM file"));
    Ok(Some(ListenerTls {
        cert_file: required("cert_file")?,
        key_file: required("key_file")?,
        client_ca_file: tls.file("client_ca_file")?,
    }))
}

fn log(root: &Section) -> Result<LogConfig> {
    let log = root.section("log", &["format", "level"])?;
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let levels = [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE),
    ];
    Ok(LogConfig {
        format: log.scalar("format", |text| one_of(text, &formats))?.unwrap_or(LogFormat::Text),
        level: log.scalar("level", |text| one_of(text, &levels))?.unwrap_or(Level::INFO),
    })
}

fn limits(root: &Section) -> Result<Limits> {
    let limits = root.section(
        "limits",
        &[
            "max_clients",
            "max_bulk",
            "max_request_buffer",
            "max_reply_buffer",
            "max_value",
            "max_backlog",
        ],
    )?;
    Ok(Limits {
        max_clients: limits.scalar("max_clients", count_up_to(10_000_000))?.unwrap_or(10_000),
        max_bulk: limits.scalar("max_bulk", buffer_size)?.unwrap_or(512 * MIB),
        max_request_buffer: limits.scalar("max_request_buffer", buffer_size)?.unwrap_or(1024 * MIB),
        max_reply_buffer: limits.scalar("max_reply_buffer", buffer_size)?.unwrap_or(64 * MIB),
        max_value: limits.scalar("max_value", buffer_size)?.unwrap_or(16 * MIB),
        max_backlog: limits.scalar("max_backlog", count_up_to(100_000_000))?.unwrap_or(100_000),
    })
}

fn redis(root: &Section) -> Result<RedisConfig> {
    let redis = root.section(
        "redis",
        &[
            "url",
            "url_file",
            "timeout",
            "command_timeout",
            "key_prefix",
            "ca_file",
            "cert_file",
            "key_file",
        ],
    )?;
    let url: RedisUrl = redis.secret("url", str::parse)?.ok_or_else(|| {
        let advice = "add url = \"redis://HOST:6379\" under [redis], or set THROUGHLINE_REDIS_URL";
        redis.missing("url", advice)
    })?;
    for name in ["ca_file", "cert_file", "key_file"] {
        if redis.has(name) && !url.tls {
            return Err(redis.error(name, "has no effect without TLS; use a rediss:// URL"));
        }
    }
    if redis.has("cert_file") != redis.has("key_file") {
        let absent = if redis.has("cert_file") { "key_file" } else { "cert_file" };
        return Err(redis.missing(absent, "set both `cert_file` and `key_file`, or neither"));
    }
    Ok(RedisConfig {
        url,
        timeout: redis.scalar("timeout", duration)?.unwrap_or(Duration::from_secs(1)),
        command_timeout: redis
            .scalar("command_timeout", duration)?
            .unwrap_or(Duration::from_secs(5)),
        key_prefix: redis
            .scalar("key_prefix", values::text)?
            .unwrap_or_else(|| "throughline:".to_owned()),
        ca_file: redis.file("ca_file")?,
        cert_file: redis.file("cert_file")?,
        key_file: redis.file("key_file")?,
    })
}

fn postgres(root: &Section) -> Result<PostgresConfig> {
    let postgres = root.section(
        "postgres",
        &[
            "url",
            "url_file",
            "replication_url",
            "replication_url_file",
            "replica_url",
            "replica_url_file",
            "pool_size",
            "timeout",
            "idle_timeout",
            "publication",
            "pooler",
        ],
    )?;
    let url = postgres.secret("url", str::parse)?.ok_or_else(|| {
        let advice = "add url = \"postgres://USER@HOST/DATABASE\" under [postgres], \
                      or set THROUGHLINE_POSTGRES_URL";
        postgres.missing("url", advice)
    })?;
    let replication_url = postgres.secret("replication_url", str::parse)?;
    Ok(PostgresConfig {
        url,
        pooler: postgres.scalar("pooler", boolean)?.unwrap_or(replication_url.is_some()),
        replication_url,
        replica_url: postgres.secret("replica_url", PostgresUrl::of_standby)?,
        pool_size: postgres.scalar("pool_size", count_up_to(10_000))?.unwrap_or(8),
        timeout: postgres.scalar("timeout", duration)?.unwrap_or(Duration::from_millis(1500)),
        idle_timeout: postgres.scalar("idle_timeout", duration)?.unwrap_or(Duration::from_secs(60)),
        publication: postgres
            .scalar("publication", publication_name)?
            .unwrap_or_else(|| "throughline".to_owned()),
    })
}

/// The name travels unquoted in the replication protocol, where Postgres folds its case.
fn publication_name(text: &str) -> std::result::Result<String, String> {
    let plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    if !plain || !(1..=63).contains(&text.len()) {
        return Err(format!("{text:?} will not do; use 1 to 63 of a-z, 0-9 and _"));
    }
    Ok(text.to_owned())
}

fn changes(root: &Section) -> Result<Changes> {
    let changes = root.section("changes", &["source", "max_staleness"])?;
    let sources = [("wal", Source::Wal), ("proxy-only", Source::ProxyOnly)];
    Ok(Changes {
        source: changes.scalar("source", |text| one_of(text, &sources))?.unwrap_or(Source::Wal),
        max_staleness: changes
            .scalar("max_staleness", duration_from(LEAST_STALENESS))?
            .unwrap_or(Duration::from_secs(2)),
    })
}

fn local_cache(root: &Section, changes: &Changes) -> Result<LocalCacheConfig> {
    let cache = root.section("local_cache", &["max_memory", "read_lease"])?;
    let chosen = cache.scalar("read_lease", duration_from(Duration::ZERO))?;
    let read_lease = chosen.unwrap_or(Duration::from_millis(100).min(changes.max_staleness / 10));
    if read_lease >= changes.max_staleness {
        let problem =
            format!("must be shorter than `changes.max_staleness` ({:?})", changes.max_staleness);
        return Err(cache.error("read_lease", problem));
    }
    let max_memory = cache.scalar("max_memory", values::size)?.unwrap_or(64 * MIB as u64);
    Ok(LocalCacheConfig { max_memory, read_lease, older_read_lease: chosen.unwrap_or_default() })
}
