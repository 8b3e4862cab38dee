//! SIGHUP: new maps and certificates under open connections.

use std::sync::Arc;

use anyhow::Context;

use super::{Server, startup};
use crate::config::{Config, Source};
use crate::net::{Dialer, tls};
use crate::postgres::catalog::Catalog;
use crate::postgres::publication;

impl Server {
    /// Switches to the maps and certificates of `config`, unless any of them has a fault.
    pub async fn reload(&self, config: Config) -> anyhow::Result<()> {
        let (engine, running) = (&self.shared.engine, &self.shared.config);
        let candidate = Config {
            maps: config.maps.clone(),
            plain_keys: config.plain_keys.clone(),
            ..running.clone()
        };
        // A half-written file must not take TLS off a connection that has it.
        anyhow::ensure!(
            config.tls.is_some() == running.tls.is_some()
                && config.redis.url.tls == running.redis.url.tls,
            "turning TLS on or off needs a restart"
        );
        let dialer = Dialer::new(&config.redis)?;
        config.tls.as_ref().map(tls::server_config).transpose()?;
        // Certificates must be renewable while a server is down, perhaps for want of them.
        let maps_differ = candidate.maps != engine.backends.config.get().maps
            || candidate.plain_keys != engine.backends.config.get().plain_keys;
        if maps_differ && !candidate.maps.is_empty() {
            self.admit_maps(&candidate).await?;
        }
        engine.backends.databases.primary.tls.reload()?;
        engine.backends.databases.control.tls.reload()?;
        engine
            .backends
            .databases
            .standby
            .as_ref()
            .map(|standby| standby.tls.reload())
            .transpose()?;
        self.listener.reload_tls(config.tls.as_ref())?;
        engine.backends.endpoint.set_dialer(dialer);
        if maps_differ {
            // Should this fail, the cache binds the new maps as soon as Postgres answers.
            engine.backends.config.replace_maps(&candidate);
            let _ = engine.backends.schema.rebind().await;
        }
        if (Config { tls: config.tls.clone(), ..candidate }) != config {
            tracing::warn!("other settings have changed too, and take effect only after a restart");
        }
        Ok(())
    }

    async fn admit_maps(&self, candidate: &Config) -> anyhow::Result<()> {
        let (engine, database) =
            (&self.shared.engine, &self.shared.engine.backends.databases.control);
        let catalog = Catalog::read(database, candidate).await.context("Postgres")?;
        let schema = Arc::new(catalog.bind(database, candidate).await.context("Postgres")?);
        startup::refuse(schema.faults().map(str::to_owned).collect())?;
        if candidate.changes.source == Source::Wal {
            let rehearsal =
                publication::rehearse(database, &schema, &candidate.postgres.publication);
            rehearsal.await.context("Postgres")?.map_err(anyhow::Error::msg)?;
        }
        Ok(startup::refuse(startup::claim_keys(engine, &schema).await.context("Redis")?)?)
    }
}
