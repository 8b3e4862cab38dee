//! One row, as a transaction knows it and means to change it.

use std::sync::Arc;

use bytes::Bytes;

use super::map::{Form, Lookup, Row};
use super::schema::Dependent;
use super::shape::{Assignments, RowChange};
use crate::resp::parse_integer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowStatus {
    /// It has not been read, or a write may have changed it since it was.
    Unread,
    /// Another transaction has locked it, so it was skipped.
    LockedByOther,
    /// `row` is what Postgres has, or will have once `unsent` is sent.
    Known,
    /// Only Postgres can say what `unsent` will make of it.
    Unpredictable,
}

/// A change that has not been sent. An expired row is deleted and then inserted.
#[derive(Debug, Default)]
pub struct UnsentChange {
    pub delete: bool,
    pub insert: Option<Assignments>,
    pub update: Option<Assignments>,
}

#[derive(Debug)]
pub struct RowState {
    pub lookup: Arc<Lookup>,
    pub key: Vec<Bytes>,
    pub status: RowStatus,
    pub row: Option<Row>,
    pub version: u32,
    /// Whether nobody else can change it before the commit.
    pub locked_by_us: bool,
    pub unsent: Option<UnsentChange>,
    /// Whether Postgres has made a change to it in this transaction.
    pub written: bool,
    /// The size of its latest change.
    pub assigned_bytes: usize,
}

impl RowState {
    pub fn new(lookup: Arc<Lookup>, key: Vec<Bytes>) -> Self {
        let status = RowStatus::Unread;
        Self {
            lookup,
            key,
            status,
            row: None,
            version: 0,
            locked_by_us: false,
            unsent: None,
            written: false,
            assigned_bytes: 0,
        }
    }

    pub fn change(&mut self, change: RowChange, expired: bool) {
        // Never equal to the version that a WATCH saw.
        self.version = u32::MAX;
        let exists = self.row.is_some();
        let cells = match change {
            RowChange::Assign(cells) => cells,
            RowChange::Delete => {
                self.unsent = Some(UnsentChange { delete: exists, ..UnsentChange::default() });
                self.status = RowStatus::Unpredictable;
                return;
            }
        };
        let predictable =
            exists && !expired && cells.iter().all(|cell| self.is_stored_as_sent(cell));
        if predictable {
            cells.iter().for_each(|cell| self.predict(cell));
        } else {
            self.status = RowStatus::Unpredictable;
        }
        let unsent = self.unsent.get_or_insert_default();
        unsent.delete |= expired;
        let list = if exists && !unsent.delete { &mut unsent.update } else { &mut unsent.insert };
        let list = list.get_or_insert_default();
        let fields = &self.lookup.relation.fields;
        for cell in cells {
            list.retain(|(field, _)| fields[*field].column != fields[cell.0].column);
            list.push(cell);
        }
        list.sort_by_key(|cell| cell.0);
    }

    /// Whether `unsent` sets nothing but the map's `ignore_columns`.
    pub fn is_ignored_by(&self, dependent: &Dependent) -> bool {
        let relation = &self.lookup.relation;
        let ignored =
            |cell: &(usize, _)| dependent.ignores(relation.column_of(cell.0).name.as_bytes());
        let is_harmless = |unsent: &UnsentChange| {
            !unsent.delete && unsent.insert.is_none() && unsent.update.iter().flatten().all(ignored)
        };
        dependent.ignores_columns() && self.unsent.as_ref().is_none_or(is_harmless)
    }

    /// Whether sending `unsent` may change other rows, or this one again.
    pub fn has_side_effects(&self) -> bool {
        let relation = &self.lookup.relation;
        let constrained =
            |cells: &Assignments| cells.iter().any(|c| relation.column_of(c.0).constrained);
        self.unsent.as_ref().is_some_and(|unsent| {
            let may_cascade = unsent.delete || unsent.update.as_ref().is_some_and(constrained);
            relation.table.has_triggers || relation.table.cascades && may_cascade
        })
    }

    /// Whether Postgres will take the cell unchanged, so that further commands can build on it and
    /// only the last value need be sent. That is what makes many increments one UPDATE.
    fn is_stored_as_sent(&self, (field, cell): &(usize, Option<Bytes>)) -> bool {
        let relation = &self.lookup.relation;
        let (table, column) = (&relation.table, relation.column_of(*field));
        let plain = !table.has_triggers
            && !table.row_security
            && !column.constrained
            && !table.columns.iter().any(|column| column.generated);
        let Some(cell) = cell.as_ref().filter(|_| plain) else {
            return false;
        };
        if let Some(max) = column.integer_max() {
            return parse_integer(cell).is_some_and(|value| (-max - 1..=max).contains(&value));
        }
        let mut forms =
            relation.fields.iter().filter(|f| f.column == relation.fields[*field].column);
        (column.is_bytea() || column.is_text() && column.modifier < 0)
            && forms.all(|field| field.form == Form::Text)
    }

    /// An integer reads the same as text and as JSON.
    fn predict(&mut self, (assigned, cell): &(usize, Option<Bytes>)) {
        let fields = &self.lookup.relation.fields;
        for (field, current) in fields.iter().zip(self.row.iter_mut().flatten()) {
            if field.column == fields[*assigned].column {
                current.clone_from(cell);
            }
        }
    }
}
