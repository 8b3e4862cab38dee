//! Where a load finds rows.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::failure::Failure;
use crate::mapping::map::{Key, Map};
use crate::rows::loader::{Loaded, Loader};
use crate::rows::{Databases, LiveSchema};

/// Writes that have been acknowledged and that Postgres does not have yet.
pub trait PendingWrites: Send + Sync {
    /// Whether this map may have any.
    fn covers(&self, map: &Map) -> bool;

    /// As `Sources::load`.
    fn load<'a>(
        &'a self,
        loader: &'a Loader,
        keys: &'a [Key],
        atomic: bool,
    ) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>>;
}

pub struct Sources {
    pub primary: Loader,
    /// Prefers `replica_url`.
    pub standby: Option<Loader>,
    pub pending: Arc<dyn PendingWrites>,
    pub schema: Arc<LiveSchema>,
}

impl Sources {
    pub fn new(
        databases: &Databases,
        schema: &Arc<LiveSchema>,
        pending: Arc<dyn PendingWrites>,
    ) -> Self {
        let loader = |standby| Loader::new(databases.primary.clone(), standby);
        let standby = databases.standby.clone().map(Some).map(loader);
        Self { primary: loader(None), standby, pending, schema: schema.clone() }
    }

    /// The keys' values as of some time after this call; with `atomic`, all as of the same time.
    pub async fn load(
        &self,
        loader: &Loader,
        keys: Vec<Key>,
        atomic: bool,
    ) -> Result<Vec<Loaded>, Failure> {
        if keys.iter().any(|key| self.pending.covers(&key.map)) {
            return self.pending.load(loader, &keys, atomic && keys.len() > 1).await;
        }
        loader.load(keys).await.map_err(|error| self.schema.note_failure(error))
    }
}
