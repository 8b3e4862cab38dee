//! Replies that turn large without warning cost only the client that asked for them.

use super::peak_memory;
use crate::harness::{Client, Cluster, Direction, Proxy, Relay, Stack, USER_MAPS, USERS};

const MIB: usize = 1 << 20;
const LIMIT: usize = 64 * MIB;

fn large_value() -> String {
    format!("begin{}", "x".repeat(2 * MIB))
}

/// A client whose replies have all been small, so that the proxy sends its commands in bulk.
async fn client_with_small_replies(proxy: &Proxy) -> Client {
    let mut client = proxy.client().await;
    client.pipeline(&["GET small"; 1000]).await;
    client
}

/// Sends `round` 128 times, and checks that each begins with the large value.
async fn assert_bounded(proxy: &Proxy, round: &[&str]) {
    let (mut client, value) = (client_with_small_replies(proxy).await, large_value());
    let before = peak_memory(proxy);
    client.send_all(&round.repeat(128)).await;
    for _ in 0..128 {
        assert!(client.read_many(round.len()).await[0] == value.as_str());
    }
    let growth = peak_memory(proxy) - before;
    assert!(growth < LIMIT, "{round:?} took {} MiB", growth / MIB);
}

#[tokio::test]
async fn a_pipeline_of_large_replies_stays_within_the_reply_buffer() {
    let stack = Stack::start(USERS).await;
    stack.redis.client().await.call_args(&["SET", "large", &large_value()]).await;
    for round in [&["GET large"][..], &["GET large", "GET name:1"], &["GETEX large", "INCR n"]] {
        assert_bounded(&stack.proxy(USER_MAPS).start().await, round).await;
    }
    assert_eq!(stack.redis.client().await.call("GET n").await, "128");
}

#[tokio::test]
async fn so_does_one_on_a_cluster() {
    let (stack, cluster) = tokio::join!(Stack::start(USERS), Cluster::start());
    cluster.client_for("large").await.call_args(&["SET", "large", &large_value()]).await;
    for round in [&["GET large"][..], &["GET large", "INCR n"]] {
        let proxy = stack.proxy("").set("redis.url", cluster.url()).start().await;
        assert_bounded(&proxy, round).await;
    }
    assert_eq!(cluster.client_for("n").await.call("GET n").await, "128");
}

#[tokio::test]
async fn nobody_waits_behind_a_pipeline_of_large_replies() {
    let stack = Stack::start(USERS).await;
    stack.redis.client().await.call_args(&["SET", "large", &large_value()]).await;
    let relay = Relay::to(stack.redis.address()).await;
    let proxy = stack.proxy(USER_MAPS).redis_via(&relay).start().await;
    let mut greedy = client_with_small_replies(&proxy).await;

    let replies = relay.hold(Direction::ToClient, "begin");
    greedy.send_all(&["GET large"; 128]).await;
    replies.reached().await;
    assert_eq!(proxy.call("INCR other").await, 1);
    replies.release();
    assert!(greedy.read().await == large_value().as_str());
}

#[tokio::test]
async fn a_short_pipeline_of_large_replies_runs_each_write_once() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("limits.max_reply_buffer", "1MiB").start().await;
    let value = large_value();
    proxy.client().await.call_args(&["SET", "large", &value]).await;
    let commands = ["GET large", "GET large", "INCR n", "GET large", "GET large", "GET n"];
    let replies = proxy.client().await.pipeline(&commands).await;
    assert!([0, 1, 3, 4].iter().all(|&nth| replies[nth] == value.as_str()));
    assert_eq!(replies[5], "1");
}
