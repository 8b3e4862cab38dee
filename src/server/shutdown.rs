//! Tells every client's task that the proxy is stopping.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

#[derive(Default)]
pub struct Shutdown {
    token: CancellationToken,
    /// The same as `token`, but it can be read without a lock.
    has_begun: AtomicBool,
}

impl Shutdown {
    pub fn begin(&self) {
        self.has_begun.store(true, Relaxed);
        self.token.cancel();
    }

    #[inline]
    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    pub fn token(&self) -> &CancellationToken {
        &self.token
    }
}

/// Wakes one task when the shutdown begins.
pub struct ShutdownWatch {
    begun: Pin<Box<WaitForCancellationFutureOwned>>,
    is_registered: bool,
}

impl ShutdownWatch {
    pub fn new(shutdown: &Shutdown) -> Self {
        // A token of its own, so that clients do not contend for one list of waiters.
        let begun = Box::pin(shutdown.token.child_token().cancelled_owned());
        Self { begun, is_registered: false }
    }

    #[inline]
    pub fn poll(&mut self, cx: &mut Context, shutdown: &Shutdown) -> Poll<()> {
        // Polling takes a lock, and once is enough to be woken.
        if self.is_registered && !shutdown.has_begun() {
            return Poll::Pending;
        }
        self.is_registered = true;
        self.begun.as_mut().poll(cx)
    }
}
