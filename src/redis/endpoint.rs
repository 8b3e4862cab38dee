//! Where Redis is, and how to log in to it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::cluster::{self, Cluster, Node};
use super::connection::{Connection, Connector};
use super::error::RedisError;
use super::failover::SingleAddress;
use super::link::Link;
use super::login::Login;
use super::pause::Pause;
use super::sentinel::Sentinels;
use crate::config::{ConfigError, RedisConfig, Topology};
use crate::net::Dialer;
use crate::resp::Protocol;

enum Servers {
    Single(SingleAddress),
    Sentinel(Sentinels),
    Cluster(Arc<Cluster>),
}

pub struct Endpoint {
    servers: Servers,
    connector: Arc<Connector>,
    pub cluster: Option<Arc<Cluster>>,
    /// The proxy's own login, which no client's command ever uses.
    pub own_login: Login,
    pub timeout: Duration,
    pub pause: Arc<Pause>,
}

impl Endpoint {
    pub fn new(config: &RedisConfig) -> Result<Self, ConfigError> {
        let url = &config.url;
        let dialer = Mutex::new(Dialer::new(config)?);
        let connector = Arc::new(Connector { dialer, timeout: config.timeout });
        let own_login = Login {
            username: url.username.clone().map(Bytes::from),
            password: url.password.clone().map(Bytes::from),
            database: url.database,
            protocol: Protocol::Resp2,
        };
        let servers = match &url.topology {
            Topology::Single(address) => Servers::Single(SingleAddress::new(
                address.clone(),
                connector.clone(),
                own_login.clone(),
            )),
            Topology::Sentinel { sentinels, name } => Servers::Sentinel(Sentinels::new(
                sentinels,
                name,
                connector.clone(),
                own_login.clone(),
            )),
            Topology::Cluster(_) if config.key_prefix.contains(['{', '}']) => {
                let fault = "redis.key_prefix: on a Cluster, braces are a hash tag; remove them";
                return Err(ConfigError::new(fault.into()));
            }
            Topology::Cluster(seeds) => Servers::Cluster(Arc::new(Cluster::new(
                connector.clone(),
                seeds,
                own_login.clone(),
                config,
            ))),
        };
        let cluster = match &servers {
            Servers::Cluster(cluster) => Some(cluster.clone()),
            _ => None,
        };
        Ok(Self {
            servers,
            connector,
            cluster,
            own_login,
            pause: Arc::default(),
            timeout: config.timeout,
        })
    }

    /// New connections use this dialer's certificates.
    pub fn set_dialer(&self, dialer: Dialer) {
        *self.connector.dialer.lock() = dialer;
    }

    pub async fn connect(&self, login: &Login) -> Result<Connection, RedisError> {
        match &self.servers {
            Servers::Single(address) => address.connect(login).await,
            Servers::Sentinel(sentinels) => sentinels.connect(login).await,
            Servers::Cluster(cluster) => {
                Box::pin(cluster::dedicated_connection(cluster, login)).await
            }
        }
    }

    /// Connects to one node of a Cluster, or with `None`, to the server.
    pub async fn connect_to(
        &self,
        node: Option<&Node>,
        login: &Login,
    ) -> Result<Connection, RedisError> {
        match self.cluster.as_ref().zip(node) {
            Some((cluster, node)) => cluster.connect(node, login).await,
            None => self.connect(login).await,
        }
    }

    /// A link for the proxy's own commands.
    pub async fn own_link(&self, timeout: Duration) -> Result<Link, RedisError> {
        Ok(Link::spawn(self.connect(&self.own_login).await?, timeout, None))
    }

    /// Notices a failover or a resharding that no command has run into.
    pub async fn follow_topology(&self) {
        match &self.servers {
            Servers::Single(address) => drop(address.follow().await),
            Servers::Sentinel(sentinels) => drop(sentinels.locate().await),
            Servers::Cluster(cluster) => drop(cluster.survey().await),
        }
    }
}
