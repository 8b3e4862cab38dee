//! Misses and changes that Redis or the follower may not have seen.

use super::*;
use crate::harness::eventually;

// Fails without: aside-doubt
#[tokio::test]
async fn a_flush_between_a_miss_and_its_set_lets_no_old_value_in() {
    let pair = start(LONG).await;
    miss(&pair.a, "page:1").await;
    rename(&pair, 1, "new").await;
    let epoch = pair.a.info("epoch").await;
    pair.stack.redis.client().await.call("FLUSHALL").await;
    eventually("a new epoch", async || pair.a.info("epoch").await != epoch).await;
    pair.wait_until_trusted().await;
    miss(&pair.b, "page:1").await;
    set(&pair.a, "page:1", "old").await;
    assert_copy(&pair.stack, "page:1", None).await;
}

#[tokio::test]
async fn caching_resumes_after_redis_evicts_the_ledger() {
    let pair = start("1s").await;
    assert_eq!(pair.stack.redis.client().await.call("DEL throughline:ledger").await.integer(), 1);
    eventually("a value to be stored", async || {
        fill(&pair.a, "page:1", "ada").await;
        life_ms(&pair.stack, "page:1").await > LONG_MS
    })
    .await;
}

#[tokio::test]
async fn a_miss_survives_a_restart_of_the_only_proxy() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(&maps(LONG));
    let proxy = config.start().await;
    miss(&proxy, "page:1").await;
    proxy.terminate().await;
    stack.sql.execute("UPDATE users SET name = 'new' WHERE id = 1").await;
    let proxy = config.start().await;
    set(&proxy, "page:1", "old").await;
    assert_copy(&stack, "page:1", None).await;
    set(&proxy, "page:2", "unknown").await;
    assert!((1..=LONG_MS).contains(&life_ms(&stack, "page:2").await));
}

#[tokio::test]
async fn without_redis_a_read_is_nil_and_its_late_set_is_still_dropped() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "old").await;
    pair.assert_reads("page:1", Some("old")).await;
    pair.a.redis.refuse(true);
    pair.a.redis.cut();
    pair.a.wait_for_info("trusted", "no").await;
    miss(&pair.a, "page:1").await;
    pair.a.call("SET page:2 lost").await.assert_error("Redis");
    pair.a.call("DEL page:1").await.assert_error("Redis");
    pair.a.redis.refuse(false);
    pair.wait_until_trusted().await;
    rename(&pair, 1, "new").await;
    set(&pair.a, "page:1", "old").await;
    assert_copy(&pair.stack, "page:1", None).await;
    assert_copy(&pair.stack, "page:2", None).await;
}

#[tokio::test]
async fn an_untrusted_cache_answers_nil_and_a_set_only_evicts() {
    let pair = start_with(LONG, |config| config.set("changes.max_staleness", "2s")).await;
    eventually("a copy", async || {
        set(&pair.a, "page:1", "first").await;
        pair.a.call("GET page:1").await.optional().is_some()
    })
    .await;
    let _stalled = [pair.a.postgres.pause(), pair.b.postgres.pause()];
    pair.a.wait_for_info("trusted", "no").await;
    miss(&pair.a, "page:1").await;
    set(&pair.a, "page:1", "second").await;
    assert_copy(&pair.stack, "page:1", None).await;
}

#[tokio::test]
async fn of_several_conditional_stores_on_an_untrusted_cache_none_succeeds() {
    let pair = start_with(LONG, |config| config.set("changes.max_staleness", "2s")).await;
    eventually("a hash", async || {
        pair.a.call("HSET page:2 a 1").await;
        pair.a.call("HLEN page:2").await == 1
    })
    .await;
    let _stalled = [pair.a.postgres.pause(), pair.b.postgres.pause()];
    pair.a.wait_for_info("trusted", "no").await;
    for _ in 0..3 {
        pair.a.call("SET page:1 me NX").await.assert_nil();
        assert_eq!(pair.a.call("HSETNX page:3 a 1").await, 0);
        assert_eq!(pair.a.call("ZADD page:4 NX 1 me").await, 0);
        pair.a.call("SET page:5 me NX GET").await.assert_error("not stored");
    }
    assert_eq!(pair.a.call("HLEN page:2").await, 0);
}

#[tokio::test]
async fn when_redis_is_out_of_memory_only_stores_fail() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    client.pipeline(&["SET page:1 first", "RPUSH page:2 a b"]).await;
    pair.assert_reads("page:1", Some("first")).await;
    assert_eq!(pair.stack.redis.client().await.call("CONFIG SET maxmemory 1").await, "OK");
    let commands = ["SET page:1 second", "LPOP page:2", "LLEN page:2", "DEL page:1"];
    let replies = client.pipeline(&commands).await;
    replies[0].assert_error("OOM");
    assert_eq!((replies[1].text(), replies[2].integer(), replies[3].integer()), ("a".into(), 1, 1));
    pair.assert_reads("page:1", None).await;
}

// Fails without: aside-renewal-doubt
#[tokio::test]
async fn no_life_is_lengthened_while_the_ledger_is_in_doubt() {
    let pair = start(LONG).await;
    assert_eq!(pair.a.call("SET page:1 old EX 100").await, "OK");
    assert_eq!(pair.stack.redis.client().await.call("DEL throughline:ledger").await, 1);
    for renewal in ["EXPIRE page:1 3000", "GETEX page:1 EX 3000", "PERSIST page:1"] {
        assert!(!pair.a.call(renewal).await.is_error());
        assert!((1..=100_000).contains(&life_ms(&pair.stack, "page:1").await), "{renewal}");
    }
}

// Fails without: aside-elder
#[tokio::test]
async fn a_new_follower_on_an_empty_redis_does_not_forget_an_older_proxys_clients() {
    let mut stack = Stack::start(USERS).await;
    let config = stack.proxy(&maps(LONG));
    let older = config.start().await;
    miss(&older, "page:1").await;
    older.freeze();
    stack.sql.execute("UPDATE users SET name = 'new' WHERE id = 1").await;
    stack.redis.restart().await;
    let follower = config.start().await;
    older.thaw();
    eventually("the new epoch", async || older.info("epoch").await == follower.info("epoch").await)
        .await;
    older.wait_until_trusted().await;
    set(&older, "page:1", "old").await;
    assert_copy(&stack, "page:1", None).await;
}

#[tokio::test]
async fn a_map_that_stops_fitting_its_table_misses_and_keeps_to_its_keys() {
    let stack = Stack::start(USERS).await;
    let map =
        "[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\nignore_columns = ['visits']";
    let proxy = stack.proxy(map).start().await;
    set(&proxy, "page:1", "old").await;
    set(&proxy, "page:about", "plain").await;
    stack.sql.execute("ALTER TABLE users RENAME visits TO views").await;
    proxy.wait_for_log("visits").await;
    miss(&proxy, "page:1").await;
    set(&proxy, "page:1", "new").await;
    assert_eq!(proxy.call("HSET page:2 a 1").await, 1);
    assert_eq!(proxy.call("MGET page:about page:1").await.items[0], "plain");
    assert_eq!(stack.redis.client().await.call("EXISTS page:1 page:2").await, 0);
}
