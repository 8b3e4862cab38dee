//! The commands that replace a string, and the options that they share.

use std::mem::discriminant;

use super::call::{Call, ErrorLine, OpResult, SYNTAX, edited, unchanged};
use super::expiry::{self, TimeUnit};
use super::value::{Edit, Expiry};

pub const NO_DIGESTS: &str = "ERR IFDEQ and IFDNE do not work on a mapped key; use IFEQ or IFNE";

#[derive(Clone, Copy)]
enum Condition<'a> {
    Missing,
    Exists,
    Equal(&'a [u8]),
    Different(&'a [u8]),
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    KeepTtl,
    Persist,
    Limited(TimeUnit),
}

#[derive(Default)]
struct Options<'a> {
    condition: Option<Condition<'a>>,
    get: bool,
    life: Option<Life>,
    amount_position: usize,
}

impl<'a> Options<'a> {
    /// An option may be repeated, but not joined by a rival.
    fn parse(call: &Call<'a, '_>, from: usize) -> Result<Self, ErrorLine> {
        let mut options = Self::default();
        let mut words = call.args.iter().enumerate().skip(from);
        while let Some((position, _)) = words.next() {
            let is = |word| call.args.is(position, word);
            let mut operand = || words.next().map(|(_, word)| word).ok_or(SYNTAX);
            let units = [
                ("ex", TimeUnit::Seconds),
                ("px", TimeUnit::Milliseconds),
                ("exat", TimeUnit::UnixSeconds),
                ("pxat", TimeUnit::UnixMilliseconds),
            ];
            if let Some((_, unit)) = units.into_iter().find(|(word, _)| is(word)) {
                operand()?;
                options.amount_position = position + 1;
                options.live(Life::Limited(unit))?;
                continue;
            }
            if is("get") {
                options.get = true;
            } else if is("keepttl") {
                options.live(Life::KeepTtl)?;
            } else if is("persist") {
                options.live(Life::Persist)?;
            } else if is("nx") {
                options.require(Condition::Missing)?;
            } else if is("xx") {
                options.require(Condition::Exists)?;
            } else if is("ifeq") {
                options.require(Condition::Equal(operand()?))?;
            } else if is("ifne") {
                options.require(Condition::Different(operand()?))?;
            } else if is("ifdeq") || is("ifdne") {
                return Err(NO_DIGESTS.into());
            } else {
                return Err(SYNTAX.into());
            }
        }
        Ok(options)
    }

    /// For the commands that take no condition and no GET.
    fn parse_life(call: &Call<'a, '_>, from: usize, except: Life) -> Result<Self, ErrorLine> {
        match Self::parse(call, from)? {
            options @ Self { condition: None, get: false, .. } if options.life != Some(except) => {
                Ok(options)
            }
            _ => Err(SYNTAX.into()),
        }
    }

    fn live(&mut self, life: Life) -> Result<(), ErrorLine> {
        match self.life.replace(life) {
            Some(earlier) if earlier != life => Err(SYNTAX.into()),
            _ => Ok(()),
        }
    }

    fn require(&mut self, condition: Condition<'a>) -> Result<(), ErrorLine> {
        match self.condition.replace(condition) {
            Some(earlier) if discriminant(&earlier) != discriminant(&condition) => {
                Err(SYNTAX.into())
            }
            _ => Ok(()),
        }
    }

    fn expiry(&self, call: &Call, default: Expiry) -> Result<Expiry, ErrorLine> {
        Ok(match self.life {
            None => default,
            Some(Life::KeepTtl) => Expiry::Keep,
            Some(Life::Persist) => Expiry::Never,
            Some(Life::Limited(unit)) => {
                Expiry::At(unit.positive_deadline(call, self.amount_position)?)
            }
        })
    }
}

pub fn set(call: &mut Call) -> OpResult {
    let options = Options::parse(call, 3)?;
    if options.life == Some(Life::Persist) {
        return Err(SYNTAX.into());
    }
    let expiry = options.expiry(call, Expiry::Never)?;
    let holds = match options.condition {
        None => true,
        Some(Condition::Missing) => !call.exists(),
        Some(Condition::Exists) => call.exists(),
        Some(Condition::Equal(expected)) => call.string()? == Some(expected),
        Some(Condition::Different(unwanted)) => call.string()? != Some(unwanted),
    };
    match (options.get, holds) {
        (true, _) => call.bulk_or_nil(call.string()?),
        (false, true) => call.out.ok(),
        (false, false) => call.out.nil(),
    }
    if holds { edited(Edit::Set(call.owned(2), expiry)) } else { unchanged() }
}

pub fn setnx(call: &mut Call) -> OpResult {
    call.edit_and_count((!call.exists()).then(|| Edit::Set(call.owned(2), Expiry::Never)))
}

pub fn setex(call: &mut Call, unit: TimeUnit) -> OpResult {
    let deadline = unit.positive_deadline(call, 2)?;
    call.out.ok();
    edited(Edit::Set(call.owned(3), Expiry::At(deadline)))
}

pub fn getset(call: &mut Call) -> OpResult {
    call.bulk_or_nil(call.string()?);
    edited(Edit::Set(call.owned(2), Expiry::Never))
}

pub fn getex(call: &mut Call) -> OpResult {
    let options = Options::parse_life(call, 2, Life::KeepTtl)?;
    let Some(value) = call.string()? else {
        call.out.nil();
        return unchanged();
    };
    let expiry = options.expiry(call, Expiry::Keep)?;
    call.out.bulk(value);
    expiry::change(call, expiry).map_or_else(unchanged, edited)
}

pub fn cas(call: &mut Call) -> OpResult {
    let expiry = Options::parse_life(call, 4, Life::Persist)?.expiry(call, Expiry::Never)?;
    let Some(value) = call.string()? else {
        call.out.integer(-1);
        return unchanged();
    };
    call.edit_and_count((*value == call.args[2]).then(|| Edit::Set(call.owned(3), expiry)))
}

pub fn mset(call: &mut Call) -> OpResult {
    let edits = set_pairs(call)?;
    call.out.ok();
    Ok(edits)
}

pub fn msetnx(call: &mut Call) -> OpResult {
    let mut edits = set_pairs(call)?;
    if edits.iter().any(|(nth, _)| call.keys.value(*nth).is_some()) {
        edits.clear();
    }
    call.count(edits.len().min(1));
    Ok(edits)
}

fn set_pairs(call: &Call) -> OpResult {
    if call.args.len().is_multiple_of(2) {
        return Err(call.wrong_arity());
    }
    let set = |nth| (nth, Edit::Set(call.owned(2 + 2 * nth), Expiry::Never));
    Ok((0..call.args.len() / 2).map(set).collect())
}
