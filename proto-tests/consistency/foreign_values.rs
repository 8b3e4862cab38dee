//! A key with no TTL is never a copy: a direct client stored it, or a proxy that lacks the map.

use crate::harness::{Stack, USER_MAPS, USERS};
use crate::pair::Pair;

// Fails without: copy-has-ttl
#[tokio::test]
async fn a_value_with_no_ttl_is_not_served_as_the_row() {
    let pair = Pair::start("wal").await;
    let planted =
        ["SET name:1 x", "SET name:404 x", "HSET user:3 name x email x", "RPUSH user:2 x"];
    pair.stack.redis.client().await.pipeline(&planted).await;
    assert_eq!(pair.a.call("MGET name:1 name:404").await.texts(), ["ada", "(nil)"]);
    pair.assert_reads("name:1", Some("ada")).await;
    pair.assert_reads("name:404", None).await;
    // B reads the copies that A has stored over them.
    for proxy in pair.both() {
        assert_eq!(proxy.call("HGETALL user:3").await.texts(), ["name", "cy", "visits", "0"]);
        assert_eq!(proxy.call("HGET user:2 name").await, "bob");
    }
}

#[tokio::test]
async fn neither_a_fill_nor_an_expire_turns_it_into_a_copy() {
    let pair = Pair::start("proxy-only").await;
    let mut redis = pair.stack.redis.client().await;
    let fill = pair.a.redis.hold_script("fill");
    let mut reader = pair.a.send("HGET user:3 email").await;
    fill.reached().await;
    redis.call("HSET user:3 email x").await;
    fill.release();
    reader.read().await.assert_nil();
    pair.b.call("HGET user:3 email").await.assert_nil();

    assert_eq!(pair.a.call("GET name:1").await, "ada");
    redis.call("SET name:1 x").await;
    assert_eq!(pair.a.call("EXPIRE name:1 100").await, 1);
    pair.assert_reads("name:1", Some("ada")).await;
}

#[tokio::test]
async fn a_queued_write_does_not_build_on_it() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&USER_MAPS.replace("write-through", "write-behind")).start().await;
    stack.redis.client().await.call("SET name:1 x").await;
    assert_eq!(proxy.call("APPEND name:1 !").await, 4);
    assert_eq!(proxy.call("GET name:1").await, "ada!");
}
