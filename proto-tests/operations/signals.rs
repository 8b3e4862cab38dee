//! SIGTERM drains; SIGHUP reloads.

use std::fs;

use crate::harness::{Client, Proxy, Sql, Stack, USER_MAPS, USERS, eventually};

const EMAIL_MAP: &str = r#"
[[map]]
key = "email:<id>"
table = "users"
mode = "read-through"
string = "email"
"#;

/// Starts a write that stays in Postgres until the returned session commits.
async fn start_blocked_write(stack: &Stack, proxy: &Proxy) -> (Client, Sql) {
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    let writer = proxy.send("SET name:1 drained").await;
    stack.sql.wait_for("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted", "t").await;
    (writer, locker)
}

fn edit_and_reload(proxy: &Proxy, edit: impl FnOnce(String) -> String) {
    fs::write(&proxy.config_path, edit(fs::read_to_string(&proxy.config_path).unwrap())).unwrap();
    proxy.signal(libc::SIGHUP);
}

#[tokio::test]
async fn sigterm_answers_the_write_in_flight_and_exits_0() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("shutdown_timeout", "10m").start().await;
    let mut idle = proxy.client().await;
    assert_eq!(idle.call("PING").await, "PONG");
    let _blocked_for_ever = proxy.send("BLPOP queue 0").await;
    let mut redis = stack.redis.client().await;
    eventually("BLPOP to block", async || {
        redis.info("INFO clients").await["blocked_clients"] == "1"
    })
    .await;
    let (mut writer, locker) = start_blocked_write(&stack, &proxy).await;

    proxy.signal(libc::SIGTERM);
    idle.assert_closed().await;
    assert_eq!(proxy.http_get("/readyz").await.0, 503);
    assert_eq!(proxy.http_get("/healthz").await.0, 200);
    locker.execute("COMMIT").await;

    assert_eq!(writer.read().await, "OK");
    assert_eq!(proxy.process.wait().await.code(), Some(0));
    assert_eq!(stack.sql.value("SELECT name FROM users WHERE id = 1").await, "drained");
    stack.sql.wait_for("SELECT count(*) FROM pg_replication_slots", "0").await;
}

#[tokio::test]
async fn shutdown_timeout_bounds_the_drain() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("postgres.timeout", "10m");
    let proxy = config.set("shutdown_timeout", "100ms").start().await;
    let _stuck = start_blocked_write(&stack, &proxy).await;
    assert_eq!(proxy.terminate().await.code(), Some(0));
    assert_eq!(stack.sql.value("SELECT name FROM users WHERE id = 1").await, "ada");
}

#[tokio::test]
async fn sighup_adds_and_changes_maps_under_an_open_connection() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let mut client = proxy.client().await;
    client.call("GET email:1").await.assert_nil();
    assert_eq!(client.call("GET name:1").await, "ada");

    edit_and_reload(&proxy, |text| {
        text.replace("string = \"name\"", "string = \"visits\"") + EMAIL_MAP
    });
    eventually("the new map", async || client.call("GET email:1").await == "ada@example.com").await;
    assert_eq!(client.call("GET name:1").await, "0");

    proxy.wait_until_trusted().await;
    assert_eq!(client.call("GET name:1").await, "0");
    assert_eq!(client.call("GET email:1").await, "ada@example.com");
    stack.sql.execute("UPDATE users SET email = 'new' WHERE id = 1").await;
    assert_eq!(client.call("TL.WAIT").await, "OK");
    assert_eq!(client.call("GET email:1").await, "new");
}

#[tokio::test]
async fn sighup_with_a_bad_file_leaves_the_old_configuration_running() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let good = fs::read_to_string(&proxy.config_path).unwrap();
    let mut client = proxy.client().await;
    assert_eq!(stack.redis.client().await.call("SET email:1 not-ours").await, "OK");
    let not_owned =
        "CREATE TABLE theirs (id int PRIMARY KEY, email text); GRANT SELECT ON theirs TO app";
    stack.postgres.admin().await.execute(not_owned).await;
    let faults = [
        (good.clone() + &EMAIL_MAP.replace("users", "theirs"), "ALTER PUBLICATION"),
        (good.replace("string =", "strung ="), "strung"),
        (good.replace("string = \"name\"", "string = \"no_such_column\""), "no_such_column"),
        (good.clone() + EMAIL_MAP, "--purge-existing-keys"),
    ];
    for (text, complaint) in faults {
        edit_and_reload(&proxy, |_| text);
        proxy.wait_for_log(complaint).await;
        assert_eq!(client.call("GET name:1").await, "ada");
    }
    assert_eq!(client.call("GET email:1").await, "not-ours");
    super::assert_caches_and_follows(&proxy, &stack.sql).await;
}
