//! The baseline: cache-aside as a careful Rust programmer writes it by hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use deadpool_postgres::{Manager, Pool};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;
use tokio_postgres::NoTls;

use crate::sample::{Meter, Processes, Sample, Tally};

const POOL_SIZE: usize = 16;
const TTL_SECONDS: u64 = 3600;

#[derive(Clone, Copy)]
pub enum Job {
    Read(u64),
    Write(u64),
    Increment(u64),
}

/// The next job, or `None` when there are none left.
pub type Jobs = Arc<dyn Fn() -> Option<Job> + Send + Sync>;

/// What every contestant writes: 100 bytes that differ each time, so that no write is a no-op.
pub fn new_value() -> String {
    format!("{:0100}", fastrand::u64(..))
}

#[derive(Clone)]
pub struct Application {
    pool: Pool,
    redis: MultiplexedConnection,
}

impl Application {
    pub async fn connect(postgres_url: &str, redis_url: &str) -> Self {
        let manager = Manager::new(postgres_url.parse().unwrap(), NoTls);
        let redis = redis::Client::open(redis_url).unwrap();
        Self {
            pool: Pool::builder(manager).max_size(POOL_SIZE).build().unwrap(),
            redis: redis.get_multiplexed_async_connection().await.unwrap(),
        }
    }

    pub async fn run(&self, jobs: &Jobs, tasks: usize, length: Duration, of: Processes) -> Sample {
        let meter = Meter::start(of);
        let until = Instant::now() + length;
        let tasks: JoinSet<_> =
            (0..tasks).map(|_| self.clone().work(jobs.clone(), until)).collect();
        meter.stop(tasks.join_all().await)
    }

    async fn work(mut self, jobs: Jobs, until: Instant) -> Tally {
        let mut tally = Tally::default();
        while let (started, Some(job)) = (Instant::now(), jobs())
            && started < until
        {
            if let Err(error) = self.perform(job).await {
                tally.fail(&error.to_string());
            }
            tally.record(1, started.elapsed());
        }
        tally
    }

    async fn perform(&mut self, job: Job) -> anyhow::Result<()> {
        let (Job::Read(id) | Job::Write(id) | Job::Increment(id)) = job;
        let (key, id) = (format!("item:{id}"), id.cast_signed());
        match job {
            Job::Read(_) => {
                if self.redis.get::<_, Option<String>>(&key).await?.is_none() {
                    let row = self.query("SELECT value FROM items WHERE id = $1", &[&id]).await?;
                    () = self.redis.set_ex(&key, row[0].get::<_, &str>(0), TTL_SECONDS).await?;
                }
                return Ok(());
            }
            Job::Write(_) => {
                self.query("UPDATE items SET value = $2 WHERE id = $1", &[&id, &new_value()])
                    .await?
            }
            Job::Increment(_) => {
                let sql = "UPDATE items SET visits = visits + 1 WHERE id = $1 RETURNING visits";
                self.query(sql, &[&id]).await?
            }
        };
        Ok(self.redis.del(&key).await?)
    }

    /// Holds a pooled connection only for the statement.
    async fn query(
        &self,
        sql: &str,
        parameters: &[&(dyn tokio_postgres::types::ToSql + Sync)],
    ) -> anyhow::Result<Vec<tokio_postgres::Row>> {
        let connection = self.pool.get().await?;
        let statement = connection.prepare_cached(sql).await?;
        Ok(connection.query(&statement, parameters).await?)
    }
}
