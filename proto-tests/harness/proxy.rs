//! The `throughline` binary under test.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::client::Client;
use super::port::Port;
use super::process::Process;
use super::relay::Relay;
use super::scratch::Scratch;
use super::wait::{eventually, within};

/// The binary, without any settings from the developer's environment.
pub fn throughline() -> Command {
    let program = std::env::var_os("TL_PROXY_BIN")
        .unwrap_or_else(|| env!("CARGO_BIN_EXE_throughline").into());
    without_settings(program.as_ref())
}

fn without_settings(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("THROUGHLINE_"))
    {
        command.env_remove(name);
    }
    command.env("NO_COLOR", "1");
    command
}

/// A configuration file, an environment and flags.
#[derive(Clone, Default)]
pub struct ProxyConfig {
    settings: BTreeMap<String, toml::Value>,
    text: String,
    environment: Vec<(String, String)>,
    arguments: Vec<String>,
    program: Option<PathBuf>,
}

impl ProxyConfig {
    /// `text` ends the file. It cannot open a table, such as `[redis]`, that [`Self::set`] also fills.
    pub fn new(text: &str) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Sets a scalar by its dotted name: `set("postgres.pool_size", 2)`.
    pub fn set(mut self, name: &str, value: impl Into<toml::Value>) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    /// Leaves a setting to its default.
    pub fn unset(mut self, name: &str) -> Self {
        self.settings.remove(name);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    pub fn arg(mut self, argument: &str) -> Self {
        self.arguments.push(argument.into());
        self
    }

    /// Runs another build of the proxy, such as an earlier release.
    pub fn program(mut self, path: &Path) -> Self {
        self.program = Some(path.into());
        self
    }

    pub fn redis_via(self, relay: &Relay) -> Self {
        self.set("redis.url", format!("redis://{}", relay.address()))
    }

    pub fn postgres_via(self, relay: &Relay) -> Self {
        self.set("postgres.url", format!("postgres://app@{}/shop", relay.address()))
    }

    pub fn render(&self) -> String {
        self.settings.iter().map(|(name, value)| format!("{name} = {value}\n")).collect::<String>()
            + &self.text
    }

    /// Starts `serve`, and waits until it trusts the cache.
    pub async fn start(&self) -> Proxy {
        let proxy = self.start_untrusted().await;
        proxy.wait_until_trusted().await;
        proxy
    }

    /// Starts `serve`, and waits only until it listens.
    pub async fn start_untrusted(&self) -> Proxy {
        let proxy = self.spawn();
        proxy.process.wait_for_port(proxy.address()).await;
        proxy
    }

    /// Starts `serve`, and waits for nothing.
    pub fn spawn(&self) -> Proxy {
        self.launch("serve")
    }

    /// Runs a subcommand with this configuration to its end.
    pub async fn run(&self, subcommand: &str) -> Finished {
        let proxy = self.launch(subcommand);
        let code = proxy.process.wait().await.code();
        let config = std::fs::read_to_string(&proxy.config_path).unwrap();
        Finished { code, stdout: proxy.process.stdout(), stderr: proxy.process.stderr(), config }
    }

    /// Runs `serve`, which must exit 2.
    pub async fn expect_exit_2(&self) -> Finished {
        let finished = self.run("serve").await;
        assert_eq!(finished.code, Some(2), "{}", finished.output());
        finished
    }

    fn launch(&self, subcommand: &str) -> Proxy {
        let (port, http_port, scratch) = (Port::reserve(), Port::reserve(), Scratch::new());
        let mut config = self.clone();
        for (name, port) in [("listen", &port), ("http_listen", &http_port)] {
            config.settings.entry(name.into()).or_insert_with(|| port.address().to_string().into());
        }
        let config_path = scratch.write("throughline.toml", config.render());
        let mut command = self.program.as_deref().map_or_else(throughline, without_settings);
        command
            .arg(subcommand)
            .arg("--config")
            .arg(&config_path)
            .args(&self.arguments)
            .envs(config.environment);
        Proxy {
            process: Process::spawn(&mut command),
            config_path,
            port,
            http_port,
            _scratch: scratch,
        }
    }
}

/// A run of the binary that has ended.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub config: String,
}

impl Finished {
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn assert_mentions(&self, text: &str) -> &Self {
        assert!(self.output().contains(text), "expected {text:?} in:\n{}", self.output());
        self
    }

    /// `file:line` of the configuration's first line that contains `text`.
    pub fn place_of(&self, text: &str) -> String {
        format!(
            "throughline.toml:{}",
            self.config.lines().position(|line| line.contains(text)).unwrap() + 1
        )
    }
}

/// A running proxy. Dropping it kills it, and fails the test if it ever panicked.
pub struct Proxy {
    pub process: Process,
    pub config_path: PathBuf,
    port: Port,
    http_port: Port,
    _scratch: Scratch,
}

impl Proxy {
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http_port.address()
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.address()).await
    }

    /// One command on a new connection.
    pub async fn call(&self, command: &str) -> super::reply::Reply {
        self.client().await.call(command).await
    }

    /// Sends a command on a new connection, and returns the client with the reply unread.
    pub async fn send(&self, command: &str) -> Client {
        let mut client = self.client().await;
        client.send(command).await;
        client
    }

    /// A field of TL.INFO; empty if there is none.
    pub async fn info(&self, name: &str) -> String {
        self.client().await.info("TL.INFO").await.remove(name).unwrap_or_default()
    }

    /// A counter of the map with this index in TL.INFO, such as `loads`.
    pub async fn counter(&self, map: usize, name: &str) -> u64 {
        let line = self.info(&format!("map{map}")).await;
        let value = line.split(',').find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {name} in {line:?}")).parse().unwrap()
    }

    pub async fn wait_for_info(&self, name: &str, value: &str) {
        eventually(&format!("TL.INFO to show {name}:{value}"), async || {
            self.info(name).await == value
        })
        .await;
    }

    pub async fn wait_until_trusted(&self) {
        self.wait_for_info("trusted", "yes").await;
    }

    /// The status and body of a GET on the HTTP port.
    pub async fn http_get(&self, path: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.http_address()).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        within(path, stream.read_to_string(&mut response)).await.unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), async || self.log().contains(text)).await;
    }

    pub fn signal(&self, signal: i32) {
        self.process.signal(signal);
    }

    pub fn freeze(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    /// SIGKILL, and waits for the exit.
    pub async fn kill(&self) {
        self.process.stop(libc::SIGKILL).await;
    }

    /// SIGTERM, and waits for the exit.
    pub async fn terminate(&self) -> ExitStatus {
        self.process.stop(libc::SIGTERM).await
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || !self.log().contains("panicked at"),
            "the proxy panicked"
        );
    }
}
