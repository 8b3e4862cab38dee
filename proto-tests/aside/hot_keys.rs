//! Keys that keep changing, and misses that no SET follows.

use super::*;
use crate::harness::{Direction, eventually};

const GET_SCRIPT: &str = "\r\naside_get\r\n";

#[tokio::test]
async fn a_key_that_keeps_changing_gets_hits_between_changes() {
    let pair = start(LONG).await;
    for name in ["a", "b", "c"] {
        rename(&pair, 1, name).await;
        fill(&pair.a, "page:1", name).await;
        pair.assert_reads("page:1", Some(name)).await;
    }
}

#[tokio::test]
async fn equal_values_outvote_an_abandoned_miss() {
    let pair = start(LONG).await;
    miss(&pair.a, "page:1").await;
    for name in ["a", "b", "c"] {
        rename(&pair, 1, name).await;
        fill(&pair.a, "page:1", name).await;
        assert_copy(&pair.stack, "page:1", None).await;
        fill(&pair.b, "page:1", name).await;
        pair.assert_reads("page:1", Some(name)).await;
    }
}

#[tokio::test]
async fn an_abandoned_miss_is_written_off_when_no_two_values_are_equal() {
    let pair = start("2s").await;
    miss(&pair.a, "page:1").await;
    let mut fills = 0;
    eventually("a value to be stored", async || {
        fills += 1;
        rename(&pair, 1, "new").await;
        fill(&pair.a, "page:1", &fills.to_string()).await;
        pair.a.counter(0, "writes").await > 0
    })
    .await;
}

/// The wait is brief, and a loaded machine may use it up, so this tries key after key.
#[tokio::test]
async fn a_miss_waits_for_another_clients_set() {
    let pair = start(LONG).await;
    let mut id = 0;
    for read in ["GET KEY", "GETEX KEY EX 900"] {
        eventually("a miss that waits", async || {
            id += 1;
            let key = &format!("page:{id}");
            let read = &read.replace("KEY", key);
            pair.a.call(read).await.assert_nil();
            let looked = pair.b.redis.hold_reply_to(GET_SCRIPT);
            let mut waiter = pair.b.send(read).await;
            looked.reached().await;
            set(&pair.a, key, "filled").await;
            looked.release();
            waiter.read().await.optional().is_some()
        })
        .await;
    }
}

#[tokio::test]
async fn nobody_waits_twice_for_a_set_that_never_comes() {
    let pair = start(LONG).await;
    miss(&pair.b, "page:404").await;
    miss(&pair.b, "page:404").await;
    let calls = pair.a.redis.count(Direction::ToServer, GET_SCRIPT);
    for _ in 0..10 {
        miss(&pair.a, "page:404").await;
    }
    assert_eq!(calls.get(), 10);
}

/// A client that waits asks Redis again and again.
#[tokio::test]
async fn a_connection_that_owes_a_set_does_not_wait() {
    let pair = start(LONG).await;
    let calls = pair.a.redis.count(Direction::ToServer, GET_SCRIPT);
    let (mut shared, mut id) = (pair.a.client().await, 0);
    eventually("a miss that does not wait", async || {
        id += 2;
        shared.call(&format!("GET page:{id}")).await.assert_nil();
        let (key, before) = (&format!("page:{}", id + 1), calls.get());
        miss(&pair.b, key).await;
        shared.call(&format!("GET {key}")).await.assert_nil();
        calls.get() == before + 1
    })
    .await;
}
