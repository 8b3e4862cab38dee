//! MULTI and WATCH. Mapped commands are queued here and become one Postgres transaction. The others
//! are queued in Redis, on the dedicated connection, unless `aside` keys make them wait here.

mod control;
mod exec;
mod held;
mod multi;
mod queue;
mod state;
mod watch;

pub use self::control::run;
pub use self::queue::{queue_mapped, queue_plain};
pub use self::state::Transaction;
