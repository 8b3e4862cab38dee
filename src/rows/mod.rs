//! The rows in Postgres: which tables the maps stand for, loading, and one guarded transaction.

mod databases;
mod live_schema;
pub mod loader;
pub mod round_trip;
mod standby;
pub mod transaction;

pub use self::databases::Databases;
pub use self::live_schema::LiveSchema;
