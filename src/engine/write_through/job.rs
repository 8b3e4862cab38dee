//! One client's consecutive writes. They commit in order, together or not.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::mapping::map::Key;
use crate::mapping::schema::Schema;
use crate::mapping::unit::Unit;
use crate::resp::{Protocol, Writer};

/// A batch takes no further write once it has this much to send.
pub const MAX_BYTES: usize = 4 << 20;

/// Added to the timeout, so that a large write is not refused for its size alone.
const TIME_PER_KEY: Duration = Duration::from_micros(100);
const TIME_PER_KIB: Duration = Duration::from_micros(100);
/// Each further command of a MULTI may need round trips of its own.
const TIME_PER_STEP: Duration = Duration::from_millis(4);

/// Hashes that stand for rows.
pub type Rows = SmallVec<[u64; 2]>;

pub struct Job {
    pub schema: Arc<Schema>,
    units: VecDeque<Unit>,
    pub protocol: Protocol,
    /// How many units the next attempt takes. It shrinks to find the one that Postgres rejects.
    pub window: usize,
    /// The rows and the size of those units.
    pub rows: Rows,
    pub bytes: usize,
    pub deadline: Instant,
    /// Set while it must wait for a lock, which only a batch of its own can afford.
    pub conflict: Option<Box<Conflict>>,
    replies: Vec<u8>,
    done: oneshot::Sender<Vec<u8>>,
}

pub struct Conflict {
    pub cause: String,
    /// The keys whose rows were seen locked. None, for a lock in an index or a foreign key.
    pub keys: Vec<Key>,
}

impl Job {
    pub fn new(
        schema: Arc<Schema>,
        units: Vec<Unit>,
        protocol: Protocol,
        timeout: Duration,
    ) -> (Self, oneshot::Receiver<Vec<u8>>) {
        let (done, replies) = oneshot::channel();
        let mut job = Self {
            schema,
            units: units.into(),
            protocol,
            window: 0,
            rows: Rows::new(),
            bytes: 0,
            deadline: Instant::now(),
            conflict: None,
            replies: Vec::new(),
            done,
        };
        job.set_window(usize::MAX);
        job.allow(timeout);
        (job, replies)
    }

    pub fn current(&self) -> impl Iterator<Item = &Unit> {
        self.units.iter().take(self.window)
    }

    /// Takes fewer units if they would not fit in a batch, but at least one.
    pub fn set_window(&mut self, window: usize) {
        (self.window, self.bytes) = (0, 0);
        for unit in self.units.iter().take(window.max(1)) {
            let size: usize = unit.steps.iter().map(|step| step.command.args().bytes().len()).sum();
            if self.window > 0 && self.bytes + size > MAX_BYTES {
                break;
            }
            self.window += 1;
            self.bytes += size;
        }
        self.rows = self.current().flat_map(Unit::keys).map(row_of).collect();
    }

    /// Gives the current units at least this long, and more for their size.
    pub fn allow(&mut self, time: Duration) {
        let steps: usize = self.current().map(|unit| unit.steps.len().saturating_sub(1)).sum();
        let allowance = TIME_PER_KEY * self.rows.len() as u32
            + TIME_PER_KIB * (self.bytes / 1024) as u32
            + TIME_PER_STEP * steps as u32;
        self.deadline = self.deadline.max(Instant::now() + time + allowance);
    }

    /// The rows that a batch holds for it. While it waits for a lock, its other rows stay free.
    pub fn claimed_rows(&self) -> Rows {
        match self.conflict.as_ref().filter(|conflict| !conflict.keys.is_empty()) {
            Some(conflict) => conflict.keys.iter().map(row_of).collect(),
            None => self.rows.clone(),
        }
    }

    pub fn answer(&mut self, units: usize, replies: Vec<u8>) {
        self.units.drain(..units);
        self.replies.extend(replies);
    }

    pub fn fail(&mut self, units: usize, error: &str) {
        for _ in self.units.drain(..units.min(self.units.len())) {
            Writer::new(&mut self.replies, self.protocol).error(error);
        }
    }

    /// Sends the replies if no unit is left, and otherwise gives the job back.
    pub fn unless_done(self) -> Option<Self> {
        if !self.units.is_empty() {
            return Some(self);
        }
        let _ = self.done.send(self.replies);
        None
    }
}

fn row_of(key: &Key) -> u64 {
    foldhash::fast::FixedState::default().hash_one((key.map.lookup.id, key.column_values()))
}
