//! Which changes evict which keys.

use super::*;
use crate::pair::catch_up;

const SHOP: &str = "
    CREATE TABLE products (id int PRIMARY KEY, shelf text, notes text, views int DEFAULT 0);
    ALTER TABLE products REPLICA IDENTITY FULL;
    ALTER TABLE products ALTER notes SET STORAGE EXTERNAL;
    CREATE TABLE prices (product_id int, views int, PRIMARY KEY (product_id, views));
    INSERT INTO products (id, shelf, notes) VALUES (1, 'a', repeat('x', 9000)), (2, 'a', ''), (3, 'b', '');
";
const MAPS: &str = r#"
[[map]]
key = "product:<id>"
table = "products"
mode = "aside"
also_evict_on = [{ table = "prices", id = "product_id" }]
ignore_columns = ["views"]
fill_timeout = "10min"

[[map]]
key = "shelf:<shelf>"
table = "products"
mode = "aside"
fill_timeout = "10min"

[[map]]
key = "row:<id>"
table = "products"
mode = "write-through"
hash = ["notes", "views"]
on_del = "delete-row"
"#;
const KEYS: [&str; 4] = ["product:1", "product:4", "shelf:a", "shelf:b"];

/// Fills the keys, runs `change`, and returns the keys that it evicted.
async fn evicted_by(stack: &Stack, proxy: &Proxy, change: impl Future<Output = ()>) -> String {
    for key in KEYS {
        set(proxy, key, "cached").await;
    }
    change.await;
    let mut evicted = Vec::new();
    for key in KEYS {
        evicted.extend(copy_of(stack, key).await.is_none().then_some(key));
    }
    evicted.join(" ")
}

#[tokio::test]
async fn sql_evicts_the_keys_of_the_old_row_and_the_new() {
    let stack = Stack::start(SHOP).await;
    let proxy = stack.proxy(MAPS).start().await;
    for (sql, expected) in [
        ("UPDATE products SET shelf = 'b' WHERE id = 2", "shelf:a shelf:b"),
        ("UPDATE products SET views = views + 1 WHERE id = 1", "shelf:a"),
        ("UPDATE products SET views = 9, notes = NULL WHERE id = 1", "product:1 shelf:a"),
        ("INSERT INTO products (id, shelf) VALUES (4, 'b')", "product:4 shelf:b"),
        ("INSERT INTO prices VALUES (1, 10)", "product:1"),
        ("UPDATE prices SET views = 11", "product:1"),
        ("UPDATE prices SET product_id = 4", "product:1 product:4"),
        ("DELETE FROM products WHERE id = 1", "product:1 shelf:a"),
    ] {
        let change = async {
            stack.sql.execute(sql).await;
            catch_up(&proxy).await;
        };
        assert_eq!(evicted_by(&stack, &proxy, change).await, expected, "{sql}");
    }
}

#[tokio::test]
async fn a_write_through_the_proxy_evicts_them_with_no_follower() {
    let stack = Stack::start(SHOP).await;
    let proxy = stack.proxy(MAPS).set("changes.source", "proxy-only").start().await;
    for (command, expected) in [
        ("HINCRBY row:1 views 1", "shelf:a"),
        ("HSET row:1 views 5 notes new", "product:1 shelf:a"),
        ("HINCRBY row:4 views 1", "product:4"),
        ("DEL row:1", "product:1 shelf:a"),
    ] {
        let change = async { assert!(!proxy.call(command).await.is_error()) };
        assert_eq!(evicted_by(&stack, &proxy, change).await, expected, "{command}");
    }
}

#[tokio::test]
async fn nothing_is_ignored_when_the_stream_lacks_the_old_row() {
    let stack = Stack::start(USERS).await;
    let map =
        "[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\nignore_columns = ['visits']";
    let proxy = stack.proxy(map).start().await;
    fill(&proxy, "page:1", "ada").await;
    stack.sql.execute("UPDATE users SET visits = 1, name = NULL, email = NULL").await;
    catch_up(&proxy).await;
    assert_copy(&stack, "page:1", None).await;
}

#[tokio::test]
async fn a_huge_change_leaves_a_bounded_ledger_that_still_covers_every_key() {
    let stack = Stack::start(USERS).await;
    let map = "[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\nfill_timeout = '10min'";
    let proxy = stack.proxy(map).start().await;
    // Stands in for the first 97,000 rows, which would only make the test slow.
    let crowd = "for n = 1, 97000 do redis.call('HSET', KEYS[1], n, cmsgpack.pack({2^52})) end";
    let mut redis = stack.redis.client().await;
    redis.call_args(&["EVAL", crowd, "1", "throughline:ledger"]).await.assert_nil();
    miss(&proxy, "page:4999").await;
    stack.sql.execute("INSERT INTO users (id) SELECT generate_series(10, 5000)").await;
    catch_up(&proxy).await;
    proxy.wait_until_trusted().await;
    let records = redis.call("HLEN throughline:ledger").await.integer();
    assert!(records <= 100_000, "{records} records");
    set(&proxy, "page:4999", "old").await;
    assert_copy(&stack, "page:4999", None).await;
    set(&proxy, "page:5000", "old").await;
    assert!((1..=LONG_MS).contains(&life_ms(&stack, "page:5000").await));
}

#[tokio::test]
async fn a_plain_set_evicts_a_key_that_ignores_other_columns() {
    let stack = Stack::start(USERS).await;
    let map =
        "[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\nignore_columns = ['visits']";
    let config = stack.proxy(&format!("{map}\n{USER_MAPS}")).set("changes.source", "proxy-only");
    let proxy = config.start().await;
    fill(&proxy, "page:1", "ada").await;
    assert_copy(&stack, "page:1", Some("ada")).await;
    assert_eq!(proxy.call("SET name:1 new").await, "OK");
    assert_copy(&stack, "page:1", None).await;
}
