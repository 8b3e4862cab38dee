//! Values that are built by several commands.

use super::*;
use crate::harness::eventually;

// Fails without: aside-steps
#[tokio::test]
async fn a_list_that_is_cut_by_an_eviction_is_not_cached_in_part() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    for (id, is_change) in [(1, true), (2, false)] {
        let key = &format!("page:{id}");
        client.pipeline(&[format!("LLEN {key}"), format!("RPUSH {key} a")]).await;
        match is_change {
            true => rename(&pair, id, "new").await,
            false => assert_eq!(pair.b.call(&format!("TL.EVICT {key}")).await, 1),
        }
        assert_eq!(pair.b.call(&format!("LLEN {key}")).await, 0);
        for element in ["b", "c"] {
            client.call(&format!("RPUSH {key} {element}")).await;
            assert_missing(&pair, key).await;
        }
    }
}

#[tokio::test]
async fn an_addition_to_an_evicted_value_is_not_cached_as_the_whole() {
    let pair = start(LONG).await;
    set(&pair.a, "page:1", "head").await;
    rename(&pair, 1, "new").await;
    pair.a.call("APPEND page:1 tail").await;
    assert_missing(&pair, "page:1").await;
}

#[tokio::test]
async fn a_fill_may_start_with_a_del() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    for name in ["new", "newer"] {
        rename(&pair, 1, name).await;
        assert_eq!(client.call("LLEN page:1").await, 0);
        client.pipeline(&["DEL page:1", "RPUSH page:1 a", "RPUSH page:1 b"]).await;
        assert_eq!(pair.b.call("LRANGE page:1 0 -1").await.texts(), ["a", "b"]);
    }
}

#[tokio::test]
async fn a_hot_key_is_cached_again_after_a_cut() {
    let pair = start("500ms").await;
    let mut client = pair.a.client().await;
    client.pipeline(&["HLEN page:1", "HSET page:1 a 1"]).await;
    rename(&pair, 1, "new").await;
    eventually("a hit", async || {
        let is_hit = client.call("HLEN page:1").await.integer() > 0;
        client.call("HSET page:1 a 1").await;
        is_hit
    })
    .await;
}

#[tokio::test]
async fn a_read_through_a_proxy_that_does_not_trust_the_map_cuts_a_list() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&maps(LONG)).start().await;
    let other = stack.proxy(&maps("9min")).start_untrusted().await;
    let mut client = proxy.client().await;
    client.pipeline(&["LLEN page:1", "RPUSH page:1 a"]).await;
    assert_eq!(other.call("LLEN page:1").await, 0);
    client.call("RPUSH page:1 b").await;
    assert_eq!(life_ms(&stack, "page:1").await, -2);
}

#[tokio::test]
async fn a_writers_del_after_a_change_does_not_let_the_rest_of_a_list_in() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    client.pipeline(&["LLEN page:1", "RPUSH page:1 old"]).await;
    rename(&pair, 1, "new").await;
    pair.b.call("DEL page:1").await;
    pair.b.call("LLEN page:1").await;
    client.call("RPUSH page:1 older").await;
    assert_missing(&pair, "page:1").await;
}

#[tokio::test]
async fn a_del_after_its_own_miss_still_outdates_another_clients() {
    let pair = start(LONG).await;
    for (key, read) in [("page:1", "LLEN page:1"), ("page:2", "EVAL return 1 page:2")] {
        let mut client = pair.a.client().await;
        client.call(read).await;
        miss(&pair.b, key).await;
        client.call(&format!("DEL {key}")).await;
        set(&pair.b, key, "old").await;
        assert_missing(&pair, key).await;
    }
}
