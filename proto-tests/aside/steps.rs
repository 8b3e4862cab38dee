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
