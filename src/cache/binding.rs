//! Keeps the maps bound to the catalog as it is now.

use std::sync::Arc;
use std::time::Duration;

use super::Cache;
use crate::config::Config;
use crate::mapping::schema::Schema;
use crate::postgres::catalog::Catalog;
use crate::postgres::{Database, DbError, functions};

/// The follower notices DDL and withdraws trust, so others need look only while they lack it.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

/// What the current schema was made from.
pub(super) struct Binding {
    config: Arc<Config>,
    catalog: Catalog,
}

impl Cache {
    /// Reads the catalog, and returns the schema as of some time after this call.
    pub async fn rebind(&self) -> Result<Arc<Schema>, DbError> {
        let mut binding = self.binding.lock().await;
        let config = self.config.load_full();
        let mut catalog = Catalog::read(&self.control, &config).await?;
        if let Some(known) = binding.as_ref().filter(|known| known.catalog != catalog)
            && known.catalog.fixed_in_sessions() != catalog.fixed_in_sessions()
        {
            let databases = [&self.database, &self.control].into_iter().chain(self.standby());
            databases.for_each(Database::retire_connections);
            catalog = Catalog::read(&self.control, &config).await?;
        }
        let same =
            |known: &Binding| Arc::ptr_eq(&known.config, &config) && known.catalog == catalog;
        if !binding.as_ref().is_some_and(same)
            || functions::have_changed(&self.control, &self.schema.load_full().functions).await?
        {
            let mut schema = catalog.bind(&self.control, &config).await?;
            schema.keep_patterns_of(&self.schema.load());
            let schema = Arc::new(schema);
            // Before the schema is used, so that DDL does not interrupt writes.
            self.keep_claims(&schema);
            self.schema.store(schema);
            *binding = Some(Binding { config, catalog });
            self.rebind_wanted.notify_one();
        }
        Ok(self.schema.load_full())
    }

    /// Switches to another configuration's maps, which the caller has checked.
    pub async fn replace_maps(&self, from: &Config) -> Result<(), DbError> {
        let (maps, plain_keys) = (from.maps.clone(), from.plain_keys.clone());
        let config = Config { maps, plain_keys, ..Config::clone(&self.config()) };
        self.config.store(Arc::new(config));
        self.maps_changed.notify_waiters();
        self.rebind().await.map(drop)
    }

    /// With no maps, the proxy keeps nothing in Redis and leaves Postgres alone.
    pub async fn wait_for_maps(&self) {
        loop {
            let changed = self.maps_changed.notified();
            if !self.config().maps.is_empty() {
                return;
            }
            changed.await;
        }
    }

    pub(super) async fn keep_bound(self: Arc<Self>) {
        let mut readings = self.trust.readings();
        let (mut complaints, mut epoch) = (Vec::new(), None);
        let mut asked = false;
        loop {
            self.wait_for_maps().await;
            let schema = self.schema.load_full();
            let doubtful = schema.faults().next().is_some()
                || schema.maps().any(|map| self.trust.distrust(map).is_some());
            if (asked || doubtful)
                && let Err(error) = self.rebind().await
                && self.binding.lock().await.is_none()
            {
                let reason = format!("the catalog has not been read yet: Postgres: {error}");
                self.schema.store(Arc::new(Schema::unbound(&self.config().maps, &reason)));
            }
            self.claim_new_patterns(&mut complaints).await;
            tokio::time::sleep(SHORTEST_PAUSE).await;
            let new_epoch = readings.wait_for(|reading| {
                let current = reading.as_ref().ok().map(|record| record.epoch.clone());
                std::mem::replace(&mut epoch, current.clone()) != current
            });
            asked = tokio::select! {
                () = self.rebind_wanted.notified() => true,
                () = async { drop(new_epoch.await) } => false,
                () = tokio::time::sleep(CHECK_INTERVAL) => false,
            };
        }
    }

    /// Looks again only for a new schema: the search walks all of Redis.
    async fn claim_new_patterns(&self, complaints: &mut Vec<u64>) {
        let schema = self.schema.load_full();
        let unowned =
            || schema.maps().filter(|map| !self.trust.owns(map)).map(|map| map.fingerprint);
        if unowned().all(|fingerprint| complaints.contains(&fingerprint)) {
            return;
        }
        if let Ok(links) = self.trust.links()
            && let Ok(messages) = self.claim_patterns(&links.shards, &schema).await
        {
            messages.iter().for_each(|message| tracing::error!("{message}"));
            *complaints = unowned().collect();
        }
    }
}
