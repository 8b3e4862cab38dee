//! Outgoing connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::stream::Stream;
use super::tls::{self, Verify};
use crate::config::{Address, ConfigError, RedisConfig};

/// Opens connections to Redis servers and Sentinels.
#[derive(Clone)]
pub struct Dialer {
    tls: Option<TlsConnector>,
    timeout: Duration,
}

impl Dialer {
    pub fn new(config: &RedisConfig) -> Result<Self, ConfigError> {
        let identity = config.cert_file.as_deref().zip(config.key_file.as_deref());
        let verify = Verify::ChainAndName(config.ca_file.as_deref());
        let tls = config.url.tls.then(|| tls::client_config(verify, identity)).transpose()?;
        Ok(Self { tls: tls.map(|tls| Arc::new(tls).into()), timeout: config.timeout })
    }

    /// Connects within `redis.timeout`, the TLS handshake included.
    pub async fn dial(&self, address: &Address) -> io::Result<Stream> {
        tokio::time::timeout(self.timeout, self.connect(address)).await?
    }

    async fn connect(&self, address: &Address) -> io::Result<Stream> {
        let address = match address {
            Address::Unix(path) => return UnixStream::connect(path).await.map(Stream::Unix),
            Address::Tcp(address) => address,
        };
        let stream = Stream::tcp(TcpStream::connect(address).await?);
        let Some(tls) = &self.tls else { return Ok(stream) };
        let host = address.rsplit_once(':').map_or(address.as_str(), |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']'])).map_err(io::Error::other)?;
        Ok(Stream::TlsClient(Box::new(tls.connect(name.to_owned(), stream).await?)))
    }
}
