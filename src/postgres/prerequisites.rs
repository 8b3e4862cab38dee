//! What Postgres needs before it can be followed, besides a publication.

use super::connect::APPLICATION_NAME;
use super::error::DbError;
use super::pool::Database;
use super::statement::{Param, Statement};

pub(super) const ALTERNATIVE: &str = "If nothing but the proxy writes these tables, set source = \"proxy-only\" \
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
