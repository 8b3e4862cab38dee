//! What the proxy keeps in Redis: the servers that hold it, its names, and how scripts are built.

pub mod encoding;
pub mod key_count;
pub mod key_scan;
mod limits;
mod names;
pub mod notice;
pub mod scripts;
pub mod shards;
mod token;

pub use self::limits::{MAX_KEYS, split_into_calls};
pub use self::names::Names;
pub use self::token::new_token;
