//! Commands on `aside` keys, which Redis runs between the proxy's checks.

mod blocking;
mod connection;
mod execute;
mod single;
mod slots;

pub use self::execute::{run_one, run_pipeline, run_transaction};
pub use self::single::run;
