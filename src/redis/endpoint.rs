//! Where Redis is, and how to log in to it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::cluster::{Cluster, Node};
use super::connector::Connector;
use super::{Link, Login, Pause, RedisError};
use crate::config::{ConfigError, RedisConfig, Topology};
use crate::net::{Address, Dialer, Stream};
use crate::resp::Protocol;

pub struct Connection {
    pub stream: Stream,
    /// Cancelled when this server stops being the primary.
    pub moved: CancellationToken,
}

impl Connection {
    /// To a server that is asked for itself, and not as the primary.
    pub(super) fn fixed(stream: Stream) -> Self {
        Self { stream, moved: CancellationToken::new() }
    }
}

pub struct Endpoint {
    topology: Topology,
    connector: Arc<Connector>,
    pub cluster: Option<Arc<Cluster>>,
    primary: Mutex<Option<(Address, CancellationToken)>>,
    sentinel_epoch: Mutex<i64>,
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
        let cluster = match &url.topology {
            Topology::Cluster(_) if config.key_prefix.contains(['{', '}']) => {
                let fault = "redis.key_prefix: on a Cluster, braces are a hash tag; remove them";
                return Err(ConfigError::new(fault.into()));
            }
            Topology::Cluster(seeds) => {
                Some(Arc::new(Cluster::new(connector.clone(), seeds, own_login.clone(), config)))
            }
            _ => None,
        };
        Ok(Self {
            topology: url.topology.clone(),
            connector,
            cluster,
            primary: Mutex::new(None),
            sentinel_epoch: Mutex::new(0),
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
        if let Some(cluster) = &self.cluster {
            return Box::pin(cluster.gateway(login)).await;
        }
        let known = self.primary.lock().clone();
        let (address, moved) = match known {
            Some(primary) => primary,
            None => self.locate().await?,
        };
        Ok(Connection { stream: self.connector.open(&address, login).await?, moved })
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
        match (&self.cluster, &self.topology) {
            (Some(cluster), _) => drop(cluster.survey().await),
            (None, Topology::Sentinel { .. }) => drop(self.locate().await),
            _ => {}
        }
    }

    /// Finds the primary. If it has changed, the connections to the old one close.
    async fn locate(&self) -> Result<(Address, CancellationToken), RedisError> {
        let address = match &self.topology {
            Topology::Single(address) => address.clone(),
            Topology::Sentinel { sentinels, name } => self.ask_sentinels(sentinels, name).await?,
            Topology::Cluster(_) => {
                return Err(RedisError::unavailable("a Cluster has no one primary"));
            }
        };
        let mut primary = self.primary.lock();
        if let Some((_, moved)) = primary.take_if(|(known, _)| *known != address) {
            tracing::warn!(%address, "Redis has a new primary");
            moved.cancel();
        }
        Ok(primary.get_or_insert_with(|| (address, CancellationToken::new())).clone())
    }

    /// Sentinels learn of a failover one by one, so the newest configuration among them wins.
    async fn ask_sentinels(
        &self,
        sentinels: &[Address],
        name: &str,
    ) -> Result<Address, RedisError> {
        let ask = async |sentinel| {
            let anonymous = Login::default();
            let mut answer = self.ask_sentinel(sentinel, &anonymous, name).await;
            if answer.as_ref().is_err_and(RedisError::is_denial) {
                let login = Login { database: 0, ..self.own_login.clone() };
                answer = self.ask_sentinel(sentinel, &login, name).await;
            }
            answer
        };
        let answers = futures_util::future::join_all(sentinels.iter().map(ask)).await;
        let all_answered = answers.iter().all(Result::is_ok);
        let newest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|a| a.0));
        let (epoch, address) =
            newest.unwrap_or_else(|| Err(RedisError::unavailable("no sentinels")))?;
        // Epochs go back for good only when all the sentinels have been set up anew.
        let mut known = self.sentinel_epoch.lock();
        if epoch < *known && !all_answered {
            return Err(RedisError::unavailable(
                "the sentinels that answer have missed a failover",
            ));
        }
        *known = epoch;
        Ok(address)
    }

    async fn ask_sentinel(
        &self,
        sentinel: &Address,
        login: &Login,
        name: &str,
    ) -> Result<(i64, Address), RedisError> {
        let stream = self.connector.open(sentinel, login).await?;
        let link = Link::spawn(Connection::fixed(stream), self.timeout, None);
        let about = link.call(&["SENTINEL", "MASTER", name]).await?;
        let place = link.call(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]).await?;
        let parse = || {
            let [host, port] = place.items() else { return None };
            let address = Address::tcp(host.text()?, port.integer()?.try_into().ok()?);
            Some((about.field("config-epoch")?.integer()?, address))
        };
        parse().ok_or_else(|| RedisError::unavailable(format!("{sentinel} does not know '{name}'")))
    }
}
