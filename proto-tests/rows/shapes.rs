//! Strings, hashes and JSON, and the life of their copies.

use std::collections::BTreeSet;

use serde_json::json;

use super::{read_through, write_through};
use crate::harness::{Proxy, Reply, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{catch_up, copy_of};

/// The reply to a read of `key`, which must be the same from the cache as it stands, cold, and warm.
async fn read(proxy: &Proxy, command: &str, key: &str) -> Reply {
    let mut client = proxy.client().await;
    let reply = client.call(command).await;
    assert!(!client.call(&format!("TL.EVICT {key}")).await.is_error());
    for _ in 0..3 {
        assert_eq!(client.call(command).await, reply, "{command}");
    }
    reply
}

#[tokio::test]
async fn a_string_is_read_and_written_through() {
    let stack = Stack::start(USERS).await;
    let visits = write_through("visits:<id>", "users", "string = 'visits'");
    let proxy = stack.proxy(&format!("{USER_MAPS}{visits}")).start().await;
    let mut client = proxy.client().await;

    assert_eq!(read(&proxy, "GET name:1", "name:1").await, "ada");
    assert_eq!(copy_of(&stack, "name:1").await.as_deref(), Some("ada"));
    assert_eq!(client.call("SET plain p").await, "OK");
    assert_eq!(
        client.call("MGET name:2 plain name:404 name:1").await.texts(),
        ["bob", "p", "(nil)", "ada"]
    );
    assert_eq!(client.call("EXISTS name:1 name:404 name:3 plain").await, 3);

    assert_eq!(client.call("MSET name:1 eve name:4 dan").await, "OK");
    assert_eq!(client.call("INCR visits:2").await, 1);
    assert_eq!(client.call("DEL visits:3 visits:404").await, 1);
    let rows = stack
        .sql
        .value("SELECT string_agg(concat_ws(' ', id, name, visits), ', ' ORDER BY id) FROM users")
        .await;
    assert_eq!(rows, "1 eve 0, 2 bob 1, 4 dan 0");

    client.call("MSET name:1 x plain y").await.assert_error("allow_non_atomic_multi");
    for meaningless in
        ["LPUSH name:1 x", "RENAME name:1 other", "RENAME plain name:1", "HSET name:1 a b"]
    {
        assert!(client.call(meaningless).await.is_error(), "{meaningless}");
    }
    assert_eq!(client.call("MGET name:1 plain").await.texts(), ["eve", "p"]);
}

#[tokio::test]
async fn a_hash_shows_its_listed_columns_that_are_not_null() {
    let stack =
        Stack::start(&format!("{USERS}; ALTER TABLE users ADD password text DEFAULT 'secret'"))
            .await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let mut client = proxy.client().await;

    assert_eq!(
        read(&proxy, "HGETALL user:3", "user:3").await.texts(),
        ["name", "cy", "visits", "0"]
    );
    assert_eq!(stack.redis.client().await.call("HGETALL user:3").await.pairs().len(), 2);
    assert_eq!(
        read(&proxy, "HMGET user:3 email name password", "user:3").await.texts(),
        ["(nil)", "cy", "(nil)"]
    );
    assert_eq!(read(&proxy, "HLEN user:1", "user:1").await, 3);
    read(&proxy, "GET user:1", "user:1").await.assert_error("WRONGTYPE");
    read(&proxy, "GET user:404", "user:404").await.assert_nil();

    assert_eq!(client.call("HSET user:3 email cy@example.com name cyd").await, 1);
    assert_eq!(client.call("HDEL user:3 name").await, 1);
    assert_eq!(client.call("HINCRBY user:3 visits 5").await, 5);
    client.call("HSET user:3 password guess").await.assert_error("password");
    let row = stack.sql.value("SELECT users::text FROM users WHERE id = 3").await;
    assert_eq!(row, "(3,,cy@example.com,5,secret)");
    assert_eq!(read(&proxy, "EXISTS name:3", "name:3").await, 0);
}

#[tokio::test]
async fn hset_on_a_cold_key_leaves_the_other_required_columns_alone() {
    let stack = Stack::start(&format!(
        "{USERS}; UPDATE users SET email = id; ALTER TABLE users ALTER email SET NOT NULL"
    ))
    .await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    assert_eq!(proxy.call("HSET user:1 name x").await, 0);
    assert_eq!(
        read(&proxy, "HGETALL user:1", "user:1").await.texts(),
        ["name", "x", "email", "1", "visits", "0"]
    );
    proxy.call("HSET user:404 name x").await.assert_error("email");
}

#[tokio::test]
async fn json_and_hash_fields_can_be_renamed() {
    let stack = Stack::start(USERS).await;
    let maps = write_through(
        "json:<id>",
        "users",
        "json = { userId = 'id', fullName = 'name', mail = 'email' }",
    ) + &write_through("hash:<id>", "users", "hash = { fullName = 'name' }");
    let proxy = stack.proxy(&maps).start().await;
    let document = async |key: &str| -> serde_json::Value {
        serde_json::from_str(&read(&proxy, &format!("GET {key}"), key).await.text()).unwrap()
    };

    assert_eq!(document("json:3").await, json!({ "userId": 3, "fullName": "cy", "mail": null }));
    assert_eq!(proxy.call(r#"SET json:1 {"userId":1,"fullName":"e\"ve"}"#).await, "OK");
    assert_eq!(document("json:1").await, json!({ "userId": 1, "fullName": "e\"ve", "mail": null }));
    assert_eq!(proxy.call("HSET hash:1 fullName dan").await, 0);
    assert_eq!(proxy.call("HGETALL hash:1").await.texts(), ["fullName", "dan"]);
    for bad in [
        "SET json:1 {",
        "SET json:1 [1]",
        r#"SET json:1 {"name":"x"}"#,
        r#"SET json:1 {"userId":2}"#,
        "HSET hash:1 name x",
    ] {
        assert!(proxy.call(bad).await.is_error(), "{bad}");
    }
    assert_eq!(stack.sql.value("SELECT users::text FROM users WHERE id = 1").await, "(1,dan,,0)");
}

#[tokio::test]
async fn the_cache_holds_what_postgres_returned_whatever_its_settings() {
    let stack = Stack::start(
        "CREATE TABLE things (id int PRIMARY KEY, price numeric(10,2), at timestamptz, day date, raw bytea, ok bool);
         ALTER ROLE app SET timezone = 'Asia/Tokyo';
         ALTER ROLE app SET datestyle = 'German';
         ALTER ROLE app SET bytea_output = 'escape'",
    )
    .await;
    let maps = write_through("price:<id>", "things", "string = 'price'")
        + &write_through("thing:<id>", "things", "hash = ['at', 'day', 'raw', 'ok']");
    let proxy = stack.proxy(&maps).start().await;
    let mut client = proxy.client().await;

    assert_eq!(client.call("SET price:1 1.005").await, "OK");
    assert_eq!(read(&proxy, "GET price:1", "price:1").await, "1.01");
    assert_eq!(
        client.call("HSET thing:1 at 2024-03-01T12:00:00+02 day 2024-03-01 ok yes").await,
        3
    );
    let fields = read(&proxy, "HMGET thing:1 at day ok", "thing:1").await.texts();
    assert_eq!(fields, ["2024-03-01 10:00:00+00", "2024-03-01", "t"]);
    assert_eq!(client.call_args(&[&b"HSET"[..], b"thing:1", b"raw", b"\0\xff\\'\r\n"]).await, 1);
    read(&proxy, "HGET thing:1 raw", "thing:1").await.assert_raw(b"$6\r\n\0\xff\\'\r\n\r\n");
}

#[tokio::test]
async fn a_read_through_map_filters_rows_and_refuses_writes() {
    let stack = Stack::start(USERS).await;
    let proxy = stack
        .proxy(&read_through(
            "mailable:<id>",
            "users",
            "string = 'name'; where = 'email IS NOT NULL OR id = 9'",
        ))
        .start()
        .await;
    assert_eq!(proxy.call("MGET mailable:1 mailable:3").await.texts(), ["ada", "(nil)"]);
    proxy.call("SET mailable:1 x").await.assert_error("mode");

    stack.sql.execute("UPDATE users SET email = CASE id WHEN 3 THEN 'cy@example.com' END").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("MGET mailable:1 mailable:3").await.texts(), ["(nil)", "cy"]);
    assert_eq!(proxy.call("DEL mailable:3").await, 1);
    assert_eq!(proxy.call("GET mailable:3").await, "cy");
}

#[tokio::test]
async fn an_absent_row_is_cached_until_it_is_written() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("local_cache.max_memory", "0");
    let (a, b) = (config.start().await, config.start().await);
    for proxy in [&a, &b, &a] {
        proxy.call("GET name:404").await.assert_nil();
    }
    assert_eq!(a.counter(1, "loads").await + b.counter(1, "loads").await, 1);
    assert_eq!(stack.redis.client().await.call("EXISTS name:404").await, 0);
    assert_eq!(a.call("HSET user:404 name found").await, 1);
    assert_eq!(b.call("GET name:404").await, "found");
}

#[tokio::test]
async fn copies_expire_with_downward_jitter() {
    let stack = Stack::start("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t SELECT n, n FROM generate_series(1, 50) n").await;
    let proxy =
        stack.proxy(&read_through("t:<id>", "t", "string = 'v'; cache_ttl = '100h'")).start().await;
    let commands = |name: &str| Vec::from_iter((1..=50).map(|id| format!("{name} t:{id}")));
    proxy.client().await.pipeline(&commands("GET")).await;
    let lives = stack.redis.client().await.pipeline(&commands("TTL")).await;
    let minutes: BTreeSet<_> = lives.iter().map(|seconds| seconds.integer() / 60).collect();
    assert!(
        minutes.len() > 10 && minutes.iter().all(|life| (50 * 60..=100 * 60).contains(life)),
        "{minutes:?}"
    );
}

#[tokio::test]
async fn cache_ttl_bounds_copies_and_absences_when_nothing_follows_postgres() {
    let stack = Stack::start(USERS).await;
    let maps = read_through("name:<id>", "users", "string = 'name'; cache_ttl = '1s'");
    let proxy = stack.proxy(&maps).set("changes.source", "proxy-only").start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    proxy.call("GET name:404").await.assert_nil();
    stack
        .sql
        .execute("UPDATE users SET name = 'new'; INSERT INTO users (id, name) VALUES (404, 'new')")
        .await;
    for read in ["GET name:1", "GET name:404"] {
        eventually(read, async || proxy.call(read).await == "new").await;
    }
}

#[tokio::test]
async fn tl_explain_shows_the_map_and_its_sql() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let explanation = String::from_utf8(proxy.call("TL.EXPLAIN name:1").await.raw).unwrap();
    for part in ["name:<id>", "write-through", "SELECT", "users"] {
        assert!(explanation.contains(part), "{part} is missing from {explanation}");
    }
}
