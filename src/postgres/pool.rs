//! The connection pool, and pipelines of statements on one connection.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::{Hook, HookError, Manager, Object, Pool, PoolError};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_postgres::tls::TlsStream;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Connection, Socket};

use super::connect;
use super::error::DbError;
use super::settings::Settings;
use super::statement::{Record, Statement};
use crate::config::{ConfigError, PostgresConfig, PostgresUrl};

/// Clients choose which columns they write together, so the set of statements has no natural end.
const MAX_PREPARED: usize = 512;

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    client_config: Arc<tokio_postgres::Config>,
    pub tls: connect::ReloadableTls,
    settings: Arc<Settings>,
    /// Connections that were made before this are not used again.
    retired_before: Arc<Mutex<std::time::Instant>>,
    pub timeout: Duration,
}

impl Database {
    pub fn new(
        config: &PostgresConfig,
        url: &PostgresUrl,
        size: usize,
    ) -> Result<Self, ConfigError> {
        let (client_config, tls) = connect::client_config(url)?;
        let tls = connect::ReloadableTls::new(url, tls);
        let settings = Arc::new(Settings::new(config));
        let retired_before = Arc::new(Mutex::new(std::time::Instant::now()));
        let pool = Pool::builder(Manager::new(client_config.clone(), tls.clone()))
            .max_size(size)
            .post_create(set_up(settings.clone(), config.replica_url.as_ref() == Some(url)))
            .pre_recycle(refuse_retired(retired_before.clone()))
            .build()
            .map_err(|error| ConfigError::new(error.to_string()))?;
        let client_config = Arc::new(client_config);
        Ok(Self { pool, client_config, tls, settings, retired_before, timeout: config.timeout })
    }

    pub async fn session(&self, deadline: Instant) -> Result<Session, DbError> {
        let client =
            timeout_at(deadline, self.pool.get()).await.map_err(|_| DbError::timed_out())?;
        let client = client.map_err(|error| match error {
            PoolError::Backend(error) => DbError::from(error),
            PoolError::PostCreateHook(HookError::Message(cause)) => DbError::unavailable(cause),
            other => DbError::unavailable(other.to_string()),
        })?;
        Ok(Session {
            client: Some(client),
            pooled: self.settings.is_behind_pooler(),
            reusable: true,
            deadline,
        })
    }

    /// Opens a transaction on a session that the caller already has. `mode` is what follows BEGIN,
    /// and may go on with further commands.
    pub fn begin(&self, mode: &str, then: &str) -> Statement {
        Statement::command(format!("BEGIN {mode};{};{then}", self.settings.for_transaction()))
    }

    /// A connection outside the pool, for a caller that must see the server's notices.
    pub(super) async fn connect(
        &self,
    ) -> Result<(Client, Connection<Socket, impl TlsStream + Unpin + use<>>), DbError> {
        Ok(self.client_config.connect(self.tls.clone()).await?)
    }

    /// From now on, only new sessions are handed out.
    pub fn retire_connections(&self) {
        *self.retired_before.lock() = std::time::Instant::now();
    }

    /// Runs one statement in a transaction of its own.
    pub async fn query(&self, statement: Statement) -> Result<Vec<Record>, DbError> {
        let deadline = Instant::now() + self.timeout;
        Ok(self.snapshot(vec![statement], deadline).await?.pop().unwrap_or_default())
    }

    /// Runs statements that all see one snapshot, in one round trip.
    pub async fn snapshot(
        &self,
        mut statements: Vec<Statement>,
        deadline: Instant,
    ) -> Result<Vec<Vec<Record>>, DbError> {
        let mut session = self.session(deadline).await?;
        let wrapped = statements.len() > 1 || session.pooled;
        if wrapped {
            statements.insert(0, self.begin("ISOLATION LEVEL REPEATABLE READ", ""));
            statements.push(Statement::command("COMMIT"));
        }
        let result = session.run(&statements).await;
        session.reusable |= result.as_ref().is_err_and(|e| !wrapped && !e.spoils_connection());
        let mut results = result?;
        if wrapped {
            results.pop();
            results.remove(0);
        }
        Ok(results)
    }

    pub fn close_idle(&self, idle_timeout: Duration) {
        self.pool
            .retain(|client, metrics| !client.is_closed() && metrics.last_used() < idle_timeout);
    }

    /// How many connections are idle, and how many busy.
    pub fn connections(&self) -> (usize, usize) {
        let status = self.pool.status();
        (status.available, status.size.saturating_sub(status.available))
    }
}

fn set_up(settings: Arc<Settings>, may_be_standby: bool) -> Hook {
    Hook::async_fn(move |client, _| {
        let settings = settings.clone();
        Box::pin(async move {
            let server = settings.set_up(client).await.map_err(HookError::Backend)?;
            // Its rows may be of any age.
            if server.is_standby && !may_be_standby {
                let fault = "`postgres.url` leads to a standby; point it at the primary";
                return Err(HookError::message(fault));
            }
            Ok(())
        })
    })
}

fn refuse_retired(retired_before: Arc<Mutex<std::time::Instant>>) -> Hook {
    Hook::sync_fn(move |_, metrics| {
        if metrics.created < *retired_before.lock() {
            return Err(HookError::message("the connection is retired"));
        }
        Ok(())
    })
}

/// A connection on loan. It goes back to the pool only if it is known to be idle.
pub struct Session {
    client: Option<Object>,
    pooled: bool,
    reusable: bool,
    pub deadline: Instant,
}

impl Session {
    /// Sends all the statements at once. The error is that of the first one to fail.
    pub async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Vec<Record>>, DbError> {
        self.reusable = false;
        let results = timeout_at(self.deadline, self.pipeline(statements)).await;
        let results = results.map_err(|_| DbError::timed_out())??;
        self.reusable = true;
        Ok(results)
    }

    /// Does the part of `run` that sends none of the statements.
    pub async fn prepare(&mut self, statements: &[Statement]) -> Result<(), DbError> {
        let prepared = timeout_at(self.deadline, self.prepared(statements)).await;
        prepared.map_err(|_| DbError::timed_out())?.map(drop)
    }

    /// Closes the connection on drop, which makes Postgres roll back.
    pub fn discard(&mut self) {
        self.reusable = false;
    }

    fn client(&self) -> &Object {
        self.client.as_ref().expect("present until dropped")
    }

    async fn prepared(
        &self,
        statements: &[Statement],
    ) -> Result<Vec<Option<tokio_postgres::Statement>>, DbError> {
        let client = self.client();
        if client.statement_cache.size() > MAX_PREPARED {
            client.statement_cache.clear();
        }
        let mut prepared = Vec::with_capacity(statements.len());
        for statement in statements {
            prepared.push(match &statement.params {
                Some(params) if !self.pooled => {
                    let types: Vec<_> =
                        params.iter().map(|param| param.array_type.clone()).collect();
                    Some(client.prepare_typed_cached(&statement.sql, &types).await?)
                }
                _ => None,
            });
        }
        Ok(prepared)
    }

    async fn pipeline(&self, statements: &[Statement]) -> Result<Vec<Vec<Record>>, DbError> {
        let client = self.client();
        let prepared = self.prepared(statements).await?;
        // The driver sends a query when its future is first polled, and these are polled in order.
        let queries = statements.iter().zip(&prepared).map(|(statement, prepared)| async move {
            let Some(params) = &statement.params else {
                return client.batch_execute(&statement.sql).await.map(|()| Vec::new());
            };
            let values = params.iter().map(|param| &param.values as &(dyn ToSql + Sync));
            match prepared {
                Some(prepared) => client.query(prepared, &values.collect::<Vec<_>>()).await,
                None => {
                    let types = params.iter().map(|param| param.array_type.clone());
                    client.query_typed(&statement.sql, &values.zip(types).collect::<Vec<_>>()).await
                }
            }
        });
        let results = futures_util::future::join_all(queries).await.into_iter();
        results.map(|rows| Ok(rows?.into_iter().map(Record).collect())).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(client) = self.client.take().filter(|_| !self.reusable) {
            drop(Object::take(client));
        }
    }
}
