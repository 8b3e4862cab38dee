//! The settings of the proxy's sessions. None of them changes what an expression evaluates to, so
//! defaults, triggers and `where` behave as they do for any other client.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio_postgres::{Client, SimpleQueryMessage};

use super::backend_key::announced_pid;
use crate::config::PostgresConfig;

pub struct Settings {
    /// Calls of `set_config` that last for the session.
    for_session: String,
    /// A command with the same effect until the transaction ends.
    for_transaction: String,
    /// Set by the configuration, or by the first connection that turns out to lead to a pooler.
    behind_pooler: AtomicBool,
}

/// What a new connection leads to.
pub struct Server {
    pub is_standby: bool,
}

impl Settings {
    pub fn new(config: &PostgresConfig) -> Self {
        Self {
            for_session: set_config_calls(config, false),
            for_transaction: format!("SELECT {}", set_config_calls(config, true)),
            behind_pooler: AtomicBool::new(config.pooler),
        }
    }

    /// Whether sessions are shared with others, so that nothing may be left in them. This is known
    /// once a connection has been made.
    pub fn is_behind_pooler(&self) -> bool {
        self.behind_pooler.load(SeqCst)
    }

    /// What each transaction must start with.
    pub fn for_transaction(&self) -> &str {
        if self.is_behind_pooler() { &self.for_transaction } else { "" }
    }

    /// Applies the settings if the session is the connection's own, in one round trip.
    pub async fn set_up(&self, client: &Client) -> Result<Server, tokio_postgres::Error> {
        let is_direct = match announced_pid(client).await {
            Some(pid) if !self.is_behind_pooler() => format!("pg_backend_pid() = {pid}"),
            _ => "false".to_owned(),
        };
        let sql = format!(
            "SELECT pg_is_in_recovery(), CASE WHEN {is_direct} THEN concat({}) END IS NOT NULL",
            self.for_session
        );
        let answer = client.simple_query(&sql).await?;
        let is_true = |column| {
            answer.iter().any(|message| {
                matches!(message, SimpleQueryMessage::Row(row)
                    if row.try_get(column).is_ok_and(|cell| cell == Some("t")))
            })
        };
        self.behind_pooler.fetch_or(!is_true(1), SeqCst);
        Ok(Server { is_standby: is_true(0) })
    }
}

fn set_config_calls(config: &PostgresConfig, is_local: bool) -> String {
    let timeout = config.timeout.as_millis().to_string();
    // Ends the transaction of a frozen proxy long before its intents expire.
    let idle = (config.timeout * 3).as_millis().to_string();
    let limits = [
        ("statement_timeout", timeout.as_str()),
        ("idle_in_transaction_session_timeout", idle.as_str()),
        ("plan_cache_mode", "force_generic_plan"),
        ("jit", "off"),
    ];
    let limits = limits.map(|(name, value)| format!("set_config('{name}', '{value}', {is_local})"));
    format!(
        "{}, CASE WHEN current_setting('synchronous_commit') = 'off' \
         THEN set_config('synchronous_commit', 'on', {is_local}) END",
        limits.join(", ")
    )
}
