//! Nothing that empties the cache empties the queue.

use super::{MAPS, PENDING, block_draining, visits};
use crate::harness::{
    Port, Postgres, ProxyConfig, Redis, Reply, Stack, USER_MAPS, USERS, eventually,
};

#[tokio::test]
async fn flushes_swaps_evictions_and_purges_keep_pending_writes() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    let emptyings: [&[&str]; 8] = [
        &["FLUSHALL"],
        &["FLUSHDB ASYNC"],
        &["SELECT 3", "FLUSHALL SYNC"],
        &["MULTI", "SET plain 2", "FLUSHDB", "EXEC"],
        &["SELECT 3", "MULTI", "SELECT 0", "FLUSHDB", "EXEC"],
        &["SWAPDB 0 1"],
        &["DEL plain", "DEL visits:1", "TL.EVICT visits:1"],
        &["MULTI", "SWAPDB 2 0", "EXEC"],
    ];
    for (count, commands) in (1..).zip(emptyings) {
        proxy.call("SET plain 1").await;
        assert_eq!(proxy.call("INCR visits:1").await, count);
        let replies = proxy.client().await.pipeline(commands).await;
        let failed = |reply: &Reply| reply.is_error() || reply.items.iter().any(|r| r.is_error());
        assert!(!replies.iter().any(failed), "{replies:?}");
        proxy.call("GET plain").await.assert_nil();
        assert_eq!(
            proxy.call("GET visits:1").await.text(),
            count.to_string(),
            "after {commands:?}"
        );
    }
    proxy.call("FLUSHALL NOW").await.assert_raw("-ERR syntax error\r\n");
    assert_eq!(proxy.call("FLUSHALL").await, "OK");
    proxy.wait_until_trusted().await;
    assert_eq!(proxy.call("DBSIZE").await, 0);
    drop(blocker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "8");
}

#[tokio::test]
async fn a_flush_through_a_proxy_with_no_write_behind_map_keeps_pending_writes() {
    let stack = Stack::start(USERS).await;
    let earlier = stack.proxy(USER_MAPS).start().await;
    let visits_map = MAPS.split("\n\n").next().unwrap();
    let later = stack.proxy(&format!("{USER_MAPS}{visits_map}")).start_untrusted().await;
    later.wait_for_info("redis", "up").await;
    let blocker = block_draining(&stack).await;
    assert_eq!(later.call("INCR visits:1").await, 1);
    assert_eq!(earlier.call("FLUSHALL").await, "OK");
    drop(blocker);
    assert_eq!(later.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "1");
}

#[tokio::test]
async fn a_user_who_could_not_put_the_queue_back_cannot_flush() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let _blocker = block_draining(&stack).await;
    proxy.call("INCR visits:1").await;
    for (user, denied) in [("a", "restore"), ("b", "flushall"), ("c", "dump")] {
        proxy.call(&format!("ACL SETUSER {user} on >pw ~* +@all -{denied}")).await;
        let replies =
            proxy.client().await.pipeline(&[&format!("AUTH {user} pw"), "FLUSHALL"]).await;
        assert!(replies[1].is_error(), "{replies:?}");
        assert_eq!(proxy.call("GET visits:1").await, "1");
    }
}

#[tokio::test]
async fn a_full_redis_refuses_writes_and_is_still_drained() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    proxy.call("INCR visits:1").await;
    stack.redis.client().await.call("CONFIG SET maxmemory-policy volatile-lru maxmemory 1").await;
    proxy.call("INCR visits:1").await.assert_error("nothing was written");
    assert_eq!(proxy.call("FLUSHALL").await, "OK");
    assert_eq!(proxy.call("GET visits:1").await, "1");
    drop(blocker);
    stack.sql.wait_for("SELECT visits FROM users WHERE id = 1", "1").await;
}

#[tokio::test]
async fn an_eviction_policy_that_could_drop_the_queue_is_refused() {
    let redis = Redis::start_with(&["--maxmemory-policy", "allkeys-lru"]).await;
    let stack = Stack::of(Postgres::start().await, redis, USERS).await;
    stack.proxy(MAPS).expect_exit_2().await.assert_mentions("allkeys-lru");
    assert_eq!(stack.proxy(MAPS).run("check").await.code, Some(2));

    let mut redis = stack.redis.client().await;
    redis.call("CONFIG SET maxmemory-policy volatile-lru").await;
    let proxy = stack.proxy(MAPS).start().await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    redis.call("CONFIG SET maxmemory-policy allkeys-lfu").await;
    eventually("writes to be refused", async || proxy.call("INCR visits:2").await.is_error()).await;
}

#[tokio::test]
async fn a_queue_in_an_unknown_format_is_refused_and_left_as_it_is() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let mut redis = stack.redis.client().await;
    redis.call("HSET throughline:behind:state format 99").await;
    redis.call(&format!("HSET {PENDING} visits:1 future")).await;
    proxy.call("GET visits:1").await.assert_error("format 99");
    proxy.call("SET visits:1 1").await.assert_error("format 99");
    assert_eq!(proxy.call("FLUSHALL").await, "OK");
    proxy.terminate().await;
    stack.proxy(MAPS).expect_exit_2().await.assert_mentions("format 99");
    stack.proxy(MAPS).run("uninstall").await.assert_mentions("format 99");
    assert_eq!(redis.call(&format!("HGET {PENDING} visits:1")).await, "future");
}

#[tokio::test]
async fn uninstall_waits_for_an_empty_queue() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(MAPS).set("changes.max_staleness", "500ms");
    let proxy = config.start().await;
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users FOR UPDATE").await;
    proxy.call("INCR visits:1").await;
    proxy.kill().await;
    drop(locker);
    let refused = config.run("uninstall").await;
    assert_ne!(refused.assert_mentions("not in Postgres yet").code, Some(0));

    let proxy = config.start().await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    proxy.terminate().await;
    assert_eq!(config.run("uninstall").await.code, Some(0));
    assert_eq!(visits(&stack, 1).await, "1");
    assert_eq!(stack.redis.client().await.call("DBSIZE").await, 0);
}

#[tokio::test]
async fn a_proxy_whose_map_has_other_columns_neither_misreads_nor_drops_an_entry() {
    let map = |columns| {
        format!(
            "[[map]]\nkey = 'user:<id>'\ntable = 'users'\nmode = 'write-behind'\n\
             hash = {columns}\non_del = 'evict'"
        )
    };
    let stack = Stack::start(USERS).await;
    let old = stack.proxy(&map("['name']")).start().await;
    let new = stack.proxy(&map("['name', 'visits']")).start_untrusted().await;
    let blocker = block_draining(&stack).await;
    old.call("HSET user:1 name eve").await;
    new.call("HINCRBY user:1 visits 1").await.assert_error("other columns");
    assert_eq!(new.call("HINCRBY user:2 visits 1").await, 1);
    old.call("HSET user:2 name eve").await.assert_error("other columns");
    drop(blocker);
    assert_eq!(old.call("TL.WAIT").await, "OK");
    assert_eq!(new.call("HVALS user:1").await.texts(), ["eve", "0"]);
    assert_eq!(visits(&stack, 2).await, "1");
}

#[tokio::test]
async fn a_cluster_is_refused() {
    let config = ProxyConfig::new(MAPS)
        .set("redis.url", format!("redis+cluster://{}", Port::reserve().address()))
        .set("postgres.url", format!("postgres://app@{}/shop", Port::reserve().address()));
    config.expect_exit_2().await.assert_mentions("cannot use a Cluster");
}
