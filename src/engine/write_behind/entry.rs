//! A key's entry in the queue, in either format: its row as clients must see it, and what
//! Postgres lacks. No I/O.

use bytes::Bytes;

use super::format::{Format, QueueContext, STAMP, STAMPS};
use super::part::{Part, PartId};
use super::{format1, format2};
use crate::failure::Failure;
use crate::mapping::map::{Key, Map, Row};
use crate::mapping::shape::RowChange;

#[derive(Clone, Debug)]
pub enum QueueEntry {
    /// Also a row with nothing to send yet.
    Format1(format1::Entry),
    Format2(format2::Entry),
}

/// What one command does to a row.
pub struct Write {
    pub change: RowChange,
    /// An expired row is deleted before it is written, so that nothing of it comes back.
    pub expired: bool,
    pub increments: bool,
}

impl QueueEntry {
    /// A row with nothing to send yet.
    pub fn of(row: Option<Row>) -> Self {
        Self::Format1(format1::Entry::of(row))
    }

    /// Decodes what `peek` or `look` found. `None` if that is only a ticket, and an error if the
    /// entry lacks some of this map's columns.
    pub fn decode_complete(key: &Key, found: &Bytes) -> Option<Result<Self, Failure>> {
        let whole = || Self::decode(key, found).filter(|pending| !pending.is_partial());
        (found.len() > STAMP).then(|| {
            whole().ok_or_else(|| {
                Failure::new(format!(
                    "this key has a pending write from a proxy whose map '{}' has other \
                     columns; try again once that has reached Postgres",
                    key.map.config.key
                ))
            })
        })
    }

    /// `None` if it is damaged, or sets a column that the map lacks.
    pub fn decode(key: &Key, entry: &Bytes) -> Option<Self> {
        match entry.get(STAMPS)? {
            b'*' => format1::Entry::decode(&key.map, entry).map(Self::Format1),
            _ => format2::Entry::decode(key, entry).map(Self::Format2),
        }
    }

    pub fn encode(&self, map: &Map, stamp: &[u8], new_id: impl FnMut() -> PartId) -> Vec<u8> {
        match self {
            Self::Format1(entry) => entry.encode(map, stamp),
            Self::Format2(entry) => entry.encode(map, stamp, new_id),
        }
    }

    /// `None` if the row does not exist.
    pub fn row(&self) -> Option<&Row> {
        match self {
            Self::Format1(entry) => entry.row.as_ref(),
            Self::Format2(entry) => entry.row.as_ref(),
        }
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Format2(entry) if entry.is_full())
    }

    fn is_partial(&self) -> bool {
        match self {
            Self::Format1(entry) => entry.partial,
            Self::Format2(entry) => entry.partial,
        }
    }

    pub fn write(&mut self, key: &Key, write: Write, context: &QueueContext) {
        if let (Self::Format1(entry), Format::Two) = (&mut *self, context.format) {
            let unsent = entry.unsent();
            *self = Self::Format2(format2::Entry::new(entry.row.take(), unsent, context));
        }
        match self {
            Self::Format1(entry) => entry.change(key, write.change, write.expired),
            Self::Format2(entry) => {
                if write.expired {
                    entry.change(key, RowChange::Delete, false, context);
                }
                entry.change(key, write.change, write.increments, context);
            }
        }
    }

    /// The parts that a delivery settles, and the one that it leaves. Format 1 has none.
    pub fn split_for_delivery(&self) -> (&[Part], Option<&Part>) {
        match self {
            Self::Format1(_) => (&[], None),
            Self::Format2(entry) => entry.split_for_delivery(),
        }
    }

    /// Says that a delivery has settled this entry, and left Postgres with `row`.
    pub fn receipt(&self, map: &Map, row: Option<&Row>, rejected: bool) -> Vec<u8> {
        match self {
            Self::Format1(entry) => entry.receipt(map, row.cloned()),
            Self::Format2(entry) => entry.receipt(map, row, rejected),
        }
    }
}
