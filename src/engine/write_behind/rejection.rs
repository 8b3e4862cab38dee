//! The record that is kept of writes that Postgres rejected. No I/O.

use std::time::SystemTime;

use bytes::Bytes;
use serde_json::{Map as Object, Value, json};

use super::decimal::add_difference;
use super::format::RowWrite;
use super::part::{Cell, Part};
use crate::mapping::map::Key;
use crate::postgres::DbError;

/// The rejected writes to a row: values to set, and amounts to add.
#[derive(Default)]
pub struct RejectedWrites {
    deletes: bool,
    cells: Vec<(usize, Cell)>,
}

impl RejectedWrites {
    pub fn of_values(unsent: RowWrite) -> Self {
        let cells = unsent.cells.into_iter().flatten();
        let cells = cells.map(|(field, value)| (field, Cell::Set(value))).collect();
        Self { deletes: unsent.deletes, cells }
    }

    pub fn of_parts(parts: &[Part]) -> Self {
        let mut writes = Self::default();
        for part in parts {
            if part.deletes {
                writes = Self { deletes: true, cells: Vec::new() };
            }
            for (field, later) in &part.cells {
                match writes.cells.iter_mut().find(|cell| cell.0 == *field) {
                    Some((_, earlier)) => *earlier = combine(earlier, later),
                    None => writes.cells.push((*field, later.clone())),
                }
            }
        }
        writes
    }

    /// `id` is the same if this rejection is settled twice. It comes first, where settle.lua looks.
    pub fn record(&self, key: &Key, id: &[u8], error: &DbError) -> String {
        let relation = &key.map.lookup.relation;
        let (mut set, mut add) = (Object::new(), Object::new());
        for (field, cell) in &self.cells {
            let column = relation.column_of(*field);
            let (object, text) = match cell {
                Cell::Set(value) if column.is_bytea() => (&mut set, value.as_deref().map(hex)),
                Cell::Set(value) => (&mut set, value.as_deref().map(lossy)),
                Cell::Add { from, to } => {
                    (&mut add, add_difference(&zero(), from, to).as_deref().map(lossy))
                }
            };
            object.insert(column.name.clone(), Value::from(text));
        }
        set.sort_keys();
        add.sort_keys();
        let record = json!({
            "id": lossy(id),
            "key": lossy(&key.name),
            "table": relation.table.sql_name,
            "delete": self.deletes,
            "set": set,
            "add": add,
            "error": error.to_string(),
            "at": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        });
        record.to_string()
    }
}

fn combine(earlier: &Cell, later: &Cell) -> Cell {
    let Cell::Add { from, to } = later else { return later.clone() };
    let added_to = |value: &Bytes| add_difference(value, from, to).unwrap_or_else(|| to.clone());
    match earlier {
        Cell::Set(value) => Cell::Set(Some(added_to(value.as_ref().unwrap_or(&zero())))),
        Cell::Add { from, to } => Cell::Add { from: from.clone(), to: added_to(to) },
    }
}

fn zero() -> Bytes {
    Bytes::from_static(b"0")
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(r"\x".into(), |hex: String, byte| hex + &format!("{byte:02x}"))
}
