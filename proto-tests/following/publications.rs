//! Tables and partitions that join the publication, and publications that are not the proxy's.

use std::fs;

use super::wait_for_slots;
use crate::harness::{
    Direction, Postgres, Proxy, Redis, Relay, Stack, USER_MAPS, USERS, eventually,
};
use crate::pair::{catch_up, copy_of, lock, warm};
use crate::rows::{read_through, write_through};

const COUNTS: &str = "
    CREATE TABLE counts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF counts FOR VALUES FROM (0) TO (100);
    INSERT INTO counts VALUES (1, 1);";
const ADD_HIGH: &str = "CREATE TABLE high PARTITION OF counts FOR VALUES FROM (100) TO (200);";
const SENDER: &str = "SELECT active_pid FROM pg_replication_slots";

fn counts_map() -> String {
    write_through("n:<id>", "counts", "string = 'n'")
}

async fn has_row_filters(stack: &Stack) -> bool {
    stack.sql.value("SELECT current_setting('server_version_num')::int >= 150000").await == "t"
}

async fn assert_follows(stack: &Stack, proxy: &Proxy, id: u32) {
    let (key, read) = (format!("n:{id}"), format!("SELECT n FROM counts WHERE id = {id}"));
    warm(stack, proxy, &key, &stack.sql.value(&read).await).await;
    stack.sql.execute("UPDATE counts SET n = n + 1").await;
    catch_up(proxy).await;
    assert_eq!(proxy.call(&format!("GET {key}")).await.text(), stack.sql.value(&read).await);
}

/// Adds the map of `counts` by SIGHUP, while a transaction that has written that table is open.
async fn add_map_during_a_write(stack: &Stack, proxy: &Proxy) {
    let writer = lock(stack, "UPDATE counts SET n = 2").await;
    let config = fs::read_to_string(&proxy.config_path).unwrap();
    fs::write(&proxy.config_path, config + &counts_map()).unwrap();
    proxy.signal(libc::SIGHUP);
    stack.sql.wait_for("SELECT count(*) FROM pg_publication_tables", "2").await;
    writer.execute("COMMIT").await;
}

/// Postgres 15.11 would give a stale read here. On a release that has the fix, only the sender's
/// process id shows that the proxy does not rely on it.
// Fails without: fresh-sender
#[tokio::test]
async fn a_table_published_during_a_write_to_it_is_followed_by_a_new_sender() {
    let stack = Stack::start(&format!("{USERS}{COUNTS}")).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    warm(&stack, &proxy, "name:1", "ada").await;
    let first_sender = stack.sql.value(SENDER).await;
    add_map_during_a_write(&stack, &proxy).await;
    assert_follows(&stack, &proxy, 1).await;
    wait_for_slots(&stack, 1).await;
    assert_ne!(stack.sql.value(SENDER).await, first_sender);
    assert_eq!(copy_of(&stack, "name:1").await.as_deref(), Some("ada"));

    // The record names the new slot, so a successor can copy it.
    let heir = stack.proxy(&format!("{USER_MAPS}{}", counts_map())).start().await;
    proxy.terminate().await;
    assert_follows(&stack, &heir, 1).await;
    assert_eq!(copy_of(&stack, "name:1").await.as_deref(), Some("ada"));
}

#[tokio::test]
async fn a_table_published_during_a_write_is_followed_with_no_slot_to_spare() {
    let postgres = Postgres::start_with(&["max_replication_slots = 1"]).await;
    let stack = Stack::of(postgres, Redis::start().await, &format!("{USERS}{COUNTS}")).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    add_map_during_a_write(&stack, &proxy).await;
    assert_follows(&stack, &proxy, 1).await;
}

#[tokio::test]
async fn a_partition_published_during_a_write_to_it_is_followed() {
    let stack = Stack::start(COUNTS).await;
    let proxy = stack.proxy(&counts_map()).start().await;
    let first_sender = stack.sql.value(SENDER).await;
    proxy.freeze();
    stack.sql.execute(ADD_HIGH).await;
    let writer = lock(&stack, "INSERT INTO counts VALUES (101, 1)").await;
    proxy.thaw();
    stack.sql.wait_for("SELECT count(*) FROM pg_publication_tables", "2").await;
    writer.execute("COMMIT").await;
    assert_follows(&stack, &proxy, 101).await;
    wait_for_slots(&stack, 1).await;
    assert_ne!(stack.sql.value(SENDER).await, first_sender);
}

// Fails without: unknown-partition
#[tokio::test]
async fn a_partition_that_comes_and_goes_between_heartbeats_leaves_no_copy() {
    let column_grants = "REVOKE SELECT ON counts FROM app; GRANT SELECT (id, n) ON counts TO app";
    for (grants, command, value) in
        [("", "GET n:101", "7"), ("", "SET n:101 8", "8"), (column_grants, "GET n:101", "7")]
    {
        let stack = Stack::start(&format!("{COUNTS}{grants}")).await;
        let config = stack.proxy(&counts_map()).set("changes.max_staleness", "60s");
        let follower = config.start().await;
        let proxy = config.start().await;
        follower.freeze();
        stack.sql.execute(&format!("{ADD_HIGH} INSERT INTO counts VALUES (101, 7)")).await;
        assert!(!proxy.call(command).await.is_error());
        assert_eq!(proxy.call("GET n:101").await, value);
        stack.sql.execute("DROP TABLE high").await;
        follower.thaw();
        catch_up(&proxy).await;
        proxy.call("GET n:101").await.assert_nil();
    }
}

#[tokio::test]
async fn an_inheritance_child_that_comes_and_goes_between_heartbeats_leaves_no_copy() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let config = stack.proxy(USER_MAPS).set("changes.max_staleness", "60s").postgres_via(&relay);
    let proxy = config.start().await;
    let catalog = relay.hold(Direction::ToClient, "has_inheritance_children");
    catalog.reached().await;
    stack
        .sql
        .execute("CREATE TABLE child () INHERITS (users); INSERT INTO child VALUES (9, 'x')")
        .await;
    assert!(!proxy.call("GET name:9").await.is_error());
    stack.sql.execute("DROP TABLE child").await;
    catalog.release();
    catch_up(&proxy).await;
    proxy.call("GET name:9").await.assert_nil();
}

#[tokio::test]
async fn a_partitions_filter_under_a_published_root_is_removed_or_refused() {
    let stack = Stack::start(&format!("{COUNTS}{ADD_HIGH}")).await;
    if !has_row_filters(&stack).await {
        return;
    }
    for name in ["theirs", "throughline"] {
        let tables = "counts, low WHERE (id > 50)";
        stack.sql.execute(&format!("CREATE PUBLICATION {name} FOR TABLE {tables}")).await;
    }
    let config = stack.proxy(&counts_map());
    assert_follows(&stack, &config.start().await, 1).await;
    let theirs = config.set("postgres.publication", "theirs");
    theirs.expect_exit_2().await.assert_mentions("row filter").assert_mentions("low");
}

#[tokio::test]
async fn anothers_publication_is_never_changed() {
    let stack = Stack::start(&format!("{USERS} CREATE TABLE theirs (id int PRIMARY KEY)")).await;
    let config = stack.proxy(USER_MAPS).set("postgres.publication", "cdc");
    let definition = "SELECT concat(p, ARRAY(SELECT r FROM pg_publication_rel r ORDER BY oid))
                      FROM pg_publication p";
    let mut shortfalls = vec!["theirs", "users WITH (publish = 'insert')"];
    if has_row_filters(&stack).await {
        shortfalls.push("users (id, name) WHERE (id > 1)");
    }
    for tables in shortfalls {
        stack.sql.execute(&format!("CREATE PUBLICATION cdc FOR TABLE {tables}")).await;
        let before = stack.sql.value(definition).await;
        let checked = config.run("check").await;
        assert_eq!(checked.code, Some(2), "{}", checked.output());
        config.expect_exit_2().await.assert_mentions("postgres.publication");
        assert_eq!(config.run("uninstall").await.code, Some(0));
        assert_eq!(stack.sql.value(definition).await, before);
        stack.sql.execute("DROP PUBLICATION cdc").await;
    }

    let whole = "CREATE PUBLICATION cdc FOR TABLE users, theirs WITH (publish_via_partition_root)";
    stack.sql.execute(&format!("{whole}; ALTER TABLE theirs DROP CONSTRAINT theirs_pkey")).await;
    let before = stack.sql.value(definition).await;
    let proxy = config.start().await;
    warm(&stack, &proxy, "name:1", "ada").await;
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("GET name:1").await, "new");
    proxy.terminate().await;
    config.run("uninstall").await.assert_mentions("Left the publication");
    assert_eq!(stack.sql.value(definition).await, before);
}

#[tokio::test]
async fn a_publication_with_a_custom_name_is_the_proxys_once_it_has_the_comment() {
    // As an earlier version would have made it.
    let stack =
        Stack::start(&format!("{USERS}{COUNTS} CREATE PUBLICATION old FOR TABLE low")).await;
    let config = stack.proxy(&counts_map()).set("postgres.publication", "old");
    let proxy = config.start().await;
    assert_follows(&stack, &proxy, 1).await;
    proxy.wait_for_log("COMMENT ON PUBLICATION").await;

    stack.sql.execute(&format!("{ADD_HIGH} INSERT INTO counts VALUES (101, 1)")).await;
    eventually("the reason", async || proxy.info("reason").await.contains("only read")).await;
    let checked = config.run("check").await;
    stack.sql.execute(checked.stdout.lines().find(|l| l.contains("COMMENT ON")).unwrap()).await;
    assert_follows(&stack, &proxy, 101).await;
    proxy.terminate().await;
    config.run("uninstall").await;

    let maps = read_through("name:<id>", "users", "string = 'name'");
    let config = stack.proxy(&maps).set("postgres.publication", "new");
    config.start().await.terminate().await;
    config.run("uninstall").await;
    assert_eq!(stack.sql.value("SELECT count(*) FROM pg_publication").await, "0");
}
