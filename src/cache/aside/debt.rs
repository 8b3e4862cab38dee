//! The SETs that the current connection owes. While it waited, they would be queued behind the
//! wait, and two multiplexed connections could each be waiting for the other's.

use std::cell::Cell;
use std::time::Instant;

use super::PAUSE;

tokio::task_local! {
    /// How many misses are unanswered, and when the last of them was.
    static DEBT: Cell<Option<(usize, Instant)>>;
}

/// Wraps the task that serves one client.
pub fn per_connection<F: Future>(serve: F) -> impl Future<Output = F::Output> {
    DEBT.scope(Cell::new(None), serve)
}

/// Counts only misses that others may still be waiting on.
pub fn owed() -> usize {
    let debt = DEBT.try_with(Cell::get).ok().flatten();
    debt.filter(|(_, at)| at.elapsed() < PAUSE).map_or(0, |(count, _)| count)
}

pub fn incur(misses: usize) {
    let debt = (owed() + misses, Instant::now());
    let _ = DEBT.try_with(|cell| cell.set(Some(debt)));
}

pub fn repay(fills: usize) {
    let less = |(count, at): (usize, _)| (count.saturating_sub(fills), at);
    let _ = DEBT.try_with(|cell| cell.set(cell.get().map(less)));
}
