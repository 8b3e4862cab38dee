//! Mapped keys on a Cluster that stands still.

use super::{Site, id, patient};
use crate::harness::{Direction, Relay, USER_MAPS, eventually, slot_of};

#[tokio::test]
async fn each_shard_holds_its_copies_and_a_trust_record() {
    let site = Site::start().await;
    let (a, b) = (site.config().start().await, site.config().start().await);
    for key in site.names() {
        site.warm(&a, &key, "old").await;
        let mut node = site.cluster.client_for(&key).await;
        assert_eq!(node.call(&format!("GET {key}")).await, "old");
        assert_eq!(node.call("KEYS throughline:*trust").await.items.len(), 1);

        assert_eq!(b.call(&format!("SET {key} proxied")).await, "OK");
        assert_eq!(a.call(&format!("GET {key}")).await, "proxied");
        site.warm(&a, &key, "proxied").await;
        site.sql.execute(&format!("UPDATE users SET name = 'sql' WHERE id = {}", id(&key))).await;
        assert_eq!(b.call("TL.WAIT").await, "OK");
        assert_eq!(a.call(&format!("GET {key}")).await, "sql");
        assert_eq!(a.call(&format!("HGET user:{} name", id(&key))).await, "sql");
    }
    assert_eq!(a.call("DBSIZE").await, 6);
    assert_eq!(a.call("KEYS *").await.items.len(), 6);
}

#[tokio::test]
async fn keys_on_different_shards_work_together() {
    let site = Site::start().await;
    let proxy = site.config().start().await;
    let ([a, b, c], mut client) = (site.names(), proxy.client().await);
    assert_eq!(client.call(&format!("MSET {a} x {b} y {c} z")).await, "OK");
    assert_eq!(client.call("MSET p 1 q 2").await, "OK");
    let all = format!("MGET {a} p {b} q {c} name:404");
    assert_eq!(client.call(&all).await.texts(), ["x", "1", "y", "2", "z", "(nil)"]);
    let transaction = ["MULTI", &format!("APPEND {a} !"), &format!("GET {b}"), "GET p", "EXEC"];
    assert_eq!(client.pipeline(&transaction).await[4].texts(), ["2", "y", "1"]);
    assert_eq!(
        site.sql.value(&format!("SELECT name FROM users WHERE id = {}", id(&a))).await,
        "x!"
    );
    assert_eq!(client.call(&format!("DEL {b} {c}")).await, 2);
}

#[tokio::test]
async fn a_read_of_two_shards_never_sees_half_of_a_write() {
    let site = Site::start().await;
    let reader = site.config().set("local_cache.max_memory", "0").start().await;
    let writer = site.config().start().await;
    let [a, b, _] = site.names();
    let both = format!("MGET {a} {b}");
    assert_eq!(reader.call(&both).await.texts(), ["old", "old"]);
    // Two copies from two instants, as a write between the shards' answers would leave them.
    assert_eq!(site.cluster.client_for(&b).await.call(&format!("SET {b} later XX")).await, "OK");
    assert_eq!(reader.call(&both).await.texts(), ["old", "old"]);

    assert_eq!(writer.call(&format!("MSET {a} new {b} new")).await, "OK");
    eventually("both to come from memory", async || {
        assert_eq!(writer.call(&both).await.texts(), ["new", "new"]);
        writer.counter(1, "local_hits").await >= 2
    })
    .await;
}

#[tokio::test]
async fn one_shard_that_loses_its_record_is_not_believed() {
    let site = Site::start().await;
    let proxy = site.config().start().await;
    let [key, ..] = site.names();
    site.warm(&proxy, &key, "old").await;
    let (epoch, mut node) = (proxy.info("epoch").await, site.cluster.client_for(&key).await);
    let record = node.call("KEYS throughline:*trust").await.texts().remove(0);
    node.pipeline(&[format!("SET {key} restored"), format!("HSET {record} step earlier")]).await;
    eventually("a new epoch", async || proxy.info("epoch").await != epoch).await;
    site.warm(&proxy, &key, "old").await;
}

#[tokio::test]
async fn a_rolling_deploy_keeps_every_shard_warm() {
    let site = Site::start().await;
    let (old, new) = (site.config().start().await, site.config().start().await);
    let epoch = new.info("epoch").await;
    assert!(old.terminate().await.success());
    new.wait_for_info("follower", "leader").await;
    assert_eq!(new.call("TL.WAIT").await, "OK");
    assert_eq!(new.info("epoch").await, epoch);
}

#[tokio::test]
async fn a_write_under_way_when_its_slot_moves_holds_back_trust() {
    let mut site = Site::start().await;
    let relay = Relay::to(site.postgres.address()).await;
    let reader = site.config().start().await;
    let writer = site.config().postgres_via(&relay).start().await;
    let [key, ..] = site.names();
    site.warm(&reader, &key, "old").await;
    let commit = relay.hold(Direction::ToServer, "half-done");
    let mut writing = writer.send(&format!("SET {key} half-done")).await;
    commit.reached().await;

    site.cluster.move_slot(slot_of(&key)).await;
    // Either may win the election that follows.
    let waits = async || (reader.log() + &writer.log()).contains("waits for running transactions");
    crate::harness::eventually("a follower that waits for the write", waits).await;
    assert_eq!(reader.call(&format!("GET {key}")).await, "old");
    site.cluster.client_for(&key).await.call(&format!("GET {key}")).await.assert_nil();
    commit.release();
    assert_eq!(writing.read().await, "OK");
    site.warm(&reader, &key, "half-done").await;
}

#[tokio::test]
async fn the_tools_cover_every_shard() {
    let site = Site::start().await;
    let [_, key, _] = site.names();
    let mut node = site.cluster.client_for(&key).await;
    node.call(&format!("SET {key} foreign")).await;
    site.config().expect_exit_2().await.assert_mentions(&key);
    let proxy = site.config().arg("--purge-existing-keys").start().await;
    site.warm(&proxy, &key, "old").await;
    for tool in ["check", "audit"] {
        let run = site.config().run(tool).await;
        assert_eq!(run.code, Some(0), "{}", run.output());
    }
    proxy.terminate().await;
    assert_eq!(site.config().run("uninstall").await.code, Some(0));
    for node in &site.cluster.primaries {
        assert_eq!(node.client().await.call("DBSIZE").await, 0);
    }

    let behind = USER_MAPS.replace("write-through", "write-behind");
    let config = patient(&behind, &site.cluster).set("postgres.url", site.postgres.url());
    config.expect_exit_2().await.assert_mentions("cannot use a Cluster");
}

#[tokio::test]
async fn an_aside_map_keeps_stale_values_out_of_every_shard() {
    let mut site = Site::start().await;
    let map = "[[map]]\nkey = 'name:<id>'\ntable = 'users'\nmode = 'aside'\nfill_timeout = '10min'";
    let proxy = patient(map, &site.cluster).set("postgres.url", site.postgres.url()).start().await;
    let ([a, b, c], mut client) = (site.names(), proxy.client().await);
    let all = format!("MGET {a} {b} {c}");
    assert_eq!(client.call(&all).await.texts(), ["(nil)"; 3]);
    assert_eq!(client.call(&format!("MSET {a} x {b} y")).await, "OK");
    let change = format!("UPDATE users SET name = 'new' WHERE id IN ({}, {})", id(&b), id(&c));
    site.sql.execute(&change).await;
    assert_eq!(client.call("TL.WAIT").await, "OK");
    assert_eq!(client.call(&format!("SET {c} stale")).await, "OK");
    assert_eq!(client.call(&all).await.texts(), ["x", "(nil)", "(nil)"]);

    site.cluster.move_slot(slot_of(&a)).await;
    assert!(!client.call(&format!("DEL {a}")).await.is_error());
    client.call(&format!("GET {a}")).await.assert_nil();
}
