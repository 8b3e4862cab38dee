//! A client's way to the data: a proxy, or a hand-written strategy.

use crate::checker::history::{Operation, Rows};
use crate::clock::Clock;

pub trait Session: Send + 'static {
    fn connect(&mut self) -> impl Future<Output = bool> + Send;

    /// Fills in the outcome and the end of each operation that gets a reply.
    fn perform(
        &mut self,
        rows: Rows,
        pipeline: &mut [Operation],
        clock: Clock,
    ) -> impl Future<Output = ()> + Send;
}
