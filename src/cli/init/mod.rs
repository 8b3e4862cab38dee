//! `throughline init`

mod secrets;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use self::secrets::looks_secret;
use crate::config::{Config, ConfigError, PostgresUrl, RedisUrl, Source, TableName};
use crate::mapping::fit;
use crate::mapping::table::{Column, Table};
use crate::postgres::catalog::Catalog;
use crate::postgres::statement::{Record, Statement};
use crate::postgres::{Database, DbError};

/// A table that the search path finds goes without its schema.
const LIST_TABLES: &str = "
    SELECT CASE WHEN NOT pg_table_is_visible(t.oid) OR t.relname LIKE '%.%' THEN s.nspname::text END,
           t.relname::text
    FROM pg_class t JOIN pg_namespace s ON s.oid = t.relnamespace
    WHERE t.relkind IN ('r', 'p') AND NOT t.relispartition
      AND s.nspname !~ '^(pg_|information_schema$)'
      AND has_schema_privilege(s.oid, 'USAGE') AND has_any_column_privilege(t.oid, 'SELECT')
      AND NOT EXISTS (SELECT FROM pg_depend
                      WHERE classid = 'pg_class'::regclass AND objid = t.oid AND deptype = 'e')
    ORDER BY 1 NULLS FIRST, 2";

#[derive(clap::Args)]
#[command(after_help = "Example:
  throughline init --postgres postgres://app@127.0.0.1/shop users billing.invoices > throughline.toml")]
pub struct Args {
    /// The database to read, and to write into the configuration
    #[arg(long, value_name = "URL", env = "THROUGHLINE_POSTGRES_URL", hide_env_values = true)]
    postgres: String,
    /// The Redis to write into the configuration
    #[arg(
        long,
        value_name = "URL",
        env = "THROUGHLINE_REDIS_URL",
        hide_env_values = true,
        default_value = "redis://127.0.0.1:6379"
    )]
    redis: String,
    /// The tables to map [default: all that the role can read]
    #[arg(value_name = "TABLE")]
    tables: Vec<TableName>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let header = header(&args)?;
    let mut config = Config::parse(Path::new("init"), &header)?;
    super::common::be_patient(&mut config);
    let tables = super::common::block_on(read_tables(&config, args.tables))?;
    let (mut text, mut mapped) = (header.clone(), 0);
    for (name, table) in &tables {
        match usable_map(&header, name, table) {
            Ok(map) => {
                mapped += 1;
                text += &map;
            }
            Err(fault) => {
                let fault = format!("{name} is left out: {fault}");
                eprintln!("warning: {fault}");
                text.push('\n');
                text.extend(fault.lines().map(|line| format!("# {line}\n")));
            }
        }
    }
    if mapped == 0 {
        let problem = "no table can be mapped; check the database's name and the role's privileges";
        return Err(ConfigError::new(problem.to_owned()).into());
    }
    std::io::stdout().write_all(text.as_bytes())?;
    eprintln!(
        "Mapped {mapped} of {} tables. Review the columns, then run `throughline check --config FILE`.",
        tables.len()
    );
    Ok(ExitCode::SUCCESS)
}

fn header(args: &Args) -> Result<String, ConfigError> {
    let blame = |flag| move |problem| ConfigError::new(format!("{flag}: {problem}"));
    args.postgres.parse::<PostgresUrl>().map_err(blame("--postgres"))?;
    args.redis.parse::<RedisUrl>().map_err(blame("--redis"))?;
    Ok(format!(
        "# Every map only reads. Any client that Redis lets read a key can read the columns listed.\n\
         # To keep a password out of this file, use url_file or THROUGHLINE_POSTGRES_URL.\n\n\
         listen = \"127.0.0.1:6380\"\n\n[redis]\n{}\n\n[postgres]\n{}\n",
        url_line(&args.redis, "THROUGHLINE_REDIS_URL"),
        url_line(&args.postgres, "THROUGHLINE_POSTGRES_URL")
    ))
}

/// A URL that came from the environment stays there, with its password.
fn url_line(url: &str, variable: &str) -> String {
    match std::env::var(variable).is_ok_and(|value| value == url) {
        true => format!("# url comes from {variable}"),
        false => format!("url = {}", quoted(url)),
    }
}

async fn read_tables(
    config: &Config,
    mut names: Vec<TableName>,
) -> anyhow::Result<Vec<(TableName, Table)>> {
    let postgres = &config.postgres;
    let database = Database::new(postgres, &postgres.url, 1)?;
    let failed =
        |error: DbError| ConfigError::new(format!("--postgres: cannot read the catalog: {error}"));
    if names.is_empty() {
        let name = |record: &Record| TableName {
            schema: record.text(0).map(str::to_owned),
            name: record.text(1).unwrap_or_default().to_owned(),
        };
        let records =
            database.query(Statement::new(LIST_TABLES, Vec::new())).await.map_err(failed)?;
        names = records.iter().map(name).collect();
    }
    let names: Vec<_> = names.iter().collect::<indexmap::IndexSet<_>>().into_iter().collect();
    let catalog = Catalog::of(&database, &names, &postgres.publication).await.map_err(failed)?;
    let mut tables = catalog.tables(&names).map_err(failed)?;
    let with_table = |name: &TableName| match tables.remove(name) {
        Some(table) => Ok((name.clone(), table)),
        None => Err(ConfigError::new(fit::no_such_table(name)).into()),
    };
    names.into_iter().map(with_table).collect()
}

/// A map that `serve` would accept, keyed by the first unique index that allows one.
fn usable_map(header: &str, name: &TableName, table: &Table) -> Result<String, String> {
    let try_key = |key: &[String]| {
        let text = map_text(name, table, key);
        let config = Config::parse(Path::new("its map"), &format!("{header}{text}"));
        let map = config.map_err(|error| error.to_string())?.maps.remove(0);
        fit::check_map(&map, table, Source::Wal).map(|()| text)
    };
    let mut attempts = table.unique_indexes.iter().map(|index| try_key(&index.columns));
    let first = attempts.next().ok_or_else(|| {
        format!(
            "it has no unique key. Fix:\n    ALTER TABLE {} ADD PRIMARY KEY (...);",
            table.sql_name
        )
    })?;
    first.or_else(|fault| attempts.find_map(Result::ok).ok_or(fault))
}

fn map_text(name: &TableName, table: &Table, key: &[String]) -> String {
    let placeholders: String = key.iter().map(|column| format!(":<{column}>")).collect();
    let line = |column: &Column| {
        let listed = quoted(&column.name);
        if !column.may_select {
            format!("    # {listed},  # the role may not read it\n")
        } else if looks_secret(&column.name) {
            format!("    # {listed},  # looks secret\n")
        } else {
            format!("    {listed},\n")
        }
    };
    format!(
        "\n[[map]]\nkey = {}\ntable = {}\nmode = \"read-through\"\nhash = [\n{}]\n",
        quoted(&format!("{name}{placeholders}")),
        quoted(&name.to_string()),
        table.columns.iter().map(line).collect::<String>()
    )
}

/// A JSON string is a TOML string too, and always fits on one line.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
