//! A value has one text form, whatever the database's settings are. The settings that decide it
//! are in force only while a value is read from text or written as text.

use crate::mapping::table::{Column, oid};

type Setting = (&'static str, &'static str);

const TIME_ZONE: Setting = ("TimeZone", "UTC");
const DATE_STYLE: Setting = ("DateStyle", "ISO, MDY");
const INTERVAL_STYLE: Setting = ("IntervalStyle", "postgres");
const FLOAT_DIGITS: Setting = ("extra_float_digits", "1");

pub const TEXT_FORM: [Setting; 6] = [
    TIME_ZONE,
    DATE_STYLE,
    INTERVAL_STYLE,
    FLOAT_DIGITS,
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
];

/// Wraps `conversion`, an expression that turns the column's type into text or the reverse.
pub fn convert(column: &Column, conversion: String) -> String {
    let settings: &[Setting] = match column.base_oid {
        oid::BOOL | oid::INT2 | oid::INT4 | oid::INT8 | oid::NUMERIC | oid::UUID => &[],
        oid::TEXT | oid::VARCHAR | oid::BPCHAR | oid::JSON | oid::JSONB => &[],
        _ if column.enum_labels.is_some() => &[],
        oid::DATE | oid::TIMESTAMP => &[DATE_STYLE],
        oid::TIMESTAMPTZ => &[TIME_ZONE, DATE_STYLE],
        oid::INTERVAL => &[INTERVAL_STYLE],
        oid::FLOAT4 | oid::FLOAT8 => &[FLOAT_DIGITS],
        // An array, a range or a composite may hold anything.
        _ => &TEXT_FORM,
    };
    if settings.is_empty() {
        return conversion;
    }
    let each = |render: fn(&Setting) -> String, separator| {
        settings.iter().map(render).collect::<Vec<_>>().join(separator)
    };
    let in_force = each(is_in_force, " AND ");
    let set = each(|(name, value)| format!("set_config('{name}', '{value}', true)"), ", ");
    let reset = each(|(name, _)| format!("set_config('{name}', NULL, true)"), ", ");
    // Postgres evaluates a select list from left to right, and never leaves out a volatile call.
    format!(
        "CASE WHEN {in_force} THEN {conversion} ELSE (SELECT tl_value FROM \
         (SELECT {set}, {conversion} AS tl_value, {reset}) AS tl_text_form) END"
    )
}

fn is_in_force(setting @ (name, value): &Setting) -> String {
    let synonym = if *setting == TIME_ZONE { ", 'Etc/UTC'" } else { "" };
    format!("current_setting('{name}') IN ('{value}'{synonym})")
}
