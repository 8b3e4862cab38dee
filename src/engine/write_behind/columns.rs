//! The columns that an entry of either format stores. No I/O.

use crate::mapping::map::{Field, Form, Key, Map, Row};
use crate::mapping::table::oid;
use crate::resp::{Frame, Writer};

pub fn stored_fields(map: &Map) -> Vec<usize> {
    let mut fields = map.value_fields();
    fields.extend(map.expires_at);
    fields
}

/// Entries name their columns, since proxies whose maps differ share the queue.
pub fn write_name(map: &Map, field: usize, out: &mut Writer) {
    let relation = &map.lookup.relation;
    out.bulk(relation.column_of(field).name.as_bytes());
    out.simple(form_name(relation.fields[field].form));
}

/// Takes the field that `write_name` described out of `fields`.
pub fn field_named(
    map: &Map,
    fields: &mut Vec<usize>,
    column: &Frame,
    form: &Frame,
) -> Option<usize> {
    let relation = &map.lookup.relation;
    let place = fields.iter().position(|&field| {
        column.text() == Some(&relation.column_of(field).name)
            && form.text() == Some(form_name(relation.fields[field].form))
    })?;
    Some(fields.swap_remove(place))
}

fn form_name(form: Form) -> &'static str {
    match form {
        Form::Text => "text",
        Form::Json => "json",
        Form::UnixMillis => "ms",
    }
}

pub fn empty_row(map: &Map) -> Row {
    vec![None; map.lookup.relation.fields.len()]
}

/// Of a row that has yet to be inserted, only the key is known.
pub fn new_row(key: &Key) -> Row {
    let (lookup, values) = (&key.map.lookup, key.column_values());
    let cell = |field: &Field| {
        let value = &values[lookup.key_columns.iter().position(|&c| c == field.column)?];
        let column = &lookup.relation.table.columns[field.column];
        let json = match field.form {
            Form::Json if column.base_oid == oid::BOOL => value.starts_with(b"t").to_string(),
            Form::Json if column.integer_max().is_none() => {
                serde_json::Value::from(String::from_utf8_lossy(value)).to_string()
            }
            _ => return Some(value.clone()),
        };
        Some(json.into())
    };
    lookup.relation.fields.iter().map(cell).collect()
}
