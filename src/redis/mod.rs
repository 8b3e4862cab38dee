//! Redis: connections, and what the server says about commands and users.

pub mod acl;
pub mod cluster;
pub mod commands;
mod connection;
mod endpoint;
mod error;
mod failover;
mod link;
mod login;
mod pause;
pub mod rules;
mod script;
mod sentinel;
mod shared;

pub use connection::Connection;
pub use endpoint::Endpoint;
pub use error::RedisError;
pub use link::{FirstPart, Link, Part};
pub use login::Login;
pub use pause::Pause;
pub use script::{Call, Script};
pub use shared::SharedConnections;
