//! What both formats of a queue entry share. No I/O.

use crate::mapping::shape::Assignments;

/// The length of a stamp, a random token that each change to an entry replaces.
pub const STAMP: usize = 16;
/// An entry starts with its current stamp, and the one that it was created with.
pub const STAMPS: usize = 2 * STAMP;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    One,
    Two,
}

/// What a batch of writes must know of the queue as a whole.
pub struct QueueContext {
    /// For keys that are not in format 2 already.
    pub format: Format,
    /// The latest write's place in the queue.
    pub clock: i64,
    /// No write may join a part that was opened at or before this clock reading. It is raised
    /// whenever Redis may have lost writes, as in a failover, since such a part may have landed.
    pub fence: i64,
}

/// What a delivery must do to a row.
#[derive(Clone, Default)]
pub struct RowWrite {
    pub deletes: bool,
    /// The cells to write after that, or `None` if no row is to be written.
    pub cells: Option<Assignments>,
}
