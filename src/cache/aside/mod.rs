//! `aside` maps: the application fills the cache, and the proxy keeps stale values out.
//! lua/ledger.lua has the rule.

mod changes;
mod debt;
mod edits;
mod getex;
mod ledger;
mod read;
mod renewals;
mod unit;
mod write;

use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::changes::{note_evicted, note_streamed, note_written};
pub use self::debt::per_connection;
use crate::mapping::map::Map;

/// How long a miss waits for another client's SET.
const PAUSE: Duration = Duration::from_millis(200);

/// What this proxy knows that the ledger may not.
#[derive(Default)]
pub struct Aside {
    /// When it last answered a miss that Redis did not record.
    unrecorded_miss: Mutex<Option<Instant>>,
    /// Whether an application may have used the cache. If not, an empty ledger has lost nothing.
    was_in_use: AtomicBool,
    /// Commands that lose a race for a key take turns, so that each gets through.
    turns: [tokio::sync::Mutex<()>; 32],
    renewals: renewals::Renewals,
}

fn is_aside(map: &Map) -> bool {
    !map.loads_rows()
}
