//! Changes to rows, as the follower sees them.

use std::time::Instant;

use crate::harness::{PATIENCE, Stack, USER_MAPS, USERS, eventually};
use crate::pair::{Pair, catch_up, copy_of, lock, warm};
use crate::rows::read_through;

#[tokio::test]
async fn sql_writes_show_unasked_and_leave_other_copies_alone() {
    let pair = Pair::start("wal").await;
    pair.warm("name:2", "bob").await;
    pair.assert_reads("name:9", None).await;
    for (sql, expected) in [
        ("INSERT INTO users (id, name) VALUES (9, 'new')", Some("new")),
        ("UPDATE users SET name = 'newer' WHERE id = 9", Some("newer")),
        ("DELETE FROM users WHERE id = 9", None),
    ] {
        pair.stack.sql.execute(sql).await;
        eventually(sql, async || pair.a.call("GET name:9").await.optional().as_deref() == expected)
            .await;
        pair.assert_reads("name:9", expected).await;
    }
    assert_eq!(copy_of(&pair.stack, "name:2").await.as_deref(), Some("bob"));
}

#[tokio::test]
async fn tl_wait_makes_every_earlier_commit_show_through_every_proxy() {
    let pair = Pair::start("wal").await;
    for round in 0..20 {
        pair.stack.sql.execute(&format!("UPDATE users SET name = {round}")).await;
        catch_up(pair.both()[round % 2]).await;
        pair.assert_reads("name:1", Some(&round.to_string())).await;
    }
}

#[tokio::test]
async fn tl_wait_times_out_while_the_follower_is_behind() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    let invalidate = pair.b.redis.hold_script("invalidate");
    pair.stack.sql.execute("UPDATE users SET name = 'new'").await;
    invalidate.reached().await;
    assert!(pair.a.call("TL.WAIT 200").await.is_error());
    let mut waiter = pair.a.send("TL.WAIT 50000").await;
    invalidate.release();
    assert_eq!(waiter.read().await, "OK");
    pair.assert_reads("name:1", Some("new")).await;
    for bad in ["TL.WAIT soon", "TL.WAIT -1", "TL.WAIT 1 2"] {
        assert!(pair.a.call(bad).await.is_error(), "{bad}");
    }
}

#[tokio::test]
async fn a_changed_key_leaves_the_old_name_and_takes_the_new() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    pair.assert_reads("name:9", None).await;
    pair.change("UPDATE users SET id = 9 WHERE id = 1").await;
    pair.assert_reads("name:1", None).await;
    pair.assert_reads("name:9", Some("ada")).await;
}

#[tokio::test]
async fn the_follower_keeps_a_proxys_own_store() {
    let pair = Pair::start("wal").await;
    assert_eq!(pair.a.call("SET name:1 new").await, "OK");
    catch_up(&pair.a).await;
    assert_eq!(copy_of(&pair.stack, "name:1").await.as_deref(), Some("new"));
    pair.change("UPDATE users SET name = 'newer'").await;
    pair.assert_reads("name:1", Some("newer")).await;
}

#[tokio::test]
async fn an_sql_write_between_a_commit_and_its_finish_wins() {
    let pair = Pair::start("wal").await;
    let finish = pair.a.redis.hold_script("finish");
    let mut writer = pair.a.send("SET name:1 first").await;
    finish.reached().await;
    pair.stack.sql.execute("UPDATE users SET name = 'last'").await;
    catch_up(&pair.b).await;
    finish.release();
    assert_eq!(writer.read().await, "OK");
    pair.assert_reads("name:1", Some("last")).await;
}

#[tokio::test]
async fn an_open_transaction_holds_up_neither_the_cache_nor_its_own_change() {
    let pair = Pair::start("wal").await;
    let open = lock(&pair.stack, "UPDATE users SET name = 'late' WHERE id = 1").await;
    pair.change("UPDATE users SET name = 'early' WHERE id = 2").await;
    pair.warm("name:1", "ada").await;
    pair.warm("name:2", "early").await;
    open.execute("SAVEPOINT s; UPDATE users SET name = 'late' WHERE id = 2; RELEASE s; COMMIT")
        .await;
    catch_up(&pair.a).await;
    pair.assert_reads("name:1", Some("late")).await;
    pair.assert_reads("name:2", Some("late")).await;
}

#[tokio::test]
async fn a_key_stored_out_of_line_is_followed() {
    let stack = Stack::start(
        "CREATE TABLE pages (url text PRIMARY KEY, v text, body text);
         ALTER TABLE pages ALTER url SET STORAGE EXTERNAL, ALTER body SET STORAGE EXTERNAL;
         INSERT INTO pages VALUES (repeat('u', 2500), 'old', repeat('b', 9000))",
    )
    .await;
    let proxy = stack.proxy(&read_through("page:<url>", "pages", "string = 'v'")).start().await;
    let key = format!("page:{}", "u".repeat(2500));
    warm(&stack, &proxy, &key, "old").await;
    stack.sql.execute("UPDATE pages SET v = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call(&format!("GET {key}")).await, "new");
}

#[tokio::test]
async fn messages_of_other_applications_are_ignored() {
    let pair = Pair::start("wal").await;
    pair.warm("name:1", "ada").await;
    pair.change(
        r"SELECT pg_logical_emit_message(transactional, prefix, content)
          FROM unnest('{t,f}'::bool[]) transactional, unnest('{outbox,throughline}'::text[]) prefix,
               unnest(ARRAY['', '\xff00', 'hello']::bytea[]) content;
          UPDATE users SET name = 'new' WHERE id = 1",
    )
    .await;
    pair.assert_reads("name:1", Some("new")).await;
}

fn peak_memory_mib(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kib.trim().strip_suffix(" kB")?.parse::<u64>().ok()? / 1024)
}

#[tokio::test]
async fn a_transaction_of_a_million_rows_takes_bounded_memory() {
    let stack = Stack::start(
        "CREATE TABLE big (id int, v text);
         INSERT INTO big SELECT n, 'old' FROM generate_series(1, 1000000) n;
         ALTER TABLE big ADD PRIMARY KEY (id)",
    )
    .await;
    // Buffered, these keys would take over 100 MiB.
    let prefix = "k".repeat(100);
    let maps = read_through(&format!("{prefix}:<id>"), "big", "string = 'v'");
    let proxy = stack.proxy(&maps).set("changes.max_staleness", "3s").start().await;
    let keys = [1, 500_000, 1_000_000].map(|id| format!("{prefix}:{id}"));
    for key in &keys {
        warm(&stack, &proxy, key, "old").await;
    }
    let before = peak_memory_mib(proxy.process.pid());

    stack.sql.client.batch_execute("UPDATE big SET v = 'new'").await.unwrap();
    // On a loaded machine the follower may take longer than `eventually` allows.
    let deadline = Instant::now() + PATIENCE * 10;
    while copy_of(&stack, &keys[2]).await.as_deref() != Some("new") {
        assert!(Instant::now() < deadline, "the follower did not get through");
        catch_up(&proxy).await;
        for key in &keys {
            assert_eq!(proxy.call(&format!("GET {key}")).await, "new");
        }
    }
    // Only Linux reports the peak.
    if let Some((before, after)) = before.zip(peak_memory_mib(proxy.process.pid())) {
        assert!(after < before + 48, "from {before} MiB to {after} MiB");
    }
}

#[tokio::test]
async fn another_database_number_keeps_its_own_keys() {
    let stack = Stack::start(USERS).await;
    let mut redis = stack.redis.client().await;
    assert_eq!(redis.call("SET name:1 not-ours").await, "OK");
    let proxy =
        stack.proxy(USER_MAPS).set("redis.url", format!("{}/3", stack.redis.url())).start().await;
    let read = async || proxy.client().await.pipeline(&["SELECT 3", "GET name:1"]).await.remove(1);
    assert_eq!(read().await, "ada");
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(read().await, "new");
    assert_eq!(redis.call("GET name:1").await, "not-ours");
}
