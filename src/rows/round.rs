//! Turns a draft's needs into statements, and their results back into the draft.

use bytes::Bytes;
use indexmap::IndexMap;

use crate::mapping::draft::Draft;
use crate::mapping::slot::Knowledge;
use crate::postgres::DbError;
use crate::postgres::sql::{self, Found, Locking};
use crate::postgres::statement::{Record, Statement};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Action {
    Read,
    Delete,
    Update,
    /// An update of rows that have not been read, and may not exist.
    Overwrite,
    Insert,
    /// Returns nothing of interest.
    Other,
}

/// Statements to send together, and which slots each one is about.
#[derive(Default)]
pub struct Round {
    pub statements: Vec<Statement>,
    subjects: Vec<(Action, Vec<usize>)>,
}

impl Round {
    pub fn push(&mut self, statement: Statement) {
        self.add(statement, Action::Other, Vec::new());
    }

    /// Reads those of `slots` that are unread, and locks what can be written.
    pub fn read(&mut self, draft: &Draft, slots: impl Iterator<Item = usize>, locking: Locking) {
        let mut unread: Vec<_> =
            slots.filter(|&s| draft.slots[s].knowledge == Knowledge::Unread).collect();
        // Every proxy locks in the same order, so that none deadlocks with another.
        let order = |&slot: &usize| (draft.slots[slot].lookup.id, &draft.slots[slot].key);
        unread.sort_by_key(order);
        unread.dedup();
        for group in unread.chunk_by(|a, b| order(a).0 == order(b).0) {
            let (lookup, keys) = (&draft.slots[group[0]].lookup, keys_of(draft, group));
            let statement = match lookup.relation.written {
                true => sql::lock(lookup, &keys, locking),
                false => sql::load(lookup, &sql::all_fields(&lookup.relation), &keys),
            };
            self.add(statement, Action::Read, group.to_vec());
        }
    }

    /// Sends the pending changes: one statement for each table and set of columns.
    pub fn write(&mut self, draft: &Draft) {
        self.write_as(Action::Update, draft);
    }

    /// The same after `Draft::try_blind`.
    pub fn overwrite(&mut self, draft: &Draft) {
        self.write_as(Action::Overwrite, draft);
    }

    fn write_as(&mut self, update: Action, draft: &Draft) {
        let mut groups = IndexMap::<_, Vec<usize>, foldhash::fast::RandomState>::default();
        for &index in draft.changed() {
            let slot = &draft.slots[index];
            let Some(pending) = &slot.pending else { continue };
            let delete = pending.delete.then(Vec::new);
            let changes = [
                (Action::Delete, &delete),
                (update, &pending.update),
                (Action::Insert, &pending.insert),
            ];
            for (action, cells) in changes {
                let Some(cells) = cells else { continue };
                let fields: smallvec::SmallVec<[usize; 8]> =
                    cells.iter().map(|cell| cell.0).collect();
                groups
                    .entry((action, slot.has_side_effects(), slot.lookup.id, fields))
                    .or_default()
                    .push(index);
            }
        }
        // Changes with side effects are the last command's, and must find the earlier ones made.
        // Otherwise deletes go first, to make room for the rows that replace them.
        groups.sort_by_key(|(action, side_effects, ..), _| {
            (*side_effects, *action != Action::Delete)
        });
        for ((action, ..), mut group) in groups {
            if action == Action::Overwrite {
                // The UPDATE takes the locks, so it goes in the order of every other proxy's.
                group.sort_by_key(|&slot| &draft.slots[slot].key);
            }
            let (lookup, keys) = (&draft.slots[group[0]].lookup, keys_of(draft, &group));
            let pending = group.iter().filter_map(|&slot| draft.slots[slot].pending.as_ref());
            let cells: Vec<_> =
                pending.filter_map(|p| p.insert.as_ref().or(p.update.as_ref())).collect();
            let statement = match action {
                Action::Update | Action::Overwrite => sql::update(lookup, &keys, &cells),
                Action::Insert => {
                    self.push(sql::lock_absence(&lookup.relation, false));
                    sql::insert(lookup, &keys, &cells)
                }
                _ => sql::delete(lookup, &keys),
            };
            self.add(statement, action, group);
        }
    }

    pub fn absorb(&self, draft: &mut Draft, results: &[Vec<Record>]) -> Result<(), DbError> {
        for ((action, slots), records) in self.subjects.iter().zip(results) {
            let Some(&first) = slots.first() else { continue };
            let relation = draft.slots[first].lookup.relation.clone();
            let fields = sql::all_fields(&relation);
            let found = records.iter().map(|record| Found::read(record, &relation, &fields));
            match action {
                Action::Read => absorb_rows(draft, slots, found, relation.written),
                Action::Overwrite => absorb_overwritten(draft, slots, found),
                _ if records.len() == slots.len() => {
                    found.for_each(|f| draft.stored(slots[f.nth], f.row))
                }
                Action::Insert => return Err(DbError::conflict("the row could not be inserted")),
                _ => return Err(DbError::rejected("a trigger or a row policy ignored the write")),
            }
        }
        Ok(())
    }

    fn add(&mut self, statement: Statement, action: Action, slots: Vec<usize>) {
        self.statements.push(statement);
        self.subjects.push((action, slots));
    }
}

fn absorb_rows(
    draft: &mut Draft,
    slots: &[usize],
    found: impl Iterator<Item = Found>,
    locked: bool,
) {
    for &slot in slots {
        let slot = &mut draft.slots[slot];
        (slot.row, slot.knowledge) = (None, Knowledge::Exact);
    }
    for Found { nth, version, row, .. } in found {
        let slot = &mut draft.slots[slots[nth]];
        slot.knowledge = if row.is_some() { Knowledge::Exact } else { Knowledge::Locked };
        (slot.held, slot.version, slot.row) = (locked && row.is_some(), version, row);
    }
}

fn absorb_overwritten(draft: &mut Draft, slots: &[usize], found: impl Iterator<Item = Found>) {
    for Found { nth, row, .. } in found {
        draft.slots[slots[nth]].pending = None;
        draft.stored(slots[nth], row);
    }
    for &slot in slots {
        if !draft.slots[slot].written {
            draft.found_missing(slot);
        }
    }
}

fn keys_of<'a>(draft: &'a Draft, slots: &[usize]) -> Vec<&'a [Bytes]> {
    slots.iter().map(|&slot| draft.slots[slot].key.as_slice()).collect()
}
