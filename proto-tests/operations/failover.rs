//! The primary of Postgres or of Redis is replaced by a replica that lacks the last write.

use super::assert_caches_and_follows;
use crate::harness::{
    Client, Port, Process, Proxy, Redis, Relay, Scratch, Stack, USER_MAPS, USERS, eventually,
    redis_server,
};

#[tokio::test]
async fn a_multi_host_url_follows_the_promoted_postgres() {
    let mut stack = Stack::start(USERS).await;
    let mut standby = stack.postgres.standby().await;
    // The standby comes first, so that it must be passed over.
    let url = format!("postgres://app@{},{}/shop", standby.address(), stack.postgres.address());
    let proxy = stack.proxy(USER_MAPS).set("postgres.url", url).start().await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
    standby.sql().await.wait_for("SELECT name FROM users WHERE id = 2", "followed").await;

    standby.stop().await;
    assert_eq!(proxy.call("SET name:1 lost").await, "OK");
    assert_eq!(proxy.call("GET name:1").await, "lost");
    stack.postgres.crash().await;
    standby.restart().await;
    standby.promote().await;

    eventually("the promoted server's row", async || proxy.call("GET name:1").await == "ada").await;
    proxy.wait_until_trusted().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    assert_caches_and_follows(&proxy, &standby.sql().await).await;
}

struct Sentinel {
    port: Port,
    /// Stands for a Sentinel that is down.
    dead_port: Port,
    _process: Process,
    _scratch: Scratch,
}

impl Sentinel {
    /// Watches `master` as `main`, and returns once it could promote a replica.
    async fn watching(master: &Redis) -> Self {
        let (port, scratch) = (Port::reserve(), Scratch::new());
        let settings = format!(
            "bind 127.0.0.1\nport {}\nsentinel monitor main 127.0.0.1 {} 1\n\
             sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n",
            port.number,
            master.port()
        );
        let process = Process::spawn(
            redis_server().arg(scratch.write("sentinel.conf", settings)).arg("--sentinel"),
        );
        process.wait_for_port(port.address()).await;
        let mut client = Client::connect(port.address()).await;
        eventually("Sentinel to know the replica", async || {
            let replicas = client.call("SENTINEL REPLICAS main").await.items;
            replicas.iter().any(|replica| replica.pairs()["master-link-status"] == "ok")
        })
        .await;
        Self { port, dead_port: Port::reserve(), _process: process, _scratch: scratch }
    }

    async fn proxy(&self, stack: &Stack) -> Proxy {
        let url =
            format!("redis+sentinel://{},{}/main", self.dead_port.address(), self.port.address());
        stack
            .proxy(USER_MAPS)
            .set("redis.url", url)
            .set("changes.max_staleness", "3s")
            .start()
            .await
    }
}

#[tokio::test]
async fn sentinel_promotes_a_replica_whose_old_copy_is_never_served() {
    let mut stack = Stack::start(USERS).await;
    let link = Relay::to(stack.redis.address()).await;
    let replica = stack.redis.replica_through(&link).await;
    let sentinel = Sentinel::watching(&stack.redis).await;
    let proxy = sentinel.proxy(&stack).await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    let mut on_replica = replica.client().await;
    eventually("the copy to replicate", async || on_replica.call("GET name:1").await == "ada")
        .await;

    let _unreplicated = link.pause();
    assert_eq!(proxy.call("SET name:1 newer").await, "OK");
    assert_eq!(on_replica.call("GET name:1").await, "ada");
    stack.redis.stop();

    eventually("the new master to be trusted", async || {
        assert_eq!(proxy.call("GET name:1").await, "newer");
        proxy.call("SET plain 1").await == "OK" && proxy.info("trusted").await == "yes"
    })
    .await;
    assert_eq!(replica.client().await.call("GET plain").await, "1");
    assert_eq!(proxy.call("GET name:1").await, "newer");
    assert_caches_and_follows(&proxy, &stack.sql).await;
}

#[tokio::test]
async fn a_planned_sentinel_failover_moves_open_connections_off_the_living_master() {
    let stack = Stack::start(USERS).await;
    let link = Relay::to(stack.redis.address()).await;
    let replica = stack.redis.replica_through(&link).await;
    let sentinel = Sentinel::watching(&stack.redis).await;
    let proxy = sentinel.proxy(&stack).await;
    assert_eq!(proxy.call("SET plain 1").await, "OK");

    let mut to_sentinel = Client::connect(sentinel.port.address()).await;
    assert_eq!(to_sentinel.call("SENTINEL FAILOVER main").await, "OK");
    eventually("the proxy to move", async || {
        let reply = proxy.client().await.try_call_args(&["INFO", "server"]).await;
        let port = format!("tcp_port:{}", replica.port());
        reply.is_some_and(|reply| !reply.is_error() && reply.text().contains(&port))
    })
    .await;
    let mut on_replica = replica.client().await;
    eventually("the cache to move", async || {
        assert_eq!(proxy.call("GET name:3").await, "cy");
        on_replica.call("GET name:3").await == "cy"
    })
    .await;
    assert_caches_and_follows(&proxy, &stack.sql).await;
}
