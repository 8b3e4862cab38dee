//! The checks of Postgres, and of the maps against its tables.

use super::report::Report;
use crate::backends::Backends;
use crate::config::Source;
use crate::engine::write_behind::landed;
use crate::follower::ReplicationConnection;
use crate::mapping::fit;
use crate::mapping::schema::Schema;
use crate::postgres::publication::{self, Owner};
use crate::postgres::statement::Statement;
use crate::postgres::{Database, DbError};

/// One for the follower, and one for its successor while it hands over.
const SLOTS_WANTED: i64 = 2;

pub async fn check(backends: &Backends, report: &mut Report) -> Result<(), DbError> {
    let sql = "SELECT current_setting('server_version'), current_user::text";
    for server in backends.databases.control.query(Statement::new(sql, Vec::new())).await? {
        let text = |index| server.text(index).unwrap_or_default();
        report.ok(format!("Postgres {} accepts the role {}", text(0), text(1)));
    }
    if let Some(standby) = backends.databases.standby.as_ref() {
        check_standby(standby, report).await;
    }
    let schema = backends.schema.rebind().await?;
    check_maps(&schema, report);
    if backends.config.get().queues_writes() {
        let publication = backends.config.get().postgres.publication.clone();
        let fault = landed::rehearse(&backends.databases.control, &publication).await?;
        report.expect("write-behind's own table exists, or the role may create it", fault);
    }
    match backends.config.get().changes.source {
        _ if schema.routes.is_empty() => report.warn("there is no [[map]], so nothing is cached"),
        Source::ProxyOnly => report.warn(
            "source is \"proxy-only\": a change made in SQL can go unseen for a whole cache_ttl",
        ),
        Source::Wal => check_following(backends, &schema, report).await?,
    }
    Ok(())
}

async fn check_standby(standby: &Database, report: &mut Report) {
    let sql = "SELECT 1 WHERE pg_is_in_recovery()";
    let problem = match standby.query(Statement::new(sql, Vec::new())).await {
        Ok(rows) if rows.is_empty() => Some("it is not a standby".to_owned()),
        answer => answer.err().map(|error| error.to_string()),
    };
    let fault = problem
        .map(|problem| format!("`postgres.replica_url`: {problem}\nCorrect it, or remove it."));
    report.expect("`postgres.replica_url` leads to a standby", fault);
}

fn check_maps(schema: &Schema, report: &mut Report) {
    for route in &schema.routes {
        report.expect(
            &format!("map '{}' fits {}", route.config.key, route.config.table),
            route.map.as_ref().err(),
        );
    }
    for map in schema.maps() {
        let table = &map.lookup.relation.table;
        if fit::expires_in_local_time(&map.config, table) {
            report.warn(format!(
                "map '{}': `expires_at_column` has no time zone, so it is read as {} time, as SQL \
                 would. If it holds UTC, make it timestamptz, or set the role's timezone to UTC",
                map.config.key, table.time_zone
            ));
        }
    }
    for relation in schema.relations().into_iter().filter(|relation| relation.table.row_security) {
        report.warn(format!(
            "{} has row security: every client sees the rows that the proxy's role sees",
            relation.table.sql_name
        ));
    }
}

async fn check_following(
    backends: &Backends,
    schema: &Schema,
    report: &mut Report,
) -> Result<(), DbError> {
    let (database, postgres) =
        (&backends.databases.control, backends.config.get().postgres.clone());
    let role = postgres.replication_role();
    let missing = publication::missing_prerequisites(database, role).await?;
    report.expect("wal_level and the role allow following the WAL", &missing);
    report
        .expect("no commit will wait for the proxy", publication::standby_hazard(database).await?);
    let refusal = publication::rehearse(database, schema, &postgres.publication).await?.err();
    report.expect("the mapped tables are published, or the role may publish them", refusal);
    if publication::owner(database, &postgres.publication).await? == Owner::Another {
        report.warn(publication::read_only_warning(&postgres.publication));
    }
    if missing.is_empty() {
        let failure = ReplicationConnection::connect(&postgres).await.err().map(|error| {
            format!(
                "{error:#}\nCheck pg_hba.conf and max_wal_senders. Behind a pooler, set \
                 `postgres.replication_url`."
            )
        });
        report.expect("a replication connection opens", failure);
    }
    check_slots(backends, report).await
}

async fn check_slots(backends: &Backends, report: &mut Report) -> Result<(), DbError> {
    let sql = "SELECT current_setting('max_replication_slots')::int8, count(*)
               FROM pg_replication_slots WHERE NOT (temporary AND slot_name ^@ 'throughline_')";
    for slots in backends.databases.control.query(Statement::new(sql, Vec::new())).await? {
        let (most, taken) = (slots.integer(0).unwrap_or(0), slots.integer(1).unwrap_or(0));
        let fix = format!(
            "Fix, then restart Postgres:\n    ALTER SYSTEM SET max_replication_slots = {};",
            taken + SLOTS_WANTED
        );
        match most - taken {
            SLOTS_WANTED.. => report.ok("there are free replication slots"),
            1 => report.warn(format!(
                "only one replication slot is free, so each deploy empties the cache. {fix}"
            )),
            _ => report.fault(format!("no replication slot is free. {fix}")),
        }
    }
    Ok(())
}
