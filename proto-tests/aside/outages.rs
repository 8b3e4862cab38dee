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
async fn a_set_that_redis_has_no_memory_for_evicts() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "first").await;
    assert_eq!(pair.stack.redis.client().await.call("CONFIG SET maxmemory 1").await, "OK");
    set(&pair.a, "page:1", "second").await;
    pair.assert_reads("page:1", None).await;
}
