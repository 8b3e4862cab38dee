//! Keeps the maps bound to the catalog as it is now.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Mutex, Notify};

use super::databases::Databases;
use crate::config::{Config, LiveConfig};
use crate::failure::Failure;
use crate::mapping::schema::Schema;
use crate::postgres::catalog::Catalog;
use crate::postgres::{Database, DbError, functions};
use crate::trust::Trust;
use crate::trust::ownership::Ownership;

/// The follower notices DDL and withdraws trust, so others need look only while they lack it.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

/// What the current schema was made from.
struct Binding {
    config: Arc<Config>,
    catalog: Catalog,
}

pub struct LiveSchema {
    schema: ArcSwap<Schema>,
    binding: Mutex<Option<Binding>>,
    rebind_wanted: Notify,
    config: Arc<LiveConfig>,
    databases: Arc<Databases>,
    trust: Arc<Trust>,
    ownership: Arc<Ownership>,
}

impl LiveSchema {
    pub fn new(
        config: &Arc<LiveConfig>,
        databases: &Arc<Databases>,
        trust: &Arc<Trust>,
        ownership: &Arc<Ownership>,
    ) -> Self {
        let unbound = Schema::unbound(&config.get().maps, "the catalog has not been read yet");
        Self {
            schema: ArcSwap::from_pointee(unbound),
            binding: Mutex::new(None),
            rebind_wanted: Notify::new(),
            config: config.clone(),
            databases: databases.clone(),
            trust: trust.clone(),
            ownership: ownership.clone(),
        }
    }

    #[inline]
    pub fn current(&self) -> Arc<Schema> {
        self.schema.load_full()
    }

    /// Reads the catalog, and returns the schema as of some time after this call.
    pub async fn rebind(&self) -> Result<Arc<Schema>, DbError> {
        let mut binding = self.binding.lock().await;
        let config = self.config.get();
        let mut catalog = Catalog::read(&self.databases.control, &config).await?;
        if let Some(known) = binding.as_ref().filter(|known| known.catalog != catalog)
            && known.catalog.fixed_in_sessions() != catalog.fixed_in_sessions()
        {
            self.databases.all().for_each(Database::retire_connections);
            catalog = Catalog::read(&self.databases.control, &config).await?;
        }
        let same =
            |known: &Binding| Arc::ptr_eq(&known.config, &config) && known.catalog == catalog;
        if !binding.as_ref().is_some_and(same)
            || functions::have_changed(&self.databases.control, &self.schema.load_full().functions)
                .await?
        {
            let mut schema = catalog.bind(&self.databases.control, &config).await?;
            schema.keep_patterns_of(&self.schema.load());
            let schema = Arc::new(schema);
            // Before the schema is used, so that DDL does not interrupt writes.
            self.ownership.keep_claims(&schema, &config.plain_keys);
            self.schema.store(schema);
            *binding = Some(Binding { config, catalog });
            self.rebind_wanted.notify_one();
        }
        Ok(self.schema.load_full())
    }

    /// Passes the error on, and reads the catalog again soon if DDL may be its cause.
    pub fn note_failure(&self, error: DbError) -> Failure {
        if error.suggests_ddl() {
            self.rebind_wanted.notify_one();
        }
        error.into()
    }

    pub async fn keep_bound(self: Arc<Self>) {
        let mut records = self.trust.record_updates();
        let (mut complaints, mut epoch) = (Vec::new(), None);
        let mut asked = false;
        loop {
            self.config.wait_for_maps().await;
            let schema = self.schema.load_full();
            let doubtful = schema.faults().next().is_some()
                || schema.maps().any(|map| self.trust.distrust(map).is_some());
            if (asked || doubtful)
                && let Err(error) = self.rebind().await
                && self.binding.lock().await.is_none()
            {
                let reason = format!("the catalog has not been read yet: Postgres: {error}");
                self.schema.store(Arc::new(Schema::unbound(&self.config.get().maps, &reason)));
            }
            self.claim_new_patterns(&mut complaints).await;
            tokio::time::sleep(SHORTEST_PAUSE).await;
            let new_epoch = records.wait_for(|reading| {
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
            && let Ok(messages) = self.ownership.claim_patterns(&links.shards, &schema).await
        {
            messages.iter().for_each(|message| tracing::error!("{message}"));
            *complaints = unowned().collect();
        }
    }
}
