//! The publication. The proxy changes only its own, and only reads any other.

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::error::{DbError, ErrorKind};
use super::pool::Database;
use super::prerequisites::ALTERNATIVE;
pub use super::prerequisites::{missing_prerequisites, standby_hazard};
use super::statement::{Param, Statement};
use crate::mapping::schema::Schema;
use crate::mapping::table::quote;

/// A publication is the proxy's if it has this name or this comment.
const DEFAULT_NAME: &str = "throughline";
const COMMENT: &str = "Managed by Throughline";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// There is no such publication.
    Nobody,
    Proxy,
    Another,
}

pub async fn owner(database: &Database, name: &str) -> Result<Owner, DbError> {
    let sql = "SELECT obj_description(oid, 'pg_publication') FROM pg_publication
        WHERE pubname = $1[1]::name";
    let found = database.query(Statement::new(sql, vec![Param::one(name)])).await?;
    Ok(match found.first() {
        None => Owner::Nobody,
        Some(record) if name == DEFAULT_NAME || record.text(0) == Some(COMMENT) => Owner::Proxy,
        Some(_) => Owner::Another,
    })
}

pub fn read_only_warning(name: &str) -> String {
    format!(
        "publication {} is not the proxy's, so it is only read: its owner must add each new table or \
         partition. {}",
        quote(name),
        how_to_adopt(name)
    )
}

/// Earlier versions left no comment on a publication that they created.
pub fn how_to_adopt(name: &str) -> String {
    format!(
        "If nothing but the proxy reads it, as when an earlier version created it, hand it over:\n    {}",
        sql_to_mark(name)
    )
}

fn sql_to_mark(name: &str) -> String {
    format!("COMMENT ON PUBLICATION {} IS '{COMMENT}';", quote(name))
}

/// How a publication falls short of carrying every change of the mapped tables.
struct Gap {
    owner: Owner,
    /// The tables whose changes it lacks, as an SQL list.
    tables: String,
    /// Those of them that it has, but under a row filter or a column list.
    filtered: Option<String>,
    /// It leaves out a kind of change, or names a partition's changes after its root.
    has_wrong_options: bool,
}

impl Gap {
    async fn find(
        database: &Database,
        schema: &Schema,
        name: &str,
    ) -> Result<Option<Self>, DbError> {
        let leaves = schema.relations().into_iter().flat_map(|relation| &relation.table.leaves);
        let mut missing: Vec<_> =
            leaves.filter(|l| l.membership.is_none()).map(|l| l.sql_name.as_str()).collect();
        missing.sort_unstable();
        missing.dedup();
        if missing.is_empty() {
            return Ok(None);
        }
        // Row filters and column lists arrived in Postgres 15, hence the detour through JSON.
        let sql = "SELECT NOT (pubinsert AND pubupdate AND pubdelete AND pubtruncate)
                OR pubviaroot AND EXISTS (
                    SELECT FROM pg_class WHERE oid::regclass = ANY ($2::regclass[]) AND relispartition),
                (SELECT string_agg(prrelid::regclass::text, ', ') FROM pg_publication_rel r
                 WHERE prpubid = p.oid AND prrelid::regclass = ANY ($2::regclass[])
                   AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)
            FROM pg_publication p WHERE pubname = $1[1]::name";
        let names = Param::text(missing.iter().map(|table| Some(table.to_string().into())));
        let found = database.query(Statement::new(sql, vec![Param::one(name), names])).await?;
        Ok(Some(Self {
            owner: owner(database, name).await?,
            tables: missing.join(", "),
            filtered: found.first().and_then(|record| record.text(1)).map(str::to_owned),
            has_wrong_options: found.first().is_some_and(|record| record.is_true(0)),
        }))
    }

    /// Only tables whose replica identity holds their key get this far, so publishing them cannot
    /// make an UPDATE fail.
    fn sql_to_close(&self, name: &str) -> String {
        let (quoted, tables) = (quote(name), &self.tables);
        if self.owner == Owner::Nobody {
            return format!(
                "CREATE PUBLICATION {quoted} FOR TABLE {tables}; {}",
                sql_to_mark(name)
            );
        }
        let alter = format!("ALTER PUBLICATION {quoted}");
        match &self.filtered {
            _ if self.has_wrong_options => format!(
                "{alter} SET (publish = 'insert, update, delete, truncate', \
                 publish_via_partition_root = false);"
            ),
            Some(filtered) => format!("{alter} DROP TABLE {filtered}; {alter} ADD TABLE {tables};"),
            None => format!("{alter} ADD TABLE {tables};"),
        }
    }

    /// For a publication that is another's. It suggests no SQL that would undo its owner's choices.
    fn refusal(&self, name: &str) -> String {
        let (cause, or_add) = match &self.filtered {
            _ if self.has_wrong_options => {
                ("its `publish` or `publish_via_partition_root` option hides", String::new())
            }
            Some(_) => ("a row filter or a column list hides", String::new()),
            None => (
                "it lacks",
                format!(
                    "\nOr, if its other readers can take them:\n    {}",
                    self.sql_to_close(name)
                ),
            ),
        };
        format!(
            "publication {} is not the proxy's, so it is only read, and {cause} changes of {}. Set \
             `postgres.publication` to an unused name, and the proxy makes one of its own. {}{or_add}",
            quote(name),
            self.tables,
            how_to_adopt(name)
        )
    }
}

/// Publishes what is missing. The inner error says what someone else must do.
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
    let Some(gap) = Gap::find(database, schema, name).await? else {
        return Ok(Ok(()));
    };
    if gap.owner == Owner::Another {
        return Ok(Err(gap.refusal(name)));
    }
    let sql = gap.sql_to_close(name);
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
    if owner(database, name).await? != Owner::Proxy {
        return Ok(());
    }
    alter(database, &format!("ALTER PUBLICATION {} DROP TABLE {tables};", quote(name)), "COMMIT")
        .await
}

/// Drops the publication if it is the proxy's. Returns whose it was.
pub async fn remove(database: &Database, name: &str) -> Result<Owner, DbError> {
    let owner = owner(database, name).await?;
    if owner == Owner::Proxy {
        alter(database, &format!("DROP PUBLICATION IF EXISTS {};", quote(name)), "COMMIT").await?;
    }
    Ok(owner)
}

async fn alter(database: &Database, sql: &str, ending: &str) -> Result<(), DbError> {
    let mut session = database.session(Instant::now() + database.timeout).await?;
    // If a failover loses this, it is simply done again.
    let begin = database.begin("", "SET LOCAL synchronous_commit = local");
    session.run(&[begin, Statement::command(format!("{sql} {ending}"))]).await.map(drop)
}
