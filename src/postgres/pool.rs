//! The connection pool, and pipelines of statements on one connection.

use std::time::Duration;

use deadpool_postgres::{Hook, HookError, Manager, Object, Pool, PoolError};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::types::ToSql;

use super::statement::{Record, Statement};
use super::{DbError, connect};
use crate::config::{ConfigError, PostgresConfig, PostgresUrl};

/// Clients choose which columns they write together, so the set of statements has no natural end.
const MAX_PREPARED: usize = 512;

/// The settings that decide a value's text form, whatever the server's defaults are.
pub const TEXT_FORM: [(&str, &str); 6] = [
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO,MDY"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
];

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    pub tls: connect::ReloadableTls,
    /// Behind a pooler, each transaction must bring its own settings.
    local_settings: Option<String>,
    pub timeout: Duration,
}

impl Database {
    pub fn new(
        config: &PostgresConfig,
        url: &PostgresUrl,
        size: usize,
    ) -> Result<Self, ConfigError> {
        let (client, tls) = connect::client_config(url)?;
        let tls = connect::ReloadableTls::new(url, tls);
        let mut pool = Pool::builder(Manager::new(client, tls.clone())).max_size(size);
        let settings = settings(config);
        if !config.pooler {
            let settings = settings.clone();
            pool = pool.post_create(Hook::async_fn(move |client, _| {
                let settings = settings.clone();
                Box::pin(async move {
                    client.batch_execute(&settings).await.map_err(HookError::Backend)
                })
            }));
        }
        let pool = pool.build().map_err(|error| ConfigError::new(error.to_string()))?;
        Ok(Self {
            pool,
            tls,
            local_settings: config.pooler.then_some(settings),
            timeout: config.timeout,
        })
    }

    pub async fn session(&self, deadline: Instant) -> Result<Session, DbError> {
        let client =
            timeout_at(deadline, self.pool.get()).await.map_err(|_| DbError::timed_out())?;
        let client = client.map_err(|error| match error {
            PoolError::Backend(error) => DbError::from(error),
            other => DbError::unavailable(other.to_string()),
        })?;
        Ok(Session {
            client: Some(client),
            pooled: self.local_settings.is_some(),
            reusable: true,
            deadline,
        })
    }

    /// Opens a transaction. `mode` is what follows BEGIN, and may go on with further commands.
    pub fn begin(&self, mode: &str, then: &str) -> Statement {
        Statement::command(format!(
            "BEGIN {mode};{};{then}",
            self.local_settings.as_deref().unwrap_or("")
        ))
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
        let wrapped = statements.len() > 1 || self.local_settings.is_some();
        if wrapped {
            statements.insert(0, self.begin("ISOLATION LEVEL REPEATABLE READ", ""));
            statements.push(Statement::command("COMMIT"));
        }
        let mut session = self.session(deadline).await?;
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

fn settings(config: &PostgresConfig) -> String {
    let scope = if config.pooler { "LOCAL" } else { "SESSION" };
    let timeout = config.timeout.as_millis().to_string();
    // Ends the transaction of a frozen proxy long before its intents expire.
    let idle = (config.timeout * 3).as_millis().to_string();
    let limits = [
        ("statement_timeout", timeout.as_str()),
        ("idle_in_transaction_session_timeout", idle.as_str()),
        ("plan_cache_mode", "force_generic_plan"),
        ("jit", "off"),
    ];
    let set = |(name, value): &(&str, &str)| format!("SET {scope} {name} = '{value}';");
    format!(
        "{} SELECT set_config('synchronous_commit', 'on', {}) \
         WHERE current_setting('synchronous_commit') = 'off'",
        TEXT_FORM.iter().chain(&limits).map(set).collect::<String>(),
        config.pooler
    )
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
