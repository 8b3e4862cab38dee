//! An entry of format 2: a row as Postgres had it, and the parts that Postgres may lack. No I/O.
//!
//! An increment must not be made twice, so a part never changes once a drainer has taken it. Later
//! writes go into a new part. A receipt takes parts away, and brings the row up to date.

use bytes::Bytes;

use super::columns::{empty_row, field_named, new_row, stored_fields, write_name};
use super::format::{QueueContext, RowWrite, STAMP, STAMPS};
use super::part::{Cell, Part, PartId};
use crate::mapping::map::{Key, Map, Row};
use crate::mapping::shape::RowChange;
use crate::resp::{Frame, Protocol, ReplyScanner, Writer};
use crate::sabotage;

/// While Postgres takes nothing, a key can gain a part each time that a proxy connects to Redis.
const MAX_PARTS: usize = 256;

/// The state of the last part. It follows the stamps, where take.lua and settle.lua change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum LastPart {
    /// Writes may join it.
    Open = b'o',
    /// A drainer has taken it.
    Sealed = b's',
    /// Open, and left out of deliveries until the sealed parts before it are settled. So a key that
    /// is held up does not gain a part at each attempt.
    Waiting = b'w',
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// `None` for a key that is not in the queue yet.
    first_stamp: Option<Bytes>,
    last: LastPart,
    /// The row as Postgres had it, without the cells that the parts replace.
    base: Option<Row>,
    parts: Vec<Part>,
    /// The base with the parts applied, as clients must see it.
    pub row: Option<Row>,
    /// Whether it came from a map that lacks some of this one's columns.
    pub partial: bool,
}

impl Entry {
    /// Takes over from an entry of format 1, or from a row with nothing to send.
    pub fn new(row: Option<Row>, unsent: RowWrite, context: &QueueContext) -> Self {
        let mut parts = Vec::new();
        if unsent.deletes || unsent.cells.is_some() {
            let creates = unsent.cells.is_some();
            let cells = unsent.cells.into_iter().flatten();
            let cells = cells.map(|(field, value)| (field, Cell::Set(value))).collect();
            let (opened_at, deletes) = (context.clock + 1, unsent.deletes);
            parts.push(Part { id: None, opened_at, deletes, creates, cells });
        }
        Self {
            first_stamp: None,
            last: LastPart::Open,
            base: row.clone(),
            parts,
            row,
            partial: false,
        }
    }

    pub fn is_full(&self) -> bool {
        self.parts.len() >= MAX_PARTS
    }

    pub fn change(
        &mut self,
        key: &Key,
        change: RowChange,
        increments: bool,
        context: &QueueContext,
    ) {
        self.open_part(context);
        let Some(part) = self.parts.last_mut() else { return };
        match change {
            RowChange::Delete => {
                part.delete();
                self.base = None;
                self.row = None;
            }
            RowChange::Assign(cells) => {
                part.assign(key, self.row.as_ref(), &cells, increments);
                let row = self.row.get_or_insert_with(|| new_row(key));
                for (field, value) in cells {
                    row[field] = value;
                    if let Some(base) = self.base.as_mut().filter(|_| !increments) {
                        base[field] = None;
                    }
                }
            }
        }
    }

    /// Makes sure that the last part is one which cannot have landed.
    fn open_part(&mut self, context: &QueueContext) {
        let is_sealed = self.last == LastPart::Sealed && sabotage::holds("behind-seal");
        // Redis may have gone back in time at the fence, and forgotten that a part was sealed.
        let is_fenced = |part: &Part| part.opened_at <= context.fence;
        if is_sealed || self.parts.last().is_none_or(is_fenced) {
            let follows_sealed = self.last != LastPart::Open && !self.parts.is_empty();
            self.last = if follows_sealed { LastPart::Waiting } else { LastPart::Open };
            self.parts.push(Part { opened_at: context.clock + 1, ..Part::default() });
        }
    }

    /// The parts that a drainer may deliver, and the one that it must leave.
    pub fn split_for_delivery(&self) -> (&[Part], Option<&Part>) {
        match self.parts.split_last() {
            Some((last, sealed)) if self.last == LastPart::Waiting => (sealed, Some(last)),
            _ => (&self.parts, None),
        }
    }

    /// `None` if it is damaged, or sets a column that the map lacks.
    pub fn decode(key: &Key, bytes: &Bytes) -> Option<Self> {
        let states = [LastPart::Open, LastPart::Sealed, LastPart::Waiting];
        let last = states.into_iter().find(|&last| bytes.get(STAMPS) == Some(&(last as u8)))?;
        let mut rest = bytes.slice(STAMPS + 1..);
        let record = next_record(&mut rest)?;
        let (base, parts) = record.items().split_first()?;
        let parts = parts.iter().map(|part| read_part(&key.map, part)).collect::<Option<_>>()?;
        let first_stamp = Some(bytes.slice(STAMP..STAMPS));
        let mut entry = Self { first_stamp, last, base: None, parts, row: None, partial: false };
        entry.read_base(&key.map, base);
        while !rest.is_empty() {
            entry.accept(&key.map, &next_record(&mut rest)?)?;
        }
        entry.partial &= !entry.parts.iter().any(|part| part.deletes);
        entry.row = entry.base.clone();
        for part in &mut entry.parts {
            // An increment that cannot be made does not show. Its delivery will reject it.
            let _ = part.apply(key, &mut entry.row);
        }
        Some(entry)
    }

    /// `new_id` names a part that is stored for the first time.
    pub fn encode(&self, map: &Map, stamp: &[u8], mut new_id: impl FnMut() -> PartId) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(192);
        bytes.extend_from_slice(stamp);
        bytes.extend_from_slice(self.first_stamp.as_deref().unwrap_or(stamp));
        bytes.push(self.last as u8);
        let mut out = Writer::new(&mut bytes, Protocol::Resp2);
        out.array(1 + self.parts.len());
        write_row(map, self.base.as_ref(), &mut out);
        for part in &self.parts {
            write_part(map, part, &part.id.clone().unwrap_or_else(&mut new_id), &mut out);
        }
        bytes
    }

    /// Says that the delivered parts are settled, and left Postgres with `row`.
    pub fn receipt(&self, map: &Map, row: Option<&Row>, rejected: bool) -> Vec<u8> {
        let (delivered, _) = self.split_for_delivery();
        let ids: Vec<_> = delivered.iter().filter_map(|part| part.id.as_ref()).collect();
        let mut bytes = Vec::with_capacity(96);
        let mut out = Writer::new(&mut bytes, Protocol::Resp2);
        out.array(2 + 2 * ids.len());
        write_row(map, row, &mut out);
        out.integer(rejected.into());
        ids.into_iter().for_each(|id| write_id(id, &mut out));
        bytes
    }

    fn accept(&mut self, map: &Map, receipt: &Frame) -> Option<()> {
        let ([row, rejected], ids) = receipt.items().split_first_chunk()?;
        let ids: Vec<_> = ids.as_chunks().0.iter().map(read_id).collect();
        let settled: Vec<_> = self.parts.extract_if(.., |part| ids.contains(&part.id)).collect();
        // A receipt that comes after another for the same parts may have the older row.
        if settled.is_empty() {
            return Some(());
        }
        self.read_base(map, row);
        // The next part's writes counted on the row that the rejected ones would have inserted.
        if rejected.integer()? == 1
            && let Some(next) = self.parts.first_mut().filter(|next| !next.deletes)
        {
            next.creates |= settled.iter().any(|part| part.creates);
        }
        Some(())
    }

    fn read_base(&mut self, map: &Map, cells: &Frame) {
        let (mut row, mut missing) = (empty_row(map), stored_fields(map));
        for [column, form, value] in cells.items().as_chunks().0 {
            if let Some(field) = field_named(map, &mut missing, column, form) {
                row[field] = value.bytes().cloned();
            }
        }
        self.base = (*cells != Frame::Nil).then_some(row);
        self.partial = self.base.is_some() && !missing.is_empty();
    }
}

fn next_record(rest: &mut Bytes) -> Option<Frame> {
    let length = ReplyScanner::default().scan(rest).ok()??;
    Frame::parse(&rest.split_to(length)).ok()
}

fn write_row(map: &Map, row: Option<&Row>, out: &mut Writer) {
    let Some(row) = row else { return out.nil() };
    let fields = stored_fields(map);
    out.array(3 * fields.len());
    for field in fields {
        write_name(map, field, out);
        write_value(row[field].as_ref(), out);
    }
}

fn write_part(map: &Map, part: &Part, id: &PartId, out: &mut Writer) {
    out.array(5 + 4 * part.cells.len());
    write_id(id, out);
    for number in [part.opened_at, part.deletes.into(), part.creates.into()] {
        out.integer(number);
    }
    for (field, cell) in &part.cells {
        let (from, value) = match cell {
            Cell::Set(value) => (None, value.as_ref()),
            Cell::Add { from, to } => (Some(from), Some(to)),
        };
        write_name(map, *field, out);
        write_value(from, out);
        write_value(value, out);
    }
}

fn read_part(map: &Map, part: &Frame) -> Option<Part> {
    let (id, rest) = part.items().split_first_chunk()?;
    let ([opened_at, deletes, creates], cells) = rest.split_first_chunk()?;
    let mut fields = stored_fields(map);
    let read_cell = |[column, form, from, value]: &[Frame; 4]| {
        let cell = match from.bytes() {
            None => Cell::Set(value.bytes().cloned()),
            Some(from) => Cell::Add { from: from.clone(), to: value.bytes()?.clone() },
        };
        Some((field_named(map, &mut fields, column, form)?, cell))
    };
    Some(Part {
        id: Some(read_id(id)?),
        opened_at: opened_at.integer()?,
        deletes: deletes.integer()? == 1,
        creates: creates.integer()? == 1,
        cells: cells.as_chunks().0.iter().map(read_cell).collect::<Option<_>>()?,
    })
}

fn write_id(id: &PartId, out: &mut Writer) {
    out.bulk(&id.series);
    out.integer(id.number);
}

fn read_id([series, number]: &[Frame; 2]) -> Option<PartId> {
    Some(PartId { series: series.bytes()?.clone(), number: number.integer()? })
}

fn write_value(value: Option<&Bytes>, out: &mut Writer) {
    match value {
        Some(value) => out.bulk(value),
        None => out.nil(),
    }
}
