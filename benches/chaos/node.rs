//! One machine: a proxy or a hand-written application, and its links to the servers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::harness::{Proxy, ProxyConfig, Relay};

pub const NODES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Redis,
    Postgres,
}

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
        *node.proxy.lock().await = node.start_proxy().await;
        Arc::new(node)
    }

    pub fn link(&self, server: Server) -> &Relay {
        match server {
            Server::Redis => &self.redis_link,
            Server::Postgres => &self.postgres_link,
        }
    }

    pub async fn start_proxy(&self) -> Option<Proxy> {
        let mut config = self.config.clone()?;
        if let Some(path) = &*self.program.lock() {
            config = config.program(path);
        }
        let proxy = config.start_untrusted().await;
        *self.address.lock() = Some(proxy.address());
        Some(proxy)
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
