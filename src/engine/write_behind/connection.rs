//! What write-behind knows of one connection to Redis.
//!
//! Redis may have gone back in time before any new connection. Where something in between keeps a
//! connection open through a failover, the queue's clock is found behind what was seen on it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::part_ids::PartIds;
use crate::trust::links::ShardLinks;

pub struct ConnectionState {
    links: Weak<ShardLinks>,
    pub first_used: Instant,
    /// The highest reading of the queue's clock. `None` until a script has raised the fence.
    seen_clock: Mutex<Option<i64>>,
    /// Each connection has a series, so that the gaps left by lost writes do not pile up in one.
    pub part_ids: Mutex<PartIds>,
}

#[derive(Default)]
pub struct CurrentConnection(Mutex<Option<Arc<ConnectionState>>>);

impl CurrentConnection {
    pub fn of(&self, links: &Arc<ShardLinks>) -> Arc<ConnectionState> {
        let mut current = self.0.lock();
        current.take_if(|known| known.links.as_ptr() != Arc::as_ptr(links));
        current.get_or_insert_with(|| Arc::new(ConnectionState::new(links))).clone()
    }
}

impl ConnectionState {
    fn new(links: &Arc<ShardLinks>) -> Self {
        Self {
            links: Arc::downgrade(links),
            first_used: Instant::now(),
            seen_clock: Mutex::new(None),
            part_ids: Mutex::new(PartIds::new()),
        }
    }

    /// The argument of `fence_if_restored` in queue.lua.
    pub fn seen_clock(&self) -> String {
        self.seen_clock.lock().map(|clock| clock.to_string()).unwrap_or_default()
    }

    /// Notes the reading of a script that was given `seen_clock`.
    pub fn note_checked_clock(&self, reading: i64) {
        let mut seen = self.seen_clock.lock();
        *seen = seen.max(Some(reading));
    }

    pub fn note_clock(&self, reading: i64) {
        if let Some(seen) = &mut *self.seen_clock.lock() {
            *seen = reading.max(*seen);
        }
    }
}
