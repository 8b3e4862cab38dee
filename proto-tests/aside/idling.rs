//! GETEX as a time to idle.

use std::time::Duration;

use tokio::time::timeout;

use super::*;
use crate::harness::{Hold, eventually};

const GETEX: &str = "GETEX page:1 EX 900";

/// Reads until A answers from memory, and holds the renewal that it then sends.
async fn hold_a_renewal(pair: &Pair) -> Hold {
    let renewal = pair.a.redis.hold_script("aside_renew");
    let mut client = pair.a.client().await;
    let read = async {
        loop {
            assert_eq!(client.call(GETEX).await, "ada");
        }
    };
    tokio::select! {
        () = renewal.reached() => {}
        () = read => {}
    }
    renewal
}

/// A's script calls share one connection, so this returns after the renewal has run.
async fn release(pair: &Pair, renewal: Hold) {
    renewal.release();
    set(&pair.a, "page:2", "later").await;
}

#[tokio::test]
async fn a_hot_key_is_read_from_memory_and_renewed_afterwards() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "ada").await;
    let mut client = pair.a.client().await;
    eventually("a renewal after the reply", async || {
        client.pipeline(&[GETEX; 3]).await;
        let (hits, before) = (pair.a.counter(0, "local_hits").await, now_ms(&pair.stack).await);
        assert_eq!(client.call(GETEX).await, "ada");
        let renewed = async || deadline_ms(&pair.stack, "page:1").await >= before + 899_998;
        let deferred = !renewed().await;
        // One that a loaded machine delays is dropped.
        let landed = timeout(Duration::from_secs(2), eventually("the renewal", renewed)).await;
        deferred && landed.is_ok() && pair.a.counter(0, "local_hits").await > hits
    })
    .await;
    assert!(life_ms(&pair.stack, "page:1").await <= 900_000);
}

#[tokio::test]
async fn a_longer_or_shorter_life_shows_at_once_through_every_proxy() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "ada").await;
    for seconds in [900, 2000, 300, 3000] {
        pair.assert_reads("page:1", Some("ada")).await;
        let before = now_ms(&pair.stack).await;
        assert_eq!(pair.a.call(&format!("GETEX page:1 EX {seconds}")).await, "ada");
        assert!(deadline_ms(&pair.stack, "page:1").await >= before + seconds * 1000);
        for proxy in pair.both() {
            assert!((seconds - 100..=seconds).contains(&proxy.call("TTL page:1").await.integer()));
        }
    }
    assert_eq!(pair.a.call("GETEX page:1 PXAT 1").await, "ada");
    pair.assert_reads("page:1", None).await;
}

#[tokio::test]
async fn a_late_renewal_does_not_undo_a_shorter_life() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "ada").await;
    let renewal = hold_a_renewal(&pair).await;
    assert_eq!(pair.b.call("GETEX page:1 EX 100").await, "ada");
    release(&pair, renewal).await;
    assert!(life_ms(&pair.stack, "page:1").await <= 100_000);
}

#[tokio::test]
async fn a_change_reaches_a_key_that_is_read_from_memory() {
    let pair = start(LONG).await;
    fill(&pair.a, "page:1", "ada").await;
    let renewal = hold_a_renewal(&pair).await;
    assert_eq!(pair.b.call("SET name:1 new").await, "OK");
    release(&pair, renewal).await;
    pair.a.call(GETEX).await.assert_nil();
}

#[tokio::test]
async fn a_malformed_getex_is_no_miss() {
    let pair = start(LONG).await;
    pair.a.call("GETEX page:1 EX").await.assert_error("syntax");
    rename(&pair, 1, "new").await;
    fill(&pair.a, "page:1", "new").await;
    assert_copy(&pair.stack, "page:1", Some("new")).await;
}
