//! A Redis client that does only what it is told: no handshake, no retries.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::reply::Reply;
use super::wait::within;

pub trait Transport: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Transport for T {}

/// A command in RESP.
pub fn encode(arguments: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", arguments.len()).into_bytes();
    for argument in arguments {
        bytes.extend(format!("${}\r\n", argument.as_ref().len()).bytes());
        bytes.extend(argument.as_ref());
        bytes.extend(b"\r\n");
    }
    bytes
}

fn encode_words(command: &str) -> Vec<u8> {
    encode(&command.split_whitespace().collect::<Vec<_>>())
}

pub struct Client {
    stream: BufReader<Box<dyn Transport>>,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::try_connect(address).await.unwrap_or_else(|| panic!("cannot connect to {address}"))
    }

    pub async fn try_connect(address: SocketAddr) -> Option<Self> {
        let stream = TcpStream::connect(address).await.ok()?;
        stream.set_nodelay(true).ok()?;
        Some(Self::over(stream))
    }

    /// A client on any stream, such as a Unix socket or TLS.
    pub fn over(stream: impl Transport + 'static) -> Self {
        Self { stream: BufReader::new(Box::new(stream)) }
    }

    /// Sends a command, split at white space, and reads its reply.
    pub async fn call(&mut self, command: &str) -> Reply {
        self.send(command).await;
        within(command, self.read()).await
    }

    pub async fn call_args(&mut self, arguments: &[impl AsRef<[u8]>]) -> Reply {
        self.try_call_args(arguments).await.expect("the connection closed")
    }

    /// `None` if the connection closes first.
    pub async fn try_call_args(&mut self, arguments: &[impl AsRef<[u8]>]) -> Option<Reply> {
        self.stream.write_all(&encode(arguments)).await.ok()?;
        self.stream.flush().await.ok()?;
        self.try_read().await
    }

    /// Sends all the commands in one write, then reads a reply for each.
    pub async fn pipeline(&mut self, commands: &[impl AsRef<str>]) -> Vec<Reply> {
        self.send_all(commands).await;
        self.read_many(commands.len()).await
    }

    /// Sends a command and leaves its reply unread.
    pub async fn send(&mut self, command: &str) {
        self.send_all(&[command]).await;
    }

    pub async fn send_all(&mut self, commands: &[impl AsRef<str>]) {
        let bytes: Vec<u8> =
            commands.iter().flat_map(|command| encode_words(command.as_ref())).collect();
        self.send_raw(bytes).await;
    }

    pub async fn send_raw(&mut self, bytes: impl AsRef<[u8]>) {
        within("the server to read", self.stream.write_all(bytes.as_ref()))
            .await
            .expect("the connection closed");
        self.stream.flush().await.expect("the connection closed");
    }

    pub async fn read(&mut self) -> Reply {
        self.try_read().await.expect("the connection closed")
    }

    /// `None` if the connection closes first.
    pub async fn try_read(&mut self) -> Option<Reply> {
        within("a reply", Reply::read(&mut self.stream)).await
    }

    pub async fn read_many(&mut self, count: usize) -> Vec<Reply> {
        let mut replies = Vec::with_capacity(count);
        for _ in 0..count {
            replies.push(self.read().await);
        }
        replies
    }

    pub async fn assert_closed(&mut self) {
        assert_eq!(self.try_read().await, None, "the connection is still open");
    }

    /// The `name:value` lines of INFO or TL.INFO.
    pub async fn info(&mut self, command: &str) -> BTreeMap<String, String> {
        let text = self.call(command).await.text();
        text.lines()
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}
