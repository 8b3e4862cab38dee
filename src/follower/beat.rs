//! The part of the follower's tick that talks to Postgres. If Postgres is down, trust lapses by
//! itself, so only an answer that rules out following is an error here.

use std::sync::Arc;

use anyhow::bail;
use tokio_postgres::error::SqlState;

use crate::cache::{Cache, heartbeat};
use crate::postgres::publication::{self, Owner};
use crate::postgres::statement::{Param, Statement};

pub struct Heartbeat {
    /// The slot whose stream it must come out of.
    pub slot: String,
    pub scope: String,
    pub redis_time_us: i64,
}

/// With `source = "proxy-only"` there is no heartbeat, and this only looks for DDL.
pub async fn beat(cache: Arc<Cache>, heartbeat: Option<Heartbeat>) -> anyhow::Result<()> {
    let Some(Heartbeat { slot, scope, redis_time_us }) = heartbeat else {
        let _ = cache.rebind().await;
        return Ok(());
    };
    check_stream(&cache, &slot).await?;
    let _ = heartbeat::emit(&cache.control, &scope, redis_time_us).await;

    let (schema, name) = (cache.schema(), cache.config().postgres.publication.clone());
    if let Ok(published) = publication::publish(&cache.control, &schema, &name).await {
        super::report_obstacle(&cache, published.err());
    }
    let _ = publication::release_keyless_tables(&cache.control, &name).await;
    Ok(())
}

pub async fn warn_of_anothers_publication(cache: &Cache) {
    let name = cache.config().postgres.publication.clone();
    if let Ok(Owner::Another) = publication::owner(&cache.control, &name).await {
        tracing::warn!("{}", publication::read_only_warning(&name));
    }
}

pub async fn refuse_to_be_a_standby(cache: &Cache) -> anyhow::Result<()> {
    match publication::standby_hazard(&cache.control).await {
        Ok(Some(hazard)) => bail!(hazard),
        _ => Ok(()),
    }
}

/// Fails if the stream must be given up.
pub async fn check_stream(cache: &Cache, slot: &str) -> anyhow::Result<()> {
    refuse_to_be_a_standby(cache).await?;
    // After a failover the stream may live on, from a primary that no heartbeat reaches.
    let sql = "SELECT FROM pg_replication_slots \
               WHERE slot_name = $1[1]::name AND database = current_database()";
    match cache.control.query(Statement::new(sql, vec![Param::one(slot)])).await {
        Ok(found) if found.is_empty() => {
            bail!("the WAL stream does not come from the database that postgres.url reaches")
        }
        // A shutdown waits for the stream to end.
        Err(error) if error.is(&SqlState::CANNOT_CONNECT_NOW) => bail!("Postgres: {error}"),
        _ => Ok(()),
    }
}
