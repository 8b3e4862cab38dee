//! SQL writes show through every proxy, or the cache is not used.

mod changes;
mod deploys;
mod publications;
mod recovery;
mod schema;
mod setup;
mod stream;

use crate::harness::Stack;

async fn wait_for_slots(stack: &Stack, count: usize) {
    stack.sql.wait_for("SELECT count(*) FROM pg_replication_slots", &count.to_string()).await;
}
