//! The clock of leases. Unlike `Instant`, it runs on while the machine is suspended.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

#[cfg(target_os = "linux")]
const CLOCK: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const CLOCK: ClockId = ClockId::Monotonic;

/// The time since the machine started.
#[inline]
pub fn now() -> Duration {
    let time = clock_gettime(CLOCK);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A time by `now`, which any thread may read or set.
#[derive(Default)]
pub struct SharedTime(AtomicU64);

impl SharedTime {
    pub const fn new(time: Duration) -> Self {
        Self(AtomicU64::new(time.as_micros() as u64))
    }

    #[inline]
    pub fn get(&self) -> Duration {
        Duration::from_micros(self.0.load(SeqCst))
    }

    pub fn set(&self, time: Duration) {
        self.0.store(time.as_micros() as u64, SeqCst);
    }
}

pub async fn sleep_until(time: Duration) {
    if let Some(left) = time.checked_sub(now()).filter(|left| !left.is_zero()) {
        tokio::time::sleep(left).await;
    }
}

/// How much of a period that Redis times may be relied on here, since clocks differ in rate.
pub fn safe_part(period: Duration) -> Duration {
    period - period / 20
}
