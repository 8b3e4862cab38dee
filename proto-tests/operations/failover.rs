//! The primary of Postgres or of Redis is replaced by a replica that lacks the last write.

use super::assert_caches_and_follows;
use crate::harness::{
    Client, Direction, Port, Process, Proxy, Redis, Relay, Scratch, Stack, USER_MAPS, USERS,
    eventually, redis_server,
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

/// A primary and its replica behind one address, as a managed service has them.
struct OneAddress {
    stack: Stack,
    address: Relay,
    successor: Redis,
    _replication: Relay,
}

impl OneAddress {
    async fn start() -> Self {
        let stack = Stack::start(USERS).await;
        let replication = Relay::to(stack.redis.address()).await;
        let successor = stack.redis.replica_through(&replication).await;
        let address = Relay::to(stack.redis.address()).await;
        Self { stack, address, successor, _replication: replication }
    }

    /// Returns once the proxy has settled into its regular checks of Redis.
    async fn proxy(&self, maps: &str) -> Proxy {
        let config = self.stack.proxy(maps).set("changes.max_staleness", "3s");
        let proxy = config.redis_via(&self.address).start().await;
        self.wait_for_checks(2).await;
        proxy
    }

    async fn wait_for_checks(&self, count: usize) {
        let asked = self.address.count(Direction::ToServer, "ACL\r\n$4\r\nLIST");
        eventually("the proxy to check on Redis", async || asked.get() >= count).await;
    }

    /// The old primary gets no more data, so a connection that stays on it shows.
    async fn swap_roles(&self) {
        assert_eq!(self.successor.client().await.call("REPLICAOF NO ONE").await, "OK");
        let mut old = self.stack.redis.client().await;
        assert_eq!(old.call("CONFIG SET masteruser nobody masterauth wrong").await, "OK");
        assert_eq!(old.call(&format!("REPLICAOF 127.0.0.1 {}", self.successor.port())).await, "OK");
    }

    fn move_address(&self) {
        self.address.retarget(self.successor.address());
    }
}

#[tokio::test]
async fn writes_resume_when_one_address_moves_off_a_living_replica() {
    let site = OneAddress::start().await;
    let proxy = site.proxy(USER_MAPS).await;
    let mut client = proxy.client().await;
    assert_eq!(client.call("SET plain 1").await, "OK");
    site.swap_roles().await;
    // The address lags behind, as DNS does.
    site.wait_for_checks(2).await;
    client.call("SET plain 2").await.assert_error("READONLY");
    site.move_address();

    eventually("a plain write", async || client.call("SET plain 3").await == "OK").await;
    assert_eq!(site.successor.client().await.call("GET plain").await, "3");
    proxy.wait_for_log("Redis has a new primary").await;
    eventually("the cache to move", async || {
        proxy.call("GET name:3").await;
        site.successor.client().await.call("GET name:3").await == "cy"
    })
    .await;
    proxy.wait_until_trusted().await;
    assert_caches_and_follows(&proxy, &site.stack.sql).await;

    // A resolver that still gives the old server must not put a connection back on it.
    site.address.retarget(site.stack.redis.address());
    proxy.call("EVAL return(1) 0").await.assert_error("leads to a replica");
}

#[tokio::test]
async fn a_proxy_that_only_reads_leaves_the_old_primary_too() {
    for loses_own_connections in [false, true] {
        let site = OneAddress::start().await;
        let proxy = site.proxy("").await;
        let (mut shared, mut dedicated) = (proxy.client().await, proxy.client().await);
        let script = "EVAL_RO return(redis.call('GET','k')) 0";
        shared.call("GET k").await.assert_nil();
        dedicated.call(script).await.assert_nil();
        let mut subscriber = proxy.client().await;
        subscriber.call("SUBSCRIBE news").await;
        site.move_address();
        if loses_own_connections {
            site.stack.redis.client().await.call("CLIENT KILL TYPE normal").await.integer();
        }
        site.swap_roles().await;
        site.successor.client().await.call("SET k new").await;

        eventually("a shared connection to move", async || shared.call("GET k").await == "new")
            .await;
        eventually("a dedicated one to move", async || dedicated.call(script).await == "new").await;
        subscriber.assert_closed().await;
    }
}
