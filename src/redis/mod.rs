//! Redis: connections, and what the server says about commands and users.

pub mod acl;
pub mod cluster;
pub mod commands;
mod connector;
mod endpoint;
mod error;
mod link;
mod login;
mod pause;
pub mod rules;
mod script;
mod shared;

pub use endpoint::{Connection, Endpoint};
pub use error::RedisError;
pub use link::{FirstPart, Link, Part};
pub use login::Login;
pub use pause::Pause;
pub use script::{Call, Script};
pub use shared::SharedConnections;
