//! The commands that test for keys and delete them.

use foldhash::HashSet;

use super::call::{Call, OpResult, unchanged};
use super::set::NO_DIGESTS;
use super::value::{Edit, Value};

pub fn exists(call: &mut Call) -> OpResult {
    call.count((0..call.args.len() - 1).filter_map(|nth| call.keys.value(nth)).count());
    unchanged()
}

pub fn type_name(call: &mut Call) -> OpResult {
    call.out.simple(match call.keys.value(0) {
        None => "none",
        Some(Value::String(_)) => "string",
        Some(Value::Hash(_)) => "hash",
    });
    unchanged()
}

pub fn del(call: &mut Call) -> OpResult {
    let mut seen = HashSet::default();
    let edits: Vec<_> = (0..call.args.len() - 1)
        .filter(|&nth| call.keys.value(nth).is_some() && seen.insert(call.keys.identity(nth)))
        .map(|nth| (nth, Edit::Delete))
        .collect();
    call.count(edits.len());
    Ok(edits)
}

pub fn delifeq(call: &mut Call) -> OpResult {
    let equal = call.string()? == call.args.get(2);
    call.edit_and_count(equal.then_some(Edit::Delete))
}

pub fn cad(call: &mut Call) -> OpResult {
    if call.exists() {
        return delifeq(call);
    }
    call.out.integer(-1);
    unchanged()
}

pub fn delex(call: &mut Call) -> OpResult {
    let args = call.args;
    let delete = match (args.len(), call.keys.value(0)) {
        (2, value) => value.is_some(),
        (4, None) => false,
        (4, Some(Value::Hash(_))) => {
            return Err("ERR Key should be of string type if conditions are specified".into());
        }
        (4, Some(Value::String(value))) if args.is(2, "ifeq") => *value == args[3],
        (4, Some(Value::String(value))) if args.is(2, "ifne") => *value != args[3],
        (4, _) if args.is(2, "ifdeq") || args.is(2, "ifdne") => return Err(NO_DIGESTS.into()),
        (4, _) => return Err("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE".into()),
        _ => return Err(call.wrong_arity()),
    };
    call.edit_and_count(delete.then_some(Edit::Delete))
}
