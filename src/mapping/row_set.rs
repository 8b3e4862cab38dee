//! The rows of one transaction while its commands run on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};
use smallvec::SmallVec;

use super::group::{MappedCommand, WriteScope};
use super::map::{Key, Lookup, Row};
use super::ops::{ErrorLine, Value};
use super::row_state::{RowState, RowStatus};
use super::run::{KeyEffect, KeyRow, run_on_rows};
use super::schema::{Dependent, Schema};
use super::shape::RowChange;
use super::watch::watched_version;
use crate::resp::Protocol;
use crate::sabotage;

/// A short SETRANGE can make a large value, so a MULTI's own size does not bound what it writes.
const MAX_ASSIGNED_BYTES: usize = 1 << 30;

pub struct RowSet<'a> {
    schema: &'a Schema,
    pub states: Vec<RowState>,
    index_by_key: HashMap<(usize, Vec<Bytes>), usize>,
    /// The rows with an unsent change, in the order that they were first changed.
    changed: Vec<usize>,
    /// The lookups through which those changes were made.
    changed_through: Vec<Arc<Lookup>>,
    /// Whether an unsent change may fire a trigger or a cascade.
    unsent_side_effects: bool,
    /// Once set, no row is known for certain as it will stand at the commit.
    had_side_effects: bool,
    /// Every key whose copy the transaction may outdate.
    affected: IndexMap<Bytes, Affected, foldhash::fast::RandomState>,
    /// Keys whose change a row's version may not show. The commit removes their marks, so that
    /// a WATCH on them fails.
    pub keys_to_unmark: IndexSet<Key, foldhash::fast::RandomState>,
    /// The size of the latest change to each row, summed.
    pub assigned_bytes: usize,
    pub now_ms: i64,
}

struct Affected {
    key: Key,
    /// The row that decides the key's new value, if one does.
    index: Option<usize>,
    /// The life that a command has given the key's copy.
    life: Option<Duration>,
}

/// A key's value at the commit, and how long a copy of it may live.
pub struct NewCopy {
    pub value: Option<Value>,
    pub life: Duration,
    /// Whether the row was written, so that the WAL will bring its key to the follower.
    pub written: bool,
}

impl<'a> RowSet<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self {
            schema,
            states: Vec::new(),
            index_by_key: HashMap::default(),
            changed: Vec::new(),
            changed_through: Vec::new(),
            unsent_side_effects: false,
            had_side_effects: false,
            affected: IndexMap::default(),
            keys_to_unmark: IndexSet::default(),
            assigned_bytes: 0,
            now_ms: 0,
        }
    }

    pub fn index_of(&mut self, key: &Key) -> usize {
        let lookup = &key.map.lookup;
        *self.index_by_key.entry((lookup.id, key.column_values())).or_insert_with_key(
            |(_, values)| {
                self.states.push(RowState::new(lookup.clone(), values.clone()));
                self.states.len() - 1
            },
        )
    }

    /// Returns the index of the row of each key of `command`, and notes the keys that it affects.
    pub fn register_command(&mut self, command: &MappedCommand) -> Vec<usize> {
        let index_of = |key: &Key| {
            let index = self.index_of(key);
            let write_scope = key.map.write_scope(command.op).unwrap_or(WriteScope::Nothing);
            if write_scope > WriteScope::Nothing && !self.affected.contains_key(&key.name) {
                self.affect(key.clone(), Some(index));
            }
            if write_scope == WriteScope::Row && self.has_other_maps(&key.map.lookup) {
                self.affect_keys_of(index, &self.key_as_row(index));
            }
            index
        };
        command.keys.iter().map(index_of).collect()
    }

    /// The same for a key whose row is changed without a command.
    pub fn register_key(&mut self, key: &Key) -> usize {
        let index = self.index_of(key);
        // A write may have been queued under a name that its map no longer takes.
        if self.schema.key(&key.name).as_ref() == Some(key) {
            self.affect(key.clone(), Some(index));
        }
        if self.has_other_maps(&key.map.lookup) {
            self.affect_keys_of(index, &self.key_as_row(index));
        }
        index
    }

    /// Runs blind commands as if their rows existed, so that an UPDATE can be sent without locking
    /// and reading the rows first. No two commands may share a row. Returns false, with nothing
    /// changed, if the rows must be read after all.
    pub fn try_blind(&mut self, run_commands: impl FnOnce(&mut Self)) -> bool {
        // An expired row is replaced, not updated.
        let may_expire = |affected: &Affected| affected.key.map.expires_at.is_some();
        if self.affected.values().any(may_expire)
            || !self.states.iter().all(|state| self.is_plain(&state.lookup))
        {
            return false;
        }
        for index in 0..self.states.len() {
            self.states[index].row = Some(self.key_as_row(index));
        }
        run_commands(self);
        let succeeded = self.changed.len() == self.states.len() && !self.unsent_side_effects;
        if !succeeded {
            for state in &mut self.states {
                state.row = None;
                state.assigned_bytes = 0;
            }
            self.assigned_bytes = 0;
            self.unsent_side_effects = false;
            self.flushed(false);
        }
        succeeded
    }

    /// Turns a blind UPDATE that found no row into an INSERT.
    pub fn insert_instead(&mut self, index: usize) {
        let state = &mut self.states[index];
        let cells = state.unsent.as_mut().and_then(|unsent| unsent.update.take());
        state.row = None;
        self.change(index, RowChange::Assign(cells.unwrap_or_default()), false);
    }

    /// Whether unsent changes must reach Postgres before a command can use these rows.
    pub fn must_flush_for(&self, indexes: &[usize]) -> bool {
        // Two lookups of one table may have found the same row.
        let may_alias = |state: &RowState| {
            let (relation, id) = (&state.lookup.relation, state.lookup.id);
            self.changed_through.iter().any(|l| l.id != id && Arc::ptr_eq(&l.relation, relation))
        };
        let mut states = indexes.iter().map(|&index| &self.states[index]);
        self.unsent_side_effects
            || states.any(|state| state.status == RowStatus::Unpredictable || may_alias(state))
    }

    /// What WATCH compares: 0 if there is no row.
    pub fn version(&self, key: &Key, index: usize) -> u32 {
        let state = &self.states[index];
        let Some(row) = &state.row else { return 0 };
        watched_version(state.version, key.map.value(row, self.now_ms).is_some())
    }

    /// Runs a command on rows whose status is `Known`, and returns its reply.
    pub fn run(
        &mut self,
        command: &MappedCommand,
        indexes: &[usize],
        protocol: Protocol,
    ) -> Result<Vec<u8>, ErrorLine> {
        if self.assigned_bytes > MAX_ASSIGNED_BYTES {
            return Err("ERR the transaction has written over 1 GiB to rows; split it".into());
        }
        let rows: SmallVec<[_; 2]> = command
            .keys
            .iter()
            .zip(indexes)
            .map(|(key, &index)| self.key_row(key, index))
            .collect();
        let (reply, effects) = run_on_rows(command, &rows, self.now_ms, protocol, |_, _| Ok(()))?;
        drop(rows);
        for KeyEffect { nth, effect, expired, has_live_row } in effects {
            let name = &command.keys[nth].name;
            if let Some((affected, life)) = self.affected.get_mut(name).zip(effect.copy_life) {
                affected.life = Some(life);
            }
            match effect.row {
                Some(RowChange::Assign(cells)) if has_live_row && cells.is_empty() => {}
                Some(change) => self.change(indexes[nth], change, expired),
                None => {}
            }
        }
        Ok(reply)
    }

    fn key_row<'r>(&'r self, key: &'r Key, index: usize) -> KeyRow<'r> {
        let state = &self.states[index];
        let row = state.row.as_ref();
        let expires_at = match row.and_then(|row| key.map.row_expiry(row)) {
            None if !key.map.deletes_rows() => {
                Some(self.now_ms + self.life(key).as_millis() as i64)
            }
            of_the_row => of_the_row,
        };
        // Two maps may share a row, and their keys are still distinct.
        let identity = index.wrapping_add(key.map.fingerprint as usize);
        KeyRow { map: &key.map, key_values: state.key.as_slice().into(), row, expires_at, identity }
    }

    pub fn change(&mut self, index: usize, change: RowChange, expired: bool) {
        let lookup = self.states[index].lookup.clone();
        if self.states[index].unsent.is_none() {
            self.changed.push(index);
            self.affect_keys_of_current(index);
        }
        self.note_keys_to_unmark(index, &change);
        let replaced = std::mem::replace(&mut self.states[index].assigned_bytes, change.size());
        self.assigned_bytes = self.assigned_bytes - replaced + change.size();
        // Whether a map ignores the change shows only once it is made.
        let may_be_ignored =
            self.schema.dependents_of(&lookup.relation).any(Dependent::ignores_columns);
        let before = self.states[index].row.as_ref().filter(|_| may_be_ignored).cloned();
        self.states[index].change(change, expired);
        if may_be_ignored {
            self.affect_keys_of(index, &before.unwrap_or_else(|| self.key_as_row(index)));
        }
        self.unsent_side_effects |= self.states[index].has_side_effects();
        if self.changed_through.iter().all(|known| known.id != lookup.id) {
            self.changed_through.push(lookup);
        }
    }

    /// A missing key always has version 0, so WATCH cannot tell by versions alone that a row came
    /// and went. This notes the keys that may lose their row, and those that have no versions.
    fn note_keys_to_unmark(&mut self, index: usize, change: &RowChange) {
        let (schema, RowState { lookup, row, .. }) = (self.schema, &self.states[index]);
        let (relation, Some(row)) = (&lookup.relation, row) else { return };
        let hides_change = |dependent: &&Dependent| match change {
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
        let keys = watchable.filter(hides_change).filter_map(|d| schema.key_of_row(d, row));
        self.keys_to_unmark.extend(keys);
    }

    pub fn changed(&self) -> &[usize] {
        &self.changed
    }

    /// Whether COMMIT can share a round trip with the unsent changes. It cannot if Postgres may
    /// ignore one of them, or if their results may name further keys that need intents.
    pub fn can_commit_with_writes(&self) -> bool {
        let inserts =
            |&index: &usize| self.states[index].unsent.as_ref().is_some_and(|p| p.insert.is_some());
        self.changed_through.iter().all(|lookup| self.is_plain(lookup))
            && !self.changed.iter().any(inserts)
    }

    /// Records what Postgres made of a row's unsent change.
    pub fn stored(&mut self, index: usize, row: Option<Row>) {
        let state = &mut self.states[index];
        state.row = row;
        state.locked_by_us = true;
        state.status = RowStatus::Known;
        state.written = true;
        self.affect_keys_of_current(index);
    }

    /// Notes that the changes were sent. Rows that they may have altered through a trigger, a
    /// cascade or another lookup become unread.
    pub fn flushed(&mut self, succeeded: bool) {
        for index in self.changed.drain(..) {
            self.states[index].unsent = None;
            if !succeeded {
                self.states[index].status = RowStatus::Unread;
            }
        }
        let side_effects = std::mem::take(&mut self.unsent_side_effects);
        self.had_side_effects |= side_effects;
        let through = std::mem::take(&mut self.changed_through);
        if side_effects || through.iter().any(|lookup| self.has_other_maps(lookup)) {
            for state in
                self.states.iter_mut().filter(|state| state.status != RowStatus::LockedByOther)
            {
                let aliases = |other: &Arc<Lookup>| {
                    other.id != state.lookup.id
                        && Arc::ptr_eq(&other.relation, &state.lookup.relation)
                };
                if side_effects || through.iter().any(aliases) {
                    state.status = RowStatus::Unread;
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
        let copy = |Affected { key, index, life }: &Affected| {
            let state = &self.states[(*index)?];
            if self.had_side_effects || !state.locked_by_us || state.status != RowStatus::Known {
                return None;
            }
            let row = state.row.as_ref();
            let value = row.and_then(|row| key.map.value(row, self.now_ms));
            let expiry = row.and_then(|row| key.map.row_expiry(row));
            let life = life.unwrap_or_else(|| key.map.life_of_copy(expiry, self.now_ms));
            let is_kept = !life.is_zero() && key.map.may_cache(value.as_ref());
            is_kept.then_some(NewCopy { value, life, written: state.written })
        };
        self.affected.values().map(copy).collect()
    }

    fn life(&self, key: &Key) -> Duration {
        let set = self.affected.get(&key.name).and_then(|affected| affected.life);
        set.filter(|life| !life.is_zero()).unwrap_or(key.map.config.cache_ttl)
    }

    fn affect(&mut self, key: Key, index: Option<usize>) {
        self.affected.entry(key.name.clone()).or_insert(Affected { key, index, life: None });
    }

    fn affect_keys_of_current(&mut self, index: usize) {
        if self.has_other_keys(&self.states[index].lookup)
            && let Some(row) = self.states[index].row.clone()
        {
            self.affect_keys_of(index, &row);
        }
    }

    fn affect_keys_of(&mut self, index: usize, row: &Row) {
        let (schema, lookup) = (self.schema, self.states[index].lookup.clone());
        for dependent in
            schema.dependents_of(&lookup.relation).filter(|_| sabotage::holds("other-maps"))
        {
            if !self.states[index].is_ignored_by(dependent)
                && let Some(key) = schema.key_of_row(dependent, row)
            {
                let same_row = key.map.lookup.id == lookup.id && key.map.loads_rows();
                // A write-behind key may have a queued write, which the row does not show.
                let decides = same_row && !key.map.queues_writes();
                self.affect(key, decides.then_some(index));
            }
        }
    }

    fn key_as_row(&self, index: usize) -> Row {
        let RowState { lookup, key, .. } = &self.states[index];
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
