//! A barrier is a PING on the connection that carries invalidations. When it returns, every
//! earlier invalidation has been applied.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::batch::{Batcher, Work};
use crate::redis::Link;
use crate::{resp, sabotage};

pub struct Barrier {
    pings: Batcher<Ping>,
    progress: Arc<Mutex<Progress>>,
    lease: Duration,
}

#[derive(Default)]
struct Progress {
    /// When the latest barrier that has returned was sent.
    returned: Option<Instant>,
    /// When a barrier was last sent ahead of need.
    ran_ahead: Option<Instant>,
}

impl Barrier {
    /// `label` lets MONITOR's output tell these pings from clients'.
    pub fn new(link: Arc<Link>, label: &str, lease: Duration) -> Self {
        let progress = Arc::<Mutex<Progress>>::default();
        let ping =
            Ping { link, command: resp::command(&["PING", label]), progress: progress.clone() };
        Self { pings: Batcher::new(ping), progress, lease }
    }

    /// Waits for a barrier sent after this call. False if the connection is lost.
    pub async fn pass(&self) -> bool {
        !sabotage::holds("barrier") || self.pings.submit((), 1).await.unwrap_or(false)
    }

    /// Whether a barrier sent within one lease of `arrival` has returned. While reads keep coming,
    /// this keeps the next one on its way.
    pub fn covers(&self, arrival: Instant) -> bool {
        if self.lease.is_zero() {
            return false;
        }
        let mut progress = self.progress.lock();
        let age = |sent: Option<Instant>| sent.map_or(Duration::MAX, |sent| arrival - sent);
        // A twentieth is left for clocks that run at different rates.
        if age(progress.returned) >= self.lease - self.lease / 20 {
            return false;
        }
        if age(progress.returned.max(progress.ran_ahead)) > self.lease / 3 {
            progress.ran_ahead = Some(arrival);
            tokio::spawn(self.pings.submit((), 1));
        }
        true
    }
}

struct Ping {
    link: Arc<Link>,
    command: Vec<u8>,
    progress: Arc<Mutex<Progress>>,
}

impl Work for Ping {
    type Job = ();
    type Output = bool;

    const MAX_WEIGHT: usize = usize::MAX;
    const MAX_SLOW: usize = 16;

    async fn run(&self, jobs: Vec<()>) -> Vec<bool> {
        let sent = Instant::now();
        let passed = self.link.send([&self.command[..]]).await.is_ok_and(|reply| reply[0] != b'-');
        if passed {
            let mut progress = self.progress.lock();
            progress.returned = progress.returned.max(Some(sent));
        }
        vec![passed; jobs.len()]
    }
}
