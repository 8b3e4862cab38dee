//! What a map's mode makes of writes, deletes and expiry.

use super::{converse, start, start_with_users, stored_name};
use crate::harness::{USERS, eventually};

const READ_THROUGH: &str = r#"
[[map]]
key = "name:<id>"
table = "users"
mode = "read-through"
string = "name"
where = "email IS NOT NULL"
cache_ttl = "1h"
"#;

#[tokio::test]
async fn a_read_through_map_evicts_and_never_writes() {
    let (stack, proxy, mut client) = start(USERS, READ_THROUGH).await;
    for write in ["SET name:1 x", "APPEND name:1 x", "MSET name:1 x name:2 y"] {
        client.call(write).await.assert_error("mode");
    }
    let script = "
        MGET name:1 name:3 => *2 $3 ada $-1
        DEL name:1 => :1
        GETEX name:1 EX 100 => $3 ada";
    converse(&mut client, script).await;
    assert!((1..=100).contains(&client.call("TTL name:1").await.integer()));
    assert_eq!(client.call("EXPIRE name:1 999999").await, 1);
    assert!((101..=3600).contains(&client.call("TTL name:1").await.integer()));

    let loads = proxy.counter(0, "loads").await;
    assert_eq!(client.call("PEXPIRE name:1 50").await, 1);
    eventually("the copy to expire", async || {
        assert_eq!(client.call("GET name:1").await, "ada");
        proxy.counter(0, "loads").await > loads
    })
    .await;
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "ada");
}

#[tokio::test]
async fn on_del_decides_what_expiry_means() {
    let (stack, _proxy, mut client) = start_with_users().await;
    client.call("EXPIRE user:1 100").await.assert_error("expires_at_column");
    converse(&mut client, "SET name:1 b EX 100 => +OK").await;
    assert!((1..=100).contains(&client.call("TTL name:1").await.integer()));
    converse(&mut client, "EXPIRE name:1 -1 => :1 \n GETDEL name:1 => $1 b").await;
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "b");
}

#[tokio::test]
async fn a_write_with_no_meaning_on_a_row_changes_nothing() {
    let (stack, _proxy, mut client) = start_with_users().await;
    converse(&mut client, "SET plain x => +OK \n GET name:1 => $3 ada").await;
    for command in [
        "LPUSH name:404 x",
        "SETBIT name:1 0 1",
        "RENAME name:1 other",
        "RENAME plain name:1",
        "COPY plain name:1 REPLACE",
        "MOVE name:1 1",
        "SORT list STORE name:1",
        "BLPOP name:404 0",
        "HEXPIRE user:1 9 FIELDS 1 name",
        "EVAL return(redis.call('set',KEYS[1],'x')) 1 name:1",
        "HSET user:1 name x nosuch y",
        "SET user:1 x",
        "HSET name:404 name x",
    ] {
        assert!(client.call(command).await.is_error(), "{command}");
        let queued = client.pipeline(&["MULTI", command, "EXEC"]).await;
        assert!(queued[2].is_error() || queued[2].items[0].is_error(), "{command}");
    }
    let script = "
        SELECT 1 => +OK
        SET name:404 x => +OK
        MOVE name:404 0 => -ERR ...
        COPY name:404 name:404 DB 0 => -ERR ...
        SELECT 0 => +OK
        MGET name:1 name:404 => *2 $3 ada $-1";
    converse(&mut client, script).await;
    assert_eq!(stack.redis.client().await.call("GET name:1").await, "ada");
}

#[tokio::test]
async fn other_reads_answer_alike_cold_and_warm() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    for command in
        ["EVAL_RO return(redis.call('get',KEYS[1])) 1 name:1", "LLEN name:1", "DUMP name:1"]
    {
        client.call("TL.EVICT name:1").await;
        let cold = client.call(command).await;
        client.call("GET name:1").await;
        assert_eq!(cold, client.call(command).await, "{command}");
    }
}
