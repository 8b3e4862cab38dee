//! Redis Cluster, made to look like one server.
//!
//! `shared` and `dedicated` stand in for the two kinds of connection to a single server. Both send
//! commands through `router`, which chooses the nodes, and `redirect`, which follows a slot that has
//! moved.

mod dedicated;
mod keyspace;
mod layout;
mod merge;
mod node_links;
mod redirect;
mod report;
mod route;
mod router;
mod scan;
mod shared;
mod state;
mod subscriptions;
mod survey;
mod transaction;

pub use self::dedicated::dedicated_connection;
pub use self::layout::{Layout, Node, slot_of};
pub use self::merge::Merge;
pub use self::route::Route;
pub use self::shared::routed_link;
pub use self::state::Cluster;
pub use self::transaction::CROSS_SLOT;
