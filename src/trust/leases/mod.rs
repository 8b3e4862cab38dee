//! Read leases let a proxy answer from its memory without asking Redis each time.
//!
//! A proxy that reads puts its name on a `roster` in Redis, and keeps renewing its lease. A proxy
//! that drops a key asks the others on the roster for `acks`, and waits out the lease of any that
//! stays silent. A proxy that is alone waits for nobody. model/lease.pml checks this.

mod acks;
pub(super) mod clock;
mod roster;
mod shard;

pub use self::acks::{AckChannel, Acks};
pub use self::shard::{AckRequest, LeaseEnd, ShardLeases, longest_lease};
