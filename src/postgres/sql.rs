//! The SQL that reads and writes batches of rows. Names come from the catalog, quoted; keys and
//! values are always parameters.

use bytes::Bytes;

use super::statement::{Param, Record, Statement};
use super::text_form::convert;
use crate::mapping::map::{Form, Lookup, Relation, Row};
use crate::mapping::shape::Assignments;
use crate::mapping::table::{Column, Table, oid, quote};
use crate::sabotage;

const NOW_MS: &str = "(extract(epoch FROM statement_timestamp()) * 1000)::int8";

/// The first key of the advisory locks that stand in for the locks of rows that do not exist.
const ABSENCE_LOCK_SPACE: i32 = 0x544c_696e;

/// The prefix of the logical message that carries a write's token.
pub const TOKEN_MESSAGE: &str = "throughline.token";

/// The prefix of the logical message that says that a statement has met a partition which the proxy
/// did not know of. It holds the oids of the table and of the partition.
pub const UNKNOWN_PARTITION_MESSAGE: &str = "throughline.partition";

/// One row of any statement here.
pub struct Found {
    /// Which of the keys it answers.
    pub nth: usize,
    /// The transaction that wrote the row.
    pub version: u32,
    pub now_ms: i64,
    /// `None` if it exists but another transaction has locked it.
    pub row: Option<Row>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    Wait,
    Skip,
}

impl Found {
    /// `fields` are the ones that the statement was built with.
    pub fn read(record: &Record, relation: &Relation, fields: &[usize]) -> Self {
        let version = record.text(1).and_then(|xid| xid.parse().ok());
        let row = version.map(|_| {
            let mut row = vec![None; relation.fields.len()];
            for (offset, &field) in fields.iter().enumerate() {
                row[field] = record.bytes(3 + offset);
            }
            row
        });
        let now_ms = record.integer(2).unwrap_or(0);
        Self { nth: record.ordinal(), version: version.unwrap_or(0), now_ms, row }
    }
}

pub fn all_fields(relation: &Relation) -> Vec<usize> {
    (0..relation.fields.len()).collect()
}

pub fn load(lookup: &Lookup, fields: &[usize], keys: &[&[Bytes]]) -> Statement {
    let batch = Batch::new(lookup, keys, &[]);
    let (table, output) = (rows_of(&lookup.relation.table), output(&lookup.relation, fields));
    let sql = format!(
        "/* throughline load */ SELECT tl_n, {output} FROM {}, {table} WHERE {}",
        batch.source,
        condition(lookup)
    );
    Statement::new(sql, batch.params)
}

/// Locks the rows in the order of `keys`.
pub fn lock(lookup: &Lookup, keys: &[&[Bytes]], locking: Locking) -> Statement {
    let batch = Batch::new(lookup, keys, &[]);
    let relation = &lookup.relation;
    let (output, source) = (output(relation, &all_fields(relation)), batch.source);
    let row = format!("FROM {} WHERE {}", rows_of(&relation.table), condition(lookup));
    let skip = if locking == Locking::Skip { "SKIP LOCKED" } else { "" };
    // Even after a wait, a row that was deleted and inserted again is not returned. It exists, though.
    let sql = format!(
        "SELECT tl_n, tl_row.* FROM {source} LEFT JOIN \
         LATERAL (SELECT {output} {row} FOR NO KEY UPDATE {skip}) AS tl_row ON true \
         WHERE tl_row.tl_version IS NOT NULL OR (SELECT true {row} LIMIT 1)"
    );
    Statement::new(sql, batch.params)
}

/// Every element of `cells` assigns the same fields.
pub fn update(lookup: &Lookup, keys: &[&[Bytes]], cells: &[&Assignments]) -> Statement {
    let batch = Batch::new(lookup, keys, cells);
    let relation = &lookup.relation;
    let assignments = batch.inputs.iter().map(|(column, input)| format!("{column} = {input}"));
    let sql = format!(
        "UPDATE {} SET {} FROM {} WHERE {} RETURNING tl_n, {}",
        relation.table.sql_name,
        list(assignments),
        batch.source,
        condition(lookup),
        returning(relation)
    );
    Statement::new(sql, batch.params)
}

/// Returns nothing for a key that another transaction has inserted meanwhile.
pub fn insert(lookup: &Lookup, keys: &[&[Bytes]], cells: &[&Assignments]) -> Statement {
    let batch = Batch::new(lookup, keys, cells);
    let relation = &lookup.relation;
    let table = &relation.table;
    let key: Vec<_> = key_inputs(lookup).collect();
    let inputs = || key.iter().chain(&batch.inputs);
    let in_key = |name: &String| key.iter().any(|(column, _)| *column == quote(name));
    let arbiter = table.unique_indexes.iter().find(|i| i.immediate && i.columns.iter().all(in_key));
    let returned_key =
        key.iter().enumerate().map(|(n, (column, _))| format!(", {column} AS tl_r{n}"));
    let same_key = key.iter().enumerate().map(|(n, (_, input))| format!("tl_r{n} = {input}"));
    let sql = format!(
        "WITH tl_row AS (INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {source} \
         ON CONFLICT ({}) DO NOTHING RETURNING {}{}) \
         SELECT tl_n, tl_row.* FROM {source} JOIN tl_row ON {}",
        table.sql_name,
        list(inputs().map(|(column, _)| column.clone())),
        list(inputs().map(|(_, input)| input.clone())),
        list(arbiter.iter().flat_map(|index| &index.columns).map(|name| quote(name))),
        returning(relation),
        returned_key.collect::<String>(),
        same_key.collect::<Vec<_>>().join(" AND "),
        source = batch.source,
    );
    Statement::new(sql, batch.params)
}

pub fn delete(lookup: &Lookup, keys: &[&[Bytes]]) -> Statement {
    let batch = Batch::new(lookup, keys, &[]);
    let table = &lookup.relation.table.sql_name;
    let sql = format!(
        "DELETE FROM {table} USING {} WHERE {} RETURNING tl_n",
        batch.source,
        condition(lookup)
    );
    Statement::new(sql, batch.params)
}

/// A row that does not exist cannot be locked. Inserts share this lock, and a transaction that
/// relies on a row's absence while it uses other keys takes it alone.
pub fn lock_absence(relation: &Relation, exclusive: bool) -> Statement {
    let (shared, table) = (if exclusive { "" } else { "_shared" }, relation.table.oid as i32);
    let sql =
        format!("SELECT pg_advisory_xact_lock{shared}({ABSENCE_LOCK_SPACE}, ({table})::int4)");
    Statement::command(sql)
}

/// Marks the transaction as the token's, and returns the time by Postgres's clock.
pub fn announce(token: Option<&str>) -> Statement {
    match token {
        Some(token) => Statement::new(
            format!(
                "SELECT {NOW_MS}, pg_logical_emit_message(true, '{TOKEN_MESSAGE}', $1[1]) IS NULL"
            ),
            vec![Param::one(token)],
        ),
        None => Statement::new(format!("SELECT {NOW_MS}"), Vec::new()),
    }
}

/// The keys and new cells of a batch, as a table to join.
struct Batch {
    source: String,
    params: Vec<Param>,
    /// Each assigned column, and the expression for its new value.
    inputs: Vec<(String, String)>,
}

impl Batch {
    fn new(lookup: &Lookup, keys: &[&[Bytes]], cells: &[&Assignments]) -> Self {
        let relation = &lookup.relation;
        let (mut names, mut params, mut inputs) = (Vec::new(), Vec::new(), Vec::new());
        for n in 0..lookup.key_columns.len() {
            names.push(format!("tl_k{n}"));
            params.push(Param::text(keys.iter().map(|key| Some(key[n].clone()))));
        }
        for (n, &(field, _)) in cells.first().iter().flat_map(|cells| cells.iter()).enumerate() {
            let (name, column) = (format!("tl_c{n}"), relation.column_of(field));
            let values = cells.iter().map(|cells| cells[n].1.clone());
            let (form, base_type) = (relation.fields[field].form, &column.base_type);
            let raw = column.is_bytea() && form == Form::Text;
            params.push(if raw { Param::bytea(values) } else { Param::text(values) });
            let input = match form {
                Form::Text if raw => name.clone(),
                Form::Text => convert(column, format!("{name}::{base_type}")),
                Form::Json => convert(
                    column,
                    format!(
                        "(SELECT v FROM json_to_record(json_build_object('v', {name}::json)) \
                     AS tl_json(v {base_type}))"
                    ),
                ),
                Form::UnixMillis => {
                    format!("(timestamptz 'epoch' + {name}::int8 * interval '1 ms')::{base_type}")
                }
            };
            inputs.push((column.sql_name(), input));
            names.push(name);
        }
        let arrays = list((1..=params.len()).map(|n| format!("unnest(${n})")));
        let names = names.join(", ");
        let source = format!("ROWS FROM ({arrays}) WITH ORDINALITY AS tl_batch({names}, tl_n)");
        Self { source, params, inputs }
    }
}

fn key_inputs(lookup: &Lookup) -> impl Iterator<Item = (String, String)> {
    lookup.key_columns.iter().enumerate().map(|(n, &column)| {
        let column = &lookup.relation.table.columns[column];
        (column.sql_name(), format!("tl_k{n}::{}", column.base_type))
    })
}

fn condition(lookup: &Lookup) -> String {
    let key = key_inputs(lookup).map(|(column, input)| format!("{column} = {input}"));
    // The line break ends a trailing comment in the filter.
    let filter = lookup.filter.iter().map(|filter| format!("({filter}\n)"));
    key.chain(filter).collect::<Vec<_>>().join(" AND ")
}

/// What WATCH compares. A role with grants on single columns may not read xmin, and gets a hash of
/// the mapped columns instead.
fn version(relation: &Relation) -> String {
    if relation.table.may_select_all {
        return format!("{}.xmin::text", relation.table.sql_name);
    }
    let columns = all_fields(relation).into_iter().map(|field| relation.column_of(field));
    let text = |column: &Column| convert(column, format!("{}::text", column.sql_name()));
    let columns = list(columns.filter(|column| column.may_select).map(text));
    format!("(hashtext(ROW({columns})::text) & 2147483647 | 1)::text")
}

fn output(relation: &Relation, fields: &[usize]) -> String {
    projection(relation, fields, &version(relation))
}

/// A partitioned table cannot return xmin from a write, and no caller needs it.
fn returning(relation: &Relation) -> String {
    projection(relation, &all_fields(relation), "'0'::text")
}

fn projection(relation: &Relation, fields: &[usize], version: &str) -> String {
    let cell = |&field: &usize| {
        let column = relation.column_of(field);
        let name = column.sql_name();
        match relation.fields[field].form {
            Form::Text if column.is_bytea() => format!("{name}::bytea"),
            Form::Text if column.is_text() || column.integer_max().is_some() => {
                format!("{name}::text")
            }
            Form::Text if column.base_oid == oid::UUID => format!("{name}::text"),
            // concat uses the type's output function; a cast spells booleans and others differently.
            Form::Text => {
                convert(column, format!("CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END"))
            }
            Form::Json => convert(column, format!("to_json({name})::text")),
            // A timestamp without a zone is in the session's, as when SQL compares it with now().
            Form::UnixMillis => format!(
                "CASE WHEN isfinite({name}) \
                 THEN (extract(epoch FROM {name}::timestamptz) * 1000)::int8::text \
                 WHEN {name} < 'epoch' THEN '0' END"
            ),
        }
    };
    let expires = relation.fields.iter().any(|field| field.form == Form::UnixMillis);
    let now = if expires { NOW_MS } else { "0::int8" };
    let leading = [format!("{version} AS tl_version"), now.to_owned()];
    let report = report_unknown_partition(&relation.table);
    list(leading.into_iter().chain(fields.iter().map(cell)).chain(report))
}

/// A partition may come and go between two readings of the catalog, and leave no trace but a cached
/// row. So a statement that meets one tells the follower.
fn report_unknown_partition(table: &Table) -> Option<String> {
    if !table.is_partitioned() || !table.is_published() || !sabotage::holds("unknown-partition") {
        return None;
    }
    let root = table.oid;
    let known = list(table.leaves.iter().map(|leaf| leaf.oid.to_string()));
    let is_unknown = |leaf| format!("{leaf} <> ALL ('{{{known}}}'::oid[])");
    let report = |leaf| {
        format!("pg_logical_emit_message(true, '{UNKNOWN_PARTITION_MESSAGE}', '{root} ' || {leaf})")
    };
    Some(if table.may_select_all {
        format!("CASE WHEN {} THEN {} END IS NULL", is_unknown("tableoid"), report("tableoid"))
    } else {
        // A role with grants on single columns may not ask where a row is.
        format!(
            "(SELECT count({}) FROM pg_partition_tree({root}::oid) WHERE isleaf AND {})",
            report("relid::oid"),
            is_unknown("relid::oid")
        )
    })
}

/// Leaves out inheritance children. A map is refused once the catalog shows one, but one that came
/// and went unseen would leave its rows in the cache.
fn rows_of(table: &Table) -> String {
    let only = if table.is_partitioned() { "" } else { "ONLY " };
    format!("{only}{}", table.sql_name)
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
