//! Under a read lease a proxy answers without asking Redis, and writers wait for its acks.

use std::time::{Duration, Instant};

use super::local_cache::heat;
use crate::harness::{Direction, Hold, Proxy, Stack, USERS, eventually};
use crate::pair::{NAME, Pair};

const CHANNEL: &str = "throughline:changes:0";
const TRUST: &str = "throughline:trust";

/// The lease is long, so that it outlasts a test's steps. A proxy that gets no reply gives up later.
async fn start(source: &str) -> Pair {
    Pair::start_with(|config| {
        config
            .set("changes.source", source)
            .set("changes.max_staleness", "8s")
            .set("local_cache.read_lease", "2s")
            .set("redis.timeout", "4s")
    })
    .await
}

async fn lease(proxy: &Proxy, key: &str) {
    heat(proxy, key).await;
    proxy.wait_for_info("read_lease", "held").await;
}

/// A has the old value in memory under a lease, and will not hear that it is dropped.
async fn start_with_a_deaf_holder(source: &str) -> (Pair, Hold) {
    let pair = start(source).await;
    // A proxy that has just connected waits a whole lease, which would hide a missing rule.
    for proxy in [&pair.a, &pair.b] {
        assert_eq!(proxy.call("SET name:1 ada").await, "OK");
    }
    lease(&pair.a, NAME).await;
    let notice = pair.a.redis.hold(Direction::ToClient, NAME);
    (pair, notice)
}

#[tokio::test]
async fn a_holder_answers_while_redis_does_not() {
    let pair = start("proxy-only").await;
    lease(&pair.a, NAME).await;
    let hits = pair.a.counter(1, "local_hits").await;
    let _outage = pair.a.redis.pause();
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "old");
    assert_eq!(pair.a.counter(1, "local_hits").await, hits + 1);
}

#[tokio::test]
async fn a_commit_waits_for_the_ack() {
    let pair = start("proxy-only").await;
    lease(&pair.a, NAME).await;
    let ack = pair.a.redis.hold(Direction::ToServer, ":acks:");
    let commits = pair.b.postgres.count(Direction::ToClient, "COMMIT");
    let mut writer = pair.b.send(&format!("SET {NAME} new")).await;
    ack.reached().await;
    assert_eq!(commits.get(), 0);
    ack.release();
    assert_eq!(writer.read().await, "OK");
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
}

// Fails without: lease-acks
// Fails without: lease-ping
#[tokio::test]
async fn a_writer_outlasts_the_lease_of_a_silent_holder() {
    let (pair, _notice) = start_with_a_deaf_holder("proxy-only").await;
    assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
}

// Fails without: lease-own-drops
#[tokio::test]
async fn a_holder_shows_its_own_eviction_before_it_hears_of_it() {
    let (pair, _notice) = start_with_a_deaf_holder("proxy-only").await;
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    assert_eq!(pair.a.call(&format!("DEL {NAME}")).await, 1);
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
}

#[tokio::test]
async fn evictions_flushes_and_tl_wait_outlast_the_lease_of_a_silent_holder() {
    let show = async |source, command: String| {
        let (pair, _notice) = start_with_a_deaf_holder(source).await;
        let _new_epoch = pair.a.redis.hold(Direction::ToClient, "\r\nE\r\n");
        pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
        assert!(!pair.b.call(&command).await.is_error());
        assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new", "after {command}");
    };
    tokio::join!(
        show("proxy-only", format!("DEL {NAME}")),
        show("proxy-only", "FLUSHDB".into()),
        show("wal", "TL.WAIT 50000".into()),
    );
}

#[tokio::test]
async fn an_aside_write_outlasts_the_lease_of_a_silent_holder() {
    let stack = Stack::start(USERS).await;
    let config = stack
        .proxy("[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'\n")
        .set("local_cache.read_lease", "1s");
    let pair = Pair::of(stack, config).await;
    eventually("a hit in memory", async || {
        if pair.a.call("GET page:1").await != "old" {
            pair.a.call("SET page:1 old").await;
        }
        pair.a.counter(0, "local_hits").await > 0
    })
    .await;
    pair.a.wait_for_info("read_lease", "held").await;
    assert_eq!(pair.b.call("DEL page:2").await, 0);
    let _notice = pair.a.redis.hold(Direction::ToClient, "Kpage:1");
    assert_eq!(pair.b.call("DEL page:1").await, 1);
    pair.a.call("GET page:1").await.assert_nil();
}

// Fails without: lease-watch
#[tokio::test]
async fn a_client_with_a_watch_does_not_read_under_the_lease() {
    let (pair, notice) = start_with_a_deaf_holder("wal").await;
    pair.stack.sql.execute("UPDATE users SET name = 'new' WHERE name = 'old'").await;
    notice.reached().await;
    let mut client = pair.a.client().await;
    assert_eq!(client.call(&format!("WATCH {NAME}")).await, "OK");
    assert_eq!(client.call(&format!("GET {NAME}")).await, "new");
}

// Fails without: lease-lost-roster
#[tokio::test]
async fn a_holder_that_redis_has_forgotten_is_waited_for() {
    let (pair, _notice) = start_with_a_deaf_holder("proxy-only").await;
    let _outage = pair.a.redis.pause();
    let mut redis = pair.stack.redis.client().await;
    // The second look begins after the first has replaced B's view.
    assert_eq!(redis.call(&format!("HDEL {TRUST} holders")).await, 1);
    let looks = pair.b.redis.count(Direction::ToServer, "look");
    eventually("two looks at the roster", async || looks.get() >= 2).await;
    assert_eq!(pair.b.call(&format!("SET {NAME} new")).await, "OK");
    assert_eq!(pair.a.call(&format!("GET {NAME}")).await, "new");
}

// Fails without: lease-view
#[tokio::test]
async fn a_writer_with_an_old_view_finds_a_new_holder() {
    let pair = start("proxy-only").await;
    assert_eq!(pair.a.call("SET name:1 ada").await, "OK");
    let look = pair.a.redis.hold_script("roster");
    look.reached().await;
    lease(&pair.b, NAME).await;
    let _notice = pair.b.redis.hold(Direction::ToClient, NAME);
    let update = pair.a.postgres.hold(Direction::ToServer, "newer");
    let mut writer = pair.a.send(&format!("SET {NAME} newer")).await;
    update.reached().await;
    drop((look, update));
    assert_eq!(writer.read().await, "OK");
    assert_eq!(pair.b.call(&format!("GET {NAME}")).await, "newer");
}

// Fails without: lease-probation
#[tokio::test]
async fn a_new_holder_waits_until_the_views_that_lack_it_have_expired() {
    let pair = start("proxy-only").await;
    // This outlasts the wait that follows a new connection.
    assert_eq!(pair.a.call("SET name:1 ada").await, "OK");
    let (mut client, started) = (pair.a.client().await, Instant::now());
    client.call(&format!("GET {NAME}")).await;
    pair.a.wait_for_info("read_lease", "held").await;
    assert!(started.elapsed() >= Duration::from_millis(100));
}

// Fails without: lease-older
#[tokio::test]
async fn nobody_holds_a_lease_while_a_proxy_of_the_first_release_listens() {
    let pair = start("proxy-only").await;
    lease(&pair.a, NAME).await;
    let mut older = pair.stack.redis.client().await;
    older.call(&format!("SUBSCRIBE {CHANNEL}")).await;
    let renewals = pair.a.redis.count(Direction::ToServer, "renew");
    eventually("two renewals", async || renewals.get() >= 2).await;
    assert_eq!(pair.a.info("read_lease").await, "none");
}

#[tokio::test]
async fn a_proxy_that_stops_leaves_the_roster() {
    let pair = start("proxy-only").await;
    lease(&pair.a, NAME).await;
    let mut redis = pair.stack.redis.client().await;
    let script = "return next(cmsgpack.unpack(redis.call('HGET',KEYS[1],'holders')).holders)~=nil";
    let mut has_holder = async || redis.call_args(&["EVAL", script, "1", TRUST]).await == 1;
    assert!(has_holder().await);
    pair.a.terminate().await;
    assert!(!has_holder().await);
}
