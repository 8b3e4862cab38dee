//! The replication slot, and what it may and may not do to Postgres.

use std::time::Duration;

use futures_util::future::join_all;

use super::wait_for_slots;
use crate::harness::{Sql, Stack, USER_MAPS, USERS, eventually, send_signal};
use crate::pair::{Pair, catch_up, copy_of, lock, warm};

const MAX_STALENESS: Duration = Duration::from_secs(2);

async fn pair_with_a_short_bound() -> Pair {
    let bound = humantime::format_duration(MAX_STALENESS).to_string();
    let pair = Pair::start_with(|config| config.set("changes.max_staleness", bound)).await;
    pair.warm("name:1", "ada").await;
    pair
}

/// The promise is about time, so here a sleep is the test.
async fn update_and_outlast_the_bound(stack: &Stack) {
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    tokio::time::sleep(MAX_STALENESS).await;
}

async fn wait_for_a_hanging_commit(stack: &Stack) {
    let hanging = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE 'UPDATE%'";
    stack.sql.wait_for(hanging, "1").await;
}

// Fails without: visibility
#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_applied_once_it_shows() {
    let pair = pair_with_a_short_bound().await;
    pair.stack.postgres.set("synchronous_standby_names", "nobody").await;
    let writer = pair.stack.postgres.sql().await;
    tokio::join!(writer.execute("UPDATE users SET name = 'new'"), async {
        wait_for_a_hanging_commit(&pair.stack).await;
        eventually("the follower to drop the copy too early, or to wait", async || {
            copy_of(&pair.stack, "name:1").await.is_none() || pair.a.info("trusted").await == "no"
        })
        .await;
        pair.assert_reads("name:1", Some("ada")).await;
        pair.stack.postgres.set("synchronous_standby_names", "").await;
    });
    catch_up(&pair.a).await;
    pair.wait_until_trusted().await;
    pair.assert_reads("name:1", Some("new")).await;
}

#[tokio::test]
async fn a_commit_that_hangs_from_before_the_start_is_not_missed() {
    let stack =
        Stack::start(&format!("{USERS}; CREATE PUBLICATION throughline FOR TABLE users")).await;
    stack.postgres.set("synchronous_standby_names", "nobody").await;
    let writer = stack.postgres.sql().await;
    let ((), proxy) = tokio::join!(writer.execute("UPDATE users SET name = 'new'"), async {
        wait_for_a_hanging_commit(&stack).await;
        let proxy =
            stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start_untrusted().await;
        assert_eq!(proxy.call("GET name:1").await, "ada");
        stack.postgres.set("synchronous_standby_names", "").await;
        proxy
    });
    proxy.wait_until_trusted().await;
    warm(&stack, &proxy, "name:1", "new").await;
}

#[tokio::test]
async fn the_proxy_never_becomes_a_synchronous_standby() {
    let pair = pair_with_a_short_bound().await;
    let _standby = pair.stack.postgres.standby().await;
    let admin = pair.stack.postgres.admin().await;
    for names in ["*", "ANY 1 (walreceiver, \"Throughline\")"] {
        pair.stack.postgres.set("synchronous_standby_names", names).await;
        eventually("the reason", async || {
            pair.b.info("reason").await.contains("synchronous_standby_names")
        })
        .await;
        admin
            .wait_for(
                "SELECT string_agg(application_name, ',') FROM pg_stat_replication",
                "walreceiver",
            )
            .await;
        pair.b.wait_for_log("synchronous_standby_names").await;
        assert_eq!(pair.a.call("SET name:2 written").await, "OK");
        pair.change(&format!("UPDATE users SET name = '{names}'")).await;
        pair.assert_reads("name:1", Some(names)).await;

        pair.stack.postgres.set("synchronous_standby_names", "walreceiver").await;
        pair.wait_until_trusted().await;
    }
}

#[tokio::test]
async fn the_slot_advances_while_only_another_database_is_written() {
    let stack = Stack::start(USERS).await;
    let _proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start().await;
    let admin = stack.postgres.admin().await;
    admin.execute("CREATE DATABASE busy").await;
    let busy = Sql::connect(&stack.postgres.url_for("postgres", "busy")).await;
    busy.execute("CREATE TABLE t AS SELECT repeat('x', 1000) FROM generate_series(1, 50000)").await;
    let written = admin.value("SELECT pg_current_wal_lsn()").await;
    eventually("the slot to release the WAL", async || {
        // The slot's restart point moves only at the records that a checkpoint, or a 15 s timer, writes.
        admin.execute("CHECKPOINT").await;
        let released =
            format!("SELECT bool_and(restart_lsn >= '{written}') FROM pg_replication_slots");
        admin.optional(&released).await.as_deref() == Some("t")
    })
    .await;
}

#[tokio::test]
async fn thirty_proxies_share_one_slot_and_leave_none() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("postgres.pool_size", 1).set("threads", 1);
    let proxies = join_all((0..30).map(|_| config.start())).await;
    wait_for_slots(&stack, 1).await;
    assert_eq!(stack.sql.value("SELECT temporary FROM pg_replication_slots").await, "t");
    let roles = join_all(proxies.iter().map(|proxy| proxy.info("follower"))).await;
    assert_eq!(roles.iter().filter(|role| *role == "leader").count(), 1);
    drop(proxies);
    wait_for_slots(&stack, 0).await;
}

#[tokio::test]
async fn a_frozen_walsender_cannot_stretch_the_bound() {
    let pair = pair_with_a_short_bound().await;
    let walsender = pair.stack.sql.value("SELECT active_pid FROM pg_replication_slots").await;
    send_signal(walsender.parse().unwrap(), libc::SIGSTOP);
    update_and_outlast_the_bound(&pair.stack).await;
    for proxy in pair.both() {
        assert_eq!(proxy.call("GET name:1").await, "new");
    }
    // The follower gives up on the silent stream, and opens another.
    pair.wait_until_trusted().await;
    pair.warm("name:1", "new").await;
}

// Fails without: staleness
#[tokio::test]
async fn a_frozen_follower_cannot_stretch_the_bound() {
    let pair = pair_with_a_short_bound().await;
    pair.b.freeze();
    update_and_outlast_the_bound(&pair.stack).await;
    assert_eq!(pair.a.call("GET name:1").await, "new");

    pair.a.wait_for_info("follower", "leader").await;
    warm(&pair.stack, &pair.a, "name:1", "new").await;
    pair.change("UPDATE users SET name = 'newer'").await;
    pair.b.thaw();
    pair.assert_reads("name:1", Some("newer")).await;
    pair.b.wait_for_info("follower", "standby").await;
    wait_for_slots(&pair.stack, 1).await;
    pair.wait_until_trusted().await;
}

#[tokio::test]
async fn heartbeats_that_arrive_late_do_not_renew_trust() {
    let pair = pair_with_a_short_bound().await;
    pair.b.postgres.delay(MAX_STALENESS + Duration::from_secs(1));
    update_and_outlast_the_bound(&pair.stack).await;
    assert_eq!(pair.a.call("GET name:1").await, "new");
    pair.stack.sql.execute("UPDATE users SET name = 'newer'").await;
    tokio::time::sleep(MAX_STALENESS).await;
    assert_eq!(pair.a.call("GET name:1").await, "newer");
}

#[tokio::test]
async fn without_postgres_a_warm_key_gets_an_error_once_the_bound_has_passed() {
    let mut pair = pair_with_a_short_bound().await;
    pair.stack.postgres.crash().await;
    tokio::time::sleep(MAX_STALENESS).await;
    for proxy in pair.both() {
        proxy.call("GET name:1").await.assert_error("Postgres");
        assert!(proxy.info("reason").await.contains("Postgres"), "{}", proxy.info("reason").await);
    }
}

#[tokio::test]
async fn a_long_transaction_delays_trust_but_not_reads() {
    let stack = Stack::start(USERS).await;
    let open = lock(&stack, "UPDATE users SET name = 'new' WHERE id = 1").await;
    let proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start_untrusted().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    assert_eq!(proxy.call("SET name:2 written").await, "OK");
    eventually("the reason", async || proxy.info("reason").await.contains("running transactions"))
        .await;
    open.execute("COMMIT").await;
    proxy.wait_until_trusted().await;
    warm(&stack, &proxy, "name:1", "new").await;
}

#[tokio::test]
async fn a_lock_on_a_mapped_table_does_not_end_trust() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    let _migration = lock(&pair.stack, "LOCK users").await;
    catch_up(&pair.a).await;
    pair.assert_reads("name:1", Some("ada")).await;
}

#[tokio::test]
async fn tl_wait_outlasts_the_longest_bound_in_the_fleet() {
    let stack = Stack::start(USERS).await;
    let config = |bound: &str| stack.proxy(USER_MAPS).set("changes.max_staleness", bound);
    let follower = config("4s").start().await;
    let (lax, strict) = (config("1h").start().await, config("1s").start().await);
    warm(&stack, &lax, "name:1", "ada").await;
    follower.freeze();
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    catch_up(&strict).await;
    assert_eq!(lax.call("GET name:1").await, "new");
}

#[tokio::test]
async fn a_follower_that_waits_for_a_standby_still_stops() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s");
    let proxy = config.set("shutdown_timeout", "5m").start().await;
    stack.postgres.set("synchronous_standby_names", "nobody").await;
    let writer = stack.postgres.sql().await;
    tokio::join!(writer.execute("UPDATE users SET name = 'new'"), async {
        proxy.wait_for_info("trusted", "no").await;
        assert!(proxy.terminate().await.success());
        stack.postgres.set("synchronous_standby_names", "").await;
    });
}
