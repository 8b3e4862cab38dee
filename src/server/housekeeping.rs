//! Follows Redis's users and its primary, and closes connections that nobody uses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::shared::Shared;

const UNUSED_CONNECTION_LIFE: Duration = Duration::from_secs(30);

pub async fn run(shared: Arc<Shared>) {
    let (backends, config) = (&shared.engine.backends, &shared.config);
    let mut known_fault = None;
    let mut last_sweep = Instant::now();
    loop {
        backends.endpoint.follow_topology().await;
        shared.refresh_rules().await;
        // Redis may have been down at the start, or the first map may have come by a reload.
        let fault = shared.backend_fault();
        if let Some(fault) = fault.filter(|_| known_fault.is_none()) {
            tracing::error!("commands on mapped keys are refused: {fault}");
        }
        known_fault = fault;
        for database in backends.databases.all() {
            database.close_idle(config.postgres.idle_timeout);
        }
        if last_sweep.elapsed() > UNUSED_CONNECTION_LIFE {
            last_sweep = Instant::now();
            shared.connections.close_unused(UNUSED_CONNECTION_LIFE);
        }
        let heartbeat_interval = backends.config.get().changes.heartbeat_interval();
        tokio::time::sleep(heartbeat_interval * 2).await;
    }
}
