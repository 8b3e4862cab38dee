//! Redis or Postgres fails, before or in the middle of a command.

use futures_util::future::join_all;

use crate::harness::{Direction, Proxy, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{NAME, Pair, SOURCES, copy_of, warm};

async fn wait_for_reply(proxy: &Proxy, command: &str, expected: &str) {
    eventually(command, async || proxy.call(command).await == expected).await;
}

#[tokio::test]
async fn without_postgres_misses_and_writes_fail_and_other_keys_work() {
    for source in SOURCES {
        let mut stack = Stack::start(USERS).await;
        let proxy = stack
            .proxy(USER_MAPS)
            .set("changes.source", source)
            .set("postgres.timeout", "3s")
            .start()
            .await;
        stack.postgres.crash().await;
        for command in
            ["GET name:1", "GET name:404", "EXISTS user:1", "MGET plain name:2", "SET name:3 lost"]
        {
            proxy.call(command).await.assert_error("Postgres");
        }
        assert_eq!(proxy.call("SET plain works").await, "OK");

        stack.postgres.restart().await;
        wait_for_reply(&proxy, "SET name:1 back", "OK").await;
        warm(&stack, &proxy, "name:1", "back").await;
        assert_eq!(proxy.call("GET name:3").await, "cy");
    }
}

#[tokio::test]
async fn a_proxy_that_starts_without_postgres_serves_other_keys_and_recovers() {
    let mut stack = Stack::start(USERS).await;
    stack.postgres.stop().await;
    let proxy = stack.proxy(USER_MAPS).set("postgres.timeout", "3s").start_untrusted().await;
    assert_eq!(proxy.call("SET plain works").await, "OK");
    for command in ["GET name:1", "SET name:1 x", "GET user:7:lock"] {
        assert!(proxy.call(command).await.is_error(), "{command}");
    }
    stack.postgres.restart().await;
    proxy.wait_until_trusted().await;
    warm(&stack, &proxy, "name:1", "ada").await;
}

#[tokio::test]
async fn without_redis_reads_go_to_postgres_and_writes_are_refused() {
    for source in SOURCES {
        let mut stack = Stack::start(USERS).await;
        stack
            .sql
            .execute("INSERT INTO users (id, name) SELECT n, n FROM generate_series(100, 299) n")
            .await;
        let config =
            stack.proxy(USER_MAPS).set("changes.source", source).set("postgres.pool_size", 2);
        let proxy = config.set("redis.timeout", "3s").start().await;
        warm(&stack, &proxy, "name:1", "ada").await;
        let sessions =
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'throughline'";
        let sessions_before: usize = stack.sql.value(sessions).await.parse().unwrap();

        stack.redis.stop();
        stack.sql.execute("UPDATE users SET name = 'new' WHERE id = 1").await;
        assert_eq!(proxy.call("GET name:1").await, "new");
        proxy.call("GET name:404").await.assert_nil();
        join_all((100..300).map(async |id| {
            assert_eq!(proxy.call(&format!("GET name:{id}")).await.text(), id.to_string())
        }))
        .await;
        assert!(stack.sql.value(sessions).await.parse::<usize>().unwrap() <= sessions_before + 2);

        proxy.call("SET name:2 refused").await.assert_error("Redis");
        assert_eq!(stack.sql.value("SELECT name FROM users WHERE id = 2").await, "bob");
        assert!(proxy.call("GET plain").await.is_error());

        stack.redis.restart().await;
        wait_for_reply(&proxy, "SET name:2 back", "OK").await;
        warm(&stack, &proxy, "name:1", "new").await;
    }
}

#[tokio::test]
async fn a_proxy_that_starts_without_redis_recovers() {
    let mut stack = Stack::start(USERS).await;
    stack.redis.stop();
    let proxy = stack.proxy(USER_MAPS).set("redis.timeout", "3s").start_untrusted().await;
    // Until Redis has been reached, nobody knows who may read what.
    proxy.call("GET name:1").await.assert_error("Redis");
    stack.redis.restart().await;
    wait_for_reply(&proxy, "GET name:1", "ada").await;
    warm(&stack, &proxy, "name:1", "ada").await;
}

#[tokio::test]
async fn a_write_whose_begin_fails_leaves_postgres_untouched() {
    let pair = Pair::start_with(|config| config.set("redis.timeout", "3s")).await;
    let begin = pair.a.redis.hold_script("begin");
    pair.a.call("SET name:1 refused").await.assert_error("Redis");
    assert!(begin.is_reached());
    assert_eq!(pair.stack.sql.value("SELECT name FROM users WHERE id = 1 FOR UPDATE").await, "ada");
}

#[tokio::test]
async fn a_failed_finish_is_retried() {
    // An intent outlasts this timeout, so only a retry can let the key be cached before the test ends.
    let pair = Pair::start_with(|config| {
        config.set("changes.source", "proxy-only").set("postgres.timeout", "5m")
    })
    .await;
    pair.warm("name:1", "ada").await;
    let finish = pair.a.redis.hold_script("finish");
    let mut writer = pair.a.send("SET name:1 new").await;
    finish.reached().await;
    pair.a.redis.refuse(true);
    finish.cut();
    assert_eq!(writer.read().await, "OK");
    assert_eq!(pair.b.call("GET name:1").await, "new");
    assert_eq!(copy_of(&pair.stack, "name:1").await, None);

    pair.a.redis.refuse(false);
    warm(&pair.stack, &pair.b, "name:1", "new").await;
}

#[tokio::test]
async fn a_write_whose_outcome_is_unknown_says_so_and_is_not_repeated() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        assert_eq!(pair.b.call("HGET user:1 visits").await, "0");
        let committed = pair.a.postgres.hold(Direction::ToClient, "COMMIT\0");
        let mut writer = pair.a.send("HINCRBY user:1 visits 1").await;
        committed.reached().await;
        committed.cut();
        writer.read().await.assert_error("-ERR outcome unknown");
        for proxy in pair.both() {
            assert_eq!(proxy.call("HGET user:1 visits").await, "1");
        }
    }
}

#[tokio::test]
async fn a_commit_that_lands_after_its_timeout_is_not_hidden_by_the_cache() {
    let pair = Pair::start_with(|config| {
        config.set("changes.source", "proxy-only").set("postgres.timeout", "3s")
    })
    .await;
    pair.warm(NAME, "old").await;
    pair.stack.postgres.set("synchronous_standby_names", "nobody").await;
    pair.a.call(&format!("SET {NAME} new")).await.assert_error("-ERR outcome unknown");
    assert!(!pair.b.call(&format!("GET {NAME}")).await.is_error());
    pair.stack.postgres.set("synchronous_standby_names", "").await;
    pair.wait_for_name("new").await;
    pair.assert_reads(NAME, Some("new")).await;
}

#[tokio::test]
async fn scripts_survive_script_flush() {
    let pair = Pair::start("wal").await;
    let mut redis = pair.stack.redis.client().await;
    assert_eq!(redis.call("SCRIPT FLUSH").await, "OK");
    assert_eq!(pair.a.call("GET name:1").await, "ada");
    assert_eq!(copy_of(&pair.stack, "name:1").await.as_deref(), Some("ada"));

    let finish = pair.a.redis.hold_script("finish");
    assert_eq!(redis.call("SCRIPT FLUSH").await, "OK");
    let mut writer = pair.a.send("SET name:1 new").await;
    finish.reached().await;
    assert_eq!(redis.call("SCRIPT FLUSH").await, "OK");
    finish.release();
    assert_eq!(writer.read().await, "OK");
    pair.warm("name:1", "new").await;

    assert_eq!(redis.call("SCRIPT FLUSH").await, "OK");
    pair.change("UPDATE users SET name = 'newer'").await;
    pair.assert_reads("name:1", Some("newer")).await;
}

#[tokio::test]
async fn a_full_redis_still_drops_copies() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    pair.warm("name:2", "bob").await;
    assert_eq!(pair.stack.redis.client().await.call("CONFIG SET maxmemory 1").await, "OK");
    assert_eq!(pair.a.call("SET name:1 new").await, "OK");
    pair.change("UPDATE users SET name = 'new' WHERE id = 2").await;
    for (key, value) in [("name:1", "new"), ("name:2", "new"), ("name:3", "cy")] {
        pair.assert_reads(key, Some(value)).await;
    }
}
