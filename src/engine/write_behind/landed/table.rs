//! Creates and removes the table of landed parts.

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use crate::postgres::statement::{Param, Record, Statement};
use crate::postgres::{Database, DbError, ErrorKind};
use crate::store::Names;

/// A schema of its own keeps the table out of publications and tools that take a whole schema.
const SCHEMA: &str = "throughline_behind";
pub const TABLE: &str = "throughline_behind.landed";

/// Creates the table if it is missing. Returns what someone with more rights must run, if anything.
pub async fn prepare(database: &Database, publication: &str) -> Result<Option<String>, DbError> {
    prepare_then(database, publication, "COMMIT").await
}

/// Finds out what `prepare` would return, and leaves no trace.
pub async fn rehearse(database: &Database, publication: &str) -> Result<Option<String>, DbError> {
    prepare_then(database, publication, "ROLLBACK").await
}

async fn prepare_then(
    database: &Database,
    publication: &str,
    ending: &str,
) -> Result<Option<String>, DbError> {
    let Some(found) = inspect(database, publication).await? else { return Ok(None) };
    let (has_schema, has_table, may_use) = (found.is_true(0), found.is_true(1), found.is_true(2));
    if may_use {
        return Ok(None);
    }
    let mut statements = Vec::new();
    if !has_schema {
        statements.push(format!("CREATE SCHEMA {SCHEMA};"));
    }
    if !has_table {
        statements.push(format!(
            "CREATE TABLE {TABLE} (series text PRIMARY KEY, queue text NOT NULL, \
             numbers int8multirange NOT NULL, used_at timestamptz NOT NULL);"
        ));
    }
    let cause = match found.text(4) {
        _ if has_table => "the proxy's role may not use it".to_owned(),
        // A subscriber stops at the first change to a table that it lacks.
        Some(others) => format!(
            "the publication {others} is FOR ALL TABLES and would carry it, so create it on any \
             Postgres subscribers first"
        ),
        None => match run(database, &format!("{} {ending}", statements.join(" "))).await {
            Err(error) if was_created_meanwhile(&error) => return Ok(None),
            Err(error) if error.kind == ErrorKind::Rejected => {
                format!("the proxy cannot create it: {error}")
            }
            created => return created.map(|()| None),
        },
    };
    let role = found.text(3).unwrap_or_default();
    statements.push(format!("GRANT USAGE ON SCHEMA {SCHEMA} TO {role};"));
    statements.push(format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {TABLE} TO {role};"));
    Ok(Some(format!(
        "write-behind needs the table {TABLE}, to apply each write once, and {cause}. Fix, as the \
         database's owner:\n    {}",
        statements.join("\n    ")
    )))
}

/// Whether the schema and the table exist, whether the role may use them, the role, and any other
/// publications of all tables.
async fn inspect(database: &Database, publication: &str) -> Result<Option<Record>, DbError> {
    let sql = format!(
        "SELECT n.oid IS NOT NULL, c.oid IS NOT NULL,
            has_schema_privilege(n.oid, 'USAGE') AND (
                SELECT bool_and(has_table_privilege(c.oid, needed))
                FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS needed),
            quote_ident(current_user),
            (SELECT min(quote_ident(pubname)) FROM pg_publication
             WHERE puballtables AND pubname <> $1[1]::name)
         FROM (SELECT) AS one LEFT JOIN pg_namespace n ON nspname = '{SCHEMA}'
         LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = 'landed'"
    );
    Ok(database.query(Statement::new(sql, vec![Param::one(publication)])).await?.pop())
}

fn was_created_meanwhile(error: &DbError) -> bool {
    [SqlState::DUPLICATE_SCHEMA, SqlState::DUPLICATE_TABLE, SqlState::UNIQUE_VIOLATION]
        .iter()
        .any(|code| error.is(code))
}

#[derive(PartialEq, Eq)]
pub enum Removal {
    WasMissing,
    /// Only this queue's rows are gone, since another fleet has some too.
    StillInUse,
    Dropped,
}

/// The SQL that removes the table.
pub fn sql_to_drop() -> String {
    format!("DROP TABLE {TABLE}; DROP SCHEMA {SCHEMA};")
}

pub async fn remove(database: &Database, names: &Names) -> Result<Removal, DbError> {
    if !inspect(database, "").await?.is_some_and(|found| found.is_true(1)) {
        return Ok(Removal::WasMissing);
    }
    let mut session = database.session(Instant::now() + database.timeout).await?;
    let own = format!("DELETE FROM {TABLE} WHERE queue = $1[1]");
    let statements = [
        database.begin("", &format!("LOCK {TABLE}")),
        Statement::new(own, vec![Param::one(&names.channel)]),
        Statement::new(format!("SELECT 1 FROM {TABLE} LIMIT 1"), Vec::new()),
    ];
    let (removal, sql) = match session.run(&statements).await?.last() {
        Some(others) if others.is_empty() => (Removal::Dropped, sql_to_drop()),
        _ => (Removal::StillInUse, String::new()),
    };
    session.run(&[Statement::command(format!("{sql} COMMIT"))]).await.map(|_| removal)
}

async fn run(database: &Database, sql: &str) -> Result<(), DbError> {
    let mut session = database.session(Instant::now() + database.timeout).await?;
    session.run(&[database.begin("", ""), Statement::command(sql.to_owned())]).await.map(drop)
}
