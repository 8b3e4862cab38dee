//! Loads from `replica_url`.

use crate::harness::{Direction, Postgres, Proxy, Relay, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{ID, NAME, Relayed};

async fn loading_from(stack: &Stack, standby: &Relay) -> Proxy {
    let url = format!("postgres://app@{}/shop", standby.address());
    stack
        .proxy(USER_MAPS)
        .set("postgres.replica_url", url)
        .set("postgres.timeout", "4s")
        .start()
        .await
}

async fn standby_loads(proxy: &Proxy, outcome: &str) -> u64 {
    let (_, metrics) = proxy.http_get("/metrics").await;
    let name = format!("throughline_standby_loads_total{{outcome=\"{outcome}\"}} ");
    metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).unwrap_or(0)
}

/// Misses until the standby has been tried with this outcome. Each must give `expected`.
async fn miss_until(proxy: &Proxy, outcome: &str, expected: &str) {
    let before = standby_loads(proxy, outcome).await;
    eventually(&format!("a load with the outcome {outcome}"), async || {
        proxy.call("TL.EVICT name:1").await;
        assert_eq!(proxy.call("GET name:1").await, expected);
        standby_loads(proxy, outcome).await > before
    })
    .await;
}

#[tokio::test]
async fn a_standby_serves_misses_only_while_it_has_every_commit() {
    let stack = Stack::start(USERS).await;
    let standby = stack.postgres.standby().await;
    let relay = Relay::to(standby.address()).await;
    let rows_sent = relay.count(Direction::ToClient, "ada");
    let proxy = loading_from(&stack, &relay).await;
    miss_until(&proxy, "used", "ada").await;
    assert!(rows_sent.get() > 0);

    let admin = standby.admin().await;
    admin.execute("SELECT pg_wal_replay_pause()").await;
    admin.wait_for("SELECT pg_get_wal_replay_pause_state()", "paused").await;
    assert_eq!(proxy.call("SET name:1 proxy").await, "OK");
    miss_until(&proxy, "behind", "proxy").await;
    stack
        .sql
        .execute("SET synchronous_commit = off; UPDATE users SET name = 'sql' WHERE id = 1")
        .await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    miss_until(&proxy, "behind", "sql").await;

    admin.execute("SELECT pg_wal_replay_resume()").await;
    miss_until(&proxy, "used", "sql").await;
}

#[tokio::test]
async fn misses_go_to_the_primary_while_the_standby_is_down_or_silent() {
    let stack = Stack::start(USERS).await;
    let mut standby = stack.postgres.standby().await;
    standby.stop().await;
    let relay = Relay::to(standby.address()).await;
    let proxy = loading_from(&stack, &relay).await;
    miss_until(&proxy, "failed", "ada").await;
    standby.restart().await;
    miss_until(&proxy, "used", "ada").await;
    let _silence = relay.pause();
    miss_until(&proxy, "failed", "ada").await;
}

#[tokio::test]
async fn a_promoted_standby_or_another_server_is_not_believed() {
    let stack = Stack::start(USERS).await;
    let standby = stack.postgres.standby().await;
    let relay = Relay::to(standby.address()).await;
    let proxy = loading_from(&stack, &relay).await;
    standby.promote().await;
    let diverge =
        "UPDATE users SET name = 'other'; CREATE TABLE ahead AS SELECT generate_series(1, 99999)";
    standby.sql().await.execute(diverge).await;
    miss_until(&proxy, "failed", "ada").await;

    let of_another_timeline: Postgres = standby.standby().await;
    relay.redirect(of_another_timeline.address());
    for _ in 0..2 {
        miss_until(&proxy, "failed", "ada").await;
    }
    assert_eq!(standby_loads(&proxy, "used").await, 0);
}

#[tokio::test]
async fn a_write_that_only_the_standby_shows_yet_is_not_read() {
    let stack = Stack::start(USERS).await;
    let standby = stack.postgres.standby().await;
    let relay = Relay::to(standby.address()).await;
    let proxy = loading_from(&stack, &relay).await;
    let writer = stack.proxy(USER_MAPS).start().await;
    miss_until(&proxy, "used", "ada").await;
    proxy.call("TL.EVICT name:1").await;

    stack.postgres.set("synchronous_standby_names", "nobody").await;
    let held = relay.hold(Direction::ToServer, "BEGIN");
    let mut reader = proxy.send("GET name:1").await;
    held.reached().await;
    let _unacknowledged = writer.send("SET name:1 early").await;
    standby.sql().await.wait_for("SELECT name FROM users WHERE id = 1", "early").await;
    held.release();
    assert_eq!(reader.read().await, "ada");
}

// Fails without: standby-per-reader
#[tokio::test]
async fn a_reader_that_needs_the_primary_does_not_take_the_others_there() {
    /// With this many batches under way, the next one gathers all who come.
    const BATCHES_AT_ONCE: usize = 5;
    let stack = Stack::start(&format!("{USERS} INSERT INTO users VALUES ({ID}, 'old')")).await;
    let standby = stack.postgres.standby().await;
    let to_standby = Relay::to(standby.address()).await;
    let config = stack.proxy(USER_MAPS).set("changes.source", "proxy-only");
    let url = format!("postgres://app@{}/shop", to_standby.address());
    let writer = Relayed::start(&stack, config.clone()).await;
    let proxy = Relayed::start(&stack, config.set("postgres.replica_url", url)).await;

    let update = writer.postgres.hold(Direction::ToServer, "unfinished");
    let _writing = writer.send(&format!("APPEND {NAME} unfinished")).await;
    update.reached().await;
    assert_eq!(proxy.call(&format!("GET {NAME}")).await, "old");

    let batches = proxy.redis.count(Direction::ToServer, "\r\nacquire\r\n");
    let first_wave = proxy.redis.hold_script("acquire");
    let mut readers = Vec::new();
    for batch in 1..=BATCHES_AT_ONCE {
        readers.push(proxy.send(&format!("GET {NAME}")).await);
        eventually("the next batch", async || batches.get() == batch).await;
    }
    let mut of_busy_key = proxy.send(&format!("GET {NAME}")).await;
    let mut of_quiet_key = proxy.send("GET name:1").await;
    assert_eq!(proxy.call("PING").await, "PONG");
    let loads = to_standby.count(Direction::ToServer, "throughline load");
    let busy_key_loads = to_standby.count(Direction::ToServer, ID);
    first_wave.release();
    assert_eq!(of_busy_key.read().await, "old");
    assert_eq!(of_quiet_key.read().await, "ada");
    assert_eq!(batches.get(), BATCHES_AT_ONCE + 1, "the two readers were not in one batch");
    assert_eq!((loads.get(), busy_key_loads.get()), (1, 0));
}
