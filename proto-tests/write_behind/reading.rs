//! Reads that meet both the queue and Postgres.

use super::{MAPS, PENDING, block_draining};
use crate::harness::{Direction, Proxy, Relay, Sql, Stack, USERS};

const TITLE: &str = "[[map]]\nkey = 'title:<id>'\ntable = 'books'\nmode = 'write-through'\n\
                     string = 'title'\non_del = 'evict'";

/// A proxy that reads through relays, and one that writes. `visits:1` has a pending write.
struct Scene {
    reader: Proxy,
    writer: Proxy,
    redis: Relay,
    postgres: Relay,
    _blocker: Sql,
    _stack: Stack,
}

impl Scene {
    async fn start() -> Self {
        let books = "CREATE TABLE books (id int PRIMARY KEY, title text);
                     INSERT INTO books VALUES (918273645, 'old')";
        let stack = Stack::start(&format!("{USERS}{books}")).await;
        let config = stack.proxy(&format!("{MAPS}{TITLE}")).set("changes.source", "proxy-only");
        let redis = Relay::to(stack.redis.address()).await;
        let postgres = Relay::to(stack.postgres.address()).await;
        let writer = config.start().await;
        let reader = config.redis_via(&redis).postgres_via(&postgres).start().await;
        let blocker = block_draining(&stack).await;
        assert_eq!(writer.call("INCR visits:1").await, 1);
        Self { reader, writer, redis, postgres, _blocker: blocker, _stack: stack }
    }
}

const MGET: &str = "MGET title:918273645 visits:1";

#[tokio::test]
async fn mget_does_not_join_an_old_row_to_a_later_queued_write() {
    let scene = Scene::start().await;
    let loaded = scene.postgres.hold(Direction::ToClient, "old");
    let mut client = scene.reader.send(MGET).await;
    loaded.reached().await;
    scene.writer.client().await.pipeline(&["SET title:918273645 new", "INCR visits:1"]).await;
    loaded.release();
    assert_ne!(client.read().await.texts(), ["old", "2"]);
}

// Fails without: behind-one-instant
#[tokio::test]
async fn mget_does_not_join_an_old_queued_write_to_a_later_row() {
    let scene = Scene::start().await;
    let loading = scene.postgres.hold(Direction::ToServer, "918273645");
    let mut client = scene.reader.send(MGET).await;
    loading.reached().await;
    scene.writer.client().await.pipeline(&["INCR visits:1", "SET title:918273645 new"]).await;
    loading.release();
    assert_eq!(client.read().await.texts(), ["new", "2"]);
}

// Fails without: behind-reload
#[tokio::test]
async fn a_multi_does_not_join_an_old_row_to_a_later_queued_write() {
    let scene = Scene::start().await;
    let loaded = scene.postgres.hold(Direction::ToClient, "old");
    let mut client = scene.reader.client().await;
    client.pipeline(&["MULTI", "GET title:918273645", "INCR visits:1"]).await;
    client.send("EXEC").await;
    loaded.reached().await;
    let writes = ["SET title:918273645 new", "DEL title:918273645", "INCR visits:1"];
    scene.writer.client().await.pipeline(&writes).await;
    loaded.release();
    assert_eq!(client.read().await.texts(), ["new", "3"]);
}

#[tokio::test]
async fn mget_of_more_keys_than_one_script_takes_shows_an_mset_whole() {
    let scene = Scene::start().await;
    let (mut writer, keys) = (scene.writer.client().await, 1001..=4001);
    let writes: Vec<_> = keys.clone().map(|id| format!("SET visits:{id} 1")).collect();
    writer.pipeline(&writes).await;
    let last_key = scene.redis.hold(Direction::ToServer, "visits:4001");
    let keys: String = keys.map(|id| format!(" visits:{id}")).collect();
    let mut client = scene.reader.send(&format!("MGET{keys}")).await;
    last_key.reached().await;
    assert_eq!(writer.call("MSET visits:1001 2 visits:4001 2").await, "OK");
    last_key.release();
    let values = client.read().await.texts();
    assert_eq!(values.first(), values.last());
}

#[tokio::test]
async fn mget_answers_while_the_queued_key_changes_at_every_look() {
    let scene = Scene::start().await;
    let mut loading = scene.postgres.hold(Direction::ToServer, "918273645");
    let mut client = scene.reader.send(MGET).await;
    for _ in 0..2 {
        loading.reached().await;
        scene.writer.call("INCR visits:1").await;
        let looking = scene.redis.hold_script("look");
        loading.release();
        tokio::select! {
            reply = client.read() => return assert_eq!(reply.texts(), ["old", "2"]),
            () = looking.reached() => {}
        }
        loading = scene.postgres.hold(Direction::ToServer, "918273645");
    }
    panic!("the row was the same before and after a look at the queue, and that was not enough");
}

// Fails without: behind-unshared-load
#[tokio::test]
async fn an_entry_that_cannot_be_read_fails_only_the_readers_of_its_key() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let from_another_map = format!("HSET {PENDING} visits:1 {}", "?".repeat(40));
    stack.redis.client().await.call(&from_another_map).await;
    let mut clients = Vec::new();
    for _ in 0..32 {
        let mut client = proxy.client().await;
        assert_eq!(client.call("PING").await, "PONG");
        clients.push(client);
    }
    // The reads all wait for the proxy, so that it takes them as one batch.
    proxy.freeze();
    for (nth, client) in clients.iter_mut().enumerate() {
        client.send(&format!("GET visits:{}", if nth % 2 == 0 { 1 } else { 100 + nth })).await;
    }
    proxy.thaw();
    for (nth, client) in clients.iter_mut().enumerate() {
        match nth % 2 {
            0 => client.read().await.assert_error("other columns"),
            _ => client.read().await.assert_nil(),
        }
    }
}
