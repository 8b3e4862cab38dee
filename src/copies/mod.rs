//! The copies of rows in Redis, and the steps that keep a stale one out: a reader's `fill`, a
//! writer's `intents`, and eviction.

pub mod evictor;
pub mod fill;
pub mod intents;
pub mod local_reads;
pub mod marks;
pub mod scripts;
