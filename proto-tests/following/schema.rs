//! TRUNCATE and DDL, most of which the stream does not carry.

use crate::harness::{Stack, USERS, eventually};
use crate::pair::{Pair, catch_up, copy_of};
use crate::rows::{read_through, write_through};

const COUNTS: &str =
    "CREATE TABLE counts (id int PRIMARY KEY, n int); INSERT INTO counts VALUES (1, 1), (101, 2);";

async fn pair_on(schema: &str) -> Pair {
    let stack =
        Stack::start(&format!("{schema} CREATE TABLE other (id int PRIMARY KEY, n int DEFAULT 7)"))
            .await;
    stack.sql.execute("INSERT INTO other VALUES (1)").await;
    let maps = write_through("n:<id>", "counts", "string = 'n'")
        + &read_through("other:<id>", "other", "string = 'n'");
    let config = stack.proxy(&maps);
    Pair::of(stack, config).await
}

/// Runs each statement on a warm cache. Then the cache must equal SQL, and follow the table as it now is.
async fn assert_followed(pair: &Pair, statements: &[&str]) {
    let assert_cache_equals_sql = async || {
        for id in [1, 101, 201] {
            let stored =
                pair.stack.sql.optional(&format!("SELECT n FROM counts WHERE id = {id}")).await;
            pair.assert_reads(&format!("n:{id}"), stored.as_deref()).await;
            if let Some(value) = stored {
                pair.warm(&format!("n:{id}"), &value).await;
            }
        }
    };
    assert_cache_equals_sql().await;
    for statement in statements {
        eprintln!("after {statement}");
        for change in [statement, "UPDATE counts SET n = n + 1"] {
            pair.change(change).await;
            assert_cache_equals_sql().await;
        }
    }
}

#[tokio::test]
async fn a_rewritten_or_replaced_table_is_followed() {
    let pair = pair_on(COUNTS).await;
    let statements = [
        "ALTER TABLE counts ALTER n TYPE int USING n * 100",
        "ALTER TABLE counts ALTER n TYPE numeric(10, 2)",
        "ALTER TABLE counts DROP n, ADD n int DEFAULT 5",
        "ALTER TABLE counts ADD m int DEFAULT 9; ALTER TABLE counts RENAME n TO o; ALTER TABLE counts RENAME m TO n",
        "ALTER TABLE counts ALTER id TYPE bigint",
        &format!("DROP TABLE counts; {COUNTS}"),
        &format!("ALTER TABLE counts RENAME TO retired; {COUNTS}"),
        "TRUNCATE counts; INSERT INTO counts VALUES (201, 3)",
    ];
    assert_followed(&pair, &statements).await;
    assert_eq!(pair.a.call("INCR n:1").await, 1);
}

#[tokio::test]
async fn partitions_are_followed_as_they_come_and_go() {
    let pair = pair_on(
        "CREATE TABLE counts (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF counts FOR VALUES FROM (0) TO (100);
         CREATE TABLE middle PARTITION OF counts FOR VALUES FROM (100) TO (200);
         CREATE TABLE high (n int, id int PRIMARY KEY);
         INSERT INTO counts VALUES (1, 1), (101, 2);
         INSERT INTO high VALUES (3, 201);",
    )
    .await;
    let statements = [
        "ALTER TABLE counts ATTACH PARTITION high FOR VALUES FROM (200) TO (300)",
        "TRUNCATE low",
        "UPDATE counts SET id = 1 WHERE id = 101",
        "ALTER TABLE counts DETACH PARTITION high",
        "CREATE TABLE rest PARTITION OF counts DEFAULT; INSERT INTO counts VALUES (201, 4)",
        "DROP TABLE low",
    ];
    assert_followed(&pair, &statements).await;
}

#[tokio::test]
async fn a_tampered_publication_is_repaired() {
    let pair = pair_on(COUNTS).await;
    let statements = [
        "ALTER PUBLICATION throughline DROP TABLE counts; UPDATE counts SET n = 10",
        "ALTER PUBLICATION throughline DROP TABLE counts; UPDATE counts SET n = 20;
         ALTER PUBLICATION throughline ADD TABLE counts",
        "DROP PUBLICATION throughline; UPDATE counts SET n = 30",
    ];
    assert_followed(&pair, &statements).await;
}

#[tokio::test]
async fn ddl_shows_without_tl_wait() {
    let pair = pair_on(COUNTS).await;
    pair.warm("n:1", "1").await;
    pair.stack.sql.execute("ALTER TABLE counts ALTER n TYPE int USING n * 100").await;
    for proxy in pair.both() {
        eventually("the rewrite to show", async || proxy.call("GET n:1").await == "100").await;
    }
}

#[tokio::test]
async fn a_renamed_enum_label_shows() {
    let pair = pair_on(
        "CREATE TYPE mood AS ENUM ('sad');
         CREATE TABLE counts (id int PRIMARY KEY, n mood); INSERT INTO counts VALUES (1, 'sad');",
    )
    .await;
    pair.warm("n:1", "sad").await;
    pair.change("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'").await;
    pair.assert_reads("n:1", Some("blue")).await;
}

#[tokio::test]
async fn a_change_to_a_type_deep_inside_a_column_shows() {
    let pair = pair_on(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE day AS (mood mood);
         CREATE TABLE counts (id int PRIMARY KEY, n day[]); INSERT INTO counts VALUES (1, '{(sad)}');",
    )
    .await;
    pair.warm("n:1", "{(sad)}").await;
    pair.change("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'").await;
    pair.warm("n:1", "{(blue)}").await;
    pair.change("ALTER TYPE day ADD ATTRIBUTE hours int").await;
    pair.assert_reads("n:1", Some(r#"{"(blue,)"}"#)).await;
}

#[tokio::test]
async fn truncate_purges_only_the_maps_of_its_table() {
    let pair = pair_on(COUNTS).await;
    pair.warm("other:1", "7").await;
    pair.warm("n:1", "1").await;
    assert_eq!(pair.a.call("SET n:1:note not-ours").await, "OK");
    pair.change("TRUNCATE counts").await;
    pair.wait_until_trusted().await;
    pair.assert_reads("n:1", None).await;
    assert_eq!(copy_of(&pair.stack, "other:1").await.as_deref(), Some("7"));
    assert_eq!(copy_of(&pair.stack, "n:1:note").await.as_deref(), Some("not-ours"));
}

#[tokio::test]
async fn a_map_whose_table_is_gone_fails_alone_and_comes_back() {
    let pair = pair_on(COUNTS).await;
    pair.warm("n:1", "1").await;
    pair.stack.sql.execute("DROP TABLE counts").await;
    for proxy in pair.both() {
        eventually("an error", async || proxy.call("GET n:1").await.is_error()).await;
    }
    pair.change("UPDATE other SET n = 8").await;
    pair.warm("other:1", "8").await;

    pair.stack.sql.execute(&format!("{COUNTS} UPDATE counts SET n = 5")).await;
    pair.wait_until_trusted().await;
    catch_up(&pair.a).await;
    pair.warm("n:1", "5").await;
}

#[tokio::test]
async fn a_table_that_loses_its_key_is_not_cached_and_can_still_be_updated() {
    let pair = pair_on(COUNTS).await;
    pair.warm("n:1", "1").await;
    pair.stack.sql.execute("ALTER TABLE counts DROP CONSTRAINT counts_pkey").await;
    pair.a.wait_for_info("trusted", "no").await;
    let update =
        async || pair.stack.sql.client.batch_execute("UPDATE counts SET n = 5").await.is_ok();
    eventually("the table to leave the publication", update).await;
    let reply = pair.a.call("GET n:1").await;
    assert!(reply == "5" || reply.is_error(), "{reply:?}");
}

#[tokio::test]
async fn a_key_change_is_not_hidden_by_a_passing_change_of_replica_identity() {
    let stack = Stack::start(&format!("{USERS}; ALTER TABLE users REPLICA IDENTITY FULL")).await;
    let config = stack.proxy(&read_through("mail:<email>", "users", "string = 'name'"));
    let pair = Pair::of(stack, config).await;
    pair.warm("mail:ada@example.com", "ada").await;
    pair.change(
        "ALTER TABLE users REPLICA IDENTITY DEFAULT;
         UPDATE users SET email = 'eve@example.com' WHERE id = 1;
         ALTER TABLE users REPLICA IDENTITY FULL",
    )
    .await;
    pair.assert_reads("mail:ada@example.com", None).await;
}

/// A writer that has yet to hear of the trigger may store any table's row as if it had not run.
#[tokio::test]
async fn the_first_trigger_on_a_written_table_purges_every_map() {
    let pair = pair_on(COUNTS).await;
    pair.warm("other:1", "7").await;
    pair.change(
        "CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER pass AFTER UPDATE ON counts FOR EACH ROW EXECUTE FUNCTION pass()",
    )
    .await;
    eventually("the purge", async || copy_of(&pair.stack, "other:1").await.is_none()).await;
    pair.warm("other:1", "7").await;
}
