//! The keys of one batch of writes, while its commands run on them. No I/O.

use std::hash::BuildHasher;

use bytes::Bytes;
use smallvec::SmallVec;

use super::entry::{QueueEntry, Write};
use super::format::{Format, QueueContext, STAMP};
use crate::engine::outcome::{Outcome, Replies, Reply};
use crate::failure::Failure;
use crate::mapping::group::{AtomicGroup, MappedCommand};
use crate::mapping::map::{BoundShape, Form, Key, Map, Row};
use crate::mapping::ops::{Blindness, Value};
use crate::mapping::run::{KeyEffect, KeyRow, run_on_rows};
use crate::mapping::shape::{Effect, RowChange};
use crate::mapping::watch::{Mark, Watch};
use crate::resp::Protocol;

pub struct QueuedRows<'a> {
    pub rows: Vec<QueuedRow<'a>>,
    now_ms: i64,
    context: QueueContext,
}

pub struct QueuedRow<'a> {
    pub key: &'a Key,
    /// The entry's stamp, or the key's ticket.
    pub stamp: Bytes,
    /// `None` until the row is known. An error is the reply to any command on the key.
    pub state: Option<Result<QueueEntry, Failure>>,
    pub written: bool,
    pub evicted: bool,
    /// Known only if a group watches the key.
    pub mark: Option<Mark>,
    /// An earlier row of the same bundle, or this row if it is the first.
    bundled_with: usize,
}

impl QueuedRow<'_> {
    pub fn pending(&self) -> Option<&QueueEntry> {
        self.state.as_ref()?.as_ref().ok()
    }

    fn is_unchanged(&self, watch: &Watch, now_ms: i64) -> bool {
        !self.written && watch.holds(version(self.value(now_ms).as_ref()), self.mark)
    }

    fn row(&self) -> Option<&Row> {
        self.pending()?.row()
    }

    fn value(&self, now_ms: i64) -> Option<Value> {
        self.key.map.value(self.row()?, now_ms)
    }

    fn key_row(&self, identity: usize, now_ms: i64) -> KeyRow<'_> {
        let map = &self.key.map;
        let row = self.row();
        let expires_at = if map.deletes_rows() {
            row.and_then(|row| map.row_expiry(row))
        } else {
            Some(now_ms + map.config.cache_ttl.as_millis() as i64)
        };
        KeyRow { map, key_values: self.key.column_values().into(), row, expires_at, identity }
    }

    /// Refuses an effect that must not be queued.
    fn check(&self, effect: &Effect) -> Result<(), String> {
        if let Some(RowChange::Assign(cells)) = &effect.row {
            cells
                .iter()
                .try_for_each(|(field, cell)| check_integer(&self.key.map, *field, cell))?;
        }
        if effect.row.is_some() && self.pending().is_some_and(QueueEntry::is_full) {
            return Err("ERR this key has too many writes that wait for Postgres; try again \
                        once they have landed"
                .into());
        }
        Ok(())
    }
}

impl<'a> QueuedRows<'a> {
    /// `found` is what `peek` returned for the keys.
    pub fn new(
        keys: impl Iterator<Item = &'a Key>,
        found: &[Bytes],
        now_ms: i64,
        context: QueueContext,
    ) -> Self {
        let queued = |(bundled_with, (key, found)): (usize, (&'a Key, &Bytes))| QueuedRow {
            key,
            stamp: found.slice(..STAMP.min(found.len())),
            state: QueueEntry::decode_complete(key, found),
            written: false,
            evicted: false,
            mark: None,
            bundled_with,
        };
        Self { rows: keys.zip(found).enumerate().map(queued).collect(), now_ms, context }
    }

    /// Whether the row's entry keeps an older proxy, which is running, from using the queue.
    pub fn shuts_out_older_proxy(&self, index: usize) -> bool {
        self.context.format == Format::One
            && matches!(self.rows[index].pending(), Some(QueueEntry::Format2(_)))
    }

    /// Puts one client's rows in one bundle, which Redis queues whole or not at all.
    pub fn bundle(&mut self, indexes: &[usize]) {
        for pair in indexes.windows(2) {
            let (a, b) = (self.bundle_of(pair[0]), self.bundle_of(pair[1]));
            self.rows[a.max(b)].bundled_with = a.min(b);
        }
    }

    pub fn bundle_of(&self, mut index: usize) -> usize {
        while self.rows[index].bundled_with != index {
            index = self.rows[index].bundled_with;
        }
        index
    }

    /// `indexes` has the row of each of the group's keys.
    pub fn run(
        &mut self,
        group: &AtomicGroup,
        mut indexes: &[usize],
        protocol: Protocol,
    ) -> Outcome {
        let error_of = |&index: &usize| self.rows[index].state.as_ref()?.as_ref().err();
        if let Some(error) = indexes.iter().find_map(error_of) {
            return Outcome::Failed(error.clone());
        }
        let mut watched = group.watched.iter().zip(&indexes[indexes.len() - group.watched.len()..]);
        if !watched.all(|((_, watch), &index)| self.rows[index].is_unchanged(watch, self.now_ms)) {
            return Outcome::WatchFailed;
        }
        let mut replies = Replies::new();
        for command in &group.commands {
            let own = indexes.split_off(..command.keys.len()).unwrap_or_default();
            replies.push(self.run_command(command, own, protocol));
        }
        Outcome::Ran(replies)
    }

    fn run_command(
        &mut self,
        command: &MappedCommand,
        indexes: &[usize],
        protocol: Protocol,
    ) -> Reply {
        let rows: SmallVec<[_; 2]> =
            indexes.iter().map(|&index| self.rows[index].key_row(index, self.now_ms)).collect();
        let check = |nth: usize, effect: &Effect| self.rows[indexes[nth]].check(effect);
        let (reply, effects) =
            run_on_rows(command, &rows, self.now_ms, protocol, check).map_err(Failure::coded)?;
        drop(rows);
        for KeyEffect { nth, effect, expired, .. } in effects {
            let queued = &mut self.rows[indexes[nth]];
            queued.evicted |= effect.copy_life.is_some();
            if let Some(change) = effect.row
                && let Ok(pending) = queued.state.get_or_insert_with(|| Ok(QueueEntry::of(None)))
            {
                let write = Write { change, expired, increments: command.op.is_increment };
                pending.write(queued.key, write, &self.context);
                queued.written = true;
            }
        }
        Ok(reply)
    }
}

/// Whether the command can be queued without reading its rows: it is blind, and each key's value
/// is all that its entry holds.
pub fn needs_no_row(command: &MappedCommand) -> bool {
    let is_one_cell =
        |map: &Map| matches!(map.layout, BoundShape::String(_)) && map.expires_at.is_none();
    command.blindness() == Blindness::SetsValue
        && command.keys.iter().all(|key| is_one_cell(&key.map))
}

/// What WATCH compares. A row's own version will not do, since draining changes it.
pub fn version(value: Option<&Value>) -> u32 {
    value
        .map_or(0, |value| (foldhash::quality::FixedState::default().hash_one(value) as u32).max(1))
}

/// Refuses a value that does not fit an integer column. Postgres would reject it only after the
/// client was answered, and the writes that were merged with it would be lost too.
fn check_integer(map: &Map, field: usize, cell: &Option<Bytes>) -> Result<(), String> {
    let relation = &map.lookup.relation;
    let column = relation.column_of(field);
    let limit = column.integer_max().filter(|_| relation.fields[field].form == Form::Text);
    let Some((max, cell)) = limit.zip(cell.as_ref()) else { return Ok(()) };
    match std::str::from_utf8(cell).ok().and_then(|text| text.trim().parse::<i64>().ok()) {
        Some(value) if (-max - 1..=max).contains(&value) => Ok(()),
        _ => Err(format!(
            "ERR column \"{}\" is {}, and the value is not an integer or out of range",
            column.name, column.declared_type
        )),
    }
}
