//! Runs one command of any kind. `dispatch` chooses among the other modules.

pub mod aside;
mod dispatch;
mod flush;
mod intercept;
mod mapped;
mod plain;
mod proxy;
mod session;
mod subscribe;
mod tracking;
mod transaction;
mod tunnel;
mod unnamed_keys;
mod wait;

pub use self::dispatch::dispatch;
pub use self::transaction::Transaction;
