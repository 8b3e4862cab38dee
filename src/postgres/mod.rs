//! Postgres: connections, the catalog and SQL.

mod backend_key;
pub mod catalog;
mod conditions;
pub mod connect;
mod error;
pub mod functions;
mod node_tree;
mod pool;
mod prerequisites;
pub mod publication;
mod settings;
pub mod sql;
pub mod statement;
mod text_form;

pub use error::{DbError, ErrorKind};
pub use pool::{Database, Session};
pub use text_form::TEXT_FORM;
