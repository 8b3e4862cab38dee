//! Where Redis is, and how to log in to it.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Link, RedisError};
use crate::config::{ConfigError, RedisConfig, Topology};
use crate::net::{Address, Dialer, Stream};
use crate::resp::{self, Frame, Protocol, ReplyScanner};

/// The state that a connection needs before it can stand in for another.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Login {
    pub username: Option<Bytes>,
    pub password: Option<Bytes>,
    pub database: u32,
    pub protocol: Protocol,
}

pub struct Connection {
    pub stream: Stream,
    /// Cancelled when this server stops being the primary.
    pub moved: CancellationToken,
}

pub struct Endpoint {
    topology: Topology,
    dialer: Mutex<Dialer>,
    primary: Mutex<Option<(Address, CancellationToken)>>,
    /// The proxy's own login, which no client's command ever uses.
    pub own_login: Login,
    pub timeout: Duration,
}

impl Endpoint {
    pub fn new(config: &RedisConfig) -> Result<Self, ConfigError> {
        let url = &config.url;
        if matches!(url.topology, Topology::Cluster(_)) {
            return Err(ConfigError::new("redis.url: Redis Cluster is not supported".into()));
        }
        Ok(Self {
            topology: url.topology.clone(),
            dialer: Mutex::new(Dialer::new(config)?),
            primary: Mutex::new(None),
            own_login: Login {
                username: url.username.clone().map(Bytes::from),
                password: url.password.clone().map(Bytes::from),
                database: url.database,
                protocol: Protocol::Resp2,
            },
            timeout: config.timeout,
        })
    }

    /// New connections use this dialer's certificates.
    pub fn set_dialer(&self, dialer: Dialer) {
        *self.dialer.lock() = dialer;
    }

    pub async fn connect(&self, login: &Login) -> Result<Connection, RedisError> {
        let known = self.primary.lock().clone();
        let (address, moved) = match known {
            Some(primary) => primary,
            None => self.locate().await?,
        };
        Ok(Connection { stream: self.open(&address, login).await?, moved })
    }

    /// A link for the proxy's own commands.
    pub async fn own_link(&self, timeout: Duration) -> Result<Link, RedisError> {
        Ok(Link::spawn(self.connect(&self.own_login).await?, timeout, None))
    }

    /// Finds the primary. If it has changed, the connections to the old one close.
    pub async fn locate(&self) -> Result<(Address, CancellationToken), RedisError> {
        let address = match &self.topology {
            Topology::Single(address) => address.clone(),
            Topology::Sentinel { sentinels, name } => self.ask_sentinels(sentinels, name).await?,
            Topology::Cluster(_) => {
                return Err(RedisError::unavailable("Cluster is not supported"));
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
        let newest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|a| a.0));
        Ok(newest.unwrap_or_else(|| Err(RedisError::unavailable("no sentinels")))?.1)
    }

    async fn ask_sentinel(
        &self,
        sentinel: &Address,
        login: &Login,
        name: &str,
    ) -> Result<(i64, Address), RedisError> {
        let stream = self.open(sentinel, login).await?;
        let link =
            Link::spawn(Connection { stream, moved: CancellationToken::new() }, self.timeout, None);
        let about = link.call(&["SENTINEL", "MASTER", name]).await?;
        let place = link.call(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]).await?;
        let parse = || {
            let [host, port] = place.items() else { return None };
            let address = Address::tcp(host.text()?, port.integer()?.try_into().ok()?);
            Some((about.field("config-epoch")?.integer()?, address))
        };
        parse().ok_or_else(|| RedisError::unavailable(format!("{sentinel} does not know '{name}'")))
    }

    async fn open(&self, address: &Address, login: &Login) -> Result<Stream, RedisError> {
        let dialer = self.dialer.lock().clone();
        let open = async {
            let unreachable = |error| RedisError::unavailable(format!("{address}: {error}"));
            let mut stream = dialer.dial(address).await.map_err(unreachable)?;
            log_in(&mut stream, login).await?;
            Ok(stream)
        };
        let silent =
            |_| RedisError::unavailable(format!("{address}: no answer in {:?}", self.timeout));
        timeout(self.timeout, open).await.map_err(silent)?
    }
}

async fn log_in(stream: &mut Stream, login: &Login) -> Result<(), RedisError> {
    let mut commands = Vec::new();
    if let Some(password) = &login.password {
        let username = login.username.as_deref().unwrap_or(b"default");
        commands.push(resp::command(&[b"AUTH", username, password]));
    }
    if login.protocol == Protocol::Resp3 {
        commands.push(resp::command(&["HELLO", "3"]));
    }
    if login.database != 0 {
        commands.push(resp::command(&["SELECT", &login.database.to_string()]));
    }
    stream.write_all(&commands.concat()).await.map_err(RedisError::unavailable)?;
    stream.flush().await.map_err(RedisError::unavailable)?;
    let (mut buffer, mut scanner) = (BytesMut::new(), ReplyScanner::default());
    for _ in commands {
        let len = loop {
            if let Some(len) = scanner.scan(&buffer).map_err(RedisError::unavailable)? {
                break len;
            }
            if stream.read_buf(&mut buffer).await.map_err(RedisError::unavailable)? == 0 {
                return Err(RedisError::unavailable("Redis closed the connection"));
            }
        };
        if let Ok(Frame::Error(line)) = Frame::parse(&buffer.split_to(len).freeze()) {
            return Err(RedisError::Refused(line));
        }
    }
    Ok(())
}
