//! Whether a function's result can change while its arguments do not.

use super::error::DbError;
use super::pool::Database;
use super::statement::{Param, Record, Statement};
use crate::mapping::table::FunctionVersion;

/// Lower oids belong to what comes with Postgres.
const FIRST_USER_OID: u32 = 16384;

const CLOCKS: [&str; 6] =
    ["now", "transaction_timestamp", "statement_timestamp", "clock_timestamp", "timeofday", "age"];

/// How the names start of the built-in functions that are STABLE only because they heed a setting
/// such as the time zone, or look up a type. Any other that is STABLE may read a table.
const HEED_ONLY_SETTINGS: &[&str] = &[
    "anytextcat",
    "array_to_",
    "concat",
    "convert",
    "current_database",
    "current_schema",
    "current_setting",
    "current_user",
    "date",
    "enum_",
    "extract",
    "format",
    "generate_series",
    "in_range",
    "interval",
    "json",
    "length",
    "make_timestamptz",
    "money",
    "numeric",
    "overlaps",
    "pg_typeof",
    "phraseto_tsquery",
    "plainto_tsquery",
    "quote_",
    "row_to_json",
    "session_user",
    "textanycat",
    "time",
    "to_char",
    "to_date",
    "to_json",
    "to_number",
    "to_timestamp",
    "to_ts",
    "ts_match",
    "websearch_to_tsquery",
];

/// Postgres takes IMMUTABLE on trust, and it is often declared falsely. So the last column looks in
/// the function's source for a table after FROM or JOIN.
const DESCRIBE: &str = r#"SELECT p.oid::int8, p.xmin::text::int8, proname::text, provolatile::text,
        (SELECT min(t.relname::text)
         FROM regexp_matches(coalesce(pg_get_function_sqlbody(p.oid), prosrc),
                '\m(?:from|join)[\s(]+(?:only\s+)?(?:[\w"]+\.)?"?(\w+)', 'gi') AS word
         JOIN pg_class t ON t.relname IN (word[1]::name, lower(word[1])::name)
         WHERE t.relkind IN ('r', 'p', 'v', 'm', 'f') AND p.oid >= 16384)
    FROM pg_proc p WHERE p.oid = ANY ($1::oid[]) ORDER BY p.oid"#;

pub struct Function {
    pub version: FunctionVersion,
    pub name: String,
    pub depends_on: Dependence,
}

pub enum Dependence {
    /// The result depends only on the arguments and the session's settings.
    Arguments,
    Clock,
    Table(String),
    /// It is declared VOLATILE or STABLE, so it may read tables or anything else.
    Unknown {
        declared: &'static str,
    },
}

impl Function {
    /// In the order of their oids. One that has been dropped is left out.
    pub async fn describe(database: &Database, oids: &[u32]) -> Result<Vec<Self>, DbError> {
        if oids.is_empty() {
            return Ok(Vec::new());
        }
        let records = database.query(Statement::new(DESCRIBE, vec![Param::oids(oids)])).await?;
        Ok(records.iter().map(Self::read).collect())
    }

    fn read(record: &Record) -> Self {
        let version = read_version(record);
        let (name, is_built_in) =
            (record.text(2).unwrap_or_default(), version.oid < FIRST_USER_OID);
        let heeds_only_settings = HEED_ONLY_SETTINGS.iter().any(|start| name.starts_with(start));
        let depends_on = match (record.text(3), record.text(4)) {
            (_, Some(table)) => Dependence::Table(table.to_owned()),
            (Some("i"), _) => Dependence::Arguments,
            _ if is_built_in && CLOCKS.contains(&name) => Dependence::Clock,
            (Some("s"), _) if is_built_in && heeds_only_settings => Dependence::Arguments,
            (Some("s"), _) => Dependence::Unknown { declared: "STABLE" },
            _ => Dependence::Unknown { declared: "VOLATILE" },
        };
        Self { version, name: name.to_owned(), depends_on }
    }

    pub fn is_built_in(&self) -> bool {
        self.version.oid < FIRST_USER_OID
    }
}

/// Whether any of them has been replaced, altered or dropped.
pub async fn have_changed(database: &Database, known: &[FunctionVersion]) -> Result<bool, DbError> {
    if known.is_empty() {
        return Ok(false);
    }
    let oids: Vec<_> = known.iter().map(|function| function.oid).collect();
    let sql = "SELECT oid::int8, xmin::text::int8 FROM pg_proc WHERE oid = ANY ($1::oid[])";
    let records = database.query(Statement::new(sql, vec![Param::oids(&oids)])).await?;
    let current: Vec<_> = records.iter().map(read_version).collect();
    Ok(known.iter().any(|function| !current.contains(function)))
}

fn read_version(record: &Record) -> FunctionVersion {
    let number = |index| record.integer(index).unwrap_or(0) as u32;
    FunctionVersion { oid: number(0), xmin: number(1) }
}
