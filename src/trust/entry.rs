//! A key's value, as a read found it.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::mapping::ops::Value;

#[derive(Clone, Debug)]
pub struct Entry {
    /// `None` for a key that does not exist.
    pub value: Option<Value>,
    /// When its copy expires.
    pub deadline: Instant,
}

impl Entry {
    /// The deadline in Unix milliseconds.
    pub fn expires_at(&self, now_ms: i64) -> i64 {
        now_ms + self.deadline.saturating_duration_since(Instant::now()).as_millis().max(1) as i64
    }
}

pub fn unix_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
