//! The proxy as its clients see it: the listener, each client's connection, and shutdown.
//!
//! `client` has the loop that serves one client. It gathers common commands into a `run`, which
//! `pipeline` executes, and gives any other to `commands`. Both ask `routing` what a command is
//! about, and reach the client and Redis through `connection`.

mod client;
mod commands;
mod connection;
mod forward;
mod housekeeping;
mod pipeline;
mod reload;
mod replies;
mod routing;
mod run;
mod shared;
mod shutdown;
mod startup;
mod status;
mod window;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use self::shared::Shared;
use crate::backends::Backends;
use crate::config::{Config, ConfigError};
use crate::engine::Engine;
use crate::net::Listener;

/// After a failed accept, as when the process is out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Server {
    shared: Arc<Shared>,
    pub listener: Listener,
    clients: TaskTracker,
    follower: JoinHandle<()>,
}

impl Server {
    pub async fn start(config: Config, purge_existing_keys: bool) -> anyhow::Result<Self> {
        let engine = Engine::new(Backends::new(config.clone(), purge_existing_keys)?);
        let shared = Arc::new(Shared::new(config, engine));
        let servers_are_up = startup::check(&shared).await?;
        if let Some(fault) = shared.backend_fault() {
            return Err(ConfigError::new(format!("redis.url: {fault}")).into());
        }
        shared.engine.start();
        tokio::spawn(housekeeping::run(shared.clone()));
        let following = shared.clone();
        let follower = tokio::spawn(async move {
            following.follower.run(following.shutdown.token().clone()).await
        });
        if servers_are_up {
            startup::wait_for_trust(&shared).await;
        }
        tokio::spawn(status::report(shared.clone()));
        let listener = Listener::bind(&shared.config.listen, shared.config.tls.as_ref()).await?;
        Ok(Self { shared, listener, clients: TaskTracker::new(), follower })
    }

    pub async fn accept_clients(&self) {
        let mut failing = false;
        loop {
            match self.listener.accept().await {
                Ok(accepted) => {
                    failing = false;
                    self.clients.spawn(client::serve(self.shared.clone(), accepted));
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot accept clients: {error}");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Switches to the maps and certificates of `config`, unless any of them has a fault.
    pub async fn reload(&self, config: Config) -> anyhow::Result<()> {
        reload::reload(&self.shared, &self.listener, config).await
    }

    /// Answers the commands under way, and hands the follower's work over.
    pub async fn shut_down(self) {
        let Self { shared, listener, clients, follower } = self;
        drop(listener);
        shared.shutdown.begin();
        clients.close();
        let answered = async {
            clients.wait().await;
            // What is left stays in Redis, for any other proxy or the next start.
            let queue = shared.engine.write_behind.wait_for_queue();
            let _ = tokio::time::timeout(shared.config.postgres.timeout, queue).await;
        };
        let resigned = async {
            if let Ok(links) = shared.engine.backends.trust.links() {
                links.resign().await;
            }
        };
        let drained = async { tokio::join!(answered, follower, resigned) };
        if tokio::time::timeout(shared.config.shutdown_timeout, drained).await.is_err() {
            tracing::warn!(
                clients = clients.len(),
                "shutdown_timeout has passed; closing what is left"
            );
        }
    }
}
