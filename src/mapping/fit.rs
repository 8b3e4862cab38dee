//! Whether a map fits its tables. Each refusal names the cause and the fix.

use super::key_type::KeyType;
use super::table::{Column, Policy, Table, oid, quote};
use crate::config::{MapConfig, OnDel, Shape, Source, TableName};

pub fn value_columns(map: &MapConfig) -> Vec<&str> {
    match &map.shape {
        Shape::String(column) => vec![column],
        Shape::Hash(members) | Shape::Json(members) => {
            members.iter().map(|member| member.column.as_str()).collect()
        }
        Shape::Opaque => Vec::new(),
    }
}

/// Whether `expires_at_column` has no time zone, and the database's is not UTC.
pub fn expires_in_local_time(map: &MapConfig, table: &Table) -> bool {
    let column = map.expires_at_column.as_ref().and_then(|name| column(table, name).ok());
    column.is_some_and(|column| column.base_oid == oid::TIMESTAMP)
        && !matches!(table.time_zone.as_str(), "UTC" | "Etc/UTC" | "GMT")
}

pub fn no_such_table(name: &TableName) -> String {
    format!(
        "table \"{name}\" does not exist, or the role may not use its schema; names are \
         case-sensitive, and a dot separates the schema"
    )
}

/// Checks a map against its own table.
pub fn check_map(map: &MapConfig, table: &Table, source: Source) -> Result<(), String> {
    let key = map.placeholders();
    check_source(table, &key, source)?;
    for name in &map.ignore_columns {
        column(table, name)?;
    }
    if !map.mode.loads_rows() {
        return Ok(());
    }
    let name = &table.sql_name;
    for read in
        key.iter().copied().chain(value_columns(map)).chain(map.expires_at_column.as_deref())
    {
        if !column(table, read)?.may_select {
            return Err(grant("SELECT", table));
        }
    }
    if let Some(expires_at) = &map.expires_at_column
        && !matches!(column(table, expires_at)?.base_oid, oid::TIMESTAMP | oid::TIMESTAMPTZ)
    {
        return Err(format!("expires_at_column \"{expires_at}\" must be a timestamp column"));
    }
    let writes = map.mode.writes_rows();
    let makes_key_unique = |columns: &[String]| columns.iter().all(|c| key.contains(&c.as_str()));
    let indexes = &table.unique_indexes;
    let mut covering = indexes.iter().filter(|index| makes_key_unique(&index.columns)).peekable();
    if covering.peek().is_none() {
        // No SQL is offered: on a column such as `user_id`, it would refuse the next order.
        return Err(format!(
            "no unique index of {name} covers the key ({}), so a key could name a list of rows. A \
             list needs another kind of map: mode = \"aside\", whose value the application builds. \
             For single rows, key the map by columns that the table declares unique",
            quoted_list(&key)
        ));
    }
    if writes && !covering.any(|index| index.immediate) {
        return Err(format!(
            "the unique constraint on the key of {name} is deferrable, so an insert could not tell \
             whether the row exists; make it NOT DEFERRABLE, or use mode = \"read-through\""
        ));
    }
    if writes && !(table.may_insert && table.may_update) {
        return Err(grant("INSERT, UPDATE", table));
    }
    if map.on_del == OnDel::DeleteRow && !table.may_delete {
        return Err(grant("DELETE", table));
    }
    check_row_security(map, table)
}

/// With no permissive policy for a command, Postgres acts as if the table were empty.
fn check_row_security(map: &MapConfig, table: &Table) -> Result<(), String> {
    let Some(policies) = &table.policies else { return Ok(()) };
    let commands = [
        ("SELECT", Policy::SELECT, true),
        ("UPDATE", Policy::UPDATE, map.mode.writes_rows()),
        // In the other modes, the client is told that its insert was refused.
        ("INSERT", Policy::INSERT, map.mode.queues_writes()),
        ("DELETE", Policy::DELETE, map.on_del == OnDel::DeleteRow),
    ];
    let (name, role) = (&table.sql_name, &table.sql_role);
    for (verb, command, is_needed) in commands {
        if is_needed && !policies.iter().any(|policy| policy.permissive && policy.covers(command)) {
            let clause = if command == Policy::INSERT { "WITH CHECK" } else { "USING" };
            return Err(format!(
                "{name} has row security, and no policy lets the role {role} {verb} any row. Give \
                 the role BYPASSRLS, or a policy for the rows that every client may reach, such as:\n    \
                 CREATE POLICY throughline_{} ON {name} FOR {verb} TO {role} {clause} (true);",
                verb.to_lowercase()
            ));
        }
    }
    Ok(())
}

/// Checks that each row of `table` has a key that the proxy can spell.
pub fn check_source(table: &Table, key: &[&str], source: Source) -> Result<(), String> {
    let name = &table.sql_name;
    if !matches!(table.kind, 'r' | 'p') {
        return Err(format!("{name} is not a table; map the table beneath it"));
    }
    if table.has_inheritance_children {
        return Err(format!(
            "{name} has inheritance children, so no key is unique; map each child"
        ));
    }
    for key_column in key {
        let column = column(table, key_column)?;
        if KeyType::of(column).is_none() {
            return Err(format!(
                "key column \"{key_column}\" is {}, whose equality the proxy cannot reproduce; use \
                 an integer, uuid, date, boolean or enum, or text with a deterministic collation",
                column.declared_type
            ));
        }
        if column.generated && source == Source::Wal {
            return Err(format!(
                "key column \"{key_column}\" is generated, and the WAL stream leaves such columns \
                 out; key the map by a plain column"
            ));
        }
    }
    Ok(())
}

/// Checks that the WAL says which key a changed row had.
pub fn check_identity(table: &Table, key: &[&str]) -> Result<(), String> {
    let (mut fixes, name) = (String::new(), &table.sql_name);
    for leaf in &table.leaves {
        let leaf_name = &leaf.sql_name;
        if !leaf.logged {
            return Err(format!(
                "{leaf_name} is unlogged or foreign, so its changes are not in the WAL. Fix:\n    \
                 ALTER TABLE {leaf_name} SET LOGGED;"
            ));
        }
        let generated = |name: &String| column(table, name).is_ok_and(|column| column.generated);
        if table.server_version >= 180_000 && leaf.identity.iter().any(generated) {
            return Err(format!(
                "the replica identity of {leaf_name} has a generated column, so Postgres would \
                 refuse its UPDATEs once published; use REPLICA IDENTITY USING INDEX"
            ));
        }
        if !key.iter().all(|column| leaf.identity.iter().any(|known| known == column)) {
            fixes += &format!("\n    ALTER TABLE {leaf_name} REPLICA IDENTITY FULL;");
        }
    }
    if fixes.is_empty() {
        return Ok(());
    }
    Err(format!(
        "the replica identity of {name} lacks the key ({}), so the WAL would not say which key a \
         changed row had. Fix:{fixes}",
        quoted_list(key)
    ))
}

fn column<'t>(table: &'t Table, name: &str) -> Result<&'t Column, String> {
    table.column(name).map(|index| &table.columns[index]).ok_or_else(|| {
        let known: Vec<_> = table.columns.iter().map(|column| column.name.as_str()).collect();
        format!("{} has no column \"{name}\"; it has {}", table.sql_name, known.join(", "))
    })
}

fn grant(privileges: &str, table: &Table) -> String {
    let (name, role) = (&table.sql_name, &table.sql_role);
    format!(
        "the role lacks {privileges} on {name}. Fix:\n    GRANT {privileges} ON {name} TO {role};"
    )
}

fn quoted_list(columns: &[&str]) -> String {
    columns.iter().map(|column| quote(column)).collect::<Vec<_>>().join(", ")
}
