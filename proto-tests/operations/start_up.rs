//! How a deployment hands the proxy its settings, and what the proxy does before all is up.

use std::fs;
use std::path::Path;

use throughline::config::Config;
use tokio::net::UnixStream;

use super::assert_caches_and_follows;
use crate::harness::{
    Client, Postgres, Process, ProxyConfig, Redis, Scratch, Stack, USER_MAPS, USERS, eventually,
    throughline,
};

#[tokio::test]
async fn variables_and_secret_files_override_the_file() {
    let (stack, secrets) = (Stack::start(USERS).await, Scratch::new());
    let secret = secrets.write("postgres-url", stack.postgres.url() + "\n");
    let proxy = stack
        .proxy(USER_MAPS)
        .unset("redis.url")
        .set("postgres.url", stack.postgres.url_for("nobody", "nothing"))
        .env("THROUGHLINE_REDIS_URL", &stack.redis.url())
        .env("THROUGHLINE_POSTGRES_URL_FILE", secret.to_str().unwrap())
        .env("THROUGHLINE_LOG_FORMAT", "json")
        .start()
        .await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
    let log = proxy.log();
    let mut lines =
        log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert!(lines.any(|line| line["message"] == "listening"), "{log}");
}

#[tokio::test]
async fn a_bad_variable_is_named_and_exits_2() {
    let config = ProxyConfig::new("").env("THROUGHLINE_REDIS_URL", "http://:hunter2@cache");
    let finished = config.expect_exit_2().await;
    finished.assert_mentions("THROUGHLINE_REDIS_URL").assert_mentions("redis://");
    assert!(!finished.output().contains("hunter2"));
}

#[tokio::test]
async fn every_connection_can_be_a_unix_socket() {
    let sockets = Scratch::new();
    let (listen, redis_socket) = (sockets.path().join("proxy"), sockets.path().join("redis"));
    let redis = Redis::start_with(&["--unixsocket", redis_socket.to_str().unwrap()]).await;
    let postgres = Postgres::start_with(&["unix_socket_directories = '.'"]).await;
    let (directory, port) = (postgres.data_directory(), postgres.port());
    let stack = Stack::of(postgres, redis, USERS).await;
    let config = stack
        .proxy(USER_MAPS)
        .set("listen", format!("unix://{}", listen.display()))
        .set("redis.url", format!("unix://{}", redis_socket.display()))
        .set("postgres.url", format!("postgres://app@:{port}/shop?host={}", directory.display()));

    // The second start finds the socket that the first, killed, left behind.
    for (name, signal) in [("one", libc::SIGKILL), ("two", libc::SIGTERM)] {
        let proxy = config.clone().set("changes.max_staleness", "2s").spawn();
        proxy.wait_for_log("listening").await;
        let mut client = Client::over(UnixStream::connect(&listen).await.unwrap());
        eventually("trust", async || client.info("TL.INFO").await["trusted"] == "yes").await;
        stack.sql.execute(&format!("UPDATE users SET name = '{name}' WHERE id = 1")).await;
        assert_eq!(client.call("TL.WAIT").await, "OK");
        assert_eq!(client.call("GET name:1").await, name);
        proxy.process.stop(signal).await;
    }
    assert!(!listen.exists());
}

#[tokio::test]
async fn the_first_command_after_the_startup_probe_needs_no_retry() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).spawn();
    proxy.process.wait_for_port(proxy.http_address()).await;
    eventually("/readyz", async || proxy.http_get("/readyz").await.0 == 200).await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
}

#[tokio::test]
async fn with_postgres_down_it_starts_ready_and_serves_unmapped_keys() {
    let mut stack = Stack::start(USERS).await;
    stack.postgres.stop().await;
    let proxy = stack.proxy(USER_MAPS).start_untrusted().await;
    assert_eq!(proxy.call("SET plain 1").await, "OK");
    assert_eq!(proxy.http_get("/readyz").await.0, 200);
    assert!(proxy.call("GET name:1").await.is_error());

    stack.postgres.restart().await;
    proxy.wait_until_trusted().await;
    assert_caches_and_follows(&proxy, &stack.postgres.sql().await).await;
}

#[tokio::test]
async fn pooled_connections_close_when_idle() {
    let stack = Stack::start(USERS).await;
    let _follower = stack.proxy(USER_MAPS).start().await;
    let proxy = stack
        .proxy(USER_MAPS)
        .set("postgres.url", stack.postgres.url() + "?application_name=sidecar")
        .set("postgres.idle_timeout", "200ms")
        .start()
        .await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    let connections = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'sidecar'";
    stack.sql.wait_for(connections, "0").await;
    assert_eq!(proxy.call("GET name:2").await, "bob");
}

#[tokio::test]
async fn completions_know_the_subcommands() {
    let script = Process::run(throughline().args(["completions", "bash"])).await;
    assert!(script.contains("--purge-existing-keys"));
}

#[test]
fn the_sidecar_manifest_holds_a_valid_configuration() {
    let manifest =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/sidecar.yaml"))
            .unwrap();
    let after =
        |start: &str, end: &str| manifest.split_once(start).unwrap().1.split_once(end).unwrap().0;
    let volume = Scratch::new();
    for secret in ["postgres-url", "redis-url"] {
        volume.write(secret, after(&format!("{secret}: "), "\n"));
    }
    let text = after("throughline.toml: |", "---").replace("/etc/throughline/", "");
    let config = Config::parse(&volume.path().join("throughline.toml"), &text).unwrap();
    assert!(config.listen.to_string().starts_with("127.0.0.1:"));
}
