//! SIGHUP: new maps and certificates under open connections.

use std::sync::Arc;

use anyhow::Context;

use super::shared::Shared;
use super::startup;
use crate::backends::Backends;
use crate::config::{Config, Source};
use crate::net::{Dialer, Listener, tls};
use crate::postgres::catalog::Catalog;
use crate::postgres::publication;

/// Switches to the maps and certificates of `config`, unless any of them has a fault.
pub async fn reload(shared: &Shared, listener: &Listener, config: Config) -> anyhow::Result<()> {
    let (backends, running) = (&shared.engine.backends, &shared.config);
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
    // Unchanged maps are not checked, so that certificates can be renewed while a server is
    // unreachable, perhaps because they have expired.
    let maps_differ = candidate.maps != backends.config.get().maps
        || candidate.plain_keys != backends.config.get().plain_keys;
    if maps_differ && !candidate.maps.is_empty() {
        admit_maps(backends, &candidate).await?;
    }
    for database in backends.databases.all() {
        database.tls.reload()?;
    }
    listener.reload_tls(config.tls.as_ref())?;
    backends.endpoint.set_dialer(dialer);
    if maps_differ {
        backends.config.replace_maps(&candidate);
        // Should this fail, `LiveSchema` binds the new maps as soon as Postgres answers.
        let _ = backends.schema.rebind().await;
    }
    if (Config { tls: config.tls.clone(), ..candidate }) != config {
        tracing::warn!("other settings have changed too, and take effect only after a restart");
    }
    Ok(())
}

async fn admit_maps(backends: &Backends, candidate: &Config) -> anyhow::Result<()> {
    let database = &backends.databases.control;
    let catalog = Catalog::read(database, candidate).await.context("Postgres")?;
    let schema = Arc::new(catalog.bind(database, candidate).await.context("Postgres")?);
    startup::refuse(schema.faults().map(str::to_owned).collect())?;
    if candidate.changes.source == Source::Wal {
        let rehearsal = publication::rehearse(database, &schema, &candidate.postgres.publication);
        rehearsal.await.context("Postgres")?.map_err(anyhow::Error::msg)?;
    }
    Ok(startup::refuse(startup::claim_keys(backends, &schema).await.context("Redis")?)?)
}
