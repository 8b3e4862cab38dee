//! An entry of format 1, the only one that version 0.1 knows. No I/O.
//!
//! It holds values, never deltas, so sending it to Postgres twice does no harm. Its writes
//! are numbered, and each cell remembers the last one that set it. A receipt says up to which write
//! Postgres has caught up, so a key that is written without pause sends each cell only once.

use bytes::Bytes;

use super::columns::{empty_row, field_named, new_row, stored_fields, write_name};
use super::format::{RowWrite, STAMP, STAMPS};
use crate::mapping::map::{Key, Map, Row};
use crate::mapping::shape::{Assignments, RowChange};
use crate::resp::{Frame, Protocol, ReplyScanner, Writer};

#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// `None` for a key that is not in the queue yet.
    first_stamp: Option<Bytes>,
    /// `None` if the row does not exist.
    pub row: Option<Row>,
    writes: i64,
    /// Postgres has committed or rejected the writes up to this one.
    settled: i64,
    /// The write that deleted the row, or 0 if that is settled.
    deleted_by: i64,
    /// For each unsettled field, the write that set it.
    set_by: Vec<(usize, i64)>,
    /// Whether it came from a map that lacks some of this one's columns.
    pub partial: bool,
}

impl Entry {
    /// A row with nothing to send yet.
    pub fn of(row: Option<Row>) -> Self {
        Self { row, ..Self::default() }
    }

    /// `None` if it is damaged, or sets a column that the map lacks.
    pub fn decode(map: &Map, entry: &Bytes) -> Option<Self> {
        let mut rest = entry.slice(STAMPS.min(entry.len())..);
        let mut pending = Self::read(map, &mut rest)?;
        pending.first_stamp = Some(entry.slice(STAMP..STAMPS));
        while !rest.is_empty() {
            pending.accept(map, Self::read(map, &mut rest)?);
        }
        Some(pending)
    }

    pub fn encode(&self, map: &Map, stamp: &[u8]) -> Vec<u8> {
        let mut entry = Vec::with_capacity(128);
        entry.extend_from_slice(stamp);
        entry.extend_from_slice(self.first_stamp.as_deref().unwrap_or(stamp));
        self.write(map, &mut entry);
        entry
    }

    /// Says that this entry's writes are settled, and left Postgres with `row`.
    pub fn receipt(&self, map: &Map, row: Option<Row>) -> Vec<u8> {
        let mut receipt = Vec::with_capacity(96);
        Self { writes: self.writes, settled: self.writes, ..Self::of(row) }
            .write(map, &mut receipt);
        receipt
    }

    /// An expired row is deleted before it is written, so that nothing of it comes back.
    pub fn change(&mut self, key: &Key, change: RowChange, expired: bool) {
        self.writes += 1;
        if expired || change == RowChange::Delete {
            self.row = None;
            self.deleted_by = self.writes;
            self.set_by.clear();
        }
        if let RowChange::Assign(cells) = change {
            let row = self.row.get_or_insert_with(|| new_row(key));
            for (field, cell) in cells {
                row[field] = cell;
                self.set_by.retain(|set| set.0 != field);
                self.set_by.push((field, self.writes));
            }
        }
    }

    pub fn unsent(&self) -> RowWrite {
        RowWrite { deletes: self.deleted_by > 0, cells: self.assignments() }
    }

    /// The cells that Postgres lacks, or `None` if no row is to be written.
    fn assignments(&self) -> Option<Assignments> {
        let row = self.row.as_ref().filter(|_| self.writes > self.settled)?;
        Some(self.set_by.iter().map(|&(field, _)| (field, row[field].clone())).collect())
    }

    /// Takes what the receipt covers from Postgres's row, and keeps what is newer.
    fn accept(&mut self, map: &Map, receipt: Self) {
        if receipt.settled <= self.settled {
            return;
        }
        self.settled = receipt.settled;
        if self.deleted_by > self.settled {
            return;
        }
        self.deleted_by = 0;
        self.partial = receipt.partial;
        self.set_by.retain(|set| set.1 > receipt.settled);
        let newer = self.assignments();
        self.row = receipt.row;
        if let Some(cells) = newer {
            let row = self.row.get_or_insert_with(|| empty_row(map));
            cells.into_iter().for_each(|(field, cell)| row[field] = cell);
        }
    }

    fn write(&self, map: &Map, out: &mut Vec<u8>) {
        let fields = if self.row.is_some() { stored_fields(map) } else { Vec::new() };
        let mut out = Writer::new(out, Protocol::Resp2);
        out.array(4 + 4 * fields.len());
        for number in [self.writes, self.settled, self.deleted_by, self.row.is_some().into()] {
            out.integer(number);
        }
        for field in fields {
            write_name(map, field, &mut out);
            out.integer(self.set_by.iter().find(|set| set.0 == field).map_or(0, |set| set.1));
            match self.row.as_ref().and_then(|row| row[field].as_ref()) {
                Some(cell) => out.bulk(cell),
                None => out.nil(),
            }
        }
    }

    fn read(map: &Map, rest: &mut Bytes) -> Option<Self> {
        let length = ReplyScanner::default().scan(rest).ok()??;
        let record = Frame::parse(&rest.split_to(length)).ok()?;
        let ([writes, settled, deleted_by, exists], cells) = record.items().split_first_chunk()?;
        let mut missing = stored_fields(map);
        let (mut row, mut set_by) = (empty_row(map), Vec::new());
        for [column, form, write, cell] in cells.as_chunks().0 {
            match (field_named(map, &mut missing, column, form), write.integer()?) {
                (None, 0) => {}
                (field, write) => {
                    let field = field?;
                    row[field] = cell.bytes().cloned();
                    set_by.extend((write > 0).then_some((field, write)));
                }
            }
        }
        let exists = exists.integer()? == 1;
        Some(Self {
            first_stamp: None,
            row: exists.then_some(row),
            writes: writes.integer()?,
            settled: settled.integer()?,
            deleted_by: deleted_by.integer()?,
            set_by,
            partial: exists && !missing.is_empty(),
        })
    }
}
