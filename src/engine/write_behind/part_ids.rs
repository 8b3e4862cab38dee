//! Hands out the ids of parts. No I/O.
//!
//! Postgres keeps the numbers that have landed as ranges. A number that is never stored would leave
//! a gap there for good, so it is given back and used again.

use bytes::Bytes;

use super::part::PartId;
use crate::store::new_token;

pub struct PartIds {
    series: Bytes,
    next: i64,
    given_back: Vec<i64>,
}

impl PartIds {
    pub fn new() -> Self {
        Self { series: new_token().into(), next: 1, given_back: Vec::new() }
    }

    pub fn take(&mut self) -> PartId {
        let number = self.given_back.pop().unwrap_or_else(|| {
            self.next += 1;
            self.next - 1
        });
        PartId { series: self.series.clone(), number }
    }

    /// Only for an id that Redis has certainly not stored.
    pub fn give_back(&mut self, id: &PartId) {
        if id.series == self.series {
            self.given_back.push(id.number);
        }
    }
}
