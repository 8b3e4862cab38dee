//! A key's entry in the queue, in either format: its row as clients must see it, and what
//! Postgres lacks. No I/O.

use bytes::Bytes;

use super::part::{NotANumber, Part, PartId};
use super::{format1, format2};
use crate::mapping::map::{Key, Map, Row};
use crate::mapping::shape::{Assignments, RowChange};

pub const STAMP: usize = 16;
/// The current stamp, and the first one.
pub const STAMPS: usize = 2 * STAMP;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    One,
    Two,
}

#[derive(Clone, Debug)]
pub enum QueueEntry {
    /// Also a row with nothing to send yet.
    Format1(format1::Entry),
    Format2(format2::Entry),
}

/// What a batch of writes must know of the queue as a whole.
pub struct QueueContext {
    /// For keys that are not in format 2 already.
    pub format: Format,
    pub clock: i64,
    /// The clock when a proxy last could not rule out that Redis had gone back in time.
    pub fence: i64,
}

/// What one command does to a row.
pub struct Write {
    pub change: RowChange,
    /// An expired row is deleted before it is written, so that nothing of it comes back.
    pub expired: bool,
    pub increments: bool,
}

/// What a delivery must do to a row.
#[derive(Clone, Default)]
pub struct RowWrite {
    pub deletes: bool,
    /// The cells to write after that, or `None` if no row is to be written.
    pub cells: Option<Assignments>,
}

impl QueueEntry {
    /// A row with nothing to send yet.
    pub fn of(row: Option<Row>) -> Self {
        Self::Format1(format1::Entry::of(row))
    }

    /// The entry in what `peek` found, if it is one, for commands to use.
    pub fn decode_complete(key: &Key, found: &Bytes) -> Option<Result<Self, String>> {
        let whole = || Self::decode(key, found).filter(|pending| !pending.is_partial());
        (found.len() > STAMP).then(|| {
            whole().ok_or_else(|| {
                format!(
                    "ERR this key has a pending write from a proxy whose map '{}' has other \
                     columns; try again once that has reached Postgres",
                    key.map.config.key
                )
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

impl RowWrite {
    /// What the parts make of the row as Postgres has it now. The error says why they cannot be made.
    pub fn of_parts(key: &Key, parts: &[Part], mut row: Option<Row>) -> Result<Self, String> {
        let (mut deletes, mut fields) = (false, Vec::new());
        for mut part in parts.iter().cloned() {
            part.apply(key, &mut row).map_err(|NotANumber(field)| {
                let column = &key.map.lookup.relation.column_of(field).name;
                format!("column \"{column}\" no longer holds a number to add to")
            })?;
            deletes |= part.deletes;
            if part.deletes {
                fields.clear();
            }
            if row.is_some() {
                fields.extend(part.cells.iter().map(|cell| cell.0));
            }
        }
        fields.sort_unstable();
        fields.dedup();
        let cells =
            row.map(|row| fields.iter().map(|&field| (field, row[field].clone())).collect());
        Ok(Self { deletes, cells })
    }
}
