//! The one clock of a round.

use std::time::{Duration, Instant};

use crate::checker::deadlines::Span;
use crate::checker::history::Time;

#[derive(Clone, Copy)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn now(self) -> Time {
        nanoseconds(self.0.elapsed())
    }

    pub fn since(self, start: Time) -> Span {
        Span { start, end: self.now() }
    }
}

pub fn nanoseconds(duration: Duration) -> Time {
    duration.as_nanos() as Time
}

pub async fn sleep_ms(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}
