//! The clock of leases. Unlike `Instant`, it runs on while the machine is suspended.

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

pub async fn sleep_until(time: Duration) {
    if let Some(left) = time.checked_sub(now()).filter(|left| !left.is_zero()) {
        tokio::time::sleep(left).await;
    }
}

/// How much of a period that Redis times may be relied on here, since clocks differ in rate.
pub fn safe_part(period: Duration) -> Duration {
    period - period / 20
}
