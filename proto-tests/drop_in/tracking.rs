//! A client that caches for itself hears of every change to a row that it has read.

use super::start_with_users;
use crate::harness::{Client, Proxy, Reply};

async fn tracker(proxy: &Proxy, options: &str) -> Client {
    let mut client = proxy.client().await;
    let replies = client.pipeline(&["HELLO 3", &format!("CLIENT TRACKING ON {options}")]).await;
    assert_eq!(replies[1], "OK");
    client
}

/// Sends commands, and returns the last reply, if no invalidation came among the replies.
async fn read_undisturbed(client: &mut Client, commands: &[&str]) -> Reply {
    loop {
        client.send_all(commands).await;
        client.send("PING").await;
        let mut replies = Vec::new();
        while replies.last().is_none_or(|reply| *reply != "PONG") {
            replies.push(client.read().await);
        }
        if replies.iter().all(|reply| reply.kind() != b'>') {
            return replies.swap_remove(commands.len() - 1);
        }
    }
}

async fn expect_invalidation(client: &mut Client, key: &str) {
    let push = client.read().await;
    assert_eq!(push.items[0], "invalidate", "{push:?}");
    assert!(push.items[1].is_nil() || push.items[1].texts() == [key], "{push:?}");
}

#[tokio::test]
async fn changes_to_warm_cold_and_missing_rows_are_pushed() {
    let (stack, proxy, mut other) = start_with_users().await;
    other.pipeline(&["GET name:1", "GET name:1"]).await;
    let mut client = tracker(&proxy, "").await;
    for id in [1, 2, 404] {
        let key = format!("name:{id}");
        read_undisturbed(&mut client, &[&format!("GET {key}")]).await;
        let upsert = format!(
            "INSERT INTO users VALUES ({id}, 'sql') ON CONFLICT (id) DO UPDATE SET name = 'sql'"
        );
        stack.sql.execute(&upsert).await;
        expect_invalidation(&mut client, &key).await;
        other.call("TL.WAIT").await;
        assert_eq!(read_undisturbed(&mut client, &[&format!("GET {key}")]).await, "sql");
        other.call(&format!("SET {key} proxy")).await;
        expect_invalidation(&mut client, &key).await;
    }
}

#[tokio::test]
async fn the_opt_in_transaction_of_rueidis_is_tracked() {
    let (stack, proxy, _) = start_with_users().await;
    let mut client = tracker(&proxy, "OPTIN").await;
    let commands = ["CLIENT CACHING YES", "MULTI", "PTTL name:1", "GET name:1", "EXEC"];
    assert_eq!(read_undisturbed(&mut client, &commands).await.items[1], "ada");
    stack.sql.execute("UPDATE users SET name = 'b' WHERE id = 1").await;
    expect_invalidation(&mut client, "name:1").await;
}

#[tokio::test]
async fn invalidations_can_be_redirected_in_resp2() {
    let (stack, proxy, mut client) = start_with_users().await;
    let mut listener = proxy.client().await;
    let id = listener.call("CLIENT ID").await.integer();
    listener.call("SUBSCRIBE __redis__:invalidate").await;
    client.call("GET name:1").await;
    assert_eq!(client.call(&format!("CLIENT TRACKING ON REDIRECT {id}")).await, "OK");
    assert_eq!(client.call("GET name:1").await, "ada");
    stack.sql.execute("UPDATE users SET name = 'b' WHERE id = 1").await;
    assert_eq!(listener.read().await.items[2].texts(), ["name:1"]);
}

#[tokio::test]
async fn an_invalidation_does_not_overtake_the_reply_before_it() {
    let (_stack, proxy, _) = start_with_users().await;
    let mut client = tracker(&proxy, "").await;
    let replies = client.pipeline(&["MULTI", "GET plain", "FLUSHDB", "EXEC"]).await;
    assert_eq!(replies[3].texts(), ["(nil)", "OK"]);
    assert_eq!(client.read().await.items[0], "invalidate");
}

#[tokio::test]
async fn a_tracker_is_disconnected_with_its_redis_connection() {
    let (mut stack, proxy, _) = start_with_users().await;
    let mut client = tracker(&proxy, "").await;
    read_undisturbed(&mut client, &["GET name:1"]).await;
    stack.redis.stop();
    while let Some(push) = client.try_read().await {
        assert_eq!(push.kind(), b'>');
    }
}
