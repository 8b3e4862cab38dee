//! The proxy's pools of connections to Postgres.

use crate::config::{ConfigError, PostgresConfig};
use crate::postgres::Database;

const CONTROL_CONNECTIONS: usize = 2;

pub struct Databases {
    /// For loads and writes.
    pub primary: Database,
    /// For heartbeats and the catalog, so that load cannot starve them.
    pub control: Database,
    pub standby: Option<Database>,
}

impl Databases {
    pub fn new(config: &PostgresConfig) -> Result<Self, ConfigError> {
        let pool = |url| Database::new(config, url, config.pool_size);
        Ok(Self {
            primary: pool(&config.url)?,
            control: Database::new(config, &config.url, CONTROL_CONNECTIONS)?,
            standby: config.replica_url.as_ref().map(pool).transpose()?,
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &Database> {
        [&self.primary, &self.control].into_iter().chain(&self.standby)
    }
}
