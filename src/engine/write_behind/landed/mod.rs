//! The table in Postgres that says which parts have landed. It changes in the transaction that
//! writes their rows, so no crash, and nothing that Redis forgets, can make a part land twice.
//!
//! It has one row for each series of ids, and holds the numbers as ranges.

mod parts;
mod table;

pub use self::parts::{Landed, record, record_alone};
pub use self::table::{Removal, TABLE, prepare, rehearse, remove, sql_to_drop};
