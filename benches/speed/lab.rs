//! The servers, tables and options that scenarios share.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use crate::harness::{
    Port, Postgres, Process, Proxy, ProxyConfig, Redis, Scratch, postgres_program,
};
use crate::options::Options;
use crate::report::Contestant;
use crate::sample::{Processes, Sample};

pub const THROUGHLINE: &str = "Throughline";
pub const REDIS: &str = "Redis";
pub const TWEMPROXY: &str = "twemproxy";
pub const CACHE_ASIDE: &str = "cache-aside";

/// Long enough to open pools, prepare statements and fill the local cache.
pub const WARM_UP: Duration = Duration::from_millis(200);

pub struct Lab {
    pub options: Options,
    pub postgres: Postgres,
}

/// Throughline in front of a Redis of its own.
pub struct Deployment {
    pub proxy: Proxy,
    pub redis: Redis,
}

impl Lab {
    pub async fn start(options: Options) -> Self {
        let settings = [
            "fsync = on",
            "commit_siblings = 0",
            "shared_buffers = 512MB",
            "min_wal_size = 1GB",
            "max_wal_size = 4GB",
        ];
        let mut postgres = Postgres::start_with(&settings).await;
        // The tests' small WAL segments would slow every commit.
        postgres.stop().await;
        let mut resize = postgres_program("pg_resetwal");
        Process::run(resize.arg("--wal-segsize=16").arg(postgres.data_directory())).await;
        postgres.restart().await;
        Self { options, postgres }
    }

    /// Makes each commit take about 1.2 ms, as with a standby or a network disk, or ends that.
    pub async fn slow_commits(&self, slow: bool) {
        self.postgres.set("commit_delay", if slow { "1000" } else { "0" }).await;
    }

    /// A full run's size, or a tenth of it in a quick run.
    pub fn scaled(&self, size: u64) -> u64 {
        if self.options.quick { size / 10 } else { size }
    }

    /// Makes a fresh table `items`, whose ids count from 0.
    pub async fn create_items(&self, rows: u64, value_bytes: usize) {
        let sql = self.postgres.sql().await;
        sql.execute(&format!(
            "DROP TABLE IF EXISTS items;
             CREATE TABLE items (id bigint, value text, name text, visits bigint NOT NULL DEFAULT 0)
                 WITH (fillfactor = 80);
             INSERT INTO items
             SELECT id, rpad(md5(id::text), {value_bytes}, md5(id::text)), 'name ' || id
             FROM generate_series(0, {rows} - 1) AS id;
             ALTER TABLE items ADD PRIMARY KEY (id)"
        ))
        .await;
        sql.execute("VACUUM ANALYZE items").await;
        self.postgres.admin().await.execute("CHECKPOINT").await;
    }

    pub fn config(&self, maps: &str, redis: SocketAddr) -> ProxyConfig {
        let config = ProxyConfig::new(maps)
            .set("redis.url", format!("redis://{redis}"))
            .set("postgres.url", self.postgres.url());
        match &self.options.proxy {
            Some(path) => config.program(path),
            None => config,
        }
    }

    pub async fn deploy(&self, maps: &str, settings: &[(&str, &str)]) -> Deployment {
        let redis = Redis::start().await;
        let config = self.config(maps, redis.address());
        let config = settings.iter().fold(config, |config, &(name, value)| config.set(name, value));
        Deployment { proxy: config.start().await, redis }
    }

    pub fn processes(&self, proxy: Option<&Process>, redis: &Redis) -> Processes {
        Processes {
            proxy: proxy.map(Process::pid),
            redis: Some(redis.process().pid()),
            postgres: Some(self.postgres.process().pid()),
        }
    }

    /// Gives each contestant one turn a round, starting with another one each round.
    pub async fn interleave(
        &self,
        names: &[&str],
        mut turn: impl AsyncFnMut(usize, Duration) -> Sample,
    ) -> Vec<Contestant> {
        let count = if self.options.alone { 1 } else { names.len() };
        let mut results: Vec<_> = names[..count]
            .iter()
            .map(|&name| Contestant { name: name.into(), samples: vec![] })
            .collect();
        for round in 0..self.options.rounds() {
            for contestant in (0..count).map(|place| (place + round) % count) {
                results[contestant].samples.push(turn(contestant, self.options.turn()).await);
            }
        }
        results
    }
}

/// The `nth` id in an order that visits each of `rows` once, and keeps neighbours apart.
pub fn scatter(nth: u64, rows: u64) -> u64 {
    const PRIME: u64 = 7919;
    nth * PRIME % rows
}

/// A write-through map of `items`, with the keys `<prefix><id>`.
pub fn map(prefix: &str, shape: &str) -> String {
    format!(
        "[[map]]\nkey = \"{prefix}<id>\"\ntable = \"items\"\nmode = \"write-through\"\n\
         on_del = \"evict\"\n{shape}\n"
    )
}

pub const STRING_SHAPE: &str = r#"string = "value""#;

pub struct Twemproxy {
    pub process: Process,
    pub port: Port,
    _files: (Port, Scratch),
}

impl Twemproxy {
    /// `None` if it is not installed.
    pub async fn start(redis: SocketAddr) -> Option<Self> {
        let program = ["nutcracker", "/usr/sbin/nutcracker"]
            .into_iter()
            .find(|program| Command::new(program).arg("--version").output().is_ok())?;
        let (port, stats, scratch) = (Port::reserve(), Port::reserve(), Scratch::new());
        let pool = format!(
            "bench:\n  listen: {}\n  redis: true\n  backlog: 4096\n  servers:\n    - {redis}:1\n",
            port.address()
        );
        let mut command = Command::new(program);
        command.arg("-c").arg(scratch.write("nutcracker.yml", pool));
        command.arg("-o").arg(scratch.path().join("log"));
        command.args(["-a", "127.0.0.1", "-s", &stats.number.to_string()]);
        let process = Process::spawn(&mut command);
        process.wait_for_port(port.address()).await;
        Some(Self { process, port, _files: (stats, scratch) })
    }
}
