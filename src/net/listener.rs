//! Incoming connections.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpSocket, UnixListener, UnixStream};
use tokio_rustls::TlsAcceptor;

use super::stream::Stream;
use super::tls;
use crate::config::{Address, ConfigError, ListenerTls};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Room for a fleet's connection pools to reconnect at once. The kernel may lower it.
const BACKLOG: u32 = 4096;

pub struct Listener {
    socket: Socket,
    address: Address,
    tls: ArcSwapOption<ServerConfig>,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection whose TLS handshake is still to come, so that a slow one holds up no other.
pub struct Accepted {
    stream: Stream,
    tls: Option<Arc<ServerConfig>>,
}

impl Listener {
    pub async fn bind(address: &Address, tls: Option<&ListenerTls>) -> anyhow::Result<Self> {
        let tls = tls.map(tls::server_config).transpose()?;
        let bound = match address {
            Address::Tcp(address) => bind_tcp(address).await,
            Address::Unix(path) => bind_unix(path).await.map(|socket| (socket, address.clone())),
        };
        let (socket, address) = bound.with_context(|| {
            format!("cannot listen on {address} (change `listen`, or stop what is using it)")
        })?;
        Ok(Self { socket, address, tls: ArcSwapOption::from_pointee(tls) })
    }

    pub fn local_address(&self) -> Address {
        self.address.clone()
    }

    pub async fn accept(&self) -> io::Result<Accepted> {
        let stream = match &self.socket {
            Socket::Tcp(listener) => Stream::tcp(listener.accept().await?.0),
            Socket::Unix(listener) => Stream::Unix(listener.accept().await?.0),
        };
        Ok(Accepted { stream, tls: self.tls.load_full() })
    }

    /// Applies to new connections. After an error the old certificates stay in use.
    pub fn reload_tls(&self, tls: Option<&ListenerTls>) -> Result<(), ConfigError> {
        self.tls.store(tls.map(tls::server_config).transpose()?.map(Arc::new));
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            // If this fails, the next start clears the socket away.
            let _ = std::fs::remove_file(path);
        }
    }
}

impl Accepted {
    pub async fn handshake(self) -> io::Result<Stream> {
        let Some(tls) = self.tls else { return Ok(self.stream) };
        // Boxed, or every client's task would carry the handshake's kilobytes for life.
        let handshake = Box::pin(TlsAcceptor::from(tls).accept(self.stream));
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await??;
        Ok(Stream::TlsServer(Box::new(stream)))
    }
}

async fn bind_tcp(address: &str) -> io::Result<(Socket, Address)> {
    // Of `localhost`'s addresses, IPv4 is the one that every container has.
    let resolved = tokio::net::lookup_host(address).await?.min_by_key(|address| address.is_ipv6());
    let address = resolved.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let address = Address::Tcp(socket.local_addr()?.to_string());
    Ok((Socket::Tcp(socket.listen(BACKLOG)?), address))
}

async fn bind_unix(path: &Path) -> io::Result<Socket> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).await.is_err_and(refused) {
        // A killed process left it behind.
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path).map(Socket::Unix)
}
