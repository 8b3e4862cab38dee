//! Private servers, the proxy under test, and the means to force events into a fixed order.
//!
//! ```ignore
//! let stack = Stack::start(USERS).await;
//! let proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "5s").start().await;
//! assert_eq!(proxy.client().await.call("GET name:1").await, "ada");
//! ```
//!
//! `TL_POSTGRES_BIN` (a directory), `TL_REDIS_SERVER` and `TL_PROXY_BIN` choose the programs.

// Each target that includes this module uses its own part of it.
#![allow(dead_code, unused_imports)]

mod client;
mod cluster;
mod port;
mod postgres;
mod process;
mod proxy;
mod redis;
mod relay;
mod reply;
mod scratch;
mod stack;
mod wait;

pub use self::client::{Client, encode};
pub use self::cluster::{Cluster, slot_of};
pub use self::port::Port;
pub use self::postgres::{Postgres, Sql, postgres_program};
pub use self::process::{Process, send_signal};
pub use self::proxy::{Finished, Proxy, ProxyConfig, throughline};
pub use self::redis::{Redis, redis_server};
pub use self::relay::{Counter, Direction, Hold, Relay};
pub use self::reply::Reply;
pub use self::scratch::Scratch;
pub use self::stack::{Stack, USER_MAPS, USERS};
pub use self::wait::{PATIENCE, eventually, within};
