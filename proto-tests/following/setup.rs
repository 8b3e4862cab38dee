//! What the proxy needs from Postgres and Redis at the start, and what it leaves behind.

use super::wait_for_slots;
use crate::harness::{
    Direction, Finished, Postgres, Redis, Relay, Stack, USER_MAPS, USERS, eventually,
};
use crate::pair::{catch_up, copy_of, warm};
use crate::rows::read_through;

const PUBLISHED: &str = "SELECT count(*) FROM pg_publication_tables";

/// Runs, as the superuser, the SQL that a refusal prints.
async fn apply_the_printed_fix(stack: &Stack, refusal: &Finished) {
    let output = refusal.output();
    let statements = output.lines().filter_map(|line| {
        let start =
            ["ALTER ", "CREATE ", "GRANT "].iter().filter_map(|verb| line.find(verb)).min()?;
        Some(&line[start..start + line[start..].rfind(';')?])
    });
    let statements = Vec::from_iter(statements);
    assert!(!statements.is_empty(), "no SQL in:\n{output}");
    for statement in statements {
        stack.postgres.admin().await.execute(statement).await;
    }
}

async fn assert_follows(stack: &Stack) {
    let proxy = stack.proxy(USER_MAPS).start().await;
    warm(stack, &proxy, "name:1", "ada").await;
    stack.postgres.admin().await.execute("UPDATE users SET name = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("GET name:1").await, "new");
}

#[tokio::test]
async fn a_low_wal_level_is_refused_with_the_fix_and_the_alternative() {
    let mut stack = Stack::of(
        Postgres::start_with(&["wal_level = replica"]).await,
        Redis::start().await,
        USERS,
    )
    .await;
    let refusal = stack.proxy(USER_MAPS).expect_exit_2().await;
    refusal.assert_mentions("wal_level").assert_mentions("proxy-only");
    apply_the_printed_fix(&stack, &refusal).await;
    stack.postgres.restart().await;
    assert_follows(&stack).await;
}

#[tokio::test]
async fn a_role_without_replication_is_refused_with_the_fix_and_the_alternative() {
    let stack = Stack::start(USERS).await;
    stack.postgres.admin().await.execute("ALTER ROLE app NOREPLICATION").await;
    let refusal = stack.proxy(USER_MAPS).expect_exit_2().await;
    refusal.assert_mentions("REPLICATION").assert_mentions("proxy-only");
    apply_the_printed_fix(&stack, &refusal).await;
    assert_follows(&stack).await;
}

#[tokio::test]
async fn a_role_that_may_not_publish_is_given_the_sql() {
    let stack = Stack::start(USERS).await;
    stack
        .postgres
        .admin()
        .await
        .execute("ALTER TABLE users OWNER TO postgres; GRANT ALL ON users TO app")
        .await;
    let refusal = stack.proxy(USER_MAPS).expect_exit_2().await;
    refusal.assert_mentions("CREATE PUBLICATION").assert_mentions("proxy-only");
    apply_the_printed_fix(&stack, &refusal).await;
    assert_follows(&stack).await;
}

#[tokio::test]
async fn a_publication_that_hides_changes_is_never_relied_on() {
    for definition in
        ["FOR TABLE users WITH (publish = 'insert')", "FOR TABLE users WHERE (id > 1)"]
    {
        let stack = Stack::start(USERS).await;
        let admin = stack.postgres.admin().await;
        // Postgres 14 has no row filters.
        if admin
            .client
            .batch_execute(&format!("CREATE PUBLICATION throughline {definition}"))
            .await
            .is_ok()
        {
            apply_the_printed_fix(&stack, &stack.proxy(USER_MAPS).expect_exit_2().await).await;
            assert_follows(&stack).await;
        }
    }
}

#[tokio::test]
async fn a_key_outside_the_replica_identity_is_refused_with_the_fix() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(&read_through("mail:<email>", "users", "string = 'name'"));
    let refusal = config.expect_exit_2().await;
    refusal.assert_mentions("REPLICA IDENTITY");
    apply_the_printed_fix(&stack, &refusal).await;
    warm(&stack, &config.start().await, "mail:ada@example.com", "ada").await;
}

#[tokio::test]
async fn a_table_that_cannot_be_followed_is_refused_before_anything_is_published() {
    let stack = Stack::start(USERS).await;
    for (table, definition) in [
        ("keyless", "CREATE TABLE keyless (id int, v text)"),
        ("no_identity", "CREATE TABLE no_identity (id int UNIQUE, v text)"),
        ("deferred", "CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, v text)"),
        ("unlogged", "CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY, v text)"),
        ("viewed", "CREATE VIEW viewed AS SELECT id, name AS v FROM users"),
        (
            "parent",
            "CREATE TABLE parent (id int PRIMARY KEY, v text); CREATE TABLE child () INHERITS (parent)",
        ),
    ] {
        stack.sql.execute(definition).await;
        let maps = format!("{USER_MAPS}{}", read_through("t:<id>", table, "string = 'v'"));
        stack.proxy(&maps).expect_exit_2().await.assert_mentions(table);
        assert_eq!(stack.sql.value(PUBLISHED).await, "0");
        stack.sql.execute(&format!("UPDATE {table} SET v = 'works'")).await;
    }
}

#[tokio::test]
async fn proxy_only_needs_neither_logical_wal_nor_replication() {
    let stack = Stack::of(
        Postgres::start_with(&["wal_level = replica"]).await,
        Redis::start().await,
        USERS,
    )
    .await;
    stack.postgres.admin().await.execute("ALTER ROLE app NOREPLICATION").await;
    let proxy = stack.proxy(USER_MAPS).set("changes.source", "proxy-only").start().await;
    assert_eq!(proxy.call("SET name:1 new").await, "OK");
    warm(&stack, &proxy, "name:1", "new").await;
    assert_eq!(stack.sql.value(PUBLISHED).await, "0");
    wait_for_slots(&stack, 0).await;
}

#[tokio::test]
async fn a_fault_found_after_the_start_is_reported_and_nothing_is_cached() {
    let mut stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start().await;
    stack.postgres.configure(&["wal_level = replica"]);
    stack.postgres.restart().await;
    eventually("the reason", async || proxy.info("reason").await.contains("wal_level")).await;
    proxy.wait_for_log("wal_level").await;
    eventually("a read", async || proxy.call("GET name:2").await == "bob").await;
    assert_eq!(copy_of(&stack, "name:2").await, None);
}

#[tokio::test]
async fn keys_that_were_there_first_are_purged_only_when_asked() {
    let stack = Stack::start(USERS).await;
    let mut redis = stack.redis.client().await;
    redis
        .pipeline(&[
            "SET name:1 theirs",
            "LPUSH user:2 theirs",
            "SET name:1:lock kept",
            "SET plain kept",
        ])
        .await;

    stack.proxy(USER_MAPS).expect_exit_2().await.assert_mentions("--purge-existing-keys");
    // A refusal must not itself claim the keys.
    stack.proxy(USER_MAPS).expect_exit_2().await;
    assert_eq!(redis.call("EXISTS name:1 user:2").await, 2);

    let proxy = stack.proxy(USER_MAPS).arg("--purge-existing-keys").start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    assert_eq!(proxy.call("HGET user:2 name").await, "bob");
    assert_eq!(redis.call("MGET name:1:lock plain").await.texts(), ["kept", "kept"]);
    proxy.terminate().await;
    stack.proxy(USER_MAPS).start().await;
}

#[tokio::test]
async fn keys_that_were_there_first_survive_a_start_without_redis() {
    let mut stack = Stack::start(USERS).await;
    stack.redis.client().await.pipeline(&["SET name:1 theirs", "SAVE"]).await;
    stack.redis.stop();
    let proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start_untrusted().await;
    stack.redis.restart().await;
    proxy.wait_for_log("--purge-existing-keys").await;
    if let Some(mut client) = crate::harness::Client::try_connect(proxy.address()).await {
        client.try_call_args(&["SET", "name:1", "ours"]).await;
    }
    assert_eq!(copy_of(&stack, "name:1").await.as_deref(), Some("theirs"));
}

#[tokio::test]
async fn uninstall_removes_the_publication_and_only_the_proxys_keys() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS);
    let proxy = config.start().await;
    let commands = [
        "GET name:1",
        "GET name:404",
        "HSET user:2 visits 1",
        "SET plain kept",
        "SET name:1:lock kept",
    ];
    proxy.client().await.pipeline(&commands).await;
    proxy.terminate().await;

    let mut redis = stack.redis.client().await;
    for _ in 0..2 {
        let uninstall = config.run("uninstall").await;
        assert_eq!(uninstall.code, Some(0), "{}", uninstall.output());
        let mut left = redis.call("KEYS *").await.texts();
        left.sort();
        assert_eq!(left, ["name:1:lock", "plain"]);
    }
    assert_eq!(stack.sql.value("SELECT count(*) FROM pg_publication").await, "0");
    assert_eq!(stack.sql.value("SELECT count(*) FROM users").await, "3");

    assert_eq!(redis.call("SET name:1 theirs").await, "OK");
    config.run("uninstall").await;
    assert_eq!(redis.call("GET name:1").await, "theirs");
}

#[tokio::test]
async fn without_a_free_slot_reads_go_to_postgres_until_there_is_one() {
    let postgres = Postgres::start_with(&["max_replication_slots = 1"]).await;
    let stack = Stack::of(postgres, Redis::start().await, USERS).await;
    stack.sql.execute("SELECT pg_create_physical_replication_slot('taken')").await;
    let proxy = stack.proxy(USER_MAPS).start_untrusted().await;
    eventually("the reason", async || proxy.info("reason").await.contains("slots")).await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    assert_eq!(copy_of(&stack, "name:1").await, None);
    stack.sql.execute("SELECT pg_drop_replication_slot('taken')").await;
    warm(&stack, &proxy, "name:1", "ada").await;
}

#[tokio::test]
async fn a_proxy_starts_beside_another_even_if_the_ownership_record_was_just_evicted() {
    let stack = Stack::start(USERS).await;
    let running = stack.proxy(USER_MAPS).start().await;
    assert_eq!(running.call("GET name:1").await, "ada");
    running.freeze();
    let mut redis = stack.redis.client().await;
    assert_eq!(redis.call("DEL throughline:owned").await, 1);
    let relay = Relay::to(stack.redis.address()).await;
    let scan = relay.hold(Direction::ToServer, "SCAN");
    let starting = stack.proxy(USER_MAPS).redis_via(&relay).spawn();
    scan.reached().await;
    let first_look = relay.hold_script("status");
    scan.release();
    first_look.reached().await;
    let its_answer = relay.hold(Direction::ToClient, "master");
    first_look.release();
    its_answer.reached().await;
    running.thaw();
    eventually("the claim", async || redis.call("EXISTS throughline:owned").await == 1).await;
    its_answer.release();
    starting.wait_for_log("listening").await;
}
