//! A private Redis.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use super::client::Client;
use super::port::Port;
use super::process::Process;
use super::relay::Relay;
use super::scratch::Scratch;
use super::wait::eventually;

pub fn redis_server() -> Command {
    Command::new(std::env::var_os("TL_REDIS_SERVER").unwrap_or_else(|| "redis-server".into()))
}

pub struct Redis {
    process: Option<Process>,
    arguments: Vec<String>,
    port: Port,
    scratch: Scratch,
}

impl Redis {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// `arguments` go on the command line, such as `["--requirepass", "pw"]`.
    pub async fn start_with(arguments: &[&str]) -> Self {
        let arguments = arguments.iter().map(ToString::to_string).collect();
        let mut redis =
            Self { process: None, arguments, port: Port::reserve(), scratch: Scratch::new() };
        redis.restart().await;
        redis
    }

    /// A replica that this server feeds through `link`.
    pub async fn replica_through(&self, link: &Relay) -> Self {
        assert_eq!(self.client().await.call("CONFIG SET repl-diskless-sync-delay 0").await, "OK");
        let replica =
            Self::start_with(&["--replicaof", "127.0.0.1", &link.address().port().to_string()])
                .await;
        let mut client = replica.client().await;
        eventually("replication", async || {
            client.info("INFO replication").await["master_link_status"] == "up"
        })
        .await;
        replica
    }

    /// Kills the server if it runs, and starts it on the same port: from the last `SAVE`, or empty.
    pub async fn restart(&mut self) {
        self.stop();
        let mut command = redis_server();
        command.args(["--bind", "127.0.0.1", "--save", "", "--port"]).arg(self.port().to_string());
        command.arg("--dir").arg(self.directory()).args(&self.arguments);
        self.process = Some(Process::spawn(&mut command));
        eventually("Redis to start", async || {
            self.process().assert_running();
            self.process().log().contains("Ready to accept connections")
        })
        .await;
    }

    /// Kills the server. Nothing is saved.
    pub fn stop(&mut self) {
        self.process = None;
    }

    pub fn freeze(&self) {
        self.process().signal(libc::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.process().signal(libc::SIGCONT);
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("Redis is stopped")
    }

    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.address()).await
    }
}
