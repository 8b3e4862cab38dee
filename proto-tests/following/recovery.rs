//! Whatever breaks the chain, the proxies recover alone and never serve what they missed.

use super::wait_for_slots;
use crate::harness::{Direction, Redis, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{Pair, SOURCES, catch_up, copy_of, warm};

/// After a fault that hid the update of every name to `new`.
async fn assert_recovers(pair: &Pair) {
    for proxy in pair.both() {
        eventually("the new value", async || proxy.call("GET name:1").await == "new").await;
    }
    pair.warm("name:1", "new").await;
    pair.stack.postgres.sql().await.execute("UPDATE users SET name = 'newer'").await;
    catch_up(&pair.a).await;
    pair.assert_reads("name:1", Some("newer")).await;
}

async fn warm_pair() -> Pair {
    let pair = Pair::start_with(|config| config.set("changes.max_staleness", "3s")).await;
    pair.warm("name:1", "ada").await;
    pair
}

#[tokio::test]
async fn another_proxy_replaces_a_killed_follower() {
    let pair = warm_pair().await;
    pair.assert_reads("name:404", None).await;
    pair.b.kill().await;
    pair.stack
        .sql
        .execute(
            "UPDATE users SET name = 'new'; INSERT INTO users (id, name) VALUES (404, 'found')",
        )
        .await;
    pair.a.wait_for_info("follower", "leader").await;
    pair.a.wait_until_trusted().await;
    warm(&pair.stack, &pair.a, "name:1", "new").await;
    warm(&pair.stack, &pair.a, "name:404", "found").await;
    wait_for_slots(&pair.stack, 1).await;
}

#[tokio::test]
async fn a_change_lost_with_the_stream_is_purged() {
    let pair = warm_pair().await;
    let change = pair.b.postgres.hold(Direction::ToClient, "ada@example.com");
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    change.reached().await;
    change.cut();
    catch_up(&pair.a).await;
    pair.assert_reads("name:1", Some("new")).await;
    assert_recovers(&pair).await;
}

#[tokio::test]
async fn an_invalidation_lost_on_its_way_to_redis_is_made_good() {
    let pair = warm_pair().await;
    let invalidate = pair.b.redis.hold_script("invalidate");
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    invalidate.reached().await;
    invalidate.cut();
    assert_recovers(&pair).await;
}

#[tokio::test]
async fn postgres_restarts_or_crashes() {
    for crash in [false, true] {
        let mut pair = warm_pair().await;
        for proxy in [&pair.a, &pair.b] {
            proxy.postgres.refuse(true);
        }
        if crash {
            pair.stack.postgres.crash().await;
        }
        pair.stack.postgres.restart().await;
        pair.stack.postgres.sql().await.execute("UPDATE users SET name = 'new'").await;
        for proxy in [&pair.a, &pair.b] {
            proxy.postgres.refuse(false);
        }
        assert_recovers(&pair).await;
    }
}

#[tokio::test]
async fn postgres_fails_over_to_a_standby_that_lacks_the_last_commit() {
    let mut pair = warm_pair().await;
    pair.change("UPDATE users SET name = 'new'").await;
    let mut standby = pair.stack.postgres.standby().await;
    standby.stop().await;
    assert_eq!(pair.a.call("SET name:1 lost").await, "OK");
    pair.warm("name:1", "lost").await;

    pair.stack.postgres.crash().await;
    standby.restart().await;
    for proxy in [&pair.a, &pair.b] {
        proxy.postgres.redirect(standby.address());
    }
    standby.promote().await;
    pair.stack.postgres = standby;
    assert_recovers(&pair).await;
}

#[tokio::test]
async fn a_proxy_that_starts_shows_what_changed_while_none_ran() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s");
    let mut name = "ada".to_owned();
    for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGTERM] {
        let proxy = config.start_untrusted().await;
        warm(&stack, &proxy, "name:1", &name).await;
        proxy.process.stop(signal).await;
        name = format!("{name}+");
        stack.sql.execute(&format!("UPDATE users SET name = '{name}'")).await;
    }
    wait_for_slots(&stack, 0).await;
}

// Fails without: fresh-start
#[tokio::test]
async fn a_proxy_that_starts_beside_a_lagging_follower_shows_every_earlier_commit() {
    let pair = warm_pair().await;
    let invalidate = pair.b.redis.hold_script("invalidate");
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    invalidate.reached().await;
    let newcomer =
        pair.stack.proxy(USER_MAPS).set("changes.max_staleness", "3s").start_untrusted().await;
    assert_eq!(newcomer.call("GET name:1").await, "new");
}

#[tokio::test]
async fn a_proxy_that_starts_on_a_promoted_standby_shows_its_rows() {
    for source in SOURCES {
        let mut stack = Stack::start(USERS).await;
        let config = stack.proxy(USER_MAPS).set("changes.source", source);
        let proxy = config.start().await;
        let mut standby = stack.postgres.standby().await;
        standby.stop().await;
        assert_eq!(proxy.call("SET name:1 lost").await, "OK");
        warm(&stack, &proxy, "name:1", "lost").await;
        proxy.terminate().await;

        stack.postgres.crash().await;
        standby.restart().await;
        standby.promote().await;
        let proxy = config.set("postgres.url", standby.url()).start_untrusted().await;
        warm(&stack, &proxy, "name:1", "ada").await;
    }
}

// Fails without: redis-identity
#[tokio::test]
async fn a_redis_restored_from_an_old_snapshot_is_not_believed() {
    for source in SOURCES {
        let mut pair = Pair::start(source).await;
        pair.warm("name:1", "ada").await;
        pair.assert_reads("name:404", None).await;
        assert_eq!(pair.stack.redis.client().await.call("SAVE").await, "OK");
        assert_eq!(pair.a.call("MSET name:1 new name:404 found").await, "OK");

        pair.stack.redis.restart().await;
        pair.warm("name:1", "new").await;
        pair.warm("name:404", "found").await;
    }
}

#[tokio::test]
async fn a_redis_that_rolls_back_under_open_sockets_is_noticed() {
    let pair = warm_pair().await;
    let replica = Redis::start_with(&["--repl-diskless-sync-delay", "0"]).await;
    let (mut primary, mut old_copy) = (pair.stack.redis.client().await, replica.client().await);
    assert_eq!(primary.call("CONFIG SET repl-diskless-sync-delay 0").await, "OK");
    old_copy.call(&format!("REPLICAOF 127.0.0.1 {}", pair.stack.redis.port())).await;
    eventually("the replica to have a copy", async || {
        pair.a.call("GET name:1").await;
        old_copy.call("GET name:1").await == "ada"
    })
    .await;
    assert_eq!(old_copy.call("REPLICAOF NO ONE").await, "OK");
    pair.change("UPDATE users SET name = 'new'").await;

    primary.call(&format!("REPLICAOF 127.0.0.1 {}", replica.port())).await;
    eventually("the rollback", async || primary.call("GET name:1").await == "ada").await;
    assert_eq!(primary.call("REPLICAOF NO ONE").await, "OK");
    eventually("the purge", async || {
        copy_of(&pair.stack, "name:1").await.as_deref() != Some("ada")
    })
    .await;
    assert_recovers(&pair).await;
}

#[tokio::test]
async fn flushall_behind_the_proxies_back_costs_only_the_cache() {
    let pair = warm_pair().await;
    assert_eq!(pair.stack.redis.client().await.call("FLUSHALL").await, "OK");
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    assert_recovers(&pair).await;
    // The copies made since are still known as the proxies' own.
    pair.warm("name:1", "newer").await;
    pair.stack.proxy(USER_MAPS).set("changes.max_staleness", "3s").start().await;
}

#[tokio::test]
async fn a_database_swapped_out_and_back_is_not_believed() {
    let pair = warm_pair().await;
    assert_eq!(pair.a.call("SWAPDB 0 1").await, "OK");
    pair.change("UPDATE users SET name = 'new'").await;
    pair.warm("name:1", "new").await;
    assert_eq!(pair.a.call("SWAPDB 0 1").await, "OK");
    assert_eq!(pair.a.call("GET name:1").await, "new");
    assert_recovers(&pair).await;
}

#[tokio::test]
async fn a_stream_from_a_deposed_primary_is_given_up() {
    let pair = warm_pair().await;
    let standby = pair.stack.postgres.standby().await;
    standby.promote().await;
    standby.sql().await.execute("UPDATE users SET name = 'new'").await;
    for proxy in [&pair.a, &pair.b] {
        proxy.postgres.retarget(standby.address());
    }
    let ordinary = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                    WHERE application_name = 'throughline' AND backend_type = 'client backend'";
    pair.stack.sql.execute(ordinary).await;
    eventually("a slot on the new primary", async || {
        // The old stream never falls silent.
        pair.stack.sql.execute("UPDATE users SET visits = visits + 1").await;
        standby.sql().await.value("SELECT count(*) FROM pg_replication_slots").await == "1"
    })
    .await;
    catch_up(&pair.a).await;
    pair.warm("name:1", "new").await;
}
