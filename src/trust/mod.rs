//! Whether this proxy may use the cache now: the follower's record of which maps are trusted, the
//! connections on which changes are announced, and the local cache that depends on both.

mod barrier;
mod entry;
pub mod epoch;
pub mod fleet;
pub mod heartbeat;
pub mod leases;
pub mod links;
mod listener;
pub mod local_cache;
pub mod ownership;
pub mod recent_drops;
pub mod record;
mod scripts;
mod state;
pub mod tracking;
pub mod watcher;

pub use self::entry::{Entry, unix_millis};
pub use self::state::{Distrust, Trust};
