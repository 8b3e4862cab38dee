//! Handshakes, ordering and stalls: the cases that have broken other proxies.

use std::time::Duration;

use super::{converse, start_with_users, stored_name};
use crate::harness::{Direction, Relay, Stack, USER_MAPS, USERS, eventually};

#[tokio::test]
async fn replies_follow_the_protocol_chosen_cold_and_warm() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    for (hello, hash, nil) in [("HELLO 3", "%2", "_"), ("HELLO 2", "*4", "$-1")] {
        assert!(!client.call(hello).await.is_error());
        client.call("TL.EVICT user:3 name:404").await;
        let reads = format!(
            "HGETALL user:3 => {hash} $4 name $2 cy $6 visits $1 0
            GET name:404 => {nil}
            GET plain => {nil}\n"
        );
        converse(&mut client, &reads.repeat(3)).await;
    }
}

#[tokio::test]
async fn unknown_commands_get_the_replies_of_redis() {
    let (stack, _proxy, mut client) = start_with_users().await;
    let batch = ["NOSUCH a", "CLIENT MAINT_NOTIFICATIONS ON", "INFO", "PING"];
    let (ours, theirs) =
        (client.pipeline(&batch).await, stack.redis.client().await.pipeline(&batch).await);
    assert_eq!(ours[..2], theirs[..2]);
    assert!(ours[2].text().contains("redis_version:"));
    assert_eq!(ours[3], "PONG");
    assert_eq!(client.call("GET name:1").await, "ada");
}

#[tokio::test]
async fn nothing_passes_a_slow_miss_or_a_write() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let proxy = stack.proxy(USER_MAPS).postgres_via(&relay).start().await;
    let mut subscriber = stack.redis.client().await;
    subscriber.call("SUBSCRIBE c").await;
    let load = relay.hold(Direction::ToClient, "ada");
    let mut client = proxy.client().await;
    client.send_all(&["GET name:1", "SET name:1 b", "GET name:1", "PUBLISH c x"]).await;
    load.reached().await;

    let row_lock = stack.postgres.sql().await;
    row_lock.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    load.release();
    stack.sql.wait_for("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t").await;
    assert_eq!(subscriber.call("PING").await.texts()[0], "pong");
    row_lock.execute("COMMIT").await;

    assert_eq!(subscriber.read().await.texts(), ["message", "c", "x"]);
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "b");
    assert_eq!(client.read_many(3).await, ["ada", "OK", "b"]);
    assert_eq!(client.read().await, 1);
}

#[tokio::test]
async fn a_reply_to_a_client_that_left_reaches_no_one_else() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let proxy = stack.proxy(USER_MAPS).redis_via(&relay).start().await;
    proxy.call("MSET plain:1 ada plain:2 bob").await;
    for prefix in ["name", "plain"] {
        let slow = relay.hold_reply_to(format!("{prefix}:1"));
        let leaver = proxy.send(&format!("GET {prefix}:1")).await;
        slow.reached().await;
        drop(leaver);
        let mut other = proxy.send(&format!("GET {prefix}:2")).await;
        slow.release();
        assert_eq!(other.read().await, "bob");
    }
}

#[tokio::test]
async fn a_locked_row_gets_an_error_that_clients_do_not_retry() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).unset("postgres.timeout").start().await;
    let row_lock = stack.postgres.sql().await;
    row_lock.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    converse(&mut proxy.client().await, "HINCRBY user:1 visits 1 => -ERR ...").await;
    row_lock.execute("COMMIT").await;
    assert_eq!(proxy.call("HINCRBY user:1 visits 1").await, 1);
}

#[tokio::test]
async fn a_blocked_client_outlasts_every_timeout_and_stalls_no_one() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("redis.command_timeout", "1s");
    let proxy = config.set("redis.timeout", "1s").start().await;
    let mut blocked = proxy.client().await;
    blocked.send_all(&["BLPOP q 0", "GET name:1"]).await;
    let mut other = proxy.client().await;
    other.call("BLPOP empty 2.5").await.assert_nil();
    converse(&mut other, "GET name:2 => $3 bob \n LPUSH q x => :1").await;
    assert_eq!(blocked.read().await.texts(), ["q", "x"]);
    assert_eq!(blocked.read().await, "ada");
}

#[tokio::test]
async fn a_blocked_client_that_leaves_takes_nothing_from_the_queue() {
    let (stack, proxy, mut client) = start_with_users().await;
    let mut backend = stack.redis.client().await;
    let mut wait_for_blocked = async |count| {
        let blocked = async || backend.info("INFO clients").await["blocked_clients"] == count;
        eventually("blocked clients", blocked).await;
    };
    let mut blocked = proxy.client().await;
    blocked.send_all(&["BLPOP q 0", "SET name:1 x"]).await;
    wait_for_blocked("1").await;
    drop(blocked);
    wait_for_blocked("0").await;
    converse(&mut client, "LPUSH q x => :1 \n LLEN q => :1").await;
}

#[tokio::test]
async fn frozen_servers_cause_errors_and_then_recovery() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy_with_defaults(USER_MAPS).set("redis.command_timeout", "1s");
    let proxy = config.start().await;
    let mut client = proxy.client().await;
    converse(&mut client, "SET plain v => +OK \n GET name:1 => $3 ada").await;
    let right_or_error = async |client: &mut crate::harness::Client| {
        let reads = client.pipeline(&["GET plain", "GET name:1", "GET name:2"]);
        let replies = tokio::time::timeout(Duration::from_secs(30), reads).await.unwrap();
        let right = replies.iter().zip(["v", "ada", "bob"]).map(|(reply, value)| {
            assert!(reply.is_error() || *reply == value, "{reply:?}");
            *reply == value
        });
        right.filter(|right| *right).count() == 3
    };
    stack.redis.freeze();
    assert!(!right_or_error(&mut client).await);
    stack.postgres.freeze();
    assert!(!right_or_error(&mut client).await);
    stack.redis.thaw();
    stack.postgres.thaw();
    eventually("recovery", async || right_or_error(&mut client).await).await;
}
