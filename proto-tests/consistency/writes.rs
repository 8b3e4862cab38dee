//! Writers that overlap, die, or are refused.

use futures_util::future::join_all;

use crate::harness::{Direction, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{ID, NAME, Pair, SOURCES, catch_up, copy_of, lock, wait_until_blocked, warm};

// Fails without: writer-cas
#[tokio::test]
async fn the_last_commit_wins_when_the_first_reaches_redis_last() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        let finish = pair.a.redis.hold_script("finish");
        let mut first = pair.a.send("SET name:1 first").await;
        finish.reached().await;
        assert_eq!(pair.b.call("SET name:1 last").await, "OK");
        assert_eq!(pair.b.call("GET name:1").await, "last");
        finish.release();
        assert_eq!(first.read().await, "OK");
        pair.assert_reads("name:1", Some("last")).await;
    }
}

// Fails without: overlap
#[tokio::test]
async fn the_last_commit_wins_when_its_writer_began_first() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        pair.warm(NAME, "old").await;
        let (a_finish, b_finish) =
            (pair.a.redis.hold_script("finish"), pair.b.redis.hold_script("finish"));

        let a_row_lock = pair.a.postgres.hold(Direction::ToServer, ID);
        let mut a = pair.a.send(&format!("SET {NAME} last")).await;
        a_row_lock.reached().await;
        eventually("A's begin", async || copy_of(&pair.stack, NAME).await.is_none()).await;

        let mut b = pair.b.send(&format!("SET {NAME} first")).await;
        b_finish.reached().await;
        a_row_lock.release();
        a_finish.reached().await;
        pair.wait_for_name("last").await;

        b_finish.release();
        assert_eq!(b.read().await, "OK");
        assert_eq!(pair.b.call(&format!("GET {NAME}")).await, "last");
        a_finish.release();
        assert_eq!(a.read().await, "OK");
        pair.assert_reads(NAME, Some("last")).await;
    }
}

// Fails without: intent
#[tokio::test]
async fn a_proxy_killed_after_its_commit_leaves_no_old_value() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        pair.warm("name:1", "ada").await;
        let finish = pair.a.redis.hold_script("finish");

        let commit = pair.a.postgres.hold(Direction::ToServer, "COMMIT\0");
        let _writer = pair.a.send("SET name:1 new").await;
        commit.reached().await;
        // These reads must not put the old value back.
        assert_eq!(pair.b.call("GET name:1").await, "ada");
        assert_eq!(pair.b.call("HGET user:1 name").await, "ada");
        commit.release();

        finish.reached().await;
        pair.a.kill().await;
        finish.cut();
        assert_eq!(pair.b.call("GET name:1").await, "new");
        assert_eq!(pair.b.call("HGET user:1 name").await, "new");
    }
}

#[tokio::test]
async fn a_proxy_killed_before_its_commit_changes_nothing() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    let update = pair.a.postgres.hold(Direction::ToServer, "doomed");
    let _writer = pair.a.send("SET name:1 doomed").await;
    update.reached().await;
    pair.a.kill().await;
    update.cut();
    assert_eq!(pair.b.call("GET name:1").await, "ada");
    assert_eq!(pair.b.call("SET name:1 new").await, "OK");
    assert_eq!(pair.b.call("GET name:1").await, "new");
}

// Fails without: store-committed
#[tokio::test]
async fn a_rejected_write_leaves_the_cache_as_postgres_is() {
    for source in SOURCES {
        let stack = Stack::start(USERS).await;
        stack
            .sql
            .execute("ALTER TABLE users ADD CONSTRAINT one_name UNIQUE (name) INITIALLY DEFERRED")
            .await;
        stack
            .sql
            .execute("ALTER TABLE users ADD CONSTRAINT short_name CHECK (length(name) < 9)")
            .await;
        let config = stack.proxy(USER_MAPS).set("changes.source", source);
        let pair = Pair::of(stack, config).await;
        let before = pair.b.call("HGETALL user:1").await.pairs();
        for (write, cause) in [
            ("SET name:1 far-too-long", "short_name"),
            ("SET name:1 bob", "one_name"),
            ("SET name:9 bob", "one_name"),
            ("HSET user:1 name x email bob@example.com", "users_email_key"),
            ("HSET user:1 visits many", "bigint"),
            ("HINCRBY user:1 visits -1", "users_visits_check"),
            ("HDEL user:1 visits", "not-null"),
            ("MSET name:1 x name:9 far-too-long", "short_name"),
        ] {
            let reply = pair.a.call(write).await;
            reply.assert_error(cause);
            assert!(!reply.raw.starts_with(b"-ERR outcome unknown"), "{write}: {reply:?}");
            pair.assert_reads("name:1", Some("ada")).await;
            pair.assert_reads("name:9", None).await;
            assert_eq!(pair.b.call("HGETALL user:1").await.pairs(), before, "after {write}");
        }
    }
}

// Fails without: other-maps
#[tokio::test]
async fn a_write_shows_at_once_through_the_rows_other_maps() {
    const BY_EMAIL: &str = r#"
        [[map]]
        key = "owner:<email>"
        table = "users"
        mode = "read-through"
        string = "name"
    "#;
    for source in SOURCES {
        let stack =
            Stack::start(&format!("{USERS}; ALTER TABLE users REPLICA IDENTITY FULL")).await;
        let config = stack.proxy(&format!("{USER_MAPS}{BY_EMAIL}")).set("changes.source", source);
        let pair = Pair::of(stack, config).await;
        pair.warm("name:1", "ada").await;
        pair.warm("owner:ada@example.com", "ada").await;
        pair.assert_reads("owner:new@example.com", None).await;
        assert_eq!(pair.b.call("HGET user:1 name").await, "ada");

        assert_eq!(pair.a.call("SET name:1 eve").await, "OK");
        assert_eq!(pair.b.call("HGET user:1 name").await, "eve");
        pair.assert_reads("name:1", Some("eve")).await;
        pair.assert_reads("owner:ada@example.com", Some("eve")).await;

        assert_eq!(pair.a.call("HSET user:1 email new@example.com").await, 0);
        pair.assert_reads("owner:ada@example.com", None).await;
        pair.assert_reads("owner:new@example.com", Some("eve")).await;

        assert_eq!(pair.a.call("DEL user:1").await, 1);
        pair.assert_reads("name:1", None).await;
        pair.assert_reads("owner:new@example.com", None).await;
    }
}

// Fails without: evict-only
#[tokio::test]
async fn flushes_expiry_and_evictions_never_change_a_row() {
    const ROWS: &str = "SELECT xmin, * FROM users ORDER BY id";
    let pair = Pair::start("wal").await;
    let before = pair.stack.sql.rows(ROWS).await;
    for eviction in [
        "DEL name:1",
        "UNLINK name:1",
        "PEXPIRE name:1 1",
        "TL.EVICT user:1 name:1",
        "FLUSHDB",
        "FLUSHALL",
    ] {
        pair.warm("name:1", "ada").await;
        assert_eq!(pair.a.call("HGET user:1 name").await, "ada");
        assert!(!pair.a.call(eviction).await.is_error(), "{eviction}");
        eventually(eviction, async || copy_of(&pair.stack, "name:1").await.is_none()).await;
        assert_eq!(pair.stack.sql.rows(ROWS).await, before, "after {eviction}");
        pair.assert_reads("name:1", Some("ada")).await;
    }
}

#[tokio::test]
async fn clearing_a_cache_by_pattern_deletes_no_row() {
    let pair = Pair::start("wal").await;
    for delete in ["DEL", "UNLINK"] {
        pair.warm("name:1", "ada").await;
        pair.warm("name:2", "bob").await;
        let keys = pair.a.call("KEYS name:*").await.texts();
        assert_eq!(pair.a.call(&format!("{delete} {}", keys.join(" "))).await, 2);
        assert!(pair.b.call("KEYS name:*").await.texts().is_empty());
        assert_eq!(pair.stack.sql.value("SELECT count(name) FROM users").await, "4");
    }
}

#[tokio::test]
async fn triggers_and_cascades_show_after_tl_wait() {
    let stack = Stack::start(USERS).await;
    stack
        .sql
        .execute(
            "ALTER TABLE users ADD boss bigint REFERENCES users ON DELETE CASCADE;
             UPDATE users SET boss = 2 WHERE id = 3;
             CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN UPDATE users SET name = upper(name) WHERE id = NEW.id; RETURN NULL; END';
             CREATE TRIGGER now AFTER UPDATE ON users FOR EACH ROW WHEN (NEW.name = 'now') EXECUTE FUNCTION shout();
             CREATE CONSTRAINT TRIGGER late AFTER UPDATE ON users INITIALLY DEFERRED
             FOR EACH ROW WHEN (NEW.name = 'late') EXECUTE FUNCTION shout()",
        )
        .await;
    let config = stack.proxy(USER_MAPS);
    let pair = Pair::of(stack, config).await;
    for (sent, stored) in [("now", "NOW"), ("late", "LATE")] {
        assert_eq!(pair.a.call(&format!("SET name:1 {sent}")).await, "OK");
        catch_up(&pair.a).await;
        pair.assert_reads("name:1", Some(stored)).await;
        assert_eq!(pair.b.call("HGET user:1 name").await, stored);
    }
    pair.warm("name:3", "cy").await;
    assert_eq!(pair.a.call("DEL user:2").await, 1);
    catch_up(&pair.a).await;
    pair.assert_reads("name:3", None).await;
}

#[tokio::test]
async fn a_trigger_created_while_the_proxy_runs_shows_after_tl_wait() {
    let pair = Pair::start("wal").await;
    assert_eq!(pair.a.call("SET name:1 before").await, "OK");
    pair.stack
        .sql
        .execute(
            "CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN UPDATE users SET name = upper(name) WHERE id = NEW.id; RETURN NULL; END';
             CREATE TRIGGER shout AFTER UPDATE ON users FOR EACH ROW WHEN (NEW.name = 'hi') EXECUTE FUNCTION shout()",
        )
        .await;
    assert_eq!(pair.a.call("SET name:1 hi").await, "OK");
    catch_up(&pair.a).await;
    pair.assert_reads("name:1", Some("HI")).await;
}

#[tokio::test]
async fn one_bad_write_does_not_fail_the_others_of_its_batch() {
    let pair = Pair::start("wal").await;
    let mut clients = Vec::new();
    for _ in 0..40 {
        clients.push(pair.a.client().await);
    }
    // Frozen, the proxy finds all the writes waiting at once.
    pair.a.freeze();
    for (id, client) in (100..).zip(&mut clients) {
        client.send(&format!("HSET user:{id} visits {}", if id % 10 == 5 { -1 } else { id })).await;
    }
    pair.a.thaw();
    for (id, client) in (100..).zip(&mut clients) {
        let reply = client.read().await;
        let visits = pair.b.call(&format!("HGET user:{id} visits")).await;
        if id % 10 == 5 {
            reply.assert_error("users_visits_check");
            visits.assert_nil();
        } else {
            assert_eq!((reply.integer(), visits.text()), (1, id.to_string()));
        }
    }
}

#[tokio::test]
async fn a_locked_row_does_not_stall_writes_to_other_rows() {
    let stack = Stack::start(USERS).await;
    let proxy = stack
        .proxy(USER_MAPS)
        .set("postgres.timeout", "5m")
        .set("postgres.pool_size", 4)
        .start()
        .await;
    let row = lock(&stack, "SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    let (mut stalled, mut free) = (Vec::new(), Vec::new());
    proxy.freeze();
    for _ in 0..20 {
        stalled.push(proxy.send("HINCRBY user:1 visits 1").await);
        free.push(proxy.send("HINCRBY user:2 visits 1").await);
    }
    proxy.thaw();
    for client in &mut free {
        client.read().await.integer();
    }
    assert_eq!(proxy.call("SET name:3 new").await, "OK");
    assert_eq!(proxy.call("HGET user:1 visits").await, "0");

    row.execute("COMMIT").await;
    for client in &mut stalled {
        client.read().await.integer();
    }
    assert_eq!(
        stack.sql.value("SELECT array_agg(visits ORDER BY id) FROM users").await,
        "{20,20,0}"
    );
}

#[tokio::test]
async fn concurrent_decrements_stop_at_a_check_constraint() {
    // Each refusal takes a transaction of its own, and they all queue for one row.
    let pair = Pair::start_with(|config| config.set("postgres.timeout", "5m")).await;
    assert_eq!(pair.a.call("HSET user:1 visits 25").await, 0);
    let buyers = pair
        .both()
        .into_iter()
        .cycle()
        .take(60)
        .map(|proxy| proxy.call("HINCRBY user:1 visits -1"));
    let (refused, sold): (Vec<_>, Vec<_>) =
        join_all(buyers).await.into_iter().partition(|reply| reply.is_error());

    let mut left: Vec<_> = sold.iter().map(|reply| reply.integer()).collect();
    left.sort_unstable();
    assert_eq!(left, Vec::from_iter(0..25));
    refused.iter().for_each(|reply| reply.assert_error("users_visits_check"));
    assert_eq!(pair.b.call("HGET user:1 visits").await, "0");
}

#[tokio::test]
async fn an_increment_that_a_check_refuses_is_not_offset_by_a_later_one() {
    let pair = Pair::start("wal").await;
    let commands =
        ["HINCRBY user:1 visits -5", "HINCRBY user:1 visits 7", "HINCRBY user:1 visits -3"];
    let replies = pair.a.client().await.pipeline(&commands).await;
    replies[0].assert_error("users_visits_check");
    assert_eq!((replies[1].integer(), replies[2].integer()), (7, 4));
}

#[tokio::test]
async fn two_proxies_that_insert_one_row_both_count() {
    let pair = Pair::start("wal").await;
    let table = lock(&pair.stack, "LOCK users IN SHARE MODE").await;
    let mut writers = [
        pair.a.send("HINCRBY user:9 visits 1").await,
        pair.b.send("HINCRBY user:9 visits 1").await,
    ];
    wait_until_blocked(&pair.stack, 2).await;
    table.execute("COMMIT").await;
    assert_eq!(writers[0].read().await.integer() + writers[1].read().await.integer(), 1 + 2);
    assert_eq!(pair.a.call("HGET user:9 visits").await, "2");
}

#[tokio::test]
async fn writers_that_cross_each_others_rows_both_succeed() {
    let pair = Pair::start("wal").await;
    let rows = lock(&pair.stack, "SELECT FROM users FOR UPDATE").await;
    let mut writers =
        [pair.a.send("MSET name:1 a name:2 a").await, pair.b.send("MSET name:2 b name:1 b").await];
    wait_until_blocked(&pair.stack, 2).await;
    rows.execute("COMMIT").await;
    for writer in &mut writers {
        assert_eq!(writer.read().await, "OK");
    }
    let last = pair.stack.sql.value("SELECT name FROM users WHERE id = 1").await;
    warm(&pair.stack, &pair.b, "name:2", &last).await;
}
