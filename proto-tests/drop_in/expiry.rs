//! Keys that expire by a column, and locks built on them.

use futures_util::future::join_all;

use super::{converse, start};
use crate::harness::{Proxy, eventually};

const SCHEMA: &str = "CREATE TABLE leases (name text PRIMARY KEY, owner text, ends timestamptz)";

const MAPS: &str = r#"
[[map]]
key = "lease:<name>"
table = "leases"
mode = "write-through"
string = "owner"
on_del = "delete-row"
expires_at_column = "ends"
"#;

#[tokio::test]
async fn the_column_is_the_time_to_live() {
    let (stack, _proxy, mut client) = start(SCHEMA, MAPS).await;
    let hours = "SELECT round(extract(epoch FROM ends - now()) / 3600) FROM leases";
    for (command, expected) in [
        ("SET lease:a x EX 36000", Some(10)),
        ("APPEND lease:a y", Some(10)),
        ("SET lease:a x KEEPTTL", Some(10)),
        ("EXPIRE lease:a 72000", Some(20)),
        ("PERSIST lease:a", None),
        ("GETEX lease:a PX 7200000", Some(2)),
        ("SET lease:a x", None),
        ("SETEX lease:a 10800 x", Some(3)),
    ] {
        assert!(!client.call(command).await.is_error(), "{command}");
        assert_eq!(stack.sql.optional(hours).await, expected.map(|h| h.to_string()), "{command}");
        for _warm_then_cold in 0..2 {
            let ttl = client.call("TTL lease:a").await.integer();
            assert_eq!((ttl != -1).then_some((ttl + 1800) / 3600), expected, "{command}");
            client.call("TL.EVICT lease:a").await;
        }
    }
}

#[tokio::test]
async fn an_expired_row_is_a_missing_key() {
    let rows = "INSERT INTO leases VALUES ('old', 'x', '2001-01-01'), ('far', 'x', 'infinity')";
    let (_stack, proxy, mut client) = start(&format!("{SCHEMA}; {rows}"), MAPS).await;
    let script = "
        MGET lease:old lease:far => *2 $-1 $1 x
        TTL lease:old => :-2
        TTL lease:far => :-1
        EXPIRE lease:old 100 => :0
        INCR lease:old => :1
        TTL lease:old => :-1
        SET lease:brief x PX 300 => +OK";
    converse(&mut client, script).await;
    eventually("expiry", async || proxy.call("GET lease:brief").await.is_nil()).await;
}

#[tokio::test]
async fn a_hash_loses_its_deadline_with_its_last_field() {
    let maps = MAPS.replace(r#"string = "owner""#, r#"hash = ["owner"]"#);
    let (_stack, _proxy, mut client) = start(SCHEMA, &maps).await;
    let script = "
        HSET lease:a owner x => :1
        EXPIRE lease:a 1000 => :1
        HDEL lease:a owner => :1
        HSET lease:a owner y => :1
        TTL lease:a => :-1";
    converse(&mut client, script).await;
}

#[tokio::test]
async fn a_lock_has_one_holder_and_survives_the_loss_of_redis() {
    let (mut stack, a, _) = start(SCHEMA, MAPS).await;
    let b = stack.proxy(MAPS).start().await;
    let take = async |proxy: &Proxy, owner: usize| {
        proxy.call(&format!("SET lease:job {owner} NX PX 600000")).await
    };
    let replies = join_all((0..16).map(|owner| take([&a, &b][owner % 2], owner))).await;
    assert_eq!(replies.iter().filter(|reply| reply.is_nil()).count(), 15, "{replies:?}");
    let holder = replies.iter().position(|reply| *reply == "OK").unwrap();

    stack.redis.restart().await;
    for proxy in [&a, &b] {
        eventually("writes to resume", async || !take(proxy, 99).await.is_error()).await;
        take(proxy, 99).await.assert_nil();
    }
    assert_eq!(b.call("DELIFEQ lease:job 99").await, 0);
    assert_eq!(b.call(&format!("DELIFEQ lease:job {holder}")).await, 1);

    assert_eq!(a.call("SET lease:job brief NX PX 200").await, "OK");
    eventually("the lease to lapse", async || take(&b, 99).await == "OK").await;
    assert_eq!(a.call("DELIFEQ lease:job brief").await, 0);
}
