//! Sockets: TCP or Unix, plain or TLS, behind one stream type.

mod dialer;
mod listener;
mod stream;
pub mod tls;

pub use dialer::Dialer;
pub use listener::{Accepted, Listener};
pub use stream::Stream;

/// The usual soft limit of 1,024 descriptors is far below `max_clients`.
pub fn raise_open_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files; raise it with `ulimit -n`");
    }
}
