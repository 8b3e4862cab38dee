//! Postgres: connections, the catalog and SQL.

pub mod catalog;
pub mod connect;
mod error;
mod pool;
pub mod publication;
pub mod sql;
pub mod statement;

pub use error::{DbError, ErrorKind};
pub use pool::{Database, Session, TEXT_FORM};
