//! What this proxy knows of the queue as a whole.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::connection::CurrentConnection;
use super::queue::Backlog;
use crate::failure::Failure;
use crate::trust::Trust;

pub struct QueueMonitor {
    pub trust: Arc<Trust>,
    pub connection: CurrentConnection,
    /// Someone is waiting for the queue to drain.
    pub drain_wanted: Notify,
    latest: ArcSwap<Backlog>,
}

impl QueueMonitor {
    pub fn new(trust: &Arc<Trust>) -> Self {
        Self {
            trust: trust.clone(),
            connection: CurrentConnection::default(),
            drain_wanted: Notify::new(),
            latest: ArcSwap::default(),
        }
    }

    pub fn latest(&self) -> Arc<Backlog> {
        self.latest.load_full()
    }

    pub async fn refresh(&self) -> Result<Arc<Backlog>, Failure> {
        let links = self.trust.links()?;
        let backlog = Arc::new(Backlog::read(&links.home().link, &links.home().names).await?);
        self.connection.of(&links).note_clock(backlog.clock);
        self.latest.store(backlog.clone());
        Ok(backlog)
    }
}
