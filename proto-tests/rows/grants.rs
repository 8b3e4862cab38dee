//! A role that may reach only some of a table's columns.

use crate::harness::Stack;

const MAP: &str = r#"
[[map]]
key = "account:<id>"
table = "accounts"
mode = "write-through"
hash = ["region"]
on_del = "evict"
"#;

#[tokio::test]
async fn a_role_needs_grants_only_on_the_mapped_columns() {
    let stack = Stack::start(
        "CREATE TABLE accounts (id int PRIMARY KEY, region text, password_hash text);
         INSERT INTO accounts VALUES (1, 'eu', 'secret');
         REVOKE ALL ON accounts FROM app;
         GRANT SELECT (id, region), INSERT (id, region), UPDATE (region) ON accounts TO app",
    )
    .await;
    let proxy = stack.proxy(MAP).start().await;
    let mut client = proxy.client().await;
    assert_eq!(client.call("HGET account:1 region").await.text(), "eu");

    client.call("WATCH account:1").await;
    stack.sql.execute("UPDATE accounts SET region = 'us'").await;
    client.call("MULTI").await;
    client.call("HSET account:1 region asia").await;
    client.call("EXEC").await;
    assert_eq!(client.call("HSET account:2 region eu").await.integer(), 1);
    client.call("TL.WAIT").await;
    assert_eq!(client.call("HGET account:1 region").await.text(), "us");
}
