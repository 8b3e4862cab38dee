//! Turns a row set's needs into statements, and their results back into the row set.

use bytes::Bytes;
use indexmap::IndexMap;

use crate::mapping::row_set::RowSet;
use crate::mapping::row_state::RowStatus;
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

/// Statements to send together, and which rows each one is about.
#[derive(Default)]
pub struct RoundTrip {
    pub statements: Vec<Statement>,
    subjects: Vec<(Action, Vec<usize>)>,
}

impl RoundTrip {
    pub fn push(&mut self, statement: Statement) {
        self.add(statement, Action::Other, Vec::new());
    }

    /// Reads those of `indexes` that are unread, and locks what can be written.
    pub fn read(
        &mut self,
        row_set: &RowSet,
        indexes: impl Iterator<Item = usize>,
        locking: Locking,
    ) {
        let mut unread: Vec<_> =
            indexes.filter(|&s| row_set.states[s].status == RowStatus::Unread).collect();
        // Every proxy locks in the same order, so that none deadlocks with another.
        let order = |&index: &usize| (row_set.states[index].lookup.id, &row_set.states[index].key);
        unread.sort_by_key(order);
        unread.dedup();
        for chunk in unread.chunk_by(|a, b| order(a).0 == order(b).0) {
            let (lookup, keys) = (&row_set.states[chunk[0]].lookup, keys_of(row_set, chunk));
            let statement = match lookup.relation.written {
                true => sql::lock(lookup, &keys, locking),
                false => sql::load(lookup, &sql::all_fields(&lookup.relation), &keys),
            };
            self.add(statement, Action::Read, chunk.to_vec());
        }
    }

    /// Sends the unsent changes: one statement for each table and set of columns.
    pub fn write(&mut self, row_set: &RowSet) {
        self.write_as(Action::Update, row_set);
    }

    /// The same after `RowSet::try_blind`.
    pub fn overwrite(&mut self, row_set: &RowSet) {
        self.write_as(Action::Overwrite, row_set);
    }

    fn write_as(&mut self, update: Action, row_set: &RowSet) {
        let mut chunks = IndexMap::<_, Vec<usize>, foldhash::fast::RandomState>::default();
        for &index in row_set.changed() {
            let state = &row_set.states[index];
            let Some(unsent) = &state.unsent else { continue };
            let delete = unsent.delete.then(Vec::new);
            let changes = [
                (Action::Delete, &delete),
                (update, &unsent.update),
                (Action::Insert, &unsent.insert),
            ];
            for (action, cells) in changes {
                let Some(cells) = cells else { continue };
                let fields: smallvec::SmallVec<[usize; 8]> =
                    cells.iter().map(|cell| cell.0).collect();
                chunks
                    .entry((action, state.has_side_effects(), state.lookup.id, fields))
                    .or_default()
                    .push(index);
            }
        }
        // Changes with side effects are the last command's, and must find the earlier ones made.
        // Otherwise deletes go first, to make room for the rows that replace them.
        chunks.sort_by_key(|(action, side_effects, ..), _| {
            (*side_effects, *action != Action::Delete)
        });
        for ((action, ..), mut chunk) in chunks {
            if action == Action::Overwrite {
                // The UPDATE takes the locks, so it goes in the order of every other proxy's.
                chunk.sort_by_key(|&index| &row_set.states[index].key);
            }
            let (lookup, keys) = (&row_set.states[chunk[0]].lookup, keys_of(row_set, &chunk));
            let unsent = chunk.iter().filter_map(|&index| row_set.states[index].unsent.as_ref());
            let cells: Vec<_> =
                unsent.filter_map(|p| p.insert.as_ref().or(p.update.as_ref())).collect();
            let statement = match action {
                Action::Update | Action::Overwrite => sql::update(lookup, &keys, &cells),
                Action::Insert => {
                    self.push(sql::lock_absence(&lookup.relation, false));
                    sql::insert(lookup, &keys, &cells)
                }
                _ => sql::delete(lookup, &keys),
            };
            self.add(statement, action, chunk);
        }
    }

    /// Updates the rows with what Postgres returned for each statement.
    pub fn apply_results(
        &self,
        row_set: &mut RowSet,
        results: &[Vec<Record>],
    ) -> Result<(), DbError> {
        for ((action, indexes), records) in self.subjects.iter().zip(results) {
            let Some(&first) = indexes.first() else { continue };
            let relation = row_set.states[first].lookup.relation.clone();
            let fields = sql::all_fields(&relation);
            let found = records.iter().map(|record| Found::read(record, &relation, &fields));
            match action {
                Action::Read => apply_reads(row_set, indexes, found, relation.written),
                Action::Overwrite => apply_blind_updates(row_set, indexes, found),
                _ if records.len() == indexes.len() => {
                    found.for_each(|f| row_set.stored(indexes[f.nth], f.row))
                }
                Action::Insert => return Err(DbError::conflict("the row could not be inserted")),
                _ => return Err(DbError::rejected("a trigger or a row policy ignored the write")),
            }
        }
        Ok(())
    }

    fn add(&mut self, statement: Statement, action: Action, indexes: Vec<usize>) {
        self.statements.push(statement);
        self.subjects.push((action, indexes));
    }
}

fn apply_reads(
    row_set: &mut RowSet,
    indexes: &[usize],
    found: impl Iterator<Item = Found>,
    locked: bool,
) {
    for &index in indexes {
        let state = &mut row_set.states[index];
        state.row = None;
        state.status = RowStatus::Known;
    }
    for Found { nth, version, row, .. } in found {
        let state = &mut row_set.states[indexes[nth]];
        state.status = if row.is_some() { RowStatus::Known } else { RowStatus::LockedByOther };
        state.locked_by_us = locked && row.is_some();
        state.version = version;
        state.row = row;
    }
}

fn apply_blind_updates(
    row_set: &mut RowSet,
    indexes: &[usize],
    found: impl Iterator<Item = Found>,
) {
    for Found { nth, row, .. } in found {
        row_set.states[indexes[nth]].unsent = None;
        row_set.stored(indexes[nth], row);
    }
    for &index in indexes {
        if !row_set.states[index].written {
            row_set.insert_instead(index);
        }
    }
}

fn keys_of<'a>(row_set: &'a RowSet, indexes: &[usize]) -> Vec<&'a [Bytes]> {
    indexes.iter().map(|&index| row_set.states[index].key.as_slice()).collect()
}
