//! Redis goes back in time, and brings back entries that had landed.

use super::{MAPS, PENDING, block_draining, visits};
use crate::harness::{Postgres, Proxy, Redis, Stack, USERS};

/// Saves Redis while some writes are queued. Then those land, with later ones and a change in SQL.
async fn save_and_move_on(stack: &Stack) -> Proxy {
    let proxy = stack.proxy(MAPS).set("changes.source", "proxy-only").start().await;
    let blocker = block_draining(stack).await;
    let writes = ["INCR visits:1", "INCR visits:2", "HSET user:1 name old", "DEL user:3"];
    proxy.client().await.pipeline(&writes).await;
    assert_eq!(stack.redis.client().await.call("SAVE").await, "OK");
    assert_eq!(proxy.call("INCRBY visits:1 100").await, 101);
    drop(blocker);
    let later = ["TL.WAIT", "HSET user:1 name new", "HSET user:3 name back", "TL.WAIT"];
    assert_eq!(proxy.client().await.pipeline(&later).await[3], "OK");
    stack.sql.execute("UPDATE users SET visits = visits + 10").await;
    proxy
}

async fn assert_rows_once_drained(stack: &Stack, proxy: &Proxy, expected: &str) {
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    let rows = "SELECT string_agg(name || '=' || visits, ' ' ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(rows).await, expected);
    assert_eq!(proxy.call("GET visits:1").await.text(), visits(stack, 1).await);
}

// Fails without: behind-fence
#[tokio::test]
async fn entries_that_a_restart_brings_back_land_no_second_time_and_new_increments_count() {
    let mut stack = Stack::start(USERS).await;
    save_and_move_on(&stack).await.kill().await;
    stack.redis.restart().await;
    assert_eq!(stack.redis.client().await.call(&format!("HLEN {PENDING}")).await, 4);

    let blocker = block_draining(&stack).await;
    let proxy = stack.proxy(MAPS).set("changes.source", "proxy-only").start().await;
    assert!(!proxy.call("INCRBY visits:1 1000").await.is_error());
    drop(blocker);
    assert_rows_once_drained(&stack, &proxy, "new=1111 bob=11 back=10").await;
}

// Fails without: behind-clock
#[tokio::test]
async fn going_back_in_time_is_noticed_on_a_connection_that_stays_open() {
    let redis = Redis::start_with(&["--enable-debug-command", "yes"]).await;
    let stack = Stack::of(Postgres::start().await, redis, USERS).await;
    let proxy = save_and_move_on(&stack).await;
    let blocker = block_draining(&stack).await;
    assert_eq!(stack.redis.client().await.call("DEBUG RELOAD NOSAVE").await, "OK");
    assert!(!proxy.call("INCRBY visits:1 1000").await.is_error());
    drop(blocker);
    assert_rows_once_drained(&stack, &proxy, "new=1111 bob=11 back=10").await;
}

#[tokio::test]
async fn a_rejected_write_that_is_brought_back_does_not_land_over_a_newer_value() {
    let mut stack = Stack::start(USERS).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let proxy = config.start().await;
    let blocker = block_draining(&stack).await;
    proxy.call("HSET user:2 email ada@example.com").await;
    assert_eq!(stack.redis.client().await.call("SAVE").await, "OK");
    drop(blocker);
    // The second wait follows a later delivery, so the rejection has been noted in Postgres.
    proxy.client().await.pipeline(&["TL.WAIT", "HSET user:2 email new", "TL.WAIT"]).await;
    stack.sql.execute("DELETE FROM users WHERE id = 1").await;
    proxy.kill().await;
    stack.redis.restart().await;

    assert_eq!(config.start().await.call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.value("SELECT email FROM users WHERE id = 2").await, "new");
}
