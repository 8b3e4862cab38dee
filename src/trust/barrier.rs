//! A barrier is a PING on the connection that carries invalidations. When it returns, every
//! earlier invalidation has been applied.

use std::sync::Arc;

use crate::batch::{Batcher, Work};
use crate::redis::Link;
use crate::{resp, sabotage};

pub struct Barrier(Batcher<Ping>);

impl Barrier {
    /// `label` lets MONITOR's output tell these pings from clients'.
    pub fn new(link: Arc<Link>, label: &str) -> Self {
        Self(Batcher::new(Ping { link, command: resp::command(&["PING", label]) }))
    }

    /// Waits for a barrier sent after this call. False if the connection is lost.
    pub async fn pass(&self) -> bool {
        !sabotage::holds("barrier") || self.0.submit((), 1).await.unwrap_or(false)
    }
}

struct Ping {
    link: Arc<Link>,
    command: Vec<u8>,
}

impl Work for Ping {
    type Job = ();
    type Output = bool;

    const MAX_WEIGHT: usize = usize::MAX;
    const MAX_SLOW: usize = 16;

    async fn run(&self, jobs: Vec<()>) -> Vec<bool> {
        let passed = self.link.send([&self.command[..]]).await.is_ok_and(|reply| reply[0] != b'-');
        vec![passed; jobs.len()]
    }
}
