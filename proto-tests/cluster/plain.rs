//! Unmapped keys, wherever they are, behave as on one server.

use std::collections::BTreeSet;

use super::without_maps;
use crate::harness::{Redis, eventually, slot_of};

#[tokio::test]
async fn a_random_pipeline_gets_the_replies_of_one_server() {
    let ((_cluster, proxy), single) = tokio::join!(without_maps(), Redis::start());
    let mut rng = fastrand::Rng::with_seed(7);
    let mut commands = Vec::new();
    for n in 0..250 {
        let [a, b, c] = [(); 3].map(|()| format!("k{}", rng.u8(..12)));
        commands.push(match rng.u8(..12) {
            0 => format!("SET {a} {n}"),
            1 => format!("INCR {a}"),
            2 => format!("MSET {a} {n} {b} 1{n} {c} 2{n}"),
            3 => format!("MGET {a} {b} {c} {a}"),
            4 => format!("DEL {a} {b}"),
            5 => format!("EXISTS {a} {b} {a}"),
            6 => format!("TOUCH {a} {b} {c}"),
            7 => format!("UNLINK {a} {c}"),
            8 => format!("RPUSH {a} {n}"),
            9 => ["DBSIZE", "PING", "MSET a", "MGET", "NOSUCH k", "SELECT 0"][n % 6].into(),
            _ => format!("GET {a}"),
        });
    }
    // A named client has a connection of its own, and the others share one.
    for opening in ["PING", "CLIENT SETNAME own", "HELLO 3"] {
        let (mut proxied, mut direct) = (proxy.client().await, single.client().await);
        for client in [&mut proxied, &mut direct] {
            assert_eq!(client.pipeline(&[opening, "FLUSHALL"]).await[1], "OK");
        }
        let (got, expected) = (proxied.pipeline(&commands).await, direct.pipeline(&commands).await);
        for ((command, got), expected) in commands.iter().zip(got).zip(expected) {
            assert_eq!(got, expected, "{command} after {opening}");
        }
    }
}

#[tokio::test]
async fn clients_see_a_standalone_server() {
    let (_cluster, proxy) = without_maps().await;
    let mut client = proxy.client().await;
    for version in ["2", "3"] {
        let hello = client.call(&format!("HELLO {version}")).await;
        assert!(hello.items.iter().any(|item| *item == "standalone"), "{hello:?}");
        let info = client.info("INFO").await;
        assert_eq!(info["cluster_enabled"], "0");
        assert!(info.values().any(|value| value == "standalone"));
    }
    client.call("CLUSTER NODES").await.assert_error("cluster support disabled");
    client.call("SELECT 1").await.assert_error("out of range");
}

#[tokio::test]
async fn commands_about_every_key_reach_every_shard() {
    let (cluster, proxy) = without_maps().await;
    let mut client = proxy.client().await;
    client.call("RANDOMKEY").await.assert_nil();
    let only = cluster.key_on(1, "key:");
    client.call(&format!("SET {only} 1")).await;
    assert_eq!(client.call("RANDOMKEY").await, &*only);

    let keys: BTreeSet<_> = (1..200).map(|n| format!("key:{n}")).collect();
    client.pipeline(&keys.iter().map(|key| format!("SET {key} 1")).collect::<Vec<_>>()).await;
    assert_eq!(client.call("DBSIZE").await, 199);
    assert_eq!(BTreeSet::from_iter(client.call("KEYS key:*").await.texts()), keys);
    let (mut cursor, mut scanned) = ("0".to_owned(), BTreeSet::new());
    loop {
        let page = client.call(&format!("SCAN {cursor} MATCH key:* COUNT 7")).await;
        scanned.extend(page.items[1].texts());
        cursor = page.items[0].text();
        if cursor == "0" {
            break;
        }
    }
    assert_eq!(scanned, keys);

    assert_eq!(client.call("FLUSHALL").await, "OK");
    for node in &cluster.primaries {
        assert_eq!(node.client().await.call("DBSIZE").await, 0);
    }
}

#[tokio::test]
async fn scripts_and_functions_run_on_any_shard() {
    let (cluster, proxy) = without_maps().await;
    let mut client = proxy.client().await;
    let loaded = client.call_args(&["SCRIPT", "LOAD", "return KEYS[1]"]).await.text();
    let run_once = "return KEYS[1] .. '!'";
    assert_eq!(client.call_args(&["EVAL", run_once, "1", "k"]).await, "k!");
    let evaluated = sha1_smol::Sha1::from(run_once).digest();
    let library = "#!lua name=lib\nredis.register_function('first', function(k) return k[1] end)";
    assert_eq!(client.call_args(&["FUNCTION", "LOAD", library]).await, "lib");
    for key in [0, 1, 2].map(|shard| cluster.key_on(shard, "k")) {
        let direct =
            cluster.client_for(&key).await.call(&format!("EVALSHA {loaded} 1 {key}")).await;
        assert_eq!(direct, &*key);
        assert_eq!(client.call(&format!("EVALSHA {evaluated} 1 {key}")).await, &*format!("{key}!"));
        assert_eq!(client.call(&format!("FCALL first 1 {key}")).await, &*key);
    }
    assert_eq!(client.call("SCRIPT FLUSH").await, "OK");
    client.call(&format!("EVALSHA {evaluated} 1 k")).await.assert_error("NOSCRIPT");
}

#[tokio::test]
async fn a_write_does_not_pass_an_earlier_one_on_another_shard() {
    let (cluster, proxy) = without_maps().await;
    let (first, second) = (cluster.key_on(0, "k"), cluster.key_on(1, "k"));
    let mut paused = cluster.client_for(&first).await;
    paused.call("CLIENT PAUSE 60000 WRITE").await;
    let mut client = proxy.client().await;
    client.send_all(&[format!("SET {first} 1"), format!("SET {second} 1")]).await;
    eventually("the first write to arrive", async || {
        paused.info("INFO clients").await["blocked_clients"] == "1"
    })
    .await;
    // Another client is not held up, and shares the connection that the second write will take.
    proxy.call(&format!("GET {second}")).await.assert_nil();
    paused.call("CLIENT UNPAUSE").await;
    assert_eq!(client.read_many(2).await, ["OK", "OK"]);
}

#[tokio::test]
async fn a_script_whose_error_reads_like_a_redirect_runs_once() {
    let (cluster, proxy) = without_maps().await;
    let (mut client, key) = (proxy.client().await, cluster.key_on(0, "k"));
    let script = "redis.call('INCR', KEYS[1]) return redis.error_reply(ARGV[1])";
    let sha = client.call_args(&["SCRIPT", "LOAD", script]).await.text();
    let place = format!("{} {}", slot_of(&key), cluster.primaries[0].redis.address());
    let later = "TRYAGAIN Multiple keys request during rehashing of slot".to_owned();
    for error in [format!("MOVED {place}"), format!("ASK {place}"), later] {
        for (command, body) in [("EVAL", script), ("EVALSHA", &sha)] {
            client.call_args(&[command, body, "1", &key, &error]).await.assert_error(&error);
            assert_eq!(client.call(&format!("GETDEL {key}")).await, "1", "{command} {error}");
        }
    }
}
