//! `aside` maps: the application fills the cache, and the proxy keeps stale values out.
//! lua/ledger.lua has the rule.

mod changes;
mod checks;
mod command;
mod debt;
mod effect;
mod getex;
mod ledger;
mod read;
mod renewals;
mod runner;
mod transaction;

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;

pub use self::changes::{note_evicted, note_streamed, note_written};
pub use self::command::{AsideCommand, Databases, destination};
pub use self::debt::per_connection;
pub use self::read::can_answer;
pub use self::runner::{Carrier, Runner};
pub use self::transaction::{Encoded, Session};
use crate::mapping::map::Map;

/// What this proxy knows that the ledger may not.
#[derive(Default)]
pub struct Aside {
    /// When it last answered a miss that Redis did not record.
    unrecorded_miss: Mutex<Option<Instant>>,
    /// Whether an application may have used the cache. If not, an empty ledger has lost nothing.
    was_in_use: AtomicBool,
    first_trust: OnceLock<Instant>,
    renewals: renewals::Renewals,
}

fn is_aside(map: &Map) -> bool {
    !map.loads_rows()
}
