//! The Redis wire protocol, free of I/O.

mod frame;
mod inline;
mod reply;
mod request;
mod syntax;
mod writer;

pub use frame::Frame;
pub use reply::{ReplyScanner, decisive_reply, elements};
pub use request::{Args, Command, Limits, Request, RequestScanner, Span};
pub use syntax::{Protocol, ProtocolError, parse_integer};
pub use writer::{Writer, command};
