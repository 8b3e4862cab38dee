//! What serving, following and the command-line tools all start from.

use std::sync::Arc;

use crate::config::{Config, ConfigError, LiveConfig};
use crate::redis::Endpoint;
use crate::rows::{Databases, LiveSchema};
use crate::store::Names;
use crate::trust::Trust;
use crate::trust::ownership::Ownership;

#[derive(Clone)]
pub struct Backends {
    pub config: Arc<LiveConfig>,
    pub endpoint: Arc<Endpoint>,
    pub names: Arc<Names>,
    pub databases: Arc<Databases>,
    pub schema: Arc<LiveSchema>,
    pub trust: Arc<Trust>,
    pub ownership: Arc<Ownership>,
}

impl Backends {
    /// Connects to nothing yet.
    pub fn new(config: Config, purge_existing_keys: bool) -> Result<Self, ConfigError> {
        let databases = Arc::new(Databases::new(&config.postgres)?);
        let endpoint = Arc::new(Endpoint::new(&config.redis)?);
        let names = Arc::new(Names::new(&config.redis));
        let trust = Arc::new(Trust::new(&config.local_cache));
        let ownership = Ownership::new(&trust, &endpoint, &names, &config, purge_existing_keys);
        let ownership = Arc::new(ownership);
        let config = Arc::new(LiveConfig::new(config));
        let schema = Arc::new(LiveSchema::new(&config, &databases, &trust, &ownership));
        Ok(Self { config, endpoint, names, databases, schema, trust, ownership })
    }
}
