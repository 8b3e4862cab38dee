//! `limits.max_value`, and batches that are bounded by bytes.

use crate::harness::{Direction, Stack, USER_MAPS, USERS, encode};
use crate::pair::{Pair, copy_of, lock};

const MIB: usize = 1 << 20;
const REFUSAL: &str = "limits.max_value";

#[tokio::test]
async fn a_value_over_the_default_limit_is_refused_without_a_look_at_postgres() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("postgres.timeout", "2s").start().await;
    let (mut client, value) = (proxy.client().await, "x".repeat(16 * MIB + 1));
    let _table = lock(&stack, "LOCK users").await;
    client.call_args(&["SET", "name:1", &value]).await.assert_error(REFUSAL);
    client.call_args(&["SET", "name:1", &"x".repeat(100_000_000)]).await.assert_error(REFUSAL);
    assert_eq!(client.call_args(&["SET", "plain", &value]).await, "OK");
}

#[tokio::test]
async fn no_command_grows_a_value_past_the_limit() {
    for mode in ["write-through", "write-behind"] {
        let stack = Stack::start(USERS).await;
        let config = stack.proxy(&USER_MAPS.replace("write-through", mode));
        let proxy = config.set("limits.max_value", "1MiB").start().await;
        let mut client = proxy.client().await;
        let (half, full, over) = ("x".repeat(MIB / 2), "x".repeat(MIB), "x".repeat(MIB + 1));
        assert_eq!(client.call(&format!("SET name:1 {full}")).await, "OK");
        assert_eq!(client.call(&format!("HSET user:2 name {half}")).await, 0);
        for command in [
            "APPEND name:1 x".into(),
            format!("SETRANGE name:3 {MIB} x"),
            format!("GETSET name:3 {over}"),
            format!("MSET name:3 small name:4 {over}"),
            format!("HSET user:2 email {half}"),
        ] {
            client.call(&command).await.assert_error(REFUSAL);
        }
        let grow = format!("APPEND name:5 {half}");
        let replies = client.pipeline(&["MULTI", &grow, &grow, &grow, "EXEC"]).await;
        replies[4].items[2].assert_error(REFUSAL);
        let too_large = format!("SET name:4 {over}");
        let replies = client.pipeline(&["MULTI", "SET name:3 lost", &too_large, "EXEC"]).await;
        replies[2].assert_error(REFUSAL);
        replies[3].assert_error("EXECABORT");

        client.call("TL.WAIT").await;
        let sizes =
            "SELECT array_agg(length(name) + coalesce(length(email), 0) ORDER BY id) FROM users";
        let expected = format!("{{{},{},2,{MIB}}}", MIB + 15, MIB / 2 + 15);
        assert_eq!(stack.sql.value(sizes).await, expected);
    }
}

#[tokio::test]
async fn a_row_over_the_limit_is_read_whole_and_never_cached() {
    let pair = Pair::start_with(|config| config.set("limits.max_value", "1MiB")).await;
    pair.change("UPDATE users SET name = repeat('x', 2000000) WHERE id = 1").await;
    for proxy in pair.both() {
        assert_eq!(proxy.call("GET name:1").await.text(), "x".repeat(2_000_000));
        let lengths: Vec<_> =
            proxy.call("MGET name:1 name:2").await.texts().iter().map(String::len).collect();
        assert_eq!(lengths, [2_000_000, 3]);
    }
    assert!(copy_of(&pair.stack, "name:1").await.is_none());
    assert_eq!(pair.a.call("HINCRBY user:1 visits 1").await, 1);
    assert_eq!(pair.stack.redis.client().await.call("EXISTS name:1 user:1").await, 0);
    assert_eq!(pair.a.call("SET name:1 small").await, "OK");
    pair.warm("name:1", "small").await;
}

#[tokio::test]
async fn a_large_row_does_not_hold_up_the_rows_that_share_its_load() {
    let pair = Pair::start("wal").await;
    pair.change("UPDATE users SET name = repeat('large', 400000) WHERE id = 1").await;
    let transfer = pair.a.postgres.hold(Direction::ToClient, "largelarge");
    let mut reader = pair.a.client().await;
    reader.send_all(&["STRLEN name:1", "GET name:2"]).await;
    transfer.reached().await;
    assert_eq!(copy_of(&pair.stack, "name:2").await.as_deref(), Some("bob"));
    transfer.release();
    assert_eq!(reader.read().await, 2_000_000);
    assert!(copy_of(&pair.stack, "name:1").await.is_some());
}

#[tokio::test]
async fn writes_and_fills_go_in_batches_of_a_few_megabytes() {
    let pair = Pair::start("proxy-only").await;
    let mut client = pair.a.client().await;
    let keys: Vec<_> = (10..16).map(|id| format!("name:{id}")).collect();
    // Each is a short command that makes a large value.
    let writes = keys.iter().flat_map(|key| encode(&["SETRANGE", key, "3000000", "x"]));
    pair.stack
        .sql
        .execute(
            "INSERT INTO users (id, name) SELECT generate_series(10, 15), repeat('y', 3000000)",
        )
        .await;
    client.send_raw(writes.collect::<Vec<_>>()).await;
    assert!(client.read_many(keys.len()).await.iter().all(|reply| *reply == 3_000_001));
    let transactions =
        "SELECT count(DISTINCT xmin::text) >= 3 FROM users WHERE id BETWEEN 10 AND 15";
    assert_eq!(pair.stack.sql.value(transactions).await, "t");

    client.call(&format!("TL.EVICT {}", keys.join(" "))).await;
    client.call("GET name:1").await;
    let fills = pair.a.redis.count(Direction::ToServer, "\r\nfill\r\n");
    assert_eq!(client.call(&format!("EXISTS {}", keys.join(" "))).await, 6);
    assert_eq!(fills.get(), 6);
}
