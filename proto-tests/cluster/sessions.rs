//! What needs a connection of the client's own.

use super::{UNUSED, patient, without_maps};
use crate::harness::{Cluster, eventually};

#[tokio::test]
async fn a_transaction_runs_on_one_slot() {
    let (cluster, proxy) = without_maps().await;
    let mut client = proxy.client().await;
    for tag in [0, 1, 2].map(|shard| cluster.key_on(shard, "t")) {
        let incr = |name| format!("INCR {{{tag}}}{name}");
        let replies = client.pipeline(&["MULTI", "PING", &incr("a"), &incr("b"), "EXEC"]).await;
        replies[4].assert_raw("*3\r\n+PONG\r\n:1\r\n:1\r\n");

        let watch = format!("WATCH {{{tag}}}a");
        let transaction = ["MULTI", &incr("b"), "EXEC"];
        client.call(&watch).await;
        proxy.call(&incr("a")).await;
        client.pipeline(&transaction).await[2].assert_nil();
        client.call(&watch).await;
        client.pipeline(&transaction).await[2].assert_raw("*1\r\n:2\r\n");
    }
    for (refused, cause) in
        [("SET b 1", "hash tag"), ("FLUSHALL", "transaction"), ("GET", "arguments")]
    {
        let replies = client.pipeline(&["MULTI", "SET a 1", refused, "EXEC", "GET a"]).await;
        replies[2].assert_error(cause);
        replies[3].assert_error("EXECABORT");
        replies[4].assert_nil();
    }
}

#[tokio::test]
async fn a_blocked_client_waits_on_its_keys_shard_and_leaves_with_its_connection() {
    let (cluster, proxy) = without_maps().await;
    let key = cluster.key_on(1, "jobs");
    let blocked = async |count: &str| {
        let mut node = cluster.client_for(&key).await;
        eventually("Redis to count the blocked", async || {
            node.info("INFO clients").await["blocked_clients"] == count
        })
        .await;
    };
    let quitter = proxy.send(&format!("BLPOP {key} 0")).await;
    blocked("1").await;
    drop(quitter);
    blocked("0").await;
    let mut worker = proxy.send(&format!("BLPOP {key} 0")).await;
    blocked("1").await;
    proxy.call(&format!("RPUSH {key} job")).await;
    assert_eq!(worker.read().await.texts(), [&key, "job"]);
}

#[tokio::test]
async fn subscribers_hear_from_every_node() {
    let (cluster, proxy) = without_maps().await;
    let [a, b] = [0, 1].map(|shard| cluster.key_on(shard, "room"));
    for version in [2, 3] {
        let mut client = proxy.client().await;
        client.call(&format!("HELLO {version}")).await;
        assert_eq!(client.call("SUBSCRIBE news").await.texts(), ["subscribe", "news", "1"]);
        assert_eq!(proxy.call("PUBLISH news proxied").await, 1);
        assert_eq!(client.read().await.texts(), ["message", "news", "proxied"]);
        for node in &cluster.primaries {
            node.client().await.call("PUBLISH news direct").await;
            assert_eq!(client.read().await.texts(), ["message", "news", "direct"]);
        }
        assert_eq!(client.call("GET k").await.is_error(), version == 2);
        assert_eq!(client.call("UNSUBSCRIBE").await.texts(), ["unsubscribe", "news", "0"]);

        assert_eq!(
            client.call(&format!("SSUBSCRIBE {a} {b}")).await.texts(),
            ["ssubscribe", &a, "1"]
        );
        assert_eq!(client.read().await.texts(), ["ssubscribe", &b, "2"]);
        assert_eq!(proxy.call(&format!("SPUBLISH {b} hello")).await, 1);
        assert_eq!(client.read().await.texts(), ["smessage", &b, "hello"]);
        assert_eq!(client.call("SUNSUBSCRIBE").await.texts(), ["sunsubscribe", &a, "1"]);
        assert_eq!(client.read().await.texts(), ["sunsubscribe", &b, "0"]);
        client.call("GET k").await.assert_nil();
    }
}

#[tokio::test]
async fn a_login_holds_on_every_shard() {
    let (cluster, proxy) = without_maps().await;
    let mut client = proxy.client().await;
    assert_eq!(client.call("ACL SETUSER reader on >secret ~* +@read +client").await, "OK");
    client.call("AUTH reader wrong").await.assert_error("WRONGPASS");
    assert_eq!(client.pipeline(&["CLIENT SETNAME own", "AUTH reader secret"]).await, ["OK", "OK"]);
    let keys = [0, 1, 2].map(|shard| cluster.key_on(shard, "k"));
    for key in &keys {
        client.call(&format!("GET {key}")).await.assert_nil();
        client.call(&format!("SET {key} 1")).await.assert_error("NOPERM");
    }
    assert_eq!(client.call("RESET").await, "RESET");
    for key in &keys {
        assert_eq!(client.call(&format!("SET {key} 1")).await, "OK");
    }
}

#[tokio::test]
async fn tracking_and_monitor_cover_every_shard() {
    let (cluster, proxy) = without_maps().await;
    let (mut tracker, mut monitor) = (proxy.client().await, proxy.client().await);
    assert_eq!(tracker.pipeline(&["HELLO 3", "CLIENT TRACKING ON"]).await[1], "OK");
    assert_eq!(monitor.call("MONITOR").await, "OK");
    for key in [0, 1, 2].map(|shard| cluster.key_on(shard, "k")) {
        tracker.call(&format!("GET {key}")).await.assert_nil();
        proxy.call(&format!("SET {key} 1")).await;
        assert_eq!(tracker.read().await.items[1].texts(), [&*key]);
        while !monitor.read().await.text().contains(&format!("\"SET\" \"{key}\"")) {}
    }
}

#[tokio::test]
async fn a_cluster_with_a_password_asks_clients_for_it() {
    let cluster = Cluster::start().await;
    for node in &cluster.primaries {
        assert_eq!(node.client().await.call("CONFIG SET requirepass secret").await, "OK");
    }
    let config = patient("", &cluster).set("postgres.url", UNUSED);
    let proxy =
        config.set("redis.url", cluster.url().replace("//", "//:secret@")).start_untrusted().await;
    let mut client = proxy.client().await;
    client.call("DBSIZE").await.assert_error("NOAUTH");
    assert!(!client.call("HELLO 3 AUTH default secret SETNAME own").await.is_error());
    assert_eq!(client.call("MSET a 1 b 2 c 3").await, "OK");
    assert_eq!(client.call("DBSIZE").await, 3);
}

#[tokio::test]
async fn keyspace_notifications_come_from_every_shard_once() {
    let (mut cluster, proxy) = without_maps().await;
    assert_eq!(proxy.call("CONFIG SET notify-keyspace-events E$").await, "OK");
    let (mut by_channel, mut by_pattern) = (proxy.client().await, proxy.client().await);
    by_channel.call("SUBSCRIBE __keyevent@0__:set").await;
    by_pattern.pipeline(&["HELLO 3", "PSUBSCRIBE *"]).await;
    for key in [0, 1, 2].map(|shard| cluster.key_on(shard, "k")) {
        proxy.call(&format!("SET {key} 1")).await;
        assert_eq!(by_channel.read().await.texts(), ["message", "__keyevent@0__:set", &key]);
        assert_eq!(by_pattern.read().await.texts()[3], key);
        proxy.call("PUBLISH news once").await;
        assert_eq!(by_pattern.read().await.texts()[3], "once");
    }

    by_channel.call("UNSUBSCRIBE").await;
    proxy.call(&format!("SET {} 1", cluster.key_on(0, "k"))).await;
    by_pattern.read().await;
    assert_eq!(by_channel.call("PING").await, "PONG");
    // It has no connection to a new primary, and only closing it says so.
    cluster.add_primary().await;
    by_pattern.assert_closed().await;
}
