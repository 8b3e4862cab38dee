//! The publication, and what else Postgres needs before it can be followed.

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::connect::APPLICATION_NAME;
use super::statement::{Param, Statement};
use super::{Database, DbError, ErrorKind};
use crate::mapping::schema::Schema;
use crate::mapping::table::quote;

const ALTERNATIVE: &str = "If nothing but the proxy writes these tables, set source = \"proxy-only\" \
                           under [changes] instead.";

/// What stands in the way of logical replication, each with its fix. `role` is the user of the
/// replication connection.
pub async fn missing_prerequisites(
    database: &Database,
    role: Option<&str>,
) -> Result<Vec<String>, DbError> {
    let sql = "SELECT current_setting('wal_level'), current_setting('server_version_num')::int8,
            quote_ident(rolname),
            rolreplication OR rolsuper OR EXISTS (SELECT FROM pg_roles managed
                WHERE managed.rolname = 'rds_replication' AND pg_has_role(r.oid, managed.oid, 'USAGE')),
            has_function_privilege((SELECT min(oid) FROM pg_proc
                WHERE proname = 'pg_logical_emit_message' AND proargtypes[2] = 'text'::regtype), 'EXECUTE'),
            quote_ident(current_user)
        FROM pg_roles r WHERE rolname = coalesce(nullif($1[1], ''), current_user)";
    let records = database.query(Statement::new(sql, vec![Param::one(role.unwrap_or(""))])).await?;
    let Some(record) = records.first() else {
        return Ok(vec![format!("the replication role \"{}\" does not exist", role.unwrap_or(""))]);
    };
    let text = |index| record.text(index).unwrap_or_default();
    let mut faults = Vec::new();
    if record.integer(1) < Some(140_000) {
        faults.push("following the WAL needs Postgres 14 or later.".to_owned());
    }
    if text(0) != "logical" {
        faults.push(format!(
            "wal_level is '{}', so Postgres does not stream row changes. Fix, then restart Postgres:\n    \
             ALTER SYSTEM SET wal_level = logical;",
            text(0)
        ));
    }
    if !record.is_true(3) {
        let role = text(2);
        faults.push(format!(
            "role {role} may not read the WAL. Fix:\n    ALTER ROLE {role} REPLICATION;"
        ));
    }
    if !record.is_true(4) {
        let role = text(5);
        faults.push(format!(
            "role {role} may not write heartbeats. Fix:\n    \
             GRANT EXECUTE ON FUNCTION pg_logical_emit_message(boolean, text, text) TO {role};"
        ));
    }
    Ok(faults.into_iter().map(|fault| format!("{fault}\n{ALTERNATIVE}")).collect())
}

/// Says why, if Postgres would count the follower as a synchronous standby.
pub async fn standby_hazard(database: &Database) -> Result<Option<String>, DbError> {
    let sql = "SELECT current_setting('synchronous_standby_names')";
    let records = database.query(Statement::new(sql, Vec::new())).await?;
    let setting = records.first().and_then(|record| record.text(0)).unwrap_or_default();
    let mut names = setting.split([',', '(', ')', ' ', '\t', '\n', '"']);
    Ok(names.any(|name| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME)).then(|| {
        format!(
            "synchronous_standby_names is '{setting}', which matches the proxy, so commits would wait \
             for it; list the real standbys by name"
        )
    }))
}

/// The SQL that publishes the schema's tables; none if all are published. Only tables whose replica
/// identity holds their key get this far, so publishing cannot make an UPDATE fail.
pub async fn sql_to_publish(
    database: &Database,
    schema: &Schema,
    name: &str,
) -> Result<Option<String>, DbError> {
    let leaves = schema.relations().into_iter().flat_map(|relation| &relation.table.leaves);
    let mut missing: Vec<_> =
        leaves.filter(|l| l.membership.is_none()).map(|l| l.sql_name.as_str()).collect();
    missing.sort_unstable();
    missing.dedup();
    if missing.is_empty() {
        return Ok(None);
    }
    // Row filters and column lists arrived in Postgres 15, hence the detour through JSON.
    let sql = "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot,
            (SELECT string_agg(prrelid::regclass::text, ', ') FROM pg_publication_rel r
             WHERE prpubid = p.oid AND prrelid::regclass = ANY ($2::regclass[])
               AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)
        FROM pg_publication p WHERE pubname = $1[1]::name";
    let names = Param::text(missing.iter().map(|table| Some(table.to_string().into())));
    let found = database.query(Statement::new(sql, vec![Param::one(name), names])).await?;
    let (name, tables) = (quote(name), missing.join(", "));
    let add = format!("ALTER PUBLICATION {name} ADD TABLE {tables};");
    Ok(Some(match found.first().map(|record| (record.is_true(0), record.text(1))) {
        None => format!("CREATE PUBLICATION {name} FOR TABLE {tables};"),
        Some((true, None)) => add,
        Some((true, Some(filtered))) => {
            format!("ALTER PUBLICATION {name} DROP TABLE {filtered}; {add}")
        }
        Some((false, _)) => format!(
            "ALTER PUBLICATION {name} SET (publish = 'insert, update, delete, truncate', \
             publish_via_partition_root = false);"
        ),
    }))
}

/// Publishes what is missing. The inner error says what someone with more rights must run.
pub async fn publish(
    database: &Database,
    schema: &Schema,
    name: &str,
) -> Result<Result<(), String>, DbError> {
    publish_then(database, schema, name, "COMMIT").await
}

/// Finds out whether `publish` would succeed, and leaves no trace.
pub async fn rehearse(
    database: &Database,
    schema: &Schema,
    name: &str,
) -> Result<Result<(), String>, DbError> {
    publish_then(database, schema, name, "ROLLBACK").await
}

async fn publish_then(
    database: &Database,
    schema: &Schema,
    name: &str,
    ending: &str,
) -> Result<Result<(), String>, DbError> {
    let Some(sql) = sql_to_publish(database, schema, name).await? else {
        return Ok(Ok(()));
    };
    match alter(database, &sql, ending).await {
        // Another proxy got there first.
        Err(error)
            if error.is(&SqlState::DUPLICATE_OBJECT) || error.is(&SqlState::UNIQUE_VIOLATION) =>
        {
            Ok(Ok(()))
        }
        Err(error) if error.kind == ErrorKind::Rejected => Ok(Err(format!(
            "the proxy cannot publish the mapped tables: {error}. Fix, as their owner:\n    {sql}\n{ALTERNATIVE}"
        ))),
        result => result.map(Ok),
    }
}

/// Postgres refuses to update a published table that has lost its replica identity.
pub async fn release_keyless_tables(database: &Database, name: &str) -> Result<(), DbError> {
    let sql = "SELECT string_agg(t.oid::regclass::text, ', ')
        FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class t ON t.oid = prrelid
        WHERE pubname = $1[1]::name AND relkind = 'r' AND relreplident <> 'f' AND NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = t.oid AND indimmediate
            AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)";
    let found = database.query(Statement::new(sql, vec![Param::one(name)])).await?;
    let Some(tables) = found.first().and_then(|record| record.text(0)) else {
        return Ok(());
    };
    alter(database, &format!("ALTER PUBLICATION {} DROP TABLE {tables};", quote(name)), "COMMIT")
        .await
}

pub async fn remove(database: &Database, name: &str) -> Result<(), DbError> {
    alter(database, &format!("DROP PUBLICATION IF EXISTS {};", quote(name)), "COMMIT").await
}

async fn alter(database: &Database, sql: &str, ending: &str) -> Result<(), DbError> {
    let mut session = database.session(Instant::now() + database.timeout).await?;
    // If a failover loses this, it is simply done again.
    let begin = database.begin("", "SET LOCAL synchronous_commit = local");
    session.run(&[begin, Statement::command(format!("{sql} {ending}"))]).await.map(drop)
}
