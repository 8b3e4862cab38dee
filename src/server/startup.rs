//! What is checked before the proxy listens. A server that is down is no fault: the proxy starts
//! without it, and makes the same checks when it is back.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::shared::Shared;
use super::status;
use crate::backends::Backends;
use crate::config::{ConfigError, Source};
use crate::engine::write_behind::landed;
use crate::follower::prepare_to_follow;
use crate::mapping::schema::Schema;
use crate::postgres::{DbError, ErrorKind};
use crate::redis::RedisError;
use crate::trust::links::ShardLinks;
use crate::trust::ownership;

/// How long to wait for the cache before listening. Without it, reads are slower but still right.
const TRUST_PATIENCE: Duration = Duration::from_secs(2);

/// Returns whether both servers could be reached.
pub async fn check(shared: &Shared) -> Result<bool, ConfigError> {
    let backends = &shared.engine.backends;
    let (redis, postgres) = tokio::join!(shared.rules.refresh(true), check_postgres(backends));
    let postgres_is_up = match postgres {
        Ok(faults) => refuse(faults).map(|()| true)?,
        Err(error) if error.is_refused_login() || error.kind == ErrorKind::Rejected => {
            return Err(ConfigError::new(format!(
                "postgres.url: Postgres refused the proxy: {error}"
            )));
        }
        Err(error) => {
            tracing::warn!("starting without Postgres: {error}");
            false
        }
    };
    let claimed = match redis {
        Ok(()) => claim_keys(backends, &backends.schema.current()).await,
        Err(error) => Err(error),
    };
    match claimed {
        Ok(faults) => refuse(faults).map(|()| postgres_is_up),
        Err(error) if error.is_denial() => {
            Err(ConfigError::new(format!("redis.url: Redis refused the proxy: {error}")))
        }
        Err(error) if error.has_code(&["ERR Error compiling"]) => {
            Err(ConfigError::new("redis.url: maps need Redis 7.0 or later".into()))
        }
        Err(error) => {
            tracing::warn!("starting without Redis: {error}");
            Ok(false)
        }
    }
}

pub fn refuse(faults: Vec<String>) -> Result<(), ConfigError> {
    if faults.is_empty() { Ok(()) } else { Err(ConfigError::new(faults.join("\n"))) }
}

async fn check_postgres(backends: &Backends) -> Result<Vec<String>, DbError> {
    if backends.config.get().maps.is_empty() {
        return Ok(Vec::new());
    }
    let mut faults: Vec<_> = backends.schema.rebind().await?.faults().map(str::to_owned).collect();
    if faults.is_empty() && backends.config.get().queues_writes() {
        let publication = backends.config.get().postgres.publication.clone();
        faults.extend(landed::prepare(&backends.databases.control, &publication).await?);
    }
    if !faults.is_empty() || backends.config.get().changes.source == Source::ProxyOnly {
        return Ok(faults);
    }
    prepare_to_follow(backends).await
}

/// Returns a message for each pattern that matches keys of someone else's.
pub async fn claim_keys(
    backends: &Backends,
    schema: &Arc<Schema>,
) -> Result<Vec<String>, RedisError> {
    if schema.routes.is_empty() {
        // A proxy with no maps may have a user who cannot read the claims, which is no fault.
        let _ = ownership::read_claims(&backends.ownership).await;
        return Ok(Vec::new());
    }
    let local_cache = backends.config.get().local_cache;
    let links =
        ShardLinks::open(&backends.endpoint, &backends.names, &local_cache, None, |_| {}).await?;
    if let Some(fault) = crate::engine::write_behind::fault(&links, schema).await? {
        return Ok(vec![format!("redis.url: {fault}")]);
    }
    let found = backends.ownership.foreign_keys(&links.shards, schema).await?;
    // All or none, since other proxies would heed the claims of maps that are never used.
    if found.is_empty() {
        let maps: Vec<_> = schema.maps().collect();
        backends.ownership.take(&links.shards, &maps).await?;
        backends.ownership.forget_former_plain_keys(&links.shards, &maps).await?;
    }
    Ok(found.iter().map(ownership::complaint).collect())
}

/// Waits a moment for the cache to be trusted, so that the first reads can use it.
pub async fn wait_for_trust(shared: &Shared) {
    let deadline = Instant::now() + TRUST_PATIENCE;
    let mut asked = shared.config.changes.source == Source::ProxyOnly;
    while let Some(doubt) = status::first_distrust(shared)
        && Instant::now() < deadline
    {
        if doubt.kind == "follower_behind" && !std::mem::replace(&mut asked, true) {
            let _ = tokio::time::timeout_at(deadline, shared.engine.heartbeats.wait_for_changes())
                .await;
        }
        sleep(Duration::from_millis(2)).await;
    }
}
