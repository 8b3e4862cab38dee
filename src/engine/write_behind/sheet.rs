//! The keys of one batch of writes, while its commands run on them. No I/O.

use std::hash::BuildHasher;

use bytes::Bytes;

use super::pending::{Format, Pending, STAMP, Terms, Write};
use crate::mapping::map::{Form, Key, Layout, Map, Row};
use crate::mapping::ops::Value;
use crate::mapping::shape::RowChange;
use crate::mapping::unit::{Mark, Seen, Step, Unit, View, Watch};
use crate::resp::{Protocol, Writer};

pub struct Sheet<'a> {
    pub lines: Vec<Line<'a>>,
    now_ms: i64,
    terms: Terms,
}

pub struct Line<'a> {
    pub key: &'a Key,
    /// The entry's stamp, or the key's ticket.
    pub seen: Bytes,
    /// `None` until the row is known. An error is the reply to any command on the key.
    pub state: Option<Result<Pending, String>>,
    pub written: bool,
    pub evicted: bool,
    /// Known only if a unit watches the key.
    pub mark: Option<Mark>,
    /// A line whose fate this one shares, or itself.
    partner: usize,
}

impl Line<'_> {
    pub fn pending(&self) -> Option<&Pending> {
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

impl<'a> Sheet<'a> {
    /// `found` is what `peek` returned for the keys.
    pub fn new(
        keys: impl Iterator<Item = &'a Key>,
        found: &[Bytes],
        now_ms: i64,
        terms: Terms,
    ) -> Self {
        let line = |(partner, (key, found)): (usize, (&'a Key, &Bytes))| Line {
            key,
            seen: found.slice(..STAMP.min(found.len())),
            state: Pending::in_full(key, found),
            written: false,
            evicted: false,
            mark: None,
            partner,
        };
        Self { lines: keys.zip(found).enumerate().map(line).collect(), now_ms, terms }
    }

    /// Whether the line's entry keeps an older proxy, which is running, from using the queue.
    pub fn shuts_out_older_proxy(&self, place: usize) -> bool {
        self.terms.format == Format::One
            && matches!(self.lines[place].pending(), Some(Pending::Format2(_)))
    }

    /// Lines that one client has used together are queued together or not at all.
    pub fn tie(&mut self, places: &[usize]) {
        for pair in places.windows(2) {
            let (a, b) = (self.group_of(pair[0]), self.group_of(pair[1]));
            self.lines[a.max(b)].partner = a.min(b);
        }
    }

    pub fn group_of(&self, mut place: usize) -> usize {
        while self.lines[place].partner != place {
            place = self.lines[place].partner;
        }
        place
    }

    /// `places` has the line of each of the unit's keys.
    pub fn run(
        &mut self,
        unit: &Unit,
        mut places: &[usize],
        out: &mut Vec<u8>,
        protocol: Protocol,
    ) {
        let error_of = |&place: &usize| self.lines[place].state.as_ref()?.as_ref().err();
        if let Some(error) = places.iter().find_map(error_of) {
            return Writer::new(out, protocol).error(error);
        }
        let mut watched = unit.watched.iter().zip(&places[places.len() - unit.watched.len()..]);
        if !watched.all(|((_, watch), &place)| self.lines[place].is_unchanged(watch, self.now_ms)) {
            return Writer::new(out, protocol).nil_array();
        }
        if unit.is_multi {
            Writer::new(out, protocol).array(unit.steps.len());
        }
        for step in &unit.steps {
            let (start, own) = (out.len(), places.split_off(..step.keys.len()).unwrap_or_default());
            if let Err(error) = self.run_step(step, own, &mut Writer::new(out, protocol)) {
                out.truncate(start);
                Writer::new(out, protocol).error(&error);
            }
        }
    }

    fn run_step(&mut self, step: &Step, places: &[usize], out: &mut Writer) -> Result<(), String> {
        let now_ms = self.now_ms;
        let values: Vec<_> = places.iter().map(|&place| self.lines[place].value(now_ms)).collect();
        let seen = places.iter().zip(&values).map(|(&place, value)| {
            let (line, map) = (&self.lines[place], &self.lines[place].key.map);
            let expires_at = match map.deletes_rows() {
                true => line.row().and_then(|row| map.row_expiry(row)),
                false => Some(now_ms + map.config.cache_ttl.as_millis() as i64),
            };
            Seen { value: value.as_ref(), expires_at, identity: place }
        });
        let edits = View { keys: &seen.collect::<Vec<_>>(), now_ms }.run(step, out)?;

        // A command applies whole or not at all, so every edit is checked before any is made.
        let mut effects = Vec::with_capacity(edits.len());
        for (nth, edit) in &edits {
            let line = &self.lines[places[*nth]];
            let map = &line.key.map;
            let expired = line.row().is_some_and(|row| map.has_expired(row, now_ms));
            let live_row = line.row().filter(|_| !expired);
            let effect = map.effect(edit, &line.key.column_values(), live_row, now_ms)?;
            if let Some(RowChange::Assign(cells)) = &effect.row {
                cells.iter().try_for_each(|(field, cell)| check_integer(map, *field, cell))?;
            }
            if effect.row.is_some() && line.pending().is_some_and(Pending::is_full) {
                return Err("ERR this key has too many writes that wait for Postgres; try again \
                            once they have landed"
                    .into());
            }
            effects.push((places[*nth], effect, expired));
        }
        for (place, effect, expired) in effects {
            let line = &mut self.lines[place];
            line.evicted |= effect.copy_life.is_some();
            if let Some(change) = effect.row
                && let Ok(pending) = line.state.get_or_insert_with(|| Ok(Pending::of(None)))
            {
                let write = Write { change, expired, increments: is_increment(step) };
                pending.write(line.key, write, &self.terms);
                line.written = true;
            }
        }
        Ok(())
    }
}

/// Whether the command replaces whole values without a look at them, and so needs no row.
pub fn is_blind(step: &Step) -> bool {
    let replaces =
        step.op.name == "mset" || step.op.name == "set" && step.command.args().len() == 3;
    let is_one_cell =
        |map: &Map| matches!(map.layout, Layout::String(_)) && map.expires_at.is_none();
    replaces && step.keys.iter().all(|key| is_one_cell(&key.map))
}

fn is_increment(step: &Step) -> bool {
    matches!(
        step.op.name,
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
