//! A load that is slow, shared or cut short.

use crate::harness::{Direction, Postgres, Redis, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{ID, NAME, Pair, SOURCES, USER, copy_of, lock, wait_until_blocked};

/// Stalls A between its SELECT of `key` and its fill while `change` runs.
async fn stall_a_load_during(pair: &Pair, key: &str, change: impl Future<Output = ()>) {
    let fill = pair.a.redis.hold_script("fill");
    let mut reader = pair.a.send(&format!("GET {key}")).await;
    fill.reached().await;
    change.await;
    fill.release();
    assert!(!reader.read().await.is_error());
}

// Fails without: reader-cas
#[tokio::test]
async fn a_slow_load_does_not_overwrite_a_newer_write() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        for (key, evicted) in [("name:1", true), ("name:2", false)] {
            stall_a_load_during(&pair, key, async {
                assert_eq!(pair.b.call(&format!("SET {key} new")).await, "OK");
                if evicted {
                    pair.stack.redis.client().await.call(&format!("DEL {key}")).await;
                }
            })
            .await;
            pair.assert_reads(key, Some("new")).await;
        }
    }
}

#[tokio::test]
async fn a_slow_load_does_not_outlive_an_sql_change() {
    let pair = Pair::start("wal").await;
    for (key, sql, expected) in [
        ("name:1", "UPDATE users SET name = 'new' WHERE id = 1", Some("new")),
        ("name:404", "INSERT INTO users (id, name) VALUES (404, 'found')", Some("found")),
        ("name:2", "DELETE FROM users WHERE id = 2", None),
        ("name:3", "TRUNCATE users", None),
    ] {
        stall_a_load_during(&pair, key, async {
            pair.stack.sql.execute(sql).await;
            assert_eq!(pair.b.call("TL.WAIT 50000").await, "OK");
        })
        .await;
        pair.assert_reads(key, expected).await;
    }
}

#[tokio::test]
async fn a_slow_load_does_not_outlive_a_flush() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        for (key, mut flusher) in
            [("name:1", pair.b.client().await), ("name:2", pair.stack.redis.client().await)]
        {
            eventually("A to cache again", async || {
                pair.a.call(&format!("GET {NAME}")).await;
                copy_of(&pair.stack, NAME).await.is_some()
            })
            .await;
            stall_a_load_during(&pair, key, async {
                assert_eq!(pair.b.call(&format!("SET {key} new")).await, "OK");
                assert_eq!(flusher.call("FLUSHALL").await, "OK");
            })
            .await;
            pair.assert_reads(key, Some("new")).await;
        }
    }
}

#[tokio::test]
async fn an_evicting_del_shows_an_sql_update_at_once() {
    let pair = Pair::start("proxy-only").await;
    pair.warm("name:1", "ada").await;
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    assert_eq!(pair.a.client().await.pipeline(&["DEL name:1", "GET name:1"]).await[1], "new");
    pair.assert_reads("name:1", Some("new")).await;

    stall_a_load_during(&pair, "name:2", async {
        pair.stack.sql.execute("UPDATE users SET name = 'newer'").await;
        assert_eq!(pair.b.call("DEL name:2").await, 0);
    })
    .await;
    pair.assert_reads("name:2", Some("newer")).await;
}

#[tokio::test]
async fn a_reader_does_not_share_a_load_that_is_older_than_a_write() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        let selected = pair.a.postgres.hold_reply_to(ID);
        let mut early = pair.a.send(&format!("GET {NAME}")).await;
        selected.reached().await;
        assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
        let mut late = pair.a.send(&format!("GET {NAME}")).await;
        assert_eq!(pair.a.call("PING").await, "PONG");
        selected.release();
        assert_eq!(late.read().await, "new");
        assert!(!early.read().await.is_error());
    }
}

// Fails without: shared-load
#[tokio::test]
async fn two_hundred_misses_on_two_proxies_cause_at_most_two_selects() {
    let stack = Stack::of(
        Postgres::start_with(&["log_statement = all"]).await,
        Redis::start().await,
        USERS,
    )
    .await;
    let config = stack.proxy(USER_MAPS);
    let pair = Pair::of(stack, config).await;

    let table = lock(&pair.stack, "LOCK users").await;
    let mut clients = Vec::new();
    for (blocked, proxy) in [(1, &pair.a), (2, &pair.b)] {
        for _ in 0..100 {
            clients.push(proxy.send("GET name:1").await);
        }
        assert_eq!(proxy.call("PING").await, "PONG");
        wait_until_blocked(&pair.stack, blocked).await;
    }
    table.execute("COMMIT").await;
    for client in &mut clients {
        assert_eq!(client.read().await, "ada");
    }

    let log = pair.stack.postgres.process().log();
    let selects = log
        .lines()
        .filter(|line| line.contains("LOG:") && line.contains("throughline load"))
        .count();
    assert!((1..=2).contains(&selects), "{selects} SELECTs");
}

#[tokio::test]
async fn a_proxy_killed_in_mid_load_holds_nobody_up() {
    let pair = Pair::start("wal").await;
    let fill = pair.a.redis.hold_script("fill");
    let _reader = pair.a.send("GET name:1").await;
    fill.reached().await;
    pair.a.kill().await;
    fill.cut();
    assert_eq!(pair.b.call("GET name:1").await, "ada");
    assert_eq!(pair.b.call("SET name:1 new").await, "OK");
    assert_eq!(pair.b.call("GET name:1").await, "new");
}

#[tokio::test]
async fn a_load_that_fails_gives_its_token_back() {
    let pair = Pair::start("proxy-only").await;
    let select = pair.a.postgres.hold(Direction::ToServer, ID);
    let mut reader = pair.a.send(&format!("HGETALL {USER}")).await;
    select.reached().await;
    assert_eq!(pair.stack.redis.client().await.call("HLEN throughline:guards").await, 1);
    pair.a.postgres.refuse(true);
    pair.a.postgres.cut();
    reader.read().await.assert_error("Postgres");
    assert_eq!(pair.stack.redis.client().await.call("EXISTS throughline:guards").await, 0);
}

// Fails without: snapshot
#[tokio::test]
async fn mget_never_mixes_a_copy_with_a_later_load() {
    for (source, in_memory) in
        SOURCES.into_iter().flat_map(|source| [(source, false), (source, true)])
    {
        let pair = Pair::start(source).await;
        let warmer = if in_memory { &pair.a } else { &pair.b };
        crate::pair::warm(&pair.stack, warmer, "name:1", "ada").await;
        let select = pair.a.postgres.hold(Direction::ToServer, ID);
        let mut reader = pair.a.send(&format!("MGET name:1 {NAME}")).await;
        select.reached().await;
        assert_eq!(pair.b.call(&format!("MSET name:1 new {NAME} new")).await, "OK");
        select.release();
        let names = reader.read().await.texts();
        assert!(names == ["new", "new"] || names == ["ada", "old"], "a torn read: {names:?}");
    }
}

// Fails without: epoch
#[tokio::test]
async fn a_fill_in_flight_does_not_survive_a_purge() {
    let pair = Pair::start("wal").await;
    let fill = pair.a.redis.hold_script("fill");
    let mut reader = pair.a.send("GET name:1").await;
    fill.reached().await;
    pair.stack.sql.execute("TRUNCATE users").await;
    crate::pair::catch_up(&pair.b).await;
    pair.b.wait_until_trusted().await;
    fill.release();
    assert_eq!(reader.read().await, "ada");
    pair.b.call("GET name:1").await.assert_nil();
}
