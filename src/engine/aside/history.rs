//! What this proxy remembers in case Redis loses the ledger, or could not be told of a miss.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::trust::Trust;

#[derive(Default)]
pub struct History {
    /// When it last answered a miss that Redis did not record.
    unrecorded_miss: Mutex<Option<Instant>>,
    /// Whether an application may have used the cache. If not, an empty ledger has lost nothing.
    was_in_use: AtomicBool,
    first_trust: OnceLock<Instant>,
}

/// How long ago each of those times was.
#[derive(Clone, Copy, Default)]
pub struct Ages {
    pub unrecorded_miss: Option<Duration>,
    pub first_trust: Option<Duration>,
}

impl History {
    pub fn ages(&self) -> Ages {
        Ages {
            unrecorded_miss: self.unrecorded_miss.lock().map(|at| at.elapsed()),
            first_trust: self.first_trust.get().map(Instant::elapsed),
        }
    }

    pub fn note_unrecorded_miss(&self) {
        *self.unrecorded_miss.lock() = Some(Instant::now());
    }

    pub fn note_use(&self) {
        self.was_in_use.store(true, SeqCst);
    }

    pub fn was_in_use(&self) -> bool {
        self.was_in_use.load(SeqCst)
    }

    /// Once any proxy may have served a map, a missing ledger is a lost one.
    pub async fn note_first_trust(self: Arc<Self>, trust: Arc<Trust>) {
        let mut records = trust.record_updates();
        let _ = records.wait_for(|r| r.as_ref().is_ok_and(|r| !r.fingerprints.is_empty())).await;
        self.first_trust.get_or_init(Instant::now);
        self.note_use();
    }
}
