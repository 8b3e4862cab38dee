//! How writes reach Postgres, and what happens to those that cannot.

use super::{BREAKABLE, MAPS, PENDING, REJECTED, block_draining, visits};
use crate::harness::{Direction, Relay, Stack, USERS, eventually};
use crate::pair::Relayed;

const COUNT_UPDATES: &str = "
    CREATE TABLE updates (visits bigint);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO updates VALUES (NEW.visits); RETURN NULL; END';
    CREATE TRIGGER note AFTER UPDATE ON users FOR EACH ROW EXECUTE FUNCTION note()";

#[tokio::test]
async fn writes_are_coalesced_and_another_proxy_drains_those_of_a_dead_one() {
    let stack = Stack::start(&format!("{USERS}{COUNT_UPDATES}")).await;
    let first = stack.proxy(MAPS).set("changes.source", "proxy-only").start().await;
    let blocker = block_draining(&stack).await;
    first.client().await.pipeline(&["INCR visits:1"; 50]).await;
    first.kill().await;
    drop(blocker);
    let second = stack.proxy(MAPS).set("changes.source", "proxy-only").start_untrusted().await;
    stack.sql.wait_for("SELECT string_agg(visits::text, ' ') FROM updates", "50").await;
    assert_eq!(second.call("TL.WAIT").await, "OK");
}

#[tokio::test]
async fn a_drainer_that_stalls_after_its_commit_neither_doubles_nor_undoes_anything() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let config = stack.proxy(MAPS).set("changes.max_staleness", "500ms");
    let stalled = config.clone().redis_via(&relay).start().await;
    let held = relay.hold_script("settle");
    assert_eq!(stalled.call("INCRBY visits:1 5").await, 5);
    held.reached().await;
    assert_eq!(visits(&stack, 1).await, "5");

    let other = config.start_untrusted().await;
    assert_eq!(other.call("INCR visits:1").await, 6);
    assert_eq!(other.call("TL.WAIT").await, "OK");
    let blocker = block_draining(&stack).await;
    assert_eq!(other.call("INCR visits:1").await, 7);
    held.release();
    assert_eq!(stalled.call("GET visits:1").await, "7");
    drop(blocker);
    assert_eq!(other.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "7");
}

#[tokio::test]
async fn a_drainer_that_stalls_before_its_commit_cannot_revive_a_deleted_row() {
    let stack = Stack::start(USERS).await;
    let (redis, postgres) = (Relay::to(stack.redis.address()).await, &stack.postgres);
    let config = stack.proxy(MAPS).set("changes.max_staleness", "500ms");
    let stalled = config.clone().redis_via(&redis).start().await;
    // Redis must know the script, or the reply that is held would be NOSCRIPT.
    stalled.client().await.pipeline(&["INCR visits:1", "TL.WAIT"]).await;
    let held = redis.hold_reply_to("\r\ntake\r\n");
    assert_eq!(stalled.call("HSET user:9 name new").await, 1);
    held.reached().await;

    let relay = Relay::to(postgres.address()).await;
    let turned_away = relay.count(Direction::ToServer, "ROLLBACK");
    let other = config.postgres_via(&relay).start_untrusted().await;
    assert_eq!(other.call("DEL user:9").await, 1);
    eventually("the other drainer to try", async || turned_away.get() > 1).await;
    held.release();
    assert_eq!(other.call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.optional("SELECT 1 FROM users WHERE id = 9").await, None);
}

// Fails without: behind-lock
#[tokio::test]
async fn a_part_that_a_stalled_drainer_found_unlanded_is_not_landed_by_another() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let stalled = Relayed::start(&stack, config.clone()).await;
    // Before it notes the part as landed, since that would lock out the other drainer too.
    let insert = stalled.postgres.hold(Direction::ToServer, "WITH noted AS");
    assert_eq!(stalled.call("HSET user:9 name new").await, 1);
    insert.reached().await;

    let other = Relayed::start(&stack, config).await;
    let turned_away = other.postgres.count(Direction::ToServer, "ROLLBACK");
    assert_eq!(other.call("DEL user:9").await, 1);
    eventually("the other drainer to try", async || {
        turned_away.get() > 1
            || stack.redis.client().await.call(&format!("HLEN {PENDING}")).await == 0
    })
    .await;
    let committed = stalled.redis.hold_script("settle");
    insert.release();
    committed.reached().await;
    committed.release();
    assert_eq!(other.call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.optional("SELECT 1 FROM users WHERE id = 9").await, None);
}

#[tokio::test]
async fn a_rejected_write_is_kept_and_holds_up_no_other() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    let writes =
        ["INCR visits:1", "DECR visits:2", "INCR visits:3", "HSET user:3 email ada@example.com"];
    proxy.client().await.pipeline(&writes).await;
    assert_eq!(proxy.call("GET visits:2").await, "-1");
    proxy.call("SET visits:1 many").await.assert_error("not an integer");
    drop(blocker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");

    assert_eq!(proxy.call("MGET visits:1 visits:2 visits:3").await.texts(), ["1", "0", "1"]);
    proxy.call("HGET user:3 email").await.assert_nil();
    let kept = stack.redis.client().await.call(&format!("HGETALL {REJECTED}")).await.pairs();
    assert_eq!(
        kept.keys().map(|field| field.split(' ').next().unwrap()).collect::<Vec<_>>(),
        ["user:3", "visits:2"]
    );
    let record: serde_json::Value = serde_json::from_str(kept.values().last().unwrap()).unwrap();
    assert_eq!(record["add"]["visits"], "-1");
    assert!(record["error"].as_str().unwrap().contains("users_visits_check"));
    proxy.wait_for_info("rejected_writes", "2").await;
    let (_, metrics) = proxy.http_get("/metrics").await;
    assert!(metrics.contains("throughline_write_behind_rejections_total 2"), "{metrics}");
}

#[tokio::test]
async fn a_locked_row_or_a_missing_privilege_delays_a_write_and_rejects_none() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    proxy.client().await.pipeline(&["INCR visits:1", "INCR visits:2"]).await;
    stack.sql.wait_for("SELECT visits FROM users WHERE id = 2", "1").await;
    assert_eq!(proxy.call("GET visits:1").await, "1");

    stack.sql.execute("REVOKE UPDATE ON users FROM app").await;
    drop(locker);
    proxy.wait_for_log("write-behind is held up").await;
    stack.sql.execute("GRANT UPDATE ON users TO app").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "1");
}

#[tokio::test]
async fn a_pending_write_replaces_an_sql_change_only_in_its_own_columns() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    proxy.call("HSET user:1 name queued").await;
    blocker.execute("UPDATE users SET name = 'sql', email = 'sql' WHERE id = 1; COMMIT").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call("HVALS user:1").await.texts(), ["queued", "sql"]);
}

// Fails without: behind-settle-cas
#[tokio::test]
async fn a_key_that_never_leaves_the_queue_sends_each_write_once_and_follows_sql() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let proxy =
        stack.proxy(MAPS).set("changes.source", "proxy-only").postgres_via(&relay).start().await;
    let hold_update = || relay.hold(Direction::ToClient, "UPDATE 1");
    let first = hold_update();
    proxy.call("HSET user:1 name queued").await;
    first.reached().await;
    proxy.call("HSET user:1 email one").await;
    // This waits for the row's lock, and so commits between the first delivery and the second.
    let sql = stack.sql.execute("UPDATE users SET name = 'sql' WHERE id = 1");
    let release = async {
        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted";
        stack.postgres.sql().await.wait_for(waiting, "1").await;
        first.release();
    };
    tokio::join!(sql, release);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call("HVALS user:1").await.texts(), ["sql", "one"]);
}

#[tokio::test]
async fn a_full_backlog_refuses_new_keys_until_it_drains() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).set("limits.max_backlog", 2).start().await;
    let blocker = block_draining(&stack).await;
    assert_eq!(proxy.call("MSET visits:1 1 visits:2 1").await, "OK");
    proxy.call("INCR visits:3").await.assert_error("limits.max_backlog");
    assert_eq!(proxy.call("INCR visits:1").await, 2);
    proxy.wait_for_info("backlog", "2").await;
    eventually("the gauges", async || {
        let (_, metrics) = proxy.http_get("/metrics").await;
        metrics.contains("write_behind_backlog 2\n") && !metrics.contains("backlog_age_seconds 0\n")
    })
    .await;
    drop(blocker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call("INCR visits:3").await, 1);
}

#[tokio::test]
async fn a_backlog_of_many_pages_drains_past_rows_that_are_locked() {
    let rows = "INSERT INTO users (id) SELECT generate_series(4, 2500)";
    let stack = Stack::start(&format!("{USERS}{rows}")).await;
    let proxy = stack.proxy(MAPS).start().await;
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users WHERE id <= 1200 FOR UPDATE").await;
    let writes: Vec<_> = (1..=2500).map(|id| format!("INCR visits:{id}")).collect();
    assert!(proxy.client().await.pipeline(&writes).await.iter().all(|reply| *reply == 1));
    stack.sql.wait_for("SELECT sum(visits) FROM users", "1300").await;
    drop(locker);
    assert!(proxy.terminate().await.success());
    assert_eq!(stack.sql.value("SELECT sum(visits) FROM users").await, "2500");
    assert_eq!(stack.redis.client().await.call(&format!("HLEN {PENDING}")).await, 0);
}

#[tokio::test]
async fn a_write_that_needs_one_that_is_held_up_is_not_rejected() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    let writes = ["HSET user:1 email new@example.com", "HSET user:2 email ada@example.com"];
    proxy.client().await.pipeline(&writes).await;
    proxy.wait_for_log("write-behind is held up").await;
    drop(locker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.value("SELECT email FROM users WHERE id = 2").await, "ada@example.com");
}

#[tokio::test]
async fn a_write_that_needs_one_queued_behind_a_failed_delivery_is_not_rejected() {
    let stack = Stack::start(&format!("{USERS}{BREAKABLE}")).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let proxy = config.start().await;
    proxy.call("HSET user:1 name eve").await;
    proxy.wait_for_log("write-behind is held up").await;
    let blocker = block_draining(&stack).await;
    let writes = ["HSET user:1 email new@example.com", "HSET user:2 email ada@example.com"];
    proxy.client().await.pipeline(&writes).await;
    // The drainer starts afresh, and so finds both keys in one pass.
    proxy.kill().await;
    blocker.execute("DELETE FROM broken; COMMIT").await;
    let proxy = config.start_untrusted().await;
    proxy.wait_for_info("redis", "up").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.value("SELECT email FROM users WHERE id = 2").await, "ada@example.com");
}

#[tokio::test]
async fn bad_syntax_and_ignored_inserts_are_rejected_and_each_is_kept() {
    let stack = Stack::start(
        "CREATE TABLE notes (id int PRIMARY KEY, words tsvector); INSERT INTO notes VALUES (1, 'a');
         CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER skip BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION skip()",
    )
    .await;
    let map = "[[map]]\nkey = 'note:<id>'\ntable = 'notes'\nmode = 'write-behind'\n\
               string = 'words'\non_del = 'evict'";
    let proxy = stack.proxy(map).start().await;
    for write in ["SET note:1 'open", "SET note:2 b", "SET note:2 c"] {
        assert_eq!(proxy.client().await.pipeline(&[write, "TL.WAIT"]).await[1], "OK");
    }
    assert_eq!(stack.redis.client().await.call(&format!("HLEN {REJECTED}")).await, 3);
}

#[tokio::test]
async fn a_row_that_is_too_slow_to_write_holds_up_no_other() {
    let stack = Stack::start(&format!(
        "{USERS}; CREATE TABLE slow AS SELECT 1 AS id;
         CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_sleep(600) FROM slow WHERE id = NEW.id; RETURN NEW; END';
         CREATE TRIGGER dawdle BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION dawdle()"
    ))
    .await;
    let proxy = stack.proxy(MAPS).set("postgres.timeout", "2s").start().await;
    assert_eq!(proxy.call("MSET visits:1 1 visits:2 1 visits:3 1").await, "OK");
    stack.sql.wait_for("SELECT sum(visits) FROM users", "2").await;
    assert_eq!(proxy.call("GET visits:1").await, "1");
    stack.sql.execute("DELETE FROM slow").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "1");
}
