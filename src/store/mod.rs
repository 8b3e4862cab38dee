//! What the proxy keeps in Redis: the servers that hold it, its names, and how scripts are built.

pub mod key_count;
pub mod key_scan;
pub mod scripts;
pub mod shards;
