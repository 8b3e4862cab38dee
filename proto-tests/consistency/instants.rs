//! Reads of several keys come from one instant, and load only the keys that have no copy.

use std::pin::pin;

use crate::harness::{
    Cluster, Direction, Postgres, Proxy, ProxyConfig, Relay, Stack, USER_MAPS, USERS, eventually,
};
use crate::pair::{ID, NAME, Pair, SOURCES, warm};

const MORE_USERS: &str =
    "INSERT INTO users (id, name) SELECT n, n FROM generate_series(10, 4000) n";

fn names(count: usize) -> Vec<String> {
    (10..10 + count).map(|id| format!("name:{id}")).collect()
}

async fn rows_read(proxy: &Proxy) -> u64 {
    proxy.counter(1, "loads").await + proxy.counter(1, "bypasses").await
}

/// Reads `count` keys of `MORE_USERS` with one MGET, and returns how many came from Postgres.
async fn mget(proxy: &Proxy, count: usize) -> u64 {
    let (before, keys) = (rows_read(proxy).await, names(count));
    let values = proxy.call(&format!("MGET {}", keys.join(" "))).await.texts();
    assert_eq!(values, keys.iter().map(|key| &key["name:".len()..]).collect::<Vec<_>>());
    rows_read(proxy).await - before
}

#[tokio::test]
async fn only_the_keys_with_no_copy_are_loaded() {
    let stack = Stack::start(&format!("{USERS}{MORE_USERS}")).await;
    for memory in ["64MiB", "0"] {
        let proxy = stack.proxy(USER_MAPS).set("local_cache.max_memory", memory).start().await;
        mget(&proxy, 100).await;
        proxy.call("TL.EVICT name:50").await;
        assert_eq!(mget(&proxy, 100).await, 1);

        proxy.call("TL.EVICT name:50").await;
        let before = rows_read(&proxy).await;
        let mut commands: Vec<_> = names(40).iter().map(|key| format!("GET {key}")).collect();
        commands.push("MGET name:10 name:50".into());
        assert_eq!(proxy.client().await.pipeline(&commands).await[40].texts(), ["10", "50"]);
        assert_eq!(rows_read(&proxy).await - before, 1);
    }
}

#[tokio::test]
async fn an_mget_too_large_for_one_script_is_cached() {
    let stack = Stack::start(&format!("{USERS}{MORE_USERS}")).await;
    let proxy = stack.proxy(USER_MAPS).set("local_cache.max_memory", "0").start().await;
    assert_eq!(mget(&proxy, 3001).await, 3001);
    assert_eq!(mget(&proxy, 3001).await, 0);
    assert_eq!(mget(&proxy, 3002).await, 1);
}

// Fails without: copies-confirmed
#[tokio::test]
async fn a_copy_joins_a_load_only_once_a_barrier_shows_that_it_has_lasted() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        warm(&pair.stack, &pair.b, "name:1", "ada").await;
        let select = pair.a.postgres.hold(Direction::ToServer, ID);
        let mut reader = pair.a.send(&format!("MGET name:1 {NAME}")).await;
        select.reached().await;

        // A has the old copy, and hears nothing of the write until it asks.
        let notice = pair.a.redis.hold(Direction::ToClient, "name:1\0");
        assert_eq!(pair.b.call(&format!("MSET name:1 new {NAME} new")).await, "OK");
        notice.reached().await;
        let barriers = pair.a.redis.count(Direction::ToServer, "PING\r\n$12\r\nthroughline:");
        select.release();
        let mut reply = pin!(reader.read());
        let reply = tokio::select! {
            reply = &mut reply => reply,
            () = eventually("a barrier", async || barriers.get() > 0) => {
                notice.release();
                reply.await
            }
        };
        assert_eq!(reply.texts(), ["new", "new"]);
    }
}

#[tokio::test]
async fn the_copy_of_a_row_that_has_expired_does_not_join_a_later_load() {
    let stack = Stack::start(&format!(
        "CREATE TABLE locks (id int PRIMARY KEY, holder text, until timestamptz);
         INSERT INTO locks VALUES ({ID}, 'nobody')"
    ))
    .await;
    let map = "[[map]]\nkey = 'lock:<id>'\ntable = 'locks'\nmode = 'write-through'\n\
               string = 'holder'\non_del = 'delete-row'\nexpires_at_column = 'until'";
    let config = stack.proxy(map);
    let pair = Pair::of(stack, config).await;
    assert_eq!(pair.b.call("SET lock:1 first PX 2000").await, "OK");
    let select = pair.a.postgres.hold(Direction::ToServer, ID);
    let mut reader = pair.a.send(&format!("MGET lock:1 lock:{ID}")).await;
    select.reached().await;
    pair.stack.sql.wait_for("SELECT until < now() FROM locks WHERE id = 1", "t").await;
    assert_eq!(pair.b.call(&format!("SET lock:{ID} second")).await, "OK");
    select.release();
    assert_eq!(reader.read().await.texts(), ["(nil)", "second"]);
}

// Fails without: copies-confirmed
#[tokio::test]
async fn copies_from_several_shards_join_a_load_only_if_they_have_lasted() {
    let (postgres, cluster) = tokio::join!(Postgres::start(), Cluster::start());
    let rows = format!("{USERS}{MORE_USERS}; INSERT INTO users (id, name) VALUES ({ID}, 'old')");
    postgres.sql().await.execute(&rows).await;
    let config = ProxyConfig::new(USER_MAPS)
        .set("redis.url", cluster.url())
        .set("postgres.url", postgres.url())
        .set("redis.timeout", "20s")
        .set("postgres.timeout", "20s")
        .set("changes.max_staleness", "10s")
        .set("local_cache.max_memory", "0");
    let (writer, relay) = (config.start().await, Relay::to(postgres.address()).await);
    let proxy = config.postgres_via(&relay).start().await;
    assert_eq!(mget(&proxy, 100).await, 100);
    assert_eq!(mget(&proxy, 100).await, 0);
    assert_eq!(mget(&proxy, 101).await, 1);

    let is_elsewhere = |key: &String| cluster.shard_of(key) != cluster.shard_of(NAME);
    let copied = names(100).into_iter().find(is_elsewhere).unwrap();
    let select = relay.hold(Direction::ToServer, ID);
    let mut reader = proxy.send(&format!("MGET {copied} {NAME}")).await;
    select.reached().await;
    assert_eq!(writer.call(&format!("MSET {copied} new {NAME} new")).await, "OK");
    select.release();
    assert_eq!(reader.read().await.texts(), ["new", "new"]);
}
