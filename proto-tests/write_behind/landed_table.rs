//! The table in Postgres that makes each write land once.

use futures_util::future::join_all;

use super::{MAPS, visits};
use crate::harness::{Finished, Stack, USERS};

const SCHEMAS: &str = "SELECT count(*) FROM pg_namespace WHERE nspname = 'throughline_behind'";

/// The statements that a fault gives as its fix.
fn printed_sql(finished: &Finished) -> String {
    let is_sql = |line: &&str| line.contains("throughline_behind") && line.ends_with(';');
    finished.output().lines().filter(is_sql).collect()
}

#[tokio::test]
async fn the_table_is_created_kept_small_and_unpublished_and_then_removed() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(MAPS);
    assert_eq!(config.run("check").await.code, Some(0));
    assert_eq!(stack.sql.value(SCHEMAS).await, "0");

    let proxies = [config.start().await, config.start().await];
    let old_series = "INSERT INTO throughline_behind.landed
        SELECT 'old' || n, 'throughline:changes:0', '{[1,2)}', now() - n * interval '1 day'
        FROM generate_series(1, 10000) AS n";
    stack.sql.execute(old_series).await;
    // The proxies race for the keys, so some ids are drawn and not stored.
    let write = async |nth: usize| {
        let mut client = proxies[nth % 2].client().await;
        for id in 10..110 {
            client.call(&format!("INCR visits:{id}")).await.integer();
        }
        client.call(&format!("INCR visits:{}", 200 + nth)).await.integer();
    };
    join_all((0..4).map(write)).await;
    assert_eq!(proxies[0].call("TL.WAIT").await, "OK");
    assert_eq!(stack.sql.value("SELECT sum(visits) FROM users").await, "404");
    let ranges = "SELECT count(*) FROM throughline_behind.landed, unnest(numbers)";
    assert!(stack.sql.value(ranges).await.parse::<u32>().unwrap() <= 10_002);
    let oldest = "SELECT 1 FROM throughline_behind.landed WHERE series = 'old10000'";
    assert_eq!(stack.sql.optional(oldest).await, None);
    let published = "SELECT string_agg(tablename, ' ') FROM pg_publication_tables";
    assert_eq!(stack.sql.value(published).await, "users");

    for proxy in proxies {
        proxy.terminate().await;
    }
    assert_eq!(config.run("uninstall").await.code, Some(0));
    assert_eq!(stack.sql.value(SCHEMAS).await, "0");
}

#[tokio::test]
async fn a_role_that_may_not_create_the_table_is_told_the_sql() {
    let stack = Stack::start(USERS).await;
    let admin = stack.postgres.admin().await;
    admin.execute("CREATE ROLE limited LOGIN; GRANT ALL ON users TO limited").await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let config = config.set("postgres.url", stack.postgres.url_for("limited", "shop"));
    let check = config.run("check").await;
    assert_eq!(check.code, Some(2));
    config.expect_exit_2().await.assert_mentions("CREATE TABLE throughline_behind.landed");

    stack.sql.execute(&printed_sql(&check)).await;
    assert_eq!(config.run("check").await.code, Some(0));
    let proxy = config.start().await;
    proxy.client().await.pipeline(&["INCR visits:1", "TL.WAIT"]).await;
    assert_eq!(visits(&stack, 1).await, "1");
    proxy.terminate().await;
    config.run("uninstall").await.assert_mentions("DROP TABLE throughline_behind.landed");
}

#[tokio::test]
async fn the_table_is_not_slipped_into_another_publication_of_all_tables() {
    let stack = Stack::start(USERS).await;
    stack.postgres.admin().await.execute("CREATE PUBLICATION mirror FOR ALL TABLES").await;
    let refused = stack.proxy(MAPS).expect_exit_2().await;
    refused.assert_mentions("mirror is FOR ALL TABLES");
    assert_eq!(stack.sql.value(SCHEMAS).await, "0");

    stack.sql.execute(&printed_sql(&refused)).await;
    let proxy = stack.proxy(MAPS).start().await;
    let writes = ["INCR visits:1", "TL.WAIT", "INCR visits:1", "TL.WAIT"];
    proxy.client().await.pipeline(&writes).await;
    assert_eq!(visits(&stack, 1).await, "2");
}

#[tokio::test]
async fn a_table_that_goes_missing_is_made_again_and_another_fleet_keeps_its_rows() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(MAPS);
    let proxy = config.start().await;
    stack.sql.execute("DROP SCHEMA throughline_behind CASCADE").await;
    proxy.client().await.pipeline(&["INCR visits:1", "TL.WAIT"]).await;
    assert_eq!(visits(&stack, 1).await, "1");

    let others = "INSERT INTO throughline_behind.landed VALUES ('s', 'other', '{}', now())";
    stack.sql.execute(others).await;
    proxy.terminate().await;
    assert_eq!(config.run("uninstall").await.code, Some(0));
    let queues = "SELECT string_agg(queue, ' ') FROM throughline_behind.landed";
    assert_eq!(stack.sql.value(queues).await, "other");
}
