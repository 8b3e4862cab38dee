//! One application, as a careful Rust programmer writes it. Every contestant gets this same client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use deadpool_postgres::{Manager, Pool};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncCommands, AsyncConnectionConfig, IntoConnectionInfo};
use tokio::task::JoinSet;
use tokio_postgres::types::ToSql;
use tokio_postgres::{NoTls, Row};

use crate::harness::PATIENCE;
use crate::sample::{Meter, Processes, Sample, Tally};

pub const PREFIX: &str = "item:";
const POOL_SIZE: usize = 16;
const TTL_SECONDS: u64 = 3600;

#[derive(Clone, Copy)]
pub enum Job {
    Read(u64),
    Write { id: u64, bytes: usize },
    Increment(u64),
}

/// The next job, or `None` when there are none left.
pub type Jobs = Arc<dyn Fn() -> Option<Job> + Send + Sync>;

/// How the application uses its cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Strategy {
    /// A read is GET, and on a miss SELECT and SET. A write is UPDATE and DEL.
    CacheAside,
    /// A read is GET. A write is UPDATE.
    ReadThrough,
    /// A read is GET. A write is SET.
    WriteThrough,
}

/// The application's tasks, and how they connect to the cache.
#[derive(Clone, Copy)]
pub enum Tasks {
    /// Each has a connection of its own.
    Own(usize),
    /// All share one multiplexed connection.
    Shared(usize),
}

pub struct Application {
    workers: Vec<Worker>,
}

impl Application {
    pub async fn connect(
        strategy: Strategy,
        tasks: Tasks,
        postgres_url: &str,
        cache: SocketAddr,
    ) -> Self {
        let manager = Manager::new(postgres_url.parse().unwrap(), NoTls);
        let pool = Pool::builder(manager).max_size(POOL_SIZE).build().unwrap();
        let worker = async || Worker { strategy, pool: pool.clone(), cache: connect(cache).await };
        let workers = match tasks {
            Tasks::Own(count) => futures_util::future::join_all((0..count).map(|_| worker())).await,
            Tasks::Shared(count) => vec![worker().await; count],
        };
        Self { workers }
    }

    /// Brings the rows whose ids are below `rows` into the cache.
    pub async fn warm(&self, rows: u64) {
        let mut worker = self.workers[0].clone();
        let ids: Vec<_> = (0..rows).collect();
        // The second pass reads what the first stored, which puts it in a proxy's own memory.
        for _ in 0..2 {
            for ids in ids.chunks(1000) {
                worker.read_many(ids).await.expect("the cache can be warmed");
            }
        }
    }

    pub async fn run(&self, jobs: &Jobs, length: Duration, of: Processes) -> Sample {
        let meter = Meter::start(of);
        let until = Instant::now() + length;
        let tasks: JoinSet<_> =
            self.workers.iter().map(|worker| worker.clone().work(jobs.clone(), until)).collect();
        let tallies = tokio::time::timeout(length + PATIENCE, tasks.join_all()).await;
        meter.stop(tallies.expect("the contestant answers"))
    }
}

async fn connect(address: SocketAddr) -> MultiplexedConnection {
    let server = format!("redis://{address}").into_connection_info().unwrap();
    let server = server.set_tcp_settings(TcpSettings::default().set_nodelay(true));
    // A slow reply should count as slow, not as an error.
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let client = redis::Client::open(server).unwrap();
    let connection = client.get_multiplexed_async_connection_with_config(&config).await;
    connection.expect("the contestant listens")
}

fn key(id: u64) -> String {
    format!("{PREFIX}{id}")
}

#[derive(Clone)]
struct Worker {
    strategy: Strategy,
    pool: Pool,
    cache: MultiplexedConnection,
}

impl Worker {
    async fn work(mut self, jobs: Jobs, until: Instant) -> Tally {
        let mut tally = Tally::default();
        while let (started, Some(job)) = (Instant::now(), jobs())
            && started < until
        {
            let result = match job {
                Job::Read(id) => self.read(id).await,
                Job::Write { id, bytes } => self.write(id, bytes).await,
                Job::Increment(id) => self.increment(id).await,
            };
            if let Err(error) = result {
                tally.fail(&error.to_string());
            }
            tally.record(1, started.elapsed());
        }
        tally
    }

    async fn read(&mut self, id: u64) -> Result<()> {
        if self.cache.get::<_, Option<String>>(key(id)).await?.is_some() {
            return Ok(());
        }
        // Or a broken cache could look fast.
        ensure!(self.strategy == Strategy::CacheAside, "nil for a row that exists");
        let rows =
            self.query("SELECT value FROM items WHERE id = $1", &[&id.cast_signed()]).await?;
        Ok(self.cache.set_ex(key(id), rows[0].get::<_, &str>(0), TTL_SECONDS).await?)
    }

    async fn read_many(&mut self, ids: &[u64]) -> Result<()> {
        let mut reads = redis::pipe();
        for &id in ids {
            reads.get(key(id));
        }
        let values: Vec<Option<String>> = reads.query_async(&mut self.cache).await?;
        let misses = ids.iter().zip(values).filter(|(_, value)| value.is_none());
        let missing: Vec<_> = misses.map(|(id, _)| id.cast_signed()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        ensure!(self.strategy == Strategy::CacheAside, "nil for a row that exists");
        let mut fills = redis::pipe();
        for row in self.query("SELECT id, value FROM items WHERE id = ANY($1)", &[&missing]).await?
        {
            let (id, value): (i64, &str) = (row.get(0), row.get(1));
            fills.set_ex(key(id.cast_unsigned()), value, TTL_SECONDS);
        }
        Ok(fills.exec_async(&mut self.cache).await?)
    }

    async fn write(&mut self, id: u64, bytes: usize) -> Result<()> {
        // It differs each time, so that no write is a no-op.
        let value = format!("{:0bytes$}", fastrand::u64(..));
        if self.strategy == Strategy::WriteThrough {
            return Ok(self.cache.set(key(id), value).await?);
        }
        let sql = "UPDATE items SET value = $2 WHERE id = $1";
        self.query(sql, &[&id.cast_signed(), &value]).await?;
        self.invalidate(id).await
    }

    async fn increment(&mut self, id: u64) -> Result<()> {
        if self.strategy == Strategy::WriteThrough {
            return Ok(self.cache.incr(key(id), 1).await?);
        }
        let sql = "UPDATE items SET visits = visits + 1 WHERE id = $1 RETURNING visits";
        self.query(sql, &[&id.cast_signed()]).await?;
        self.invalidate(id).await
    }

    async fn invalidate(&mut self, id: u64) -> Result<()> {
        if self.strategy == Strategy::CacheAside {
            () = self.cache.del(key(id)).await?;
        }
        Ok(())
    }

    /// Holds a pooled connection only for the statement.
    async fn query(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let connection = self.pool.get().await?;
        let statement = connection.prepare_cached(sql).await?;
        Ok(connection.query(&statement, parameters).await?)
    }
}
