//! Replies from a proxy's own memory are as current as those from Redis.

use crate::harness::{Direction, Proxy, eventually};
use crate::pair::{NAME, Pair};

/// Reads `key` until the proxy answers from memory.
pub async fn heat(proxy: &Proxy, key: &str) {
    let mut client = proxy.client().await;
    eventually("a local hit", async || {
        let before = proxy.counter(1, "local_hits").await;
        client.call(&format!("GET {key}")).await;
        proxy.counter(1, "local_hits").await > before
    })
    .await;
}

async fn start_without_leases() -> Pair {
    Pair::start_with(|config| {
        config.set("changes.source", "proxy-only").set("local_cache.read_lease", "0ms")
    })
    .await
}

// Fails without: barrier
#[tokio::test]
async fn a_late_invalidation_does_not_let_memory_answer() {
    let pair = Pair::start_with(|config| {
        config
            .set("changes.source", "proxy-only")
            .set("local_cache.read_lease", "0ms")
            .set("redis.timeout", "3s")
    })
    .await;
    heat(&pair.a, NAME).await;
    let invalidation = pair.a.redis.hold(Direction::ToClient, NAME);
    assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
    invalidation.reached().await;
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
}

#[tokio::test]
async fn a_hot_key_stays_in_the_memory_of_the_proxy_that_writes_it() {
    let pair = start_without_leases().await;
    heat(&pair.a, NAME).await;
    let commit = pair.a.postgres.hold(Direction::ToClient, "COMMIT");
    let mut writer = pair.a.send(&format!("SET {NAME} new")).await;
    commit.reached().await;
    // A hit passes a barrier, so the notice of the drop cannot come later and void the new copy.
    heat(&pair.a, "name:1").await;
    commit.release();
    assert_eq!(writer.read().await, "OK");
    let hits = pair.a.counter(1, "local_hits").await;
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
    assert_eq!(pair.a.counter(1, "local_hits").await, hits + 1);
}

// Fails without: placeholder
#[tokio::test]
async fn a_copy_that_was_replaced_on_its_way_is_not_kept_in_memory() {
    let pair = start_without_leases().await;
    heat(&pair.a, "name:1").await;
    assert_eq!(pair.b.call(&format!("GET {NAME}")).await, "old");

    let copy = pair.a.redis.hold_reply_to(NAME);
    let mut reader = pair.a.send(&format!("GET {NAME}")).await;
    copy.reached().await;
    assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
    // A hit waits for a barrier, so A has now applied the invalidation.
    assert_eq!(pair.a.call("GET name:1").await, "ada");
    copy.release();
    assert!(!reader.read().await.is_error());
    pair.assert_reads(NAME, Some("new")).await;
}

#[tokio::test]
async fn a_lost_connection_to_redis_empties_memory() {
    let pair = Pair::start("proxy-only").await;
    heat(&pair.a, NAME).await;
    let outage = pair.a.redis.pause();
    assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
    pair.a.redis.cut();
    outage.release();
    heat(&pair.a, "name:1").await;
    pair.assert_reads(NAME, Some("new")).await;
}

#[tokio::test]
async fn memory_keeps_a_copy_no_longer_than_redis_does() {
    let pair = Pair::start("proxy-only").await;
    heat(&pair.a, NAME).await;
    assert_eq!(pair.b.call(&format!("PEXPIRE {NAME} 500")).await, 1);
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "old");
    let loaded_again = pair.a.counter(1, "loads").await + 1;
    eventually("the copy to expire", async || {
        pair.a.call(&format!("GET {NAME}")).await;
        pair.a.counter(1, "loads").await >= loaded_again
    })
    .await;
}
