//! One machine: a proxy or a hand-written application, and its links to the servers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::harness::{Proxy, ProxyConfig, Relay, eventually};

pub const NODES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Redis,
    Postgres,
}

/// An earlier build would not start, because it does not know the write-behind queue's format.
#[derive(Debug)]
pub struct QueueTooNew;

pub struct Node {
    pub redis_link: Relay,
    pub postgres_link: Relay,
    /// Held by the fault that is handling the process.
    pub proxy: Mutex<Option<Proxy>>,
    /// The binary of the next proxy to start, if it is not this checkout's.
    pub program: parking_lot::Mutex<Option<PathBuf>>,
    config: Option<ProxyConfig>,
    address: parking_lot::Mutex<Option<SocketAddr>>,
    /// Cancelled when a hand-written application is "killed".
    pub life: parking_lot::Mutex<CancellationToken>,
}

impl Node {
    /// With no `config` it runs no proxy.
    pub async fn start(
        redis_link: Relay,
        postgres_link: Relay,
        config: Option<ProxyConfig>,
        program: Option<PathBuf>,
    ) -> Arc<Self> {
        let node = Self {
            redis_link,
            postgres_link,
            proxy: Mutex::default(),
            program: program.into(),
            config,
            address: parking_lot::Mutex::default(),
            life: parking_lot::Mutex::default(),
        };
        *node.proxy.lock().await = node.start_proxy().await.expect("a new Redis has no queue");
        Arc::new(node)
    }

    pub fn link(&self, server: Server) -> &Relay {
        match server {
            Server::Redis => &self.redis_link,
            Server::Postgres => &self.postgres_link,
        }
    }

    /// `None` on a node that runs no proxy.
    pub async fn start_proxy(&self) -> Result<Option<Proxy>, QueueTooNew> {
        let Some(config) = self.config.clone() else { return Ok(None) };
        let earlier = self.program.lock().clone();
        let proxy = earlier.iter().fold(config, |config, path| config.program(path)).spawn();
        let has_exited = || proxy.process.exit_status().is_some();
        let listens = async || TcpStream::connect(proxy.address()).await.is_ok();
        eventually("the proxy to start", async || has_exited() || listens().await).await;
        if earlier.is_some() && has_exited() && proxy.log().contains("queue has format") {
            return Err(QueueTooNew);
        }
        proxy.process.assert_running();
        *self.address.lock() = Some(proxy.address());
        Ok(Some(proxy))
    }

    /// Before the proxy's port is released, which another process may take.
    pub fn forget_address(&self) {
        *self.address.lock() = None;
    }

    pub fn address(&self) -> Option<SocketAddr> {
        *self.address.lock()
    }

    /// What an application on this machine takes for Redis.
    pub fn cache_address(&self) -> anyhow::Result<SocketAddr> {
        match self.config {
            Some(_) => self.address().ok_or_else(|| anyhow::anyhow!("the proxy is down")),
            None => Ok(self.redis_link.address()),
        }
    }
}
