//! Decides whether a command is about mapped keys, and whether it may run. No I/O.

mod classify;
pub mod errors;
mod keys;
mod policy;
mod split;
mod target;

pub use self::classify::{Class, MAX_SHARED_COMMAND};
pub use self::keys::KeyLookup;
pub use self::policy::Policy;
pub use self::split::{Join, Split};
pub use self::target::Target;
