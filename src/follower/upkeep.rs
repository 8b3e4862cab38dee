//! The part of the follower's tick that talks to Postgres. If Postgres is down, trust lapses by
//! itself, so only an answer that rules out following is an error here.

use anyhow::bail;
use tokio_postgres::error::SqlState;

use crate::backends::Backends;
use crate::postgres::publication::{self, Owner};
use crate::postgres::statement::{Param, Statement};
use crate::trust::heartbeat;

pub struct Heartbeat {
    /// The slot whose stream it must come out of.
    pub slot: String,
    pub scope: String,
    pub redis_time_us: i64,
}

/// With `source = "proxy-only"` there is no heartbeat, and this only looks for DDL.
pub async fn run_upkeep(backends: Backends, heartbeat: Option<Heartbeat>) -> anyhow::Result<()> {
    let Some(Heartbeat { slot, scope, redis_time_us }) = heartbeat else {
        let _ = backends.schema.rebind().await;
        return Ok(());
    };
    check_stream(&backends, &slot).await?;
    let _ = heartbeat::emit(&backends.databases.control, &scope, redis_time_us).await;

    let (schema, name) =
        (backends.schema.current(), backends.config.get().postgres.publication.clone());
    if let Ok(published) = publication::publish(&backends.databases.control, &schema, &name).await {
        report_follow_error(&backends, published.err());
    }
    let _ = publication::release_keyless_tables(&backends.databases.control, &name).await;
    Ok(())
}

pub async fn warn_of_anothers_publication(backends: &Backends) {
    let name = backends.config.get().postgres.publication.clone();
    if let Ok(Owner::Another) = publication::owner(&backends.databases.control, &name).await {
        tracing::warn!("{}", publication::read_only_warning(&name));
    }
}

pub async fn refuse_to_be_a_standby(backends: &Backends) -> anyhow::Result<()> {
    match publication::standby_hazard(&backends.databases.control).await {
        Ok(Some(hazard)) => bail!(hazard),
        _ => Ok(()),
    }
}

/// Fails if the stream must be given up.
pub async fn check_stream(backends: &Backends, slot: &str) -> anyhow::Result<()> {
    refuse_to_be_a_standby(backends).await?;
    // After a failover the stream may live on, from a primary that no heartbeat reaches.
    let sql = "SELECT FROM pg_replication_slots \
               WHERE slot_name = $1[1]::name AND database = current_database()";
    match backends.databases.control.query(Statement::new(sql, vec![Param::one(slot)])).await {
        Ok(found) if found.is_empty() => {
            bail!("the WAL stream does not come from the database that postgres.url reaches")
        }
        // A shutdown waits for the stream to end.
        Err(error) if error.is(&SqlState::CANNOT_CONNECT_NOW) => bail!("Postgres: {error}"),
        _ => Ok(()),
    }
}

/// Keeps it for INFO and the health checks, and logs it if it is new.
pub fn report_follow_error(backends: &Backends, follow_error: Option<String>) {
    if backends.trust.set_follow_error(follow_error.clone())
        && let Some(follow_error) = follow_error
    {
        tracing::warn!("cannot follow Postgres: {follow_error}");
    }
}
