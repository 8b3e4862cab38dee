//! Consecutive writes to one key, which reach Postgres together and once. No I/O.

use bytes::Bytes;

use super::columns::new_row;
use super::decimal::add_difference;
use super::format::RowWrite;
use crate::mapping::map::{Key, Row};
use crate::mapping::shape::Assignments;
use crate::sabotage;

/// No two parts share one, even if Redis goes back in time: it comes from a proxy's memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PartId {
    pub series: Bytes,
    pub number: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Part {
    /// `None` until it is stored.
    pub id: Option<PartId>,
    /// The queue's clock at its first write.
    pub opened_at: i64,
    /// Whether it starts by deleting the row.
    pub deletes: bool,
    /// Whether it inserts the row if there is none. Otherwise it leaves a deleted row deleted.
    pub creates: bool,
    pub cells: Vec<(usize, Cell)>,
}

#[derive(Clone, Debug)]
pub enum Cell {
    Set(Option<Bytes>),
    /// Increments took the cell from one value to the other. The row gets the difference.
    Add {
        from: Bytes,
        to: Bytes,
    },
}

/// The field that should have been incremented.
pub struct NotANumber(pub usize);

impl Part {
    pub fn delete(&mut self) {
        self.deletes = true;
        self.creates = false;
        self.cells.clear();
    }

    /// `row` is what the command saw. With `increments`, it added to the values that it sets.
    pub fn assign(&mut self, key: &Key, row: Option<&Row>, cells: &Assignments, increments: bool) {
        if row.is_none() {
            // Any cells so far were for a row that SQL has since deleted.
            self.cells.clear();
            self.creates = true;
        }
        for (field, value) in cells {
            let is_value = key.map.expires_at != Some(*field);
            let place = self.cells.iter().position(|cell| cell.0 == *field);
            let earlier = place.map(|place| self.cells.swap_remove(place).1);
            let sum = value.clone().filter(|_| increments && is_value);
            self.creates |= is_value && value.is_some() && sum.is_none();
            let cell = match (earlier, sum) {
                (Some(Cell::Add { from, .. }), Some(to)) => Cell::Add { from, to },
                (None, Some(to)) => Cell::Add { from: number_in(row, *field), to },
                (Some(Cell::Set(_)), _) | (_, None) => Cell::Set(value.clone()),
            };
            self.cells.push((*field, cell));
        }
    }

    /// Makes the writes on `row`, and restates each increment from the value that it met there.
    pub fn apply(&mut self, key: &Key, row: &mut Option<Row>) -> Result<(), NotANumber> {
        if self.deletes {
            *row = None;
        }
        let revives = !self.cells.is_empty() && !sabotage::holds("behind-stays-deleted");
        if row.is_none() && !self.creates && !revives {
            return Ok(());
        }
        let (row, mut result) = (row.get_or_insert_with(|| new_row(key)), Ok(()));
        for (field, cell) in &mut self.cells {
            match cell {
                Cell::Set(value) => row[*field] = value.clone(),
                Cell::Add { to, .. } if !sabotage::holds("behind-deltas") => {
                    row[*field] = Some(to.clone());
                }
                Cell::Add { from, to } => {
                    let current = number_in(Some(row), *field);
                    match add_difference(&current, from, to) {
                        Some(sum) => {
                            row[*field] = Some(sum.clone());
                            *cell = Cell::Add { from: current, to: sum };
                        }
                        None => result = Err(NotANumber(*field)),
                    }
                }
            }
        }
        result
    }
}

/// An increment counts NULL as zero.
fn number_in(row: Option<&Row>, field: usize) -> Bytes {
    row.and_then(|row| row[field].clone()).unwrap_or(Bytes::from_static(b"0"))
}

/// What the parts make of the row as Postgres has it now. The error says why they cannot be made.
pub fn combined_write(key: &Key, parts: &[Part], mut row: Option<Row>) -> Result<RowWrite, String> {
    let (mut deletes, mut fields) = (false, Vec::new());
    for mut part in parts.iter().cloned() {
        part.apply(key, &mut row).map_err(|NotANumber(field)| {
            let column = &key.map.lookup.relation.column_of(field).name;
            format!("column \"{column}\" no longer holds a number to add to")
        })?;
        deletes |= part.deletes;
        if part.deletes {
            fields.clear();
        }
        if row.is_some() {
            fields.extend(part.cells.iter().map(|cell| cell.0));
        }
    }
    fields.sort_unstable();
    fields.dedup();
    let cells = row.map(|row| fields.iter().map(|&field| (field, row[field].clone())).collect());
    Ok(RowWrite { deletes, cells })
}
