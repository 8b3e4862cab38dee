//! Slots that move, and primaries that fail.

use std::cell::Cell;

use super::{Site, UNUSED, id, patient, without_maps};
use crate::harness::{Cluster, Direction, Relay, eventually, slot_of};

#[tokio::test]
async fn plain_keys_are_followed_through_a_migration() {
    let (mut cluster, proxy) = without_maps().await;
    let (mut client, slot) = (proxy.client().await, slot_of("t"));
    assert_eq!(client.call("MSET {t}gone 1 {t}stays 2").await, "OK");
    let mut blocked = proxy.send("BLPOP {t}jobs 0").await;
    let mut source = cluster.client_for("t").await;
    eventually("BLPOP", async || source.info("INFO clients").await["blocked_clients"] == "1").await;
    cluster.begin_move(slot).await;
    cluster.move_key("{t}gone").await;

    let replies =
        client.pipeline(&["GET {t}gone", "GET {t}stays", "INCR {t}new", "INCR {t}new"]).await;
    assert_eq!(replies.iter().map(|reply| reply.text()).collect::<Vec<_>>(), ["1", "2", "1", "2"]);
    client.pipeline(&["MULTI", "INCR {t}gone", "EXEC"]).await[2].assert_raw("*1\r\n:2\r\n");
    let library = "#!lua name=lib\nredis.register_function('get', \
                   function(keys) return redis.call('GET', keys[1]) end)";
    client.call_args(&["FUNCTION", "LOAD", library]).await;
    let script = "return(redis.call('GET',KEYS[1]))";
    let sha = client.call(&format!("SCRIPT LOAD {script}")).await.text();
    for call in [&format!("EVAL {script}"), &format!("EVALSHA {sha}"), "FCALL get"] {
        assert_eq!(client.call(&format!("{call} 1 {{t}}gone")).await, "2");
    }
    let mut straddling = proxy.send("MGET {t}gone {t}stays").await;
    eventually("Redis to refuse the MGET", async || {
        source.info("INFO commandstats").await.contains_key("cmdstat_mget")
    })
    .await;
    assert_eq!(client.call("WATCH {t}stays").await, "OK");

    cluster.end_move(slot).await;
    assert_eq!(straddling.read().await.texts(), ["2", "2"]);
    client.pipeline(&["MULTI", "INCR {t}stays", "EXEC"]).await[2].assert_nil();
    assert_eq!(client.call("RPUSH {t}jobs job").await, 1);
    assert_eq!(blocked.read().await.texts(), ["{t}jobs", "job"]);
}

#[tokio::test]
async fn writes_stay_linearizable_while_a_slot_moves() {
    let mut site = Site::start().await;
    let (reader, writer) = (site.config().start().await, site.config().start().await);
    let [key, ..] = site.names();
    let write_and_read = async |value: &str| {
        assert_eq!(writer.call(&format!("SET {key} {value}")).await, "OK");
        assert_eq!(reader.call(&format!("GET {key}")).await, value);
    };
    site.warm(&reader, &key, "old").await;
    site.cluster.begin_move(slot_of(&key)).await;
    site.cluster.move_key(&key).await;
    write_and_read("during").await;
    site.cluster.end_move(slot_of(&key)).await;
    write_and_read("after").await;
    site.warm(&reader, &key, "after").await;

    // The reader may not have noticed yet.
    site.cluster.move_slot(slot_of(&key)).await;
    write_and_read("again").await;
    site.warm(&reader, &key, "again").await;
    assert_eq!(site.cluster.client_for(&key).await.call(&format!("GET {key}")).await, "again");
}

#[tokio::test]
async fn the_slot_of_a_trust_record_may_move_too() {
    let mut site = Site::start().await;
    let proxy = site.config().start().await;
    for key in site.names() {
        let mut node = site.cluster.client_for(&key).await;
        let slot = slot_of(&node.call("KEYS throughline:*trust").await.texts()[0]);
        site.cluster.begin_move(slot).await;
        assert_eq!(proxy.call(&format!("SET {key} during")).await, "OK");
        site.cluster.end_move(slot).await;
        assert_eq!(proxy.call(&format!("APPEND {key} !")).await, 7);
        site.warm(&proxy, &key, "during!").await;
    }
    for node in &site.cluster.primaries {
        assert_eq!(node.client().await.call("KEYS throughline:*trust").await.items.len(), 1);
    }
}

#[tokio::test]
async fn no_command_fails_while_a_node_joins_and_is_drained_again() {
    let mut site = Site::start().await;
    let proxy = site.config().start().await;
    site.cluster.add_primary().await;
    let ([.., key], done) = (site.names(), Cell::new(false));
    let traffic = async {
        let mut client = proxy.client().await;
        for n in (1i64..).take_while(|_| !done.get()) {
            let commands =
                [format!("SET {key} {n}"), format!("GET {key}"), format!("INCR {{{key}}}")];
            let replies = client.pipeline(&commands).await;
            assert_eq!(replies[..2], ["OK", &n.to_string()]);
            assert_eq!(replies[2], n);
        }
    };
    let moves = async {
        for _ in 0..2 {
            site.cluster.move_slot(slot_of(&key)).await;
            let mut owner = site.cluster.client_for(&key).await;
            eventually("a copy stored by the new owner", async || {
                owner.call(&format!("DEL {key}")).await;
                proxy.wait_until_trusted().await;
                proxy.call(&format!("GET {key}")).await;
                owner.call(&format!("EXISTS {key}")).await == 1
            })
            .await;
        }
        done.set(true);
    };
    tokio::join!(traffic, moves);
}

#[tokio::test]
async fn a_promoted_replicas_old_copies_are_not_served() {
    let mut site = Site::of(Cluster::with_replicas()).await;
    let proxy = site.config().start().await;
    let [key, ..] = site.names();
    // A write guards the row's key in every map.
    let is_spared = |id: &u32| {
        ["name", "user"].iter().all(|map| site.cluster.shard_of(&format!("{map}:{id}")) != 0)
    };
    let elsewhere = format!("name:{}", (10..100).find(is_spared).unwrap());
    let plain = site.cluster.key_on(0, "plain");
    let mut client = proxy.client().await;
    client.call(&format!("SET {plain} kept")).await;
    assert_eq!(client.call("WAIT 1 0").await, 1);
    site.warm(&proxy, &key, "old").await;
    site.cluster.cut_replication(0).await;
    assert_eq!(proxy.call(&format!("SET {key} new")).await, "OK");

    site.cluster.primaries[0].redis.stop();
    proxy.wait_for_info("trusted", "no").await;
    assert_eq!(proxy.call(&format!("GET {key}")).await, "new");
    proxy.call(&format!("SET {key} refused")).await.assert_error("nothing was written");
    proxy.call(&format!("GET {plain}")).await.assert_error("ERR");
    assert_eq!(proxy.call(&format!("SET {elsewhere} taken")).await, "OK");

    site.cluster.promote(0).await;
    site.warm(&proxy, &key, "new").await;
    site.warm(&proxy, &elsewhere, "taken").await;
    assert_eq!(proxy.call(&format!("GET {plain}")).await, "kept");
    site.sql.execute(&format!("UPDATE users SET name = 'sql' WHERE id = {}", id(&key))).await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call(&format!("GET {key}")).await, "sql");
}

#[tokio::test]
async fn a_frozen_primary_holds_up_only_its_own_keys_until_it_is_replaced() {
    let mut cluster = Cluster::with_replicas().await;
    let config = patient("", &cluster).set("postgres.url", UNUSED).set("redis.timeout", "3s");
    let proxy = config.set("redis.command_timeout", "10min").start().await;
    let [frozen, spared] = [1, 0].map(|shard| cluster.key_on(shard, "k"));
    assert_eq!(proxy.call(&format!("MSET {frozen} 1 {spared} 1")).await, "OK");
    cluster.replicate(1).await;
    cluster.primaries[1].redis.freeze();
    let mut waiting = proxy.send(&format!("INCR {frozen}")).await;
    assert_eq!(proxy.call(&format!("INCR {spared}")).await, 2);

    cluster.promote(1).await;
    waiting.read().await.assert_error("outcome unknown");
    assert_eq!(waiting.call(&format!("INCR {frozen}")).await, 2);
}

// Fails without: failed-probe
#[tokio::test]
async fn a_redirect_whose_probe_fails_never_reaches_the_client() {
    const PROBE: &str = "EVAL\r\n$0\r\n";
    let cluster = Cluster::start().await;
    let source = &cluster.primaries[cluster.shard_of("k")].redis;
    let (relay, mut node) = (Relay::to(source.address()).await, source.client().await);
    let announce = format!("CONFIG SET cluster-announce-port {}", relay.address().port());
    assert_eq!(node.call(&announce).await, "OK");
    let proxy = patient("", &cluster).set("postgres.url", UNUSED).start().await;
    // The key is missing, so from now on its node answers with ASK.
    cluster.begin_move(slot_of("k")).await;
    assert_eq!(proxy.call("EVAL return(1) 1 k").await, 1);

    let probe = relay.hold(Direction::ToServer, PROBE);
    let mut client = proxy.send("EVAL return(1) 1 k").await;
    probe.reached().await;
    probe.cut();
    client.read().await.assert_error("outcome unknown");

    let probe = relay.hold(Direction::ToServer, PROBE);
    let mut client = proxy.send("EVAL return(1) 1 k").await;
    probe.reached().await;
    assert_eq!(node.call(&format!("CLUSTER DELSLOTS {}", slot_of("k"))).await, "OK");
    probe.release();
    client.read().await.assert_error("the Cluster is down");
}

#[tokio::test]
async fn a_scan_misses_no_key_that_moves_to_a_node_it_has_passed() {
    let (mut cluster, proxy) = without_maps().await;
    // The last shard is scanned first, and a slot moves to the next shard.
    let (key, mut client) = (cluster.key_on(1, "k"), proxy.client().await);
    client.call(&format!("SET {key} 1")).await;
    let mut cursor = client.call("SCAN 0").await.items[0].text();
    cluster.move_slot(slot_of(&key)).await;
    let mut found = Vec::new();
    while cursor != "0" {
        let page = client.call(&format!("SCAN {cursor}")).await;
        found.extend(page.items[1].texts());
        cursor = page.items[0].text();
    }
    assert!(found.contains(&key));

    cluster.begin_move(slot_of(&key)).await;
    for _ in 0..2 {
        cursor = client.call(&format!("SCAN {cursor}")).await.items[0].text();
    }
    client.call(&format!("SCAN {cursor}")).await.assert_error("slots are moving");
}

#[tokio::test]
async fn a_tracking_client_forgets_a_missing_key_whose_slot_moves() {
    let (mut cluster, proxy) = without_maps().await;
    let mut tracker = proxy.client().await;
    tracker.pipeline(&["HELLO 3", "CLIENT TRACKING ON", "GET k"]).await[2].assert_nil();
    cluster.move_slot(slot_of("k")).await;
    assert_eq!(proxy.call("SET k 1").await, "OK");
    tracker.read().await.assert_raw(">2\r\n$10\r\ninvalidate\r\n_\r\n");
}

#[tokio::test]
async fn a_write_that_only_some_shards_take_does_not_claim_to_have_changed_nothing() {
    let (cluster, proxy) = without_maps().await;
    let [taken, refused] = [0, 1].map(|shard| cluster.key_on(shard, "k"));
    assert_eq!(cluster.client_for(&refused).await.call("CONFIG SET maxmemory 1").await, "OK");
    proxy.call(&format!("MSET {taken} 1 {refused} 1")).await.assert_error("outcome unknown");
    assert_eq!(proxy.call(&format!("GET {taken}")).await, "1");
}
