//! One client's consecutive writes. They commit in order, in one transaction or several.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::engine::outcome::Outcome;
use crate::failure::Failure;
use crate::mapping::group::AtomicGroup;
use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::resp::Protocol;

/// A batch takes no further write once it has this much to send.
pub const MAX_BYTES: usize = 4 << 20;

/// Added to the timeout, so that a large write is not refused for its size alone.
const TIME_PER_KEY: Duration = Duration::from_micros(100);
const TIME_PER_KIB: Duration = Duration::from_micros(100);
/// Each further command of a MULTI may need round trips of its own.
const TIME_PER_COMMAND: Duration = Duration::from_millis(4);

/// Hashes that stand for rows.
pub type Rows = SmallVec<[u64; 2]>;

pub struct Job {
    pub schema: Arc<Schema>,
    groups: VecDeque<AtomicGroup>,
    pub protocol: Protocol,
    /// How many groups the next attempt takes. It shrinks to find the one that Postgres rejects.
    pub attempt_size: usize,
    /// The rows and the size of those groups.
    pub rows: Rows,
    pub bytes: usize,
    pub deadline: Instant,
    /// Set while it must wait for a lock. It then gets a batch apart, so as not to stall others.
    pub conflict: Option<Box<Conflict>>,
    outcomes: Vec<Outcome>,
    done: oneshot::Sender<Vec<Outcome>>,
}

pub struct Conflict {
    pub cause: String,
    /// The keys whose rows were seen locked. None, for a lock in an index or a foreign key.
    pub keys: Vec<Key>,
}

impl Job {
    pub fn new(
        schema: Arc<Schema>,
        groups: Vec<AtomicGroup>,
        protocol: Protocol,
        timeout: Duration,
    ) -> (Self, oneshot::Receiver<Vec<Outcome>>) {
        let (done, outcomes) = oneshot::channel();
        let mut job = Self {
            schema,
            groups: groups.into(),
            protocol,
            attempt_size: 0,
            rows: Rows::new(),
            bytes: 0,
            deadline: Instant::now(),
            conflict: None,
            outcomes: Vec::new(),
            done,
        };
        job.set_attempt_size(usize::MAX);
        job.extend_deadline(timeout);
        (job, outcomes)
    }

    pub fn current(&self) -> impl Iterator<Item = &AtomicGroup> {
        self.groups.iter().take(self.attempt_size)
    }

    /// Takes fewer groups if they would not fit in a batch, but at least one.
    pub fn set_attempt_size(&mut self, attempt_size: usize) {
        self.attempt_size = 0;
        self.bytes = 0;
        for group in self.groups.iter().take(attempt_size.max(1)) {
            let size: usize =
                group.commands.iter().map(|command| command.args().bytes().len()).sum();
            if self.attempt_size > 0 && self.bytes + size > MAX_BYTES {
                break;
            }
            self.attempt_size += 1;
            self.bytes += size;
        }
        self.rows = self.current().flat_map(AtomicGroup::keys).map(row_of).collect();
    }

    /// Gives the current groups at least this long, and more for their size.
    pub fn extend_deadline(&mut self, time: Duration) {
        let commands: usize =
            self.current().map(|group| group.commands.len().saturating_sub(1)).sum();
        let allowance = TIME_PER_KEY * self.rows.len() as u32
            + TIME_PER_KIB * (self.bytes / 1024) as u32
            + TIME_PER_COMMAND * commands as u32;
        self.deadline = self.deadline.max(Instant::now() + time + allowance);
    }

    /// The rows that a batch holds for it. While it waits for a lock, its other rows stay free.
    pub fn rows_to_reserve(&self) -> Rows {
        match self.conflict.as_ref().filter(|conflict| !conflict.keys.is_empty()) {
            Some(conflict) => conflict.keys.iter().map(row_of).collect(),
            None => self.rows.clone(),
        }
    }

    /// Finishes the first groups, one for each outcome.
    pub fn answer(&mut self, outcomes: Vec<Outcome>) {
        self.groups.drain(..outcomes.len());
        if self.outcomes.is_empty() {
            self.outcomes = outcomes;
        } else {
            self.outcomes.extend(outcomes);
        }
    }

    /// Fails the first `count` groups, or all if there are fewer.
    pub fn fail(&mut self, count: usize, failure: Failure) {
        self.answer(vec![Outcome::Failed(failure); count.min(self.groups.len())]);
    }

    /// Sends the outcomes if no group is left, and otherwise gives the job back.
    pub fn finish_if_done(self) -> Option<Self> {
        if !self.groups.is_empty() {
            return Some(self);
        }
        let _ = self.done.send(self.outcomes);
        None
    }
}

fn row_of(key: &Key) -> u64 {
    foldhash::fast::FixedState::default().hash_one((key.map.lookup.id, key.column_values()))
}
