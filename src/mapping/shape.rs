//! Rows as Redis values, and edits of those values as changes to rows.

use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::map::{BoundShape, Form, Map, Relation, Row};
use super::ops::{Edit, Expiry, Kind, Op, Value};
use crate::resp::{Args, parse_integer};

/// New cells, by field.
pub type Assignments = Vec<(usize, Option<Bytes>)>;

/// What an edit asks of the row and of its cached copy.
#[derive(Debug, Default, PartialEq)]
pub struct Effect {
    pub row: Option<RowChange>,
    /// How long the copy may live. Zero evicts it.
    pub copy_life: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum RowChange {
    Assign(Assignments),
    Delete,
}

impl RowChange {
    pub fn size(&self) -> usize {
        match self {
            Self::Assign(cells) => cells.iter().flat_map(|(_, cell)| cell).map(Bytes::len).sum(),
            Self::Delete => 0,
        }
    }
}

impl Relation {
    /// A role with grants on single columns may not read them, and compares values instead.
    pub fn has_row_versions(&self) -> bool {
        self.table.may_select_all
    }
}

impl Map {
    /// The key's value, or `None` if the key does not exist.
    pub fn value(&self, row: &Row, now_ms: i64) -> Option<Value> {
        if self.has_expired(row, now_ms) {
            return None;
        }
        match &self.layout {
            BoundShape::String(field) => row[*field].clone().map(Value::String),
            BoundShape::Hash(members) => {
                let present =
                    |(name, field): &(Bytes, usize)| Some((name.clone(), row[*field].clone()?));
                let fields: Vec<_> = members.iter().filter_map(present).collect();
                (!fields.is_empty()).then_some(Value::Hash(fields))
            }
            BoundShape::Json(members) => {
                let mut object = Vec::new();
                for (name, field) in members {
                    object.push(if object.is_empty() { b'{' } else { b',' });
                    serde_json::to_writer(&mut object, name).ok()?;
                    object.push(b':');
                    object.extend_from_slice(row[*field].as_deref().unwrap_or(b"null"));
                }
                object.push(b'}');
                Some(Value::String(object.into()))
            }
            BoundShape::Opaque => None,
        }
    }

    /// When the row expires, in Unix milliseconds.
    pub fn row_expiry(&self, row: &Row) -> Option<i64> {
        parse_integer(row[self.expires_at?].as_deref()?)
    }

    pub fn has_expired(&self, row: &Row, now_ms: i64) -> bool {
        self.row_expiry(row).is_some_and(|at| at <= now_ms)
    }

    /// `key` holds the values of the key columns, and `row` is the row if it exists.
    pub fn effect(
        &self,
        edit: &Edit,
        key: &[Bytes],
        row: Option<&Row>,
        now_ms: i64,
    ) -> Result<Effect, String> {
        self.check_size(edit, row, now_ms)?;
        let (mut cells, expiry) = match edit {
            Edit::Delete if self.deletes_rows() => {
                return Ok(Effect { row: Some(RowChange::Delete), copy_life: None });
            }
            Edit::Delete => return Ok(Effect { row: None, copy_life: Some(Duration::ZERO) }),
            Edit::Expire(expiry) => (Vec::new(), *expiry),
            Edit::Set(value, expiry) => (self.cells_of_string(value)?, *expiry),
            Edit::Fields(fields) => (self.cells_of_fields(fields)?, Expiry::Keep),
        };
        let assigns = !matches!(edit, Edit::Expire(_));
        self.leave_fixed_columns(&mut cells, key, row)?;
        let mut copy_life = None;
        let outlived_key =
            |row: &Row| self.row_expiry(row).is_some() && self.value(row, now_ms).is_none();
        // A read-through map only reads its expiry column.
        match (expiry, self.expires_at.filter(|_| self.writes_rows())) {
            // The key went with its last field, and a new one does not inherit its deadline.
            (Expiry::Keep, Some(field)) if row.is_some_and(outlived_key) => {
                cells.push((field, None))
            }
            (Expiry::Keep, _) => {}
            (Expiry::Never, Some(field)) => cells.push((field, None)),
            (Expiry::At(at), Some(field)) => cells.push((field, Some(at.to_string().into()))),
            (Expiry::At(_), None) if self.deletes_rows() => return Err(self.needs_expiry_column()),
            (expiry, None) => copy_life = self.copy_life(expiry, now_ms),
        }
        let row = (assigns || !cells.is_empty()).then_some(RowChange::Assign(cells));
        Ok(Effect { row, copy_life })
    }

    /// Refuses a write with an argument that no row may hold, before anything copies it.
    #[inline]
    pub fn check_arguments(&self, op: &Op, args: Args) -> Result<(), String> {
        let max = self.config.max_value;
        if args.bytes().len() <= max || op.kind != Kind::Write || !self.writes_rows() {
            return Ok(());
        }
        args.iter().find(|arg| arg.len() > max).map_or(Ok(()), |arg| Err(self.too_large(arg.len())))
    }

    /// A value that SQL has made too large may still be changed in ways that do not grow it.
    fn check_size(&self, edit: &Edit, row: Option<&Row>, now_ms: i64) -> Result<(), String> {
        let length = |cell: &Option<Bytes>| cell.as_ref().map_or(0, Bytes::len);
        let size = match (edit, &self.layout) {
            (Edit::Set(value, _), _) => value.len(),
            (Edit::Fields(edits), BoundShape::Hash(members)) => {
                let size_of = |(name, field): &(Bytes, usize)| {
                    let edited = edits.iter().find(|edit| edit.0 == name).map(|edit| &edit.1);
                    edited.or(row.map(|row| &row[*field])).map_or(0, length)
                };
                members.iter().map(size_of).sum()
            }
            _ => 0,
        };
        let size_now = || row.and_then(|row| self.value(row, now_ms)).map_or(0, |now| now.size());
        if size > self.config.max_value && self.writes_rows() && size > size_now() {
            return Err(self.too_large(size));
        }
        Ok(())
    }

    fn too_large(&self, size: usize) -> String {
        format!(
            "ERR a value of {size} bytes exceeds limits.max_value ({} bytes) for map '{}'; store \
             less, or raise the limit",
            self.config.max_value, self.config.key
        )
    }

    /// A value that SQL has made too large is read from Postgres each time.
    pub fn may_cache(&self, value: Option<&Value>) -> bool {
        value.is_none_or(|value| value.size() <= self.config.max_value)
    }

    /// The life that an expiry gives a cached copy.
    pub fn copy_life(&self, expiry: Expiry, now_ms: i64) -> Option<Duration> {
        match expiry {
            Expiry::Keep => None,
            // A longer life could outlast the row. The next load gives the copy the right one.
            _ if self.expires_at.is_some() => Some(Duration::ZERO),
            Expiry::Never => Some(self.fresh_life()),
            Expiry::At(at) => {
                let asked = Duration::from_millis(at.saturating_sub(now_ms).max(0) as u64);
                Some(asked.min(self.config.cache_ttl))
            }
        }
    }

    pub fn needs_expiry_column(&self) -> String {
        format!(
            "ERR map '{}' has on_del = \"delete-row\", so an expiry needs expires_at_column",
            self.config.key
        )
    }

    /// The cells that `value` was made of.
    pub fn cells_of(&self, value: &Value) -> Result<Assignments, String> {
        match value {
            Value::String(string) => self.cells_of_string(string),
            Value::Hash(fields) => {
                let present = fields.iter().map(|(name, cell)| (name.clone(), Some(cell.clone())));
                self.cells_of_fields(&present.collect::<Vec<_>>())
            }
        }
    }

    fn cells_of_string(&self, value: &Bytes) -> Result<Assignments, String> {
        match &self.layout {
            BoundShape::String(field) => Ok(vec![self.cell(*field, Some(value))?]),
            BoundShape::Json(members) => {
                let mut object: IndexMap<String, &RawValue> = serde_json::from_slice(value)
                    .map_err(|e| {
                        format!("ERR map '{}' takes a JSON object: {e}", self.config.key)
                    })?;
                let cells = members.iter().map(|(name, field)| {
                    let json = object.swap_remove(name).map(RawValue::get).filter(|j| *j != "null");
                    (*field, json.map(|json| value.slice_ref(json.as_bytes())))
                });
                let cells = cells.collect();
                match object.keys().next() {
                    Some(unknown) => Err(self.unknown_field(unknown.as_bytes())),
                    None => Ok(cells),
                }
            }
            _ => Err(self.wrong_shape("hashes")),
        }
    }

    fn cells_of_fields(&self, fields: &[(Bytes, Option<Bytes>)]) -> Result<Assignments, String> {
        let BoundShape::Hash(members) = &self.layout else {
            return Err(self.wrong_shape("strings"));
        };
        let cell = |(name, value): &(Bytes, Option<Bytes>)| {
            let member = members.iter().find(|member| member.0 == name);
            self.cell(member.ok_or_else(|| self.unknown_field(name))?.1, value.as_ref())
        };
        fields.iter().map(cell).collect()
    }

    fn cell(&self, field: usize, value: Option<&Bytes>) -> Result<(usize, Option<Bytes>), String> {
        let column = self.lookup.relation.column_of(field);
        let is_text = |value: &Bytes| std::str::from_utf8(value).is_ok_and(|t| !t.contains('\0'));
        if !column.is_bytea() && !value.is_none_or(is_text) {
            return Err(format!(
                "ERR column \"{}\" is {}, which takes UTF-8 without NUL; binary values need bytea",
                column.name, column.declared_type
            ));
        }
        Ok((field, value.cloned()))
    }

    /// Takes out the columns that a write cannot set. Sending one back as it was read, or leaving
    /// it out, is harmless; any other value is an error.
    fn leave_fixed_columns(
        &self,
        cells: &mut Assignments,
        key: &[Bytes],
        row: Option<&Row>,
    ) -> Result<(), String> {
        let relation = &self.lookup.relation;
        let mut refused = None;
        cells.retain(|(field, cell)| {
            let column = relation.column_of(*field);
            let is_json = relation.fields[*field].form == Form::Json;
            let key_columns = &self.lookup.key_columns;
            let in_key = key_columns.iter().position(|&c| c == relation.fields[*field].column);
            if in_key.is_none() && !column.generated && !column.identity_always {
                return true;
            }
            let current = row.and_then(|row| row[*field].as_ref());
            let harmless = match (cell, in_key) {
                (None, _) => is_json,
                (Some(cell), _) if Some(cell) == current => true,
                (Some(cell), Some(nth)) => {
                    let text = is_json.then(|| serde_json::from_slice::<String>(cell).ok());
                    text.flatten().map_or_else(|| cell.clone(), Bytes::from) == key[nth]
                }
                // A row that is being put back gets these columns anew.
                (Some(cell), None) => row.is_none() || current.is_some_and(|c| same_json(c, cell)),
            };
            if !harmless {
                let why = if in_key.is_some() { "is part of the key" } else { "is generated" };
                refused = Some(format!("ERR column \"{}\" {why} and cannot change", column.name));
            }
            false
        });
        refused.map_or(Ok(()), Err)
    }

    fn unknown_field(&self, name: &[u8]) -> String {
        let name = String::from_utf8_lossy(&name[..name.len().min(64)]);
        format!("ERR map '{}' has no field '{name}'", self.config.key)
    }

    fn wrong_shape(&self, holds: &str) -> String {
        format!("WRONGTYPE map '{}' holds {holds}", self.config.key)
    }
}

/// A client that decodes and encodes JSON may respell it, as `1.50` to `1.5`.
fn same_json(current: &[u8], sent: &[u8]) -> bool {
    let parse = |json: &[u8]| serde_json::from_slice::<serde_json::Value>(json).ok();
    match (parse(current), parse(sent)) {
        (Some(a), Some(b)) => a == b || (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64(),
        _ => false,
    }
}
