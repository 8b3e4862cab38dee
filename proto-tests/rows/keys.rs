//! Which row a key names.

use super::{read_through, write_through};
use crate::harness::{Stack, USER_MAPS, USERS};
use crate::pair::catch_up;

#[tokio::test]
async fn a_composite_key_names_one_row() {
    let stack = Stack::start(
        "CREATE TABLE stock (shop int, item text, count int, PRIMARY KEY (shop, item));
         INSERT INTO stock VALUES (1, 'tea', 5), (1, 'jam', 6), (2, 'tea', 7)",
    )
    .await;
    let proxy = stack
        .proxy(&write_through("stock:<shop>:<item...>", "stock", "string = 'count'"))
        .start()
        .await;
    let all = "MGET stock:1:jam stock:2:tea stock:2:jam stock:2:a:b";
    assert_eq!(proxy.call(all).await.texts(), ["6", "7", "(nil)", "(nil)"]);
    assert_eq!(proxy.call("INCR stock:2:tea").await, 8);
    assert_eq!(proxy.call("SET stock:2:a:b 1").await, "OK");
    stack.sql.execute("UPDATE stock SET shop = 2 WHERE item = 'jam'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call(all).await.texts(), ["(nil)", "8", "6", "1"]);
    assert_eq!(stack.sql.value("SELECT count FROM stock WHERE item = 'a:b'").await, "1");
}

#[tokio::test]
async fn a_secondary_key_is_written_through_and_followed() {
    let stack = Stack::start(&format!("{USERS}; ALTER TABLE users REPLICA IDENTITY FULL")).await;
    let maps = write_through("mail:<email>", "users", "hash = ['id', 'name']") + USER_MAPS;
    let proxy = stack.proxy(&maps).start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    assert_eq!(proxy.call("HSET mail:ada@example.com name eve").await, 0);
    assert_eq!(proxy.call("GET name:1").await, "eve");
    assert_eq!(proxy.call("EXISTS mail:ada@example.com mail:eve@example.com").await, 1);

    stack.sql.execute("UPDATE users SET email = 'eve@example.com' WHERE id = 1").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("EXISTS mail:ada@example.com").await, 0);
    assert_eq!(proxy.call("HGET mail:eve@example.com id").await, "1");
}

#[tokio::test]
async fn every_spelling_of_a_key_shares_one_copy() {
    const UUID: &str = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    let stack =
        Stack::start(&format!("{USERS}; CREATE TABLE tokens (id uuid PRIMARY KEY, v text)")).await;
    let proxy = stack
        .proxy(&(write_through("token:<id>", "tokens", "string = 'v'") + USER_MAPS))
        .start()
        .await;
    let mut client = proxy.client().await;
    for (canonical, others) in [
        ("name:7".to_owned(), vec!["name:007".to_owned(), "name:+7".to_owned()]),
        (format!("token:{UUID}"), vec![format!("token:{}", UUID.to_uppercase())]),
    ] {
        for (round, other) in others.iter().enumerate() {
            client.call(&format!("GET {canonical}")).await;
            assert_eq!(client.call(&format!("SET {other} {round}")).await, "OK");
            assert_eq!(
                client.call(&format!("MGET {canonical} {other}")).await.texts(),
                vec![round.to_string(); 2]
            );
            assert_eq!(stack.redis.client().await.call(&format!("EXISTS {other}")).await, 0);
        }
    }
}

#[tokio::test]
async fn a_key_that_cannot_be_a_value_of_its_column_is_unmapped() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let mut redis = stack.redis.client().await;
    for key in
        ["user:7:lock", "user:", "user:abc", "user:1.5", "user:99999999999999999999", "users:1"]
    {
        assert_eq!(proxy.call(&format!("LPUSH {key} x")).await, 1, "{key}");
        assert_eq!(redis.call(&format!("TTL {key}")).await, -1);
    }
    let replies =
        proxy.client().await.pipeline(&["SELECT 1", "GET name:1", "SET name:1 plain"]).await;
    replies[1].assert_nil();
    assert_eq!(stack.sql.value("SELECT name FROM users WHERE id = 1").await, "ada");
}

#[tokio::test]
async fn the_first_map_that_matches_wins() {
    let stack = Stack::start(&format!("{USERS}; ALTER TABLE users REPLICA IDENTITY FULL")).await;
    stack.sql.execute("UPDATE users SET email = '1' WHERE id = 3").await;
    let maps = write_through("u:<id>", "users", "string = 'name'")
        + &write_through("u:<email>", "users", "string = 'name'");
    let proxy = stack.proxy(&maps).start().await;
    assert_eq!(proxy.call("MGET u:1 u:bob@example.com").await.texts(), ["ada", "bob"]);
    // Row 3's key in the second map is `u:1`, which belongs to the first.
    assert_eq!(proxy.call("SET u:3 new").await, "OK");
    assert_eq!(proxy.call("GET u:1").await, "ada");
}

#[tokio::test]
async fn text_keys_and_names_are_taken_literally() {
    let stack = Stack::start(
        r#"CREATE SCHEMA "My Shop"; CREATE TABLE "My Shop"."Order" ("Key" text PRIMARY KEY, "se""lect" text)"#,
    )
    .await;
    let maps = write_through("o[*]:<Key>", "My Shop.Order", r#"string = 'se"lect'"#)
        + &read_through("json:<Key>", "My Shop.Order", r#"json = ['se"lect']"#);
    let proxy = stack.proxy(&maps).start().await;
    let mut client = proxy.client().await;
    let awkward = [
        "'; DROP TABLE x; --",
        "a,b",
        "{\"}",
        "back\\slash",
        "NULL",
        " padded ",
        "línea\nnueva",
        "$1",
    ];
    for text in awkward {
        assert_eq!(client.call_args(&["SET", &format!("o[*]:{text}"), text]).await, "OK");
        assert_eq!(client.call_args(&["GET", &format!("o[*]:{text}")]).await, text);
    }
    stack.sql.execute(r#"UPDATE "My Shop"."Order" SET "se""lect" = "Key" || '!'"#).await;
    catch_up(&proxy).await;
    for text in awkward {
        assert_eq!(
            client.call_args(&["GET", &format!("o[*]:{text}")]).await.text(),
            format!("{text}!")
        );
    }
    stack.sql.execute(r#"TRUNCATE "My Shop"."Order""#).await;
    catch_up(&proxy).await;
    client.call("GET o[*]:a,b").await.assert_nil();
}
