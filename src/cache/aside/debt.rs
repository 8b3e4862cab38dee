//! The values that the current connection owes, having missed them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

/// How long a miss waits for another client's value. `PAUSE` in lua/ledger.lua is the same.
const PAUSE: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_millis(16);
const MAX_COLLECTIONS: usize = 16;

#[derive(Default)]
struct Debt {
    /// How many misses are unanswered, and when the last of them was.
    misses: Option<(usize, Instant)>,
    /// The latest keys that a command on lists, sets or hashes found missing.
    collections: VecDeque<Bytes>,
}

tokio::task_local! {
    static DEBT: RefCell<Debt>;
}

/// Wraps the task that serves one client.
pub fn per_connection<F: Future>(serve: F) -> impl Future<Output = F::Output> {
    DEBT.scope(RefCell::default(), serve)
}

fn with<T: Default>(act: impl FnOnce(&mut Debt) -> T) -> T {
    DEBT.try_with(|debt| act(&mut debt.borrow_mut())).unwrap_or_default()
}

/// Counts only misses that others may still be waiting on.
fn owed() -> usize {
    let misses = with(|debt| debt.misses);
    misses.filter(|(_, at)| at.elapsed() < PAUSE).map_or(0, |(count, _)| count)
}

pub fn incur(misses: usize) {
    let misses = (owed() + misses, Instant::now());
    with(|debt| debt.misses = Some(misses));
}

pub fn repay(name: &Bytes) {
    with(|debt| {
        debt.misses = debt.misses.map(|(count, at)| (count.saturating_sub(1), at));
        debt.collections.retain(|missing| missing != name);
    });
}

pub fn note_missing_collection(name: &Bytes) {
    with(|debt| {
        debt.collections.truncate(MAX_COLLECTIONS - 1);
        debt.collections.push_front(name.clone());
    });
}

/// If so, this connection's DEL of the key is the start of its fill, and no eviction.
pub fn is_filling_collection(name: &Bytes) -> bool {
    with(|debt| debt.collections.contains(name))
}

/// One read's wait for another client's value.
pub struct Waiting {
    started: Instant,
    poll: Duration,
}

impl Waiting {
    pub fn start() -> Self {
        Self { started: Instant::now(), poll: Duration::from_millis(1) }
    }

    /// A connection that owes a value counts as having waited. That value would be queued behind
    /// the wait, and two multiplexed connections could each be waiting for the other's.
    pub fn so_far(&self) -> Duration {
        self.started.elapsed() + if owed() > 0 { PAUSE } else { Duration::ZERO }
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.poll).await;
        self.poll = (self.poll * 2).min(LONGEST_POLL);
    }
}
