//! The commands that read and set a key's time to live.

use super::call::{Call, ErrorLine, OpResult, unchanged};
use super::value::{Edit, Expiry};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
    UnixSeconds,
    UnixMilliseconds,
}

impl TimeUnit {
    fn length_ms(self) -> i64 {
        if matches!(self, Self::Seconds | Self::UnixSeconds) { 1000 } else { 1 }
    }

    fn origin_ms(self, call: &Call) -> i64 {
        if matches!(self, Self::Seconds | Self::Milliseconds) { call.keys.now_ms() } else { 0 }
    }

    fn deadline(self, call: &Call, amount: i64) -> Result<i64, ErrorLine> {
        let span = amount.checked_mul(self.length_ms());
        span.and_then(|span| span.checked_add(self.origin_ms(call))).ok_or_else(|| invalid(call))
    }

    /// SET and its relatives, unlike EXPIRE, take only positive amounts.
    pub fn positive_deadline(self, call: &Call, position: usize) -> Result<i64, ErrorLine> {
        match call.integer(position)? {
            ..=0 => Err(invalid(call)),
            amount => self.deadline(call, amount),
        }
    }
}

fn invalid(call: &Call) -> ErrorLine {
    format!("ERR invalid expire time in '{}' command", call.name).into()
}

/// What giving an existing key this expiry changes, if anything.
pub fn change(call: &Call, expiry: Expiry) -> Option<Edit> {
    match expiry {
        Expiry::Keep => None,
        Expiry::Never => call.keys.expires_at(0).map(|_| Edit::Expire(expiry)),
        Expiry::At(deadline) if deadline <= call.keys.now_ms() => Some(Edit::Delete),
        Expiry::At(_) => Some(Edit::Expire(expiry)),
    }
}

pub fn ttl(call: &mut Call, unit: TimeUnit) -> OpResult {
    let reply = match call.keys.value(0).map(|_| call.keys.expires_at(0)) {
        None => -2,
        Some(None) => -1,
        Some(Some(deadline)) => {
            let left = deadline.saturating_sub(unit.origin_ms(call)).max(0);
            left.saturating_add(unit.length_ms() / 2) / unit.length_ms()
        }
    };
    call.out.integer(reply);
    unchanged()
}

pub fn expire(call: &mut Call, unit: TimeUnit) -> OpResult {
    const OPTIONS: [&str; 4] = ["nx", "xx", "gt", "lt"];
    let mut given = [false; 4];
    for position in 3..call.args.len() {
        let Some(option) = OPTIONS.iter().position(|name| call.args.is(position, name)) else {
            let option = String::from_utf8_lossy(&call.args[position]);
            return Err(format!("ERR Unsupported option {option}").into());
        };
        given[option] = true;
    }
    let [nx, xx, gt, lt] = given;
    if nx && (xx || gt || lt) {
        return Err("ERR NX and XX, GT or LT options at the same time are not compatible".into());
    }
    if gt && lt {
        return Err("ERR GT and LT options at the same time are not compatible".into());
    }
    let deadline = unit.deadline(call, call.integer(2)?)?;
    let refused = !call.exists()
        || match call.keys.expires_at(0) {
            None => xx || gt,
            Some(current) => nx || (gt && deadline <= current) || (lt && deadline >= current),
        };
    call.edit_and_count(if refused { None } else { change(call, Expiry::At(deadline)) })
}

pub fn persist(call: &mut Call) -> OpResult {
    call.edit_and_count(call.keys.value(0).and_then(|_| change(call, Expiry::Never)))
}
