//! A CLIENT PAUSE that went through this proxy. Redis then holds a connection at its first write, and
//! with it everyone else on that connection.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A direct client may end the pause unseen, so the proxy's own work waits no longer than this.
const LONGEST_WAIT_MS: u64 = 2000;

/// Times are milliseconds since `origin`.
pub struct Pause {
    origin: Instant,
    began: AtomicU64,
    /// 0 when there is no pause.
    ends: AtomicU64,
}

impl Default for Pause {
    fn default() -> Self {
        Self { origin: Instant::now(), began: 0.into(), ends: 0.into() }
    }
}

impl Pause {
    pub fn begin(&self, length_ms: u64) {
        let now = self.now();
        self.began.store(now, Relaxed);
        self.ends.fetch_max(now.saturating_add(length_ms), Relaxed);
    }

    pub fn end(&self) {
        self.ends.store(0, Relaxed);
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        let ends = self.ends.load(Relaxed);
        ends != 0 && self.now() < ends
    }

    /// Waits for the pause to end. The proxy's own writes would otherwise block in Redis, and show
    /// in its count of blocked clients.
    pub async fn sit_out(&self) {
        while self.is_on() && self.now() < self.began.load(Relaxed) + LONGEST_WAIT_MS {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn now(&self) -> u64 {
        self.origin.elapsed().as_millis() as u64
    }
}
