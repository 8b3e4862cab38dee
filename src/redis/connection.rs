//! Opens a connection to one server, and logs in.

use std::time::Duration;

use bytes::BytesMut;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::error::RedisError;
use super::login::Login;
use crate::config::Address;
use crate::net::{Dialer, Stream};
use crate::resp::{self, Frame, Protocol, ReplyScanner};

pub struct Connection {
    pub stream: Stream,
    /// Cancelled when this server stops being the primary.
    pub moved: CancellationToken,
}

impl Connection {
    /// A connection that stays open through a failover, such as one to a Sentinel.
    pub(super) fn fixed(stream: Stream) -> Self {
        Self { stream, moved: CancellationToken::new() }
    }
}

pub struct Connector {
    pub dialer: Mutex<Dialer>,
    pub timeout: Duration,
}

impl Connector {
    pub async fn open(&self, address: &Address, login: &Login) -> Result<Stream, RedisError> {
        self.open_with(address, login, Vec::new()).await
    }

    /// Each of the encoded commands in `setup` follows the login, and must succeed.
    pub async fn open_with(
        &self,
        address: &Address,
        login: &Login,
        setup: Vec<Vec<u8>>,
    ) -> Result<Stream, RedisError> {
        let dialer = self.dialer.lock().clone();
        let open = async {
            let unreachable = |error| RedisError::unavailable(format!("{address}: {error}"));
            let mut stream = dialer.dial(address).await.map_err(unreachable)?;
            log_in(&mut stream, login, setup).await?;
            Ok(stream)
        };
        let silent =
            |_| RedisError::unavailable(format!("{address}: no answer in {:?}", self.timeout));
        timeout(self.timeout, open).await.map_err(silent)?
    }
}

async fn log_in(stream: &mut Stream, login: &Login, setup: Vec<Vec<u8>>) -> Result<(), RedisError> {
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
    // After a command such as MONITOR, Redis goes on sending. Reading a byte at a time leaves that
    // in the stream.
    let read_size = if setup.is_empty() { u64::MAX } else { 1 };
    commands.extend(setup);
    exchange(stream, commands, read_size).await.map(drop)
}

/// Sends encoded commands, each of which must succeed, and returns the last reply.
pub async fn exchange(
    stream: &mut Stream,
    commands: Vec<Vec<u8>>,
    read_size: u64,
) -> Result<Frame, RedisError> {
    stream.write_all(&commands.concat()).await.map_err(RedisError::unavailable)?;
    stream.flush().await.map_err(RedisError::unavailable)?;
    let (mut buffer, mut scanner) = (BytesMut::new(), ReplyScanner::default());
    let mut last = Frame::Nil;
    for _ in commands {
        let len = loop {
            if let Some(len) = scanner.scan(&buffer).map_err(RedisError::unavailable)? {
                break len;
            }
            if (&mut *stream)
                .take(read_size)
                .read_buf(&mut buffer)
                .await
                .map_err(RedisError::unavailable)?
                == 0
            {
                return Err(RedisError::unavailable("Redis closed the connection"));
            }
        };
        last = Frame::parse(&buffer.split_to(len).freeze()).map_err(RedisError::unavailable)?;
        if let Frame::Error(line) = last {
            return Err(RedisError::Refused(line));
        }
    }
    Ok(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_follows_the_setup_stays_in_the_stream() {
        let (near, mut server) = tokio::io::duplex(256);
        let mut stream = Stream::Memory(near, CancellationToken::new().drop_guard());
        server.write_all(b"+OK\r\n+1.0 PING\r\n").await.unwrap();
        log_in(&mut stream, &Login::default(), vec![resp::command(&["MONITOR"])]).await.unwrap();
        drop(server);
        let mut rest = String::new();
        stream.read_to_string(&mut rest).await.unwrap();
        assert_eq!(rest, "+1.0 PING\r\n");
    }
}
