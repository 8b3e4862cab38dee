//! The caching strategies that people write by hand, straight on Redis and Postgres.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use deadpool_postgres::{Manager, Pool};
use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue};
use tokio::sync::Mutex;
use tokio_postgres::NoTls;

use crate::checker::history::{Action, Answer, Map, Operation, Outcome, Rows};
use crate::clock::{Clock, sleep_ms};
use crate::node::Node;
use crate::session::Session;

pub const SECOND_DELETE_AFTER: Duration = Duration::from_millis(100);
const TTL_SECONDS: u64 = 3600;
const LOCK_MS: u64 = 1000;
/// The same as a proxy's.
const POOL_SIZE: usize = 8;
const UNLOCK: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    DatabaseThenCache,
    CacheThenDatabase,
    DeleteThenUpdate,
    UpdateThenDelete,
    DoubleDelete,
    Lock,
}

pub const STRATEGIES: [(Strategy, &str); 6] = [
    (Strategy::DatabaseThenCache, "Update the database, then the cache"),
    (Strategy::CacheThenDatabase, "Update the cache, then the database"),
    (Strategy::DeleteThenUpdate, "Delete, then update"),
    (Strategy::UpdateThenDelete, "Update, then delete"),
    (Strategy::DoubleDelete, "Delayed double delete"),
    (Strategy::Lock, "A Redis lock for each key"),
];

/// One instance of the application. Its clients share a pool and a multiplexed connection.
#[derive(Clone)]
pub struct Application {
    strategy: Strategy,
    node: Arc<Node>,
    pool: Pool,
    redis: Arc<Mutex<Option<MultiplexedConnection>>>,
}

impl Application {
    pub fn new(strategy: Strategy, node: Arc<Node>) -> Self {
        let url = format!("postgres://app@{}/shop", node.postgres_link.address());
        let pool = Pool::builder(Manager::new(url.parse().unwrap(), NoTls)).max_size(POOL_SIZE);
        Self { strategy, node, pool: pool.build().unwrap(), redis: Arc::default() }
    }

    async fn call<T: FromRedisValue>(&self, command: Cmd) -> Result<T> {
        let mut connection = {
            let mut shared = self.redis.lock().await;
            match &*shared {
                Some(connection) => connection.clone(),
                None => {
                    let url = format!("redis://{}", self.node.cache_address()?);
                    let fresh =
                        redis::Client::open(url)?.get_multiplexed_async_connection().await?;
                    shared.insert(fresh).clone()
                }
            }
        };
        let reply = command.query_async(&mut connection).await;
        if reply.as_ref().is_err_and(redis::RedisError::is_unrecoverable_error) {
            *self.redis.lock().await = None;
        }
        Ok(reply?)
    }

    async fn store(&self, key: &str, value: i64) -> Result<()> {
        self.call(Cmd::set_ex(key, value, TTL_SECONDS)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.call(Cmd::del(key)).await
    }

    async fn select(&self, id: i64) -> Result<i64> {
        let connection = self.pool.get().await?;
        let statement = connection.prepare_cached("SELECT v FROM plain WHERE id = $1").await?;
        Ok(connection.query_one(&statement, &[&id]).await?.get(0))
    }

    async fn update(&self, id: i64, value: i64) -> Result<()> {
        let connection = self.pool.get().await?;
        let statement = connection.prepare_cached("UPDATE plain SET v = $2 WHERE id = $1").await?;
        connection.execute(&statement, &[&id, &value]).await?;
        Ok(())
    }

    async fn load(&self, key: &str, id: i64) -> Result<i64> {
        let value = self.select(id).await?;
        // A failed fill is only a later miss.
        let _ = self.store(key, value).await;
        Ok(value)
    }

    /// Runs `work` under the key's lock, or returns `None` after a pause if the lock is taken.
    async fn locked<T>(
        &self,
        key: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let (lock, token) = (format!("lock:{key}"), fastrand::u64(..));
        let take = redis::cmd("SET").arg(&lock).arg(token).arg("NX").arg("PX").arg(LOCK_MS).clone();
        if self.call::<Option<String>>(take).await?.is_none() {
            sleep_ms(1).await;
            return Ok(None);
        }
        let result = work.await;
        let _: Result<()> =
            self.call(redis::cmd("EVAL").arg(UNLOCK).arg(1).arg(&lock).arg(token).clone()).await;
        result.map(Some)
    }

    async fn read(&self, key: &str, id: i64) -> Result<i64> {
        loop {
            let value = match self.call(Cmd::get(key)).await {
                Ok(Some(value)) => Some(value),
                Ok(None) if self.strategy == Strategy::Lock => {
                    self.locked(key, self.load(key, id)).await?
                }
                Ok(None) => Some(self.load(key, id).await?),
                Err(_) => Some(self.select(id).await?),
            };
            if let Some(value) = value {
                return Ok(value);
            }
        }
    }

    async fn write(&self, key: &str, id: i64, value: i64) -> Result<()> {
        let (update, store, delete) =
            (|| self.update(id, value), || self.store(key, value), || self.delete(key));
        match self.strategy {
            Strategy::DatabaseThenCache => in_turn(update(), store()).await,
            Strategy::CacheThenDatabase => in_turn(store(), update()).await,
            Strategy::DeleteThenUpdate => in_turn(delete(), update()).await,
            Strategy::UpdateThenDelete => in_turn(update(), delete()).await,
            Strategy::DoubleDelete => {
                let result = in_turn(delete(), update()).await;
                let (application, key) = (self.clone(), key.to_owned());
                tokio::spawn(self.node.life.lock().clone().run_until_cancelled_owned(async move {
                    tokio::time::sleep(SECOND_DELETE_AFTER).await;
                    application.delete(&key).await
                }));
                result
            }
            Strategy::Lock => {
                let steps = || in_turn(delete(), in_turn(update(), store()));
                while self.locked(key, steps()).await?.is_none() {}
                Ok(())
            }
        }
    }
}

async fn in_turn(
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    first.await?;
    second.await
}

impl Session for Application {
    async fn connect(&mut self) -> bool {
        true
    }

    async fn perform(&mut self, rows: Rows, pipeline: &mut [Operation], clock: Clock) {
        let life = self.node.life.lock().clone();
        for operation in pipeline {
            let step = &mut operation.steps[0];
            let (key, id) = (rows.key(step.row, Map::String), rows.id(step.row));
            let work = async {
                match step.action {
                    Action::Set(value) => {
                        self.write(&key, id, value).await.map(|()| Answer::Silent)
                    }
                    _ => self.read(&key, id).await.map(|value| Answer::Value(Some(value))),
                }
            };
            if let Some(Ok(answer)) = life.run_until_cancelled(work).await {
                step.answer = answer;
                (operation.end, operation.outcome) = (clock.now(), Outcome::Answered);
            }
        }
    }
}
