//! Keys, rows and what commands mean on them. Nothing here does I/O.

pub mod bind;
pub mod claim;
pub mod fit;
pub mod group;
mod hiding;
pub mod key_type;
pub mod map;
pub mod ops;
pub mod pattern;
mod prefixes;
mod route;
pub mod routing;
pub mod row_set;
pub mod row_state;
pub mod run;
pub mod schema;
pub mod shape;
pub mod stats;
pub mod table;
pub mod watch;
