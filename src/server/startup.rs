//! What is checked before the proxy listens. A server that is down is no fault: the proxy starts
//! without it, and makes the same checks when it is back.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Shared, status};
use crate::cache::behind::landed;
use crate::cache::links::Links;
use crate::cache::{Cache, ownership};
use crate::config::{ConfigError, Source};
use crate::follower::prepare_to_follow;
use crate::mapping::schema::Schema;
use crate::postgres::{DbError, ErrorKind};
use crate::redis::RedisError;

/// How long the port stays closed for the cache's sake. Reads are right without it.
const TRUST_PATIENCE: Duration = Duration::from_secs(2);

/// Returns whether both servers could be reached.
pub async fn check(shared: &Shared) -> Result<bool, ConfigError> {
    let cache = &shared.cache;
    let (redis, postgres) = tokio::join!(shared.rules.refresh(true), check_postgres(cache));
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
    match async {
        redis?;
        claim_keys(cache, &cache.schema()).await
    }
    .await
    {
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

async fn check_postgres(cache: &Cache) -> Result<Vec<String>, DbError> {
    if cache.config().maps.is_empty() {
        return Ok(Vec::new());
    }
    let mut faults: Vec<_> = cache.rebind().await?.faults().map(str::to_owned).collect();
    if faults.is_empty() && cache.writes_behind() {
        let publication = cache.config().postgres.publication.clone();
        faults.extend(landed::prepare(&cache.control, &publication).await?);
    }
    if !faults.is_empty() || cache.config().changes.source == Source::ProxyOnly {
        return Ok(faults);
    }
    prepare_to_follow(cache).await
}

/// Returns a message for each pattern that matches keys of someone else's.
pub async fn claim_keys(cache: &Cache, schema: &Arc<Schema>) -> Result<Vec<String>, RedisError> {
    if schema.routes.is_empty() {
        // With no maps, the proxy's user need not be allowed to.
        let _ = ownership::read_claims(cache).await;
        return Ok(Vec::new());
    }
    let links = Links::open(&cache.endpoint, &cache.names, Duration::ZERO, None, |_| {}).await?;
    if let Some(fault) = crate::cache::behind::fault(&links, schema).await? {
        return Ok(vec![format!("redis.url: {fault}")]);
    }
    let found = cache.foreign_keys(&links.shards, schema).await?;
    // All or none, since other proxies would heed the claims of maps that are never used.
    if found.is_empty() {
        let maps: Vec<_> = schema.maps().collect();
        cache.ownership.take(&links.shards, &cache.names, &maps).await?;
    }
    Ok(found.iter().map(ownership::complaint).collect())
}

/// So that the first reads are cached, where that takes only a moment.
pub async fn wait_for_trust(shared: &Shared) {
    let deadline = Instant::now() + TRUST_PATIENCE;
    let mut asked = shared.config.changes.source == Source::ProxyOnly;
    while let Some(doubt) = status::first_distrust(shared)
        && Instant::now() < deadline
    {
        if doubt.kind == "follower_behind" && !std::mem::replace(&mut asked, true) {
            let _ = tokio::time::timeout_at(deadline, shared.cache.wait_for_changes()).await;
        }
        sleep(Duration::from_millis(2)).await;
    }
}
