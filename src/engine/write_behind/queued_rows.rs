//! The keys of one batch of writes, while its commands run on them. No I/O.

use std::hash::BuildHasher;

use bytes::Bytes;

use super::entry::{Format, QueueContext, QueueEntry, STAMP, Write};
use crate::mapping::group::{AtomicGroup, KeyState, KeyStates, MappedCommand, Mark, Watch};
use crate::mapping::map::{Form, Key, Layout, Map, Row};
use crate::mapping::ops::Value;
use crate::mapping::shape::RowChange;
use crate::resp::{Protocol, Writer};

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
    pub state: Option<Result<QueueEntry, String>>,
    pub written: bool,
    pub evicted: bool,
    /// Known only if a group watches the key.
    pub mark: Option<Mark>,
    /// A row whose fate this one shares, or itself.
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

    /// Rows that one client has used together are queued together or not at all.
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
        out: &mut Vec<u8>,
        protocol: Protocol,
    ) {
        let error_of = |&index: &usize| self.rows[index].state.as_ref()?.as_ref().err();
        if let Some(error) = indexes.iter().find_map(error_of) {
            return Writer::new(out, protocol).error(error);
        }
        let mut watched = group.watched.iter().zip(&indexes[indexes.len() - group.watched.len()..]);
        if !watched.all(|((_, watch), &index)| self.rows[index].is_unchanged(watch, self.now_ms)) {
            return Writer::new(out, protocol).nil_array();
        }
        if group.is_multi {
            Writer::new(out, protocol).array(group.commands.len());
        }
        for command in &group.commands {
            let (start, own) =
                (out.len(), indexes.split_off(..command.keys.len()).unwrap_or_default());
            if let Err(error) = self.run_command(command, own, &mut Writer::new(out, protocol)) {
                out.truncate(start);
                Writer::new(out, protocol).error(&error);
            }
        }
    }

    fn run_command(
        &mut self,
        command: &MappedCommand,
        indexes: &[usize],
        out: &mut Writer,
    ) -> Result<(), String> {
        let now_ms = self.now_ms;
        let values: Vec<_> = indexes.iter().map(|&index| self.rows[index].value(now_ms)).collect();
        let seen = indexes.iter().zip(&values).map(|(&index, value)| {
            let (queued, map) = (&self.rows[index], &self.rows[index].key.map);
            let expires_at = match map.deletes_rows() {
                true => queued.row().and_then(|row| map.row_expiry(row)),
                false => Some(now_ms + map.config.cache_ttl.as_millis() as i64),
            };
            KeyState { value: value.as_ref(), expires_at, identity: index }
        });
        let edits = KeyStates { keys: &seen.collect::<Vec<_>>(), now_ms }.run(command, out)?;

        // A command applies whole or not at all, so every edit is checked before any is made.
        let mut effects = Vec::with_capacity(edits.len());
        for (nth, edit) in &edits {
            let queued = &self.rows[indexes[*nth]];
            let map = &queued.key.map;
            let expired = queued.row().is_some_and(|row| map.has_expired(row, now_ms));
            let live_row = queued.row().filter(|_| !expired);
            let effect = map.effect(edit, &queued.key.column_values(), live_row, now_ms)?;
            if let Some(RowChange::Assign(cells)) = &effect.row {
                cells.iter().try_for_each(|(field, cell)| check_integer(map, *field, cell))?;
            }
            if effect.row.is_some() && queued.pending().is_some_and(QueueEntry::is_full) {
                return Err("ERR this key has too many writes that wait for Postgres; try again \
                            once they have landed"
                    .into());
            }
            effects.push((indexes[*nth], effect, expired));
        }
        for (index, effect, expired) in effects {
            let queued = &mut self.rows[index];
            queued.evicted |= effect.copy_life.is_some();
            if let Some(change) = effect.row
                && let Ok(pending) = queued.state.get_or_insert_with(|| Ok(QueueEntry::of(None)))
            {
                let write = Write { change, expired, increments: is_increment(command) };
                pending.write(queued.key, write, &self.context);
                queued.written = true;
            }
        }
        Ok(())
    }
}

/// Whether the command replaces whole values without a look at them, and so needs no row.
pub fn is_blind(command: &MappedCommand) -> bool {
    let replaces =
        command.op.name == "mset" || command.op.name == "set" && command.args().len() == 3;
    let is_one_cell =
        |map: &Map| matches!(map.layout, Layout::String(_)) && map.expires_at.is_none();
    replaces && command.keys.iter().all(|key| is_one_cell(&key.map))
}

fn is_increment(command: &MappedCommand) -> bool {
    matches!(
        command.op.name,
        "incr" | "decr" | "incrby" | "decrby" | "incrbyfloat" | "hincrby" | "hincrbyfloat"
    )
}

/// What WATCH compares. A row's own version will not do, since draining changes it.
pub fn version(value: Option<&Value>) -> u32 {
    value
        .map_or(0, |value| (foldhash::quality::FixedState::default().hash_one(value) as u32).max(1))
}

/// Postgres would reject it later, along with the increments that it was coalesced with.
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
