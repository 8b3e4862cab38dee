//! Sockets: TCP or Unix, plain or TLS, behind one stream type.

mod dialer;
mod listener;
mod stream;
pub mod tls;

use std::fmt;
use std::path::PathBuf;

pub use dialer::Dialer;
pub use listener::{Accepted, Listener};
pub use stream::Stream;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// `host:port`, with an IPv6 address in brackets.
    Tcp(String),
    Unix(PathBuf),
}

impl Address {
    pub fn tcp(host: &str, port: u16) -> Self {
        Self::Tcp(if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

/// The usual soft limit of 1,024 descriptors is far below `max_clients`.
pub fn raise_open_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files; raise it with `ulimit -n`");
    }
}
