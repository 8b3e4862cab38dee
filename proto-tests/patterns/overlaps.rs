//! Maps whose patterns share keys.

use crate::harness::{Stack, USERS};
use crate::pair::{catch_up, copy_of};
use crate::rows::{map, read_through};

const ACCOUNTS: &str = "
    CREATE TABLE accounts (id text PRIMARY KEY, email text UNIQUE, name text);
    ALTER TABLE accounts REPLICA IDENTITY FULL;
    INSERT INTO accounts VALUES ('a1', 'a@x', 'ada');
";

fn names(keys: [&str; 2], table: &str) -> String {
    keys.map(|key| read_through(key, table, "string = 'name'")).concat()
}

#[tokio::test]
async fn a_longer_pattern_is_reached_behind_a_text_key() {
    let stack = Stack::start(ACCOUNTS).await;
    let proxy = stack.proxy(&names(["u:<id>", "u:email:<email>"], "accounts")).start().await;
    assert_eq!(proxy.call("MGET u:a1 u:email:a@x").await.texts(), ["ada", "ada"]);
    stack.sql.execute("UPDATE accounts SET name = 'eve'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("MGET u:a1 u:email:a@x").await.texts(), ["eve", "eve"]);
}

#[tokio::test]
async fn a_map_that_an_earlier_one_hides_is_refused() {
    let stack = Stack::start(ACCOUNTS).await;
    for keys in [["u:<id...>", "u:email:<email>"], ["u:<id>", "u:<email>"]] {
        let config = stack.proxy(&names(keys, "accounts"));
        let checked = config.run("check").await;
        assert_eq!(checked.code, Some(2), "{}", checked.output());
        checked.assert_mentions(&format!("hidden by the earlier map '{}'", keys[0]));
        config.expect_exit_2().await.assert_mentions("put this map first");
    }
}

#[tokio::test]
async fn a_bare_star_is_refused_with_a_hint() {
    let stack = Stack::start(USERS).await;
    let checked = stack.proxy(&map("user:<id>:*", "users", "aside", "")).run("check").await;
    assert_eq!(checked.code, Some(2), "{}", checked.output());
    checked.assert_mentions(&checked.place_of("user:<id>:*")).assert_mentions("<name...>");
}

#[tokio::test]
async fn no_copy_is_stored_under_a_spelling_that_an_earlier_map_takes() {
    let stack =
        Stack::start(&format!("{USERS}; INSERT INTO users (id, name) VALUES (12, 'twelve')")).await;
    let proxy = stack.proxy(&names(["u:1<id>", "u:<id>"], "users")).start().await;
    proxy.call("GET u:012").await.assert_error("belongs to an earlier map");
    assert_eq!(copy_of(&stack, "u:12").await, None);
    assert_eq!(proxy.call("GET u:12").await, "bob");
}
