//! The misses that one connection has had and has not yet answered with a SET.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

/// How long a miss waits for another client's value. `PAUSE` in lua/ledger.lua is the same.
const PAUSE: Duration = Duration::from_millis(200);
const LONGEST_POLL: Duration = Duration::from_millis(16);
const MAX_COLLECTIONS: usize = 16;

/// The lock is never contended. It lets one connection's reads run side by side.
#[derive(Default)]
pub struct OpenMisses(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many misses are unanswered, and when the last of them was.
    misses: Option<(usize, Instant)>,
    /// The latest keys that a command on lists, sets or hashes found missing, and until when
    /// each may be filled.
    collections: VecDeque<(Bytes, Instant)>,
}

impl OpenMisses {
    /// Counts only misses that others may still be waiting on.
    fn count(&self) -> usize {
        let misses = self.0.lock().misses;
        misses.filter(|(_, at)| at.elapsed() < PAUSE).map_or(0, |(count, _)| count)
    }

    pub fn add(&self, misses: usize) {
        let count = self.count() + misses;
        self.0.lock().misses = Some((count, Instant::now()));
    }

    pub fn answer(&self, name: &Bytes) {
        let mut state = self.0.lock();
        state.misses = state.misses.map(|(count, at)| (count.saturating_sub(1), at));
        drop(state);
        self.forget_collection(name);
    }

    pub fn forget_collection(&self, name: &Bytes) {
        self.0.lock().collections.retain(|(missing, _)| missing != name);
    }

    pub fn note_missing_collection(&self, name: &Bytes, fill_timeout: Duration) {
        let collections = &mut self.0.lock().collections;
        collections.truncate(MAX_COLLECTIONS - 1);
        collections.push_front((name.clone(), Instant::now() + fill_timeout));
    }

    /// If so, this connection's DEL of the key is the start of its fill, and no eviction.
    pub fn is_filling_collection(&self, name: &Bytes) -> bool {
        let collections = &self.0.lock().collections;
        collections.iter().any(|(missing, until)| missing == name && Instant::now() < *until)
    }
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

    /// A connection with an open miss counts as having waited. Its SET would be queued behind
    /// the wait, and two multiplexed connections could each be waiting for the other's.
    pub fn so_far(&self, own: &OpenMisses) -> Duration {
        self.started.elapsed() + if own.count() > 0 { PAUSE } else { Duration::ZERO }
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.poll).await;
        self.poll = (self.poll * 2).min(LONGEST_POLL);
    }
}
