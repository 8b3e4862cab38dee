//! The rows of one transaction while its commands run on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};

use super::map::{Key, Lookup, Row};
use super::ops::Value;
use super::schema::{Dependent, Schema};
use super::shape::RowChange;
use super::slot::{Knowledge, Slot};
use super::unit::{Reach, Seen, Step, View, watched_version};
use crate::resp::{Protocol, Writer};
use crate::sabotage;

/// A short SETRANGE can make a large value, so a MULTI's own size does not bound what it writes.
const MAX_ASSIGNED_BYTES: usize = 1 << 30;

pub struct Draft<'a> {
    schema: &'a Schema,
    pub slots: Vec<Slot>,
    places: HashMap<(usize, Vec<Bytes>), usize>,
    /// The slots with a pending change, in the order of their first one.
    changed: Vec<usize>,
    changed_through: Vec<Arc<Lookup>>,
    side_effects_pending: bool,
    /// Once set, no row is known for certain as it will stand at the commit.
    had_side_effects: bool,
    /// Every key whose copy the transaction may outdate.
    affected: IndexMap<Bytes, Affected, foldhash::fast::RandomState>,
    /// The keys that it changes in a way that their versions may not show to WATCH.
    pub traceless: IndexSet<Key, foldhash::fast::RandomState>,
    /// The sum of that of the slots.
    pub assigned_bytes: usize,
    pub now_ms: i64,
}

struct Affected {
    key: Key,
    slot: Option<usize>,
    life: Option<Duration>,
}

/// A key's value at the commit, and how long a copy of it may live.
pub struct NewCopy {
    pub value: Option<Value>,
    pub life: Duration,
    /// Whether the row was written, so that the WAL will bring its key to the follower.
    pub written: bool,
}

impl<'a> Draft<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self {
            schema,
            slots: Vec::new(),
            places: HashMap::default(),
            changed: Vec::new(),
            changed_through: Vec::new(),
            side_effects_pending: false,
            had_side_effects: false,
            affected: IndexMap::default(),
            traceless: IndexSet::default(),
            assigned_bytes: 0,
            now_ms: 0,
        }
    }

    pub fn slot_of(&mut self, key: &Key) -> usize {
        let lookup = &key.map.lookup;
        *self.places.entry((lookup.id, key.column_values())).or_insert_with_key(|(_, values)| {
            self.slots.push(Slot::new(lookup.clone(), values.clone()));
            self.slots.len() - 1
        })
    }

    /// Returns the slot of each key of `step`, and notes the keys that it is known to affect.
    pub fn expect(&mut self, step: &Step) -> Vec<usize> {
        let slot_of = |key: &Key| {
            let slot = self.slot_of(key);
            let reach = key.map.reach(step.op).unwrap_or(Reach::Nothing);
            if reach > Reach::Nothing && !self.affected.contains_key(&key.name) {
                self.affect(key.clone(), Some(slot));
            }
            if reach == Reach::Row && self.has_other_maps(&key.map.lookup) {
                self.affect_keys_of(slot, &self.key_as_row(slot));
            }
            slot
        };
        step.keys.iter().map(slot_of).collect()
    }

    /// The same for a key whose row is changed without a command.
    pub fn expect_change(&mut self, key: &Key) -> usize {
        let slot = self.slot_of(key);
        // A write may have been queued under a name that its map no longer takes.
        if self.schema.key(&key.name).as_ref() == Some(key) {
            self.affect(key.clone(), Some(slot));
        }
        if self.has_other_maps(&key.map.lookup) {
            self.affect_keys_of(slot, &self.key_as_row(slot));
        }
        slot
    }

    /// Runs blind commands, each on rows of its own, as if those rows existed. That is enough for
    /// an UPDATE, which saves locking them first. If it is not, this changes nothing and says so.
    pub fn try_blind(&mut self, run_commands: impl FnOnce(&mut Self)) -> bool {
        // An expired row is replaced, not updated.
        let may_expire = |affected: &Affected| affected.key.map.expires_at.is_some();
        if self.affected.values().any(may_expire)
            || !self.slots.iter().all(|slot| self.is_plain(&slot.lookup))
        {
            return false;
        }
        for slot in 0..self.slots.len() {
            self.slots[slot].row = Some(self.key_as_row(slot));
        }
        run_commands(self);
        let succeeded = self.changed.len() == self.slots.len() && !self.side_effects_pending;
        if !succeeded {
            for slot in &mut self.slots {
                slot.row = None;
                slot.assigned_bytes = 0;
            }
            self.assigned_bytes = 0;
            self.side_effects_pending = false;
            self.flushed(false);
        }
        succeeded
    }

    /// Turns a blind UPDATE that found no row into an INSERT.
    pub fn found_missing(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        let cells = slot.pending.as_mut().and_then(|pending| pending.update.take());
        slot.row = None;
        self.change(index, RowChange::Assign(cells.unwrap_or_default()), false);
    }

    /// Whether pending changes must reach Postgres before a command can use these slots.
    pub fn must_flush_for(&self, slots: &[usize]) -> bool {
        // Two lookups of one table may have found the same row.
        let may_alias = |slot: &Slot| {
            let (relation, id) = (&slot.lookup.relation, slot.lookup.id);
            self.changed_through.iter().any(|l| l.id != id && Arc::ptr_eq(&l.relation, relation))
        };
        let mut slots = slots.iter().map(|&slot| &self.slots[slot]);
        self.side_effects_pending
            || slots.any(|slot| slot.knowledge == Knowledge::Unsure || may_alias(slot))
    }

    /// What WATCH compares: 0 if there is no row.
    pub fn version(&self, key: &Key, slot: usize) -> u32 {
        let slot = &self.slots[slot];
        let Some(row) = &slot.row else { return 0 };
        watched_version(slot.version, key.map.value(row, self.now_ms).is_some())
    }

    /// Runs a command on slots that are exact, and appends its reply.
    pub fn run(&mut self, step: &Step, slots: &[usize], out: &mut Vec<u8>, protocol: Protocol) {
        let start = out.len();
        if let Err(error) = self.try_run(step, slots, &mut Writer::new(out, protocol)) {
            out.truncate(start);
            Writer::new(out, protocol).error(&error);
        }
    }

    fn try_run(&mut self, step: &Step, slots: &[usize], out: &mut Writer) -> Result<(), String> {
        if self.assigned_bytes > MAX_ASSIGNED_BYTES {
            return Err("ERR the transaction has written over 1 GiB to rows; split it".into());
        }
        let now_ms = self.now_ms;
        let row = |nth: usize| self.slots[slots[nth]].row.as_ref();
        let keys = || step.keys.iter().enumerate();
        let values: Vec<_> = keys().map(|(nth, key)| key.map.value(row(nth)?, now_ms)).collect();
        let seen = keys().map(|(nth, key)| Seen {
            value: values[nth].as_ref(),
            expires_at: match row(nth).and_then(|row| key.map.row_expiry(row)) {
                None if !key.map.deletes_rows() => Some(now_ms + self.life(key).as_millis() as i64),
                of_the_row => of_the_row,
            },
            identity: slots[nth].wrapping_add(key.map.fingerprint as usize),
        });
        let edits = View { keys: &seen.collect::<Vec<_>>(), now_ms }.run(step, out)?;

        // A command applies whole or not at all, so every edit is checked before any is made.
        let mut effects = Vec::with_capacity(edits.len());
        for (nth, edit) in &edits {
            let map = &step.keys[*nth].map;
            let expired = row(*nth).is_some_and(|row| map.has_expired(row, now_ms));
            let live_row = row(*nth).filter(|_| !expired);
            let effect = map.effect(edit, &self.slots[slots[*nth]].key, live_row, now_ms)?;
            effects.push((*nth, effect, expired, live_row.is_some()));
        }
        for (nth, effect, expired, exists) in effects {
            let name = &step.keys[nth].name;
            if let Some((affected, life)) = self.affected.get_mut(name).zip(effect.copy_life) {
                affected.life = Some(life);
            }
            match effect.row {
                Some(RowChange::Assign(cells)) if exists && cells.is_empty() => {}
                Some(change) => self.change(slots[nth], change, expired),
                None => {}
            }
        }
        Ok(())
    }

    pub fn change(&mut self, index: usize, change: RowChange, expired: bool) {
        let lookup = self.slots[index].lookup.clone();
        if self.slots[index].pending.is_none() {
            self.changed.push(index);
            self.affect_keys_of_current(index);
        }
        self.note_traceless(index, &change);
        let replaced = std::mem::replace(&mut self.slots[index].assigned_bytes, change.size());
        self.assigned_bytes = self.assigned_bytes - replaced + change.size();
        // Whether a map ignores the change shows only once it is made.
        let picky = self.schema.dependents_of(&lookup.relation).any(Dependent::ignores_columns);
        let before = self.slots[index].row.as_ref().filter(|_| picky).cloned();
        self.slots[index].change(change, expired);
        if picky {
            self.affect_keys_of(index, &before.unwrap_or_else(|| self.key_as_row(index)));
        }
        self.side_effects_pending |= self.slots[index].has_side_effects();
        if self.changed_through.iter().all(|known| known.id != lookup.id) {
            self.changed_through.push(lookup);
        }
    }

    /// A key that loses its row looks as it did before it had one.
    fn note_traceless(&mut self, index: usize, change: &RowChange) {
        let (schema, Slot { lookup, row, .. }) = (self.schema, &self.slots[index]);
        let (relation, Some(row)) = (&lookup.relation, row) else { return };
        let is_traceless = |dependent: &&Dependent| match change {
            RowChange::Delete => true,
            RowChange::Assign(cells) => {
                let lookup = &dependent.map.lookup;
                let in_key =
                    |field: usize| lookup.key_columns.contains(&relation.fields[field].column);
                let may_leave = lookup.filter.is_some() || cells.iter().any(|cell| in_key(cell.0));
                may_leave || !relation.has_row_versions()
            }
        };
        let watchable = schema.dependents_of(relation).filter(|d| d.map.loads_rows());
        let keys = watchable.filter(is_traceless).filter_map(|d| schema.key_of_row(d, row));
        self.traceless.extend(keys);
    }

    pub fn changed(&self) -> &[usize] {
        &self.changed
    }

    /// Whether the pending changes hold no surprise, so that COMMIT can go in the same round trip.
    pub fn can_commit_unseen(&self) -> bool {
        let inserts =
            |&slot: &usize| self.slots[slot].pending.as_ref().is_some_and(|p| p.insert.is_some());
        self.changed_through.iter().all(|lookup| self.is_plain(lookup))
            && !self.changed.iter().any(inserts)
    }

    /// Records what Postgres made of a slot's pending change.
    pub fn stored(&mut self, index: usize, row: Option<Row>) {
        let slot = &mut self.slots[index];
        (slot.row, slot.held, slot.knowledge) = (row, true, Knowledge::Exact);
        slot.written = true;
        self.affect_keys_of_current(index);
    }

    /// Ends a flush. What it may have changed unseen must be read again before it is used.
    pub fn flushed(&mut self, succeeded: bool) {
        for index in self.changed.drain(..) {
            self.slots[index].pending = None;
            if !succeeded {
                self.slots[index].knowledge = Knowledge::Unread;
            }
        }
        let side_effects = std::mem::take(&mut self.side_effects_pending);
        self.had_side_effects |= side_effects;
        let through = std::mem::take(&mut self.changed_through);
        if side_effects || through.iter().any(|lookup| self.has_other_maps(lookup)) {
            for slot in self.slots.iter_mut().filter(|slot| slot.knowledge != Knowledge::Locked) {
                let aliases = |other: &Arc<Lookup>| {
                    other.id != slot.lookup.id
                        && Arc::ptr_eq(&other.relation, &slot.lookup.relation)
                };
                if side_effects || through.iter().any(aliases) {
                    slot.knowledge = Knowledge::Unread;
                }
            }
        }
    }

    /// The affected keys, in the order that they became known.
    pub fn affected(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.affected.values().map(|affected| &affected.key)
    }

    /// For each affected key, the copy to store after the commit, where that is certain.
    pub fn copies(&self) -> Vec<Option<NewCopy>> {
        let copy = |Affected { key, slot, life }: &Affected| {
            let slot = &self.slots[(*slot)?];
            if self.had_side_effects || !slot.held || slot.knowledge != Knowledge::Exact {
                return None;
            }
            let row = slot.row.as_ref();
            let value = row.and_then(|row| key.map.value(row, self.now_ms));
            let expiry = row.and_then(|row| key.map.row_expiry(row));
            let life = life.unwrap_or_else(|| key.map.life_of_copy(expiry, self.now_ms));
            let is_kept = !life.is_zero() && key.map.may_cache(value.as_ref());
            is_kept.then_some(NewCopy { value, life, written: slot.written })
        };
        self.affected.values().map(copy).collect()
    }

    fn life(&self, key: &Key) -> Duration {
        let set = self.affected.get(&key.name).and_then(|affected| affected.life);
        set.filter(|life| !life.is_zero()).unwrap_or(key.map.config.cache_ttl)
    }

    fn affect(&mut self, key: Key, slot: Option<usize>) {
        self.affected.entry(key.name.clone()).or_insert(Affected { key, slot, life: None });
    }

    fn affect_keys_of_current(&mut self, slot: usize) {
        if self.has_other_keys(&self.slots[slot].lookup)
            && let Some(row) = self.slots[slot].row.clone()
        {
            self.affect_keys_of(slot, &row);
        }
    }

    fn affect_keys_of(&mut self, slot: usize, row: &Row) {
        let (schema, lookup) = (self.schema, self.slots[slot].lookup.clone());
        for dependent in
            schema.dependents_of(&lookup.relation).filter(|_| sabotage::holds("other-maps"))
        {
            if !self.slots[slot].is_ignored_by(dependent)
                && let Some(key) = schema.key_of_row(dependent, row)
            {
                let same_row = key.map.lookup.id == lookup.id && key.map.loads_rows();
                // A write-behind key may have a pending write, which the row does not show.
                let decides = same_row && !key.map.queues_writes();
                self.affect(key, decides.then_some(slot));
            }
        }
    }

    fn key_as_row(&self, slot: usize) -> Row {
        let Slot { lookup, key, .. } = &self.slots[slot];
        let cell = |field: &super::map::Field| {
            lookup.key_columns.iter().position(|&c| c == field.column).map(|nth| key[nth].clone())
        };
        lookup.relation.fields.iter().map(cell).collect()
    }

    /// Whether a write through the lookup can be neither ignored nor lead to further keys.
    fn is_plain(&self, lookup: &Lookup) -> bool {
        let table = &lookup.relation.table;
        !table.has_triggers && !table.row_security && !self.has_other_keys(lookup)
    }

    fn has_other_maps(&self, lookup: &Lookup) -> bool {
        self.schema.dependents_of(&lookup.relation).nth(1).is_some()
    }

    /// Whether a map of the table is keyed by columns that the lookup's key does not give.
    fn has_other_keys(&self, lookup: &Lookup) -> bool {
        let relation = &lookup.relation;
        let mut fields =
            self.schema.dependents_of(relation).flat_map(|dependent| &dependent.fields);
        fields.any(|&field| !lookup.key_columns.contains(&relation.fields[field].column))
    }
}
