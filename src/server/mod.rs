//! The proxy as its clients see it: the listener, each client's connection, and shutdown.

mod aside;
mod client;
mod dispatch;
mod extra;
mod flush;
mod forward;
mod hidden;
mod mapped;
mod multi;
mod own;
mod pipeline;
mod reload;
mod requests;
mod run;
mod session;
mod split;
mod startup;
mod status;
mod tracking;
mod tunnel;
mod unnamed_keys;
mod wait;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::client::Client;
use crate::backends::Backends;
use crate::config::{Config, ConfigError};
use crate::engine::Engine;
use crate::follower::Follower;
use crate::net::{Accepted, Listener};
use crate::redis::SharedConnections;
use crate::redis::rules::RulesWatch;

/// After a failed accept, as when the process is out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const UNUSED_CONNECTION_LIFE: Duration = Duration::from_secs(30);

/// What all clients share.
pub struct Shared {
    /// As at start. The cache has the current maps.
    config: Config,
    engine: Arc<Engine>,
    follower: Follower,
    rules: RulesWatch,
    connections: SharedConnections,
    redis_answers: AtomicBool,
    /// The highest database number that Redis is known to have.
    highest_database: AtomicU32,
    clients: AtomicUsize,
    stop: CancellationToken,
    /// The same as `stop`, without its lock.
    stopping: AtomicBool,
}

impl Shared {
    fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Why the maps cannot be used with this Redis.
    fn backend_fault(&self) -> Option<&'static str> {
        let fault = self.rules.current().as_ref()?.commands.fault();
        fault.filter(|_| !self.engine.backends.config.get().maps.is_empty())
    }
}

pub struct Server {
    shared: Arc<Shared>,
    pub listener: Listener,
    clients: TaskTracker,
    follower: JoinHandle<()>,
}

impl Server {
    pub async fn start(config: Config, purge_existing_keys: bool) -> anyhow::Result<Self> {
        let engine = Arc::new(Engine::new(Backends::new(config.clone(), purge_existing_keys)?));
        let shared = Arc::new(Shared {
            follower: Follower::new(engine.backends.clone(), engine.evictor.listener.clone()),
            rules: RulesWatch::new(engine.backends.endpoint.clone()),
            connections: SharedConnections::new(
                engine.backends.endpoint.clone(),
                config.redis.command_timeout,
            ),
            redis_answers: AtomicBool::new(false),
            highest_database: AtomicU32::new(config.redis.url.database),
            clients: AtomicUsize::new(0),
            stop: CancellationToken::new(),
            stopping: AtomicBool::new(false),
            engine,
            config,
        });
        let servers_are_up = startup::check(&shared).await?;
        if let Some(fault) = shared.backend_fault() {
            return Err(ConfigError::new(format!("redis.url: {fault}")).into());
        }
        shared.engine.start();
        tokio::spawn(keep_house(shared.clone()));
        let following = shared.clone();
        let follower =
            tokio::spawn(async move { following.follower.run(following.stop.clone()).await });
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
                    let serve = serve_client(self.shared.clone(), accepted);
                    self.clients.spawn(serve);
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

    /// Answers the commands under way, and hands the follower's work over.
    pub async fn shut_down(self) {
        let Self { shared, listener, clients, follower } = self;
        drop(listener);
        shared.stopping.store(true, Relaxed);
        shared.stop.cancel();
        clients.close();
        let answered = async {
            clients.wait().await;
            // What is left stays in Redis, for any other proxy or the next start.
            let queue = shared.engine.write_behind.wait_for_queue();
            let _ = tokio::time::timeout(shared.config.postgres.timeout, queue).await;
        };
        let drained = async { tokio::join!(answered, follower) };
        if tokio::time::timeout(shared.config.shutdown_timeout, drained).await.is_err() {
            tracing::warn!(
                clients = clients.len(),
                "shutdown_timeout has passed; closing what is left"
            );
        }
    }
}

async fn serve_client(shared: Arc<Shared>, accepted: Accepted) {
    let admitted = shared.clients.fetch_add(1, Relaxed) < shared.config.limits.max_clients;
    if let Ok(mut stream) = Box::pin(accepted.handshake()).await {
        if admitted {
            Client::new(shared.clone(), stream).run().await;
        } else {
            let _ = stream.write_all(b"-ERR max number of clients reached\r\n").await;
        }
    }
    shared.clients.fetch_sub(1, Relaxed);
}

/// Follows Redis's users and its primary, and closes connections that nobody uses.
async fn keep_house(shared: Arc<Shared>) {
    let (engine, config) = (&shared.engine, &shared.config);
    let mut known_fault = None;
    let mut last_sweep = std::time::Instant::now();
    loop {
        engine.backends.endpoint.follow_topology().await;
        shared.redis_answers.store(shared.rules.refresh(false).await.is_ok(), Relaxed);
        // Redis may have been down at the start, or the first map may have come by a reload.
        let fault = shared.backend_fault();
        if let Some(fault) = fault.filter(|_| known_fault.is_none()) {
            tracing::error!("commands on mapped keys are refused: {fault}");
        }
        known_fault = fault;
        engine.backends.databases.primary.close_idle(config.postgres.idle_timeout);
        engine
            .backends
            .databases
            .standby
            .as_ref()
            .inspect(|standby| standby.close_idle(config.postgres.idle_timeout));
        engine.backends.databases.control.close_idle(config.postgres.idle_timeout);
        if last_sweep.elapsed() > UNUSED_CONNECTION_LIFE {
            last_sweep = std::time::Instant::now();
            shared.connections.close_unused(UNUSED_CONNECTION_LIFE);
        }
        tokio::time::sleep(engine.backends.config.get().changes.heartbeat_interval() * 2).await;
    }
}
