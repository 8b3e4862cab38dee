//! One client's socket, its session and its connections to Redis. Nothing here runs a command.

mod dedicated;
mod error;
mod internal_keys;
mod redis;
mod relay;
mod requests;
mod session;
mod socket;
mod wire;

pub use self::dedicated::{DedicatedConnection, Expect, Handling};
pub use self::error::{CommandError, CommandResult, Hangup};
pub use self::internal_keys::InternalKeyFilter;
pub use self::redis::RedisConnections;
pub use self::relay::Relay;
pub use self::requests::Requests;
pub use self::session::Session;
pub use self::socket::ClientSocket;
