//! Rejected writes have a bounded store of their own.

use super::{REJECTED, rejected};
use crate::harness::{Direction, Relay, Stack};

const TABLES: &str = "
    CREATE TABLE articles (id int PRIMARY KEY, title text NOT NULL, views int);
    CREATE TABLE clicks (id int PRIMARY KEY, count int)";

const MAPS: &str = r#"
[[map]]
key = "views:<id>"
table = "articles"
mode = "write-behind"
string = "views"
on_del = "evict"

[[map]]
key = "clicks:<id>"
table = "clicks"
mode = "write-behind"
string = "count"
on_del = "evict"
"#;

#[tokio::test]
async fn rejections_take_no_room_in_the_backlog_and_only_so_much_of_their_own() {
    let stack = Stack::start(TABLES).await;
    let proxy = stack.proxy(MAPS).set("limits.max_backlog", 3).start().await;
    let mut client = proxy.client().await;
    for id in 1..=5 {
        assert_eq!(client.pipeline(&[&format!("INCR views:{id}"), "TL.WAIT"]).await[0], 1);
    }
    assert_eq!(
        client.pipeline(&["MSET clicks:1 1 clicks:2 1 clicks:3 1", "TL.WAIT"]).await[0],
        "OK"
    );
    assert_eq!(stack.sql.value("SELECT sum(count) FROM clicks").await, "3");
    assert_eq!(rejected(&stack).await.len(), 3);
    let (_, metrics) = proxy.http_get("/metrics").await;
    assert!(metrics.contains("write_behind_dropped_rejections_total 2\n"), "{metrics}");
}

#[tokio::test]
async fn a_row_that_keeps_failing_leaves_room_for_the_records_of_others() {
    let stack = Stack::start(TABLES).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let proxy = config.set("limits.max_backlog", 102).start().await;
    let mut client = proxy.client().await;
    for amount in 1..=105 {
        client.pipeline(&[&format!("INCRBY views:1 {amount}"), "TL.WAIT"]).await;
    }
    assert_eq!(client.pipeline(&["INCR views:2", "TL.WAIT"]).await[0], 1);
    assert_eq!(rejected(&stack).await.len(), 101);
    let mut redis = stack.redis.client().await;
    let latest = redis.call_args(&["HGET", REJECTED, "views:1 100"]).await.text();
    assert!(latest.contains(r#""add":{"views":"105"}"#), "{latest}");
}

#[tokio::test]
async fn increments_on_top_of_a_rejected_insert_are_kept_too() {
    let stack = Stack::start(TABLES).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let proxy = stack.proxy(MAPS).postgres_via(&relay).start().await;
    let refusal = relay.hold(Direction::ToClient, "not-null");
    assert_eq!(proxy.call("INCRBY views:1 2").await, 2);
    refusal.reached().await;
    assert_eq!(proxy.call("INCRBY views:1 3").await, 5);
    refusal.release();
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    let records = rejected(&stack).await;
    assert_eq!(
        records.iter().map(|record| &record["add"]["views"]).collect::<Vec<_>>(),
        ["2", "3"]
    );
}
