//! The commands that read a string or compute a new one from it.

use bytes::Bytes;

use super::call::{
    Call, ErrorLine, MAX_ALLOCATION, NOT_AN_INTEGER, OVERFLOW, OpResult, edited, unchanged,
};
use super::float::{Float, NOT_A_FLOAT};
use super::value::{Edit, Expiry, Value};
use crate::resp::parse_integer;

pub fn get(call: &mut Call) -> OpResult {
    call.bulk_or_nil(call.string()?);
    unchanged()
}

pub fn getdel(call: &mut Call) -> OpResult {
    get(call)?;
    if call.exists() { edited(Edit::Delete) } else { unchanged() }
}

pub fn mget(call: &mut Call) -> OpResult {
    let count = call.args.len() - 1;
    call.out.array(count);
    for nth in 0..count {
        match call.keys.value(nth) {
            Some(Value::String(value)) => call.out.bulk(value),
            _ => call.out.nil(),
        }
    }
    unchanged()
}

pub fn strlen(call: &mut Call) -> OpResult {
    call.count(call.string()?.map_or(0, <[u8]>::len));
    unchanged()
}

pub fn getrange(call: &mut Call) -> OpResult {
    let (start, end) = (call.integer(2)?, call.integer(3)?);
    let value = call.string()?.unwrap_or_default();
    let len = value.len() as i64;
    let offset = |index: i64| if index < 0 { (len + index).max(0) } else { index };
    let (first, last) = (offset(start), offset(end).min(len - 1));
    let empty = first > last || (end < start && start < 0);
    call.out.bulk(if empty { b"" } else { &value[first as usize..=last as usize] });
    unchanged()
}

pub fn append(call: &mut Call) -> OpResult {
    let value = call.string()?.unwrap_or_default();
    overwrite(call, value, value.len(), 2)
}

pub fn setrange(call: &mut Call) -> OpResult {
    let offset = usize::try_from(call.integer(2)?).or(Err("ERR offset is out of range"))?;
    if call.args[3].is_empty() {
        return strlen(call);
    }
    overwrite(call, call.string()?.unwrap_or_default(), offset, 3)
}

fn overwrite(call: &mut Call, old: &[u8], offset: usize, patch_position: usize) -> OpResult {
    let patch = &call.args[patch_position];
    let end = offset.saturating_add(patch.len());
    if end > MAX_ALLOCATION {
        return Err("ERR string exceeds maximum allowed size (proto-max-bulk-len)".into());
    }
    let mut value = vec![0; end.max(old.len())];
    value[..old.len()].copy_from_slice(old);
    value[offset..end].copy_from_slice(patch);
    call.count(value.len());
    edited(Edit::Set(value.into(), Expiry::Keep))
}

pub fn add(call: &mut Call, increment: i64) -> OpResult {
    let old = call.string()?.map_or(Some(0), parse_integer).ok_or(NOT_AN_INTEGER)?;
    edited(Edit::Set(reply_with_sum(call, old, increment)?, Expiry::Keep))
}

/// Answers with the sum, and returns it as the text to store.
pub fn reply_with_sum(call: &mut Call, old: i64, increment: i64) -> Result<Bytes, ErrorLine> {
    let sum = old.checked_add(increment).ok_or(OVERFLOW)?;
    call.out.integer(sum);
    Ok(sum.to_string().into())
}

pub fn decrby(call: &mut Call) -> OpResult {
    add(call, call.integer(2)?.checked_neg().ok_or("ERR decrement would overflow")?)
}

pub fn incrbyfloat(call: &mut Call) -> OpResult {
    let old = Float::parse(call.string()?.unwrap_or(b"0")).ok_or(NOT_A_FLOAT)?;
    let sum = old.sum_as_text(Float::parse(&call.args[2]).ok_or(NOT_A_FLOAT)?)?;
    call.out.bulk(&sum);
    edited(Edit::Set(sum, Expiry::Keep))
}
