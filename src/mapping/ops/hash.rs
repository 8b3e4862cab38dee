//! The hash commands. A hash has one field a column, so a search through it is short.

use bytes::Bytes;
use indexmap::IndexMap;

use super::call::{Call, ErrorLine, MAX_ALLOCATION, OpResult, SYNTAX, edited, unchanged};
use super::float::{Float, NOT_A_FLOAT};
use super::string::reply_with_sum;
use super::value::Edit;
use crate::glob;
use crate::resp::{Protocol, parse_integer};

type Field = (Bytes, Bytes);

fn find<'a>(hash: &'a [Field], name: &[u8]) -> Option<&'a [u8]> {
    hash.iter().find(|field| field.0 == name).map(|field| &field.1[..])
}

/// The value of the field that the command names first.
fn field<'a>(call: &Call<'a, '_>) -> Result<Option<&'a [u8]>, ErrorLine> {
    Ok(find(call.hash()?, &call.args[2]))
}

fn set_field(call: &Call, value: Bytes) -> Edit {
    Edit::Fields(vec![(call.owned(2), Some(value))])
}

pub fn hget(call: &mut Call) -> OpResult {
    call.bulk_or_nil(field(call)?);
    unchanged()
}

pub fn hmget(call: &mut Call) -> OpResult {
    let hash = call.hash()?;
    call.out.array(call.args.len() - 2);
    call.args.iter().skip(2).for_each(|name| call.bulk_or_nil(find(hash, name)));
    unchanged()
}

pub fn hgetall(call: &mut Call) -> OpResult {
    let hash = call.hash()?;
    call.out.map(hash.len());
    hash.iter().for_each(|field| write_field(call, field, true));
    unchanged()
}

fn write_field(call: &mut Call, (name, value): &Field, with_value: bool) {
    call.out.bulk(name);
    if with_value {
        call.out.bulk(value);
    }
}

pub fn list(call: &mut Call, part: fn(&Field) -> &Bytes) -> OpResult {
    let hash = call.hash()?;
    call.out.array(hash.len());
    hash.iter().for_each(|field| call.out.bulk(part(field)));
    unchanged()
}

pub fn hlen(call: &mut Call) -> OpResult {
    call.count(call.hash()?.len());
    unchanged()
}

pub fn hexists(call: &mut Call) -> OpResult {
    call.count(field(call)?.is_some().into());
    unchanged()
}

pub fn hstrlen(call: &mut Call) -> OpResult {
    call.count(field(call)?.map_or(0, <[u8]>::len));
    unchanged()
}

pub fn hrandfield(call: &mut Call) -> OpResult {
    const OUT_OF_RANGE: &str = "ERR value is out of range";
    if call.args.len() == 2 {
        call.bulk_or_nil(fastrand::choice(call.hash()?).map(|field| &field.0[..]));
        return unchanged();
    }
    let count = call.integer(2)?;
    if count == i64::MIN {
        let max = i64::MAX;
        return Err(format!("{OUT_OF_RANGE}, value must between -{max} and {max}").into());
    }
    let with_values = call.args.len() == 4 && call.args.is(3, "withvalues");
    if call.args.len() > 3 && !with_values {
        return Err(SYNTAX.into());
    }
    if with_values && count.abs() > i64::MAX / 2 {
        return Err(OUT_OF_RANGE.into());
    }
    let hash = call.hash()?;
    let may_repeat = count < 0 && !hash.is_empty();
    let mut wanted = count.unsigned_abs() as usize;
    if may_repeat {
        const FRAMING: usize = 32;
        let size = |(name, value): &Field| name.len() + value.len() * usize::from(with_values);
        if wanted > MAX_ALLOCATION / (hash.iter().map(size).max().unwrap_or(0) + FRAMING) {
            return Err(OUT_OF_RANGE.into());
        }
    } else {
        wanted = wanted.min(hash.len());
    }
    let nested = with_values && call.out.protocol() == Protocol::Resp3;
    call.out.array(if with_values && !nested { wanted * 2 } else { wanted });
    let mut write = |field| {
        if nested {
            call.out.array(2);
        }
        write_field(call, field, with_values);
    };
    if may_repeat {
        (0..wanted).filter_map(|_| fastrand::choice(hash)).for_each(write);
        return unchanged();
    }
    for (passed, field) in hash.iter().enumerate() {
        if fastrand::usize(..hash.len() - passed) < wanted {
            write(field);
            wanted -= 1;
        }
    }
    unchanged()
}

/// Returns every field at once whatever the cursor, as Redis does for a small hash.
pub fn hscan(call: &mut Call) -> OpResult {
    let args = call.args;
    let cursor = str::from_utf8(&args[2]).unwrap_or("?");
    if !cursor.is_empty() && cursor.strip_prefix('-').unwrap_or(cursor).parse::<u64>().is_err() {
        return Err("ERR invalid cursor".into());
    }
    let hash = call.hash()?;
    let (mut pattern, mut with_values) = (&b"*"[..], true);
    let mut positions = 3..if hash.is_empty() { 3 } else { args.len() };
    while let Some(position) = positions.next() {
        if args.is(position, "match") {
            pattern = positions.next().and_then(|next| args.get(next)).ok_or(SYNTAX)?;
        } else if args.is(position, "novalues") {
            with_values = false;
        } else if !args.is(position, "count") || call.integer(positions.next().ok_or(SYNTAX)?)? < 1
        {
            return Err(SYNTAX.into());
        }
    }
    let found = hash.iter().filter(|field| glob::matches(pattern, &field.0));
    call.out.array(2);
    call.out.bulk(b"0");
    call.out.array(found.clone().count() * (1 + usize::from(with_values)));
    found.for_each(|field| write_field(call, field, with_values));
    unchanged()
}

pub fn hset(call: &mut Call) -> OpResult {
    let (added, edit) = set_fields(call)?;
    call.count(added);
    edited(edit)
}

pub fn hmset(call: &mut Call) -> OpResult {
    let (_, edit) = set_fields(call)?;
    call.out.ok();
    edited(edit)
}

/// The edit, and how many of its fields are new.
fn set_fields(call: &Call) -> Result<(usize, Edit), ErrorLine> {
    if !call.args.len().is_multiple_of(2) {
        return Err(call.wrong_arity());
    }
    let hash = call.hash()?;
    let pair = |position| (call.owned(position), Some(call.owned(position + 1)));
    let fields: IndexMap<_, _, foldhash::fast::RandomState> =
        (2..call.args.len()).step_by(2).map(pair).collect();
    let added = fields.keys().filter(|name| find(hash, name).is_none()).count();
    Ok((added, Edit::Fields(fields.into_iter().collect())))
}

pub fn hsetnx(call: &mut Call) -> OpResult {
    call.edit_and_count(field(call)?.is_none().then(|| set_field(call, call.owned(3))))
}

pub fn hincrby(call: &mut Call) -> OpResult {
    let increment = call.integer(3)?;
    let old = field(call)?.map_or(Some(0), parse_integer);
    let sum = reply_with_sum(call, old.ok_or("ERR hash value is not an integer")?, increment)?;
    edited(set_field(call, sum))
}

pub fn hincrbyfloat(call: &mut Call) -> OpResult {
    let increment = Float::parse(&call.args[3]).ok_or(NOT_A_FLOAT)?;
    if matches!(increment, Float::Infinite) {
        return Err("ERR value is NaN or Infinity".into());
    }
    let old = Float::parse(field(call)?.unwrap_or(b"0")).ok_or("ERR hash value is not a float")?;
    let sum = old.sum_as_text(increment)?;
    call.out.bulk(&sum);
    edited(set_field(call, sum))
}

pub fn hdel(call: &mut Call) -> OpResult {
    let mut removal = Removal::of(call.hash()?);
    call.count(call.args.iter().skip(2).filter_map(|name| removal.take(name)).count());
    removal.finish()
}

pub fn hgetdel(call: &mut Call) -> OpResult {
    let mut removal = Removal::of(call.hash()?);
    if !call.args.is(2, "fields") {
        return Err("ERR Mandatory argument FIELDS is missing or not at the right position".into());
    }
    let count = parse_integer(&call.args[3]).filter(|&count| count > 0);
    let count = count.ok_or("ERR Number of fields must be a positive integer")? as usize;
    if count != call.args.len() - 4 {
        return Err("ERR The `numfields` parameter must match the number of arguments".into());
    }
    call.out.array(count);
    call.args.iter().skip(4).for_each(|name| call.bulk_or_nil(removal.take(name)));
    removal.finish()
}

struct Removal<'a> {
    left: Vec<&'a Field>,
    removed: Vec<(Bytes, Option<Bytes>)>,
}

impl<'a> Removal<'a> {
    fn of(hash: &'a [Field]) -> Self {
        Self { left: hash.iter().collect(), removed: Vec::new() }
    }

    fn take(&mut self, name: &[u8]) -> Option<&'a [u8]> {
        let index = self.left.iter().position(|field| field.0 == name)?;
        let (name, value) = self.left.swap_remove(index);
        self.removed.push((name.clone(), None));
        Some(value)
    }

    fn finish(self) -> OpResult {
        if self.removed.is_empty() { unchanged() } else { edited(Edit::Fields(self.removed)) }
    }
}
