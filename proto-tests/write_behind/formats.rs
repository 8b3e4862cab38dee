//! Queues of format 1, and fleets in which a proxy knows no other.

use std::path::Path;

use super::{MAPS, PENDING, block_draining, rejected, visits};
use crate::harness::{Client, Direction, Proxy, Relay, Stack, USERS, eventually, within};

/// Redis commands that rebuild a queue which version 0.1 wrote. `record_the_fixture` made it.
const FIXTURE: &str = "proto-tests/write_behind/format1.json";

const SESSIONS: &str = "
    CREATE TABLE sessions (id text PRIMARY KEY, n int, until timestamptz);
    CREATE TABLE blobs (id int PRIMARY KEY, body bytea)";

const SESSION_MAPS: &str = r#"
[[map]]
key = "session:<id>"
table = "sessions"
mode = "write-behind"
json = ["id", "n"]
on_del = "delete-row"
expires_at_column = "until"

[[map]]
key = "blob:<id>"
table = "blobs"
mode = "write-behind"
string = "body"
on_del = "evict"
"#;

/// Stops every drainer, as if another proxy were draining.
const HOLD_DRAINING: &str =
    "HSET throughline:behind:state drainer other drainer_until 9999999999999";
const RESUME_DRAINING: &str = "HDEL throughline:behind:state drainer drainer_until";

#[tokio::test]
#[ignore = "rewrites the fixture; run it with TL_PROXY_BIN set to version 0.1"]
async fn record_the_fixture() {
    let stack = Stack::start(&format!("{USERS}{SESSIONS}")).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let config = stack.proxy(&format!("{MAPS}{SESSION_MAPS}")).set("changes.source", "proxy-only");
    let proxy = config.postgres_via(&relay).start().await;
    let (mut client, mut redis) = (proxy.client().await, stack.redis.client().await);
    client.pipeline(&["DECR visits:3", "TL.WAIT"]).await;

    // A write during a delivery leaves an entry with a receipt.
    let delivery = relay.hold(Direction::ToClient, "UPDATE 1");
    client.call("HSET user:1 name landed").await;
    delivery.reached().await;
    client.call("HSET user:1 email queued").await;
    redis.call(HOLD_DRAINING).await;
    let writes = [
        "INCRBY visits:1 41",
        "INCR visits:1",
        "SET visits:7 7",
        "DEL user:2",
        "DEL user:3",
        "HSET user:3 email again",
        r#"SET session:a {"n":2} PXAT 4102444800000"#,
    ];
    client.pipeline(&writes).await;
    client.call_args(&["SET", "blob:1", "a\0\r\nb"]).await;
    let size = format!("HSTRLEN {PENDING} user:1");
    let before = redis.call(&size).await.integer();
    delivery.release();
    let has_receipt = async || stack.redis.client().await.call(&size).await.integer() > before;
    eventually("the receipt", has_receipt).await;
    proxy.kill().await;
    redis.call(RESUME_DRAINING).await;

    let mut commands = Vec::new();
    for name in ["state", "pending", "rejected"].map(|name| format!("throughline:behind:{name}")) {
        for (field, value) in redis.call(&format!("HGETALL {name}")).await.pairs() {
            commands.push(["HSET".to_owned(), name.clone(), field, value]);
        }
    }
    let order = "throughline:behind:order";
    for (key, place) in redis.call(&format!("ZRANGE {order} 0 -1 WITHSCORES")).await.pairs() {
        commands.push(["ZADD".to_owned(), order.to_owned(), place, key]);
    }
    let lines: Vec<_> = commands.iter().map(|c| serde_json::to_string(c).unwrap()).collect();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(FIXTURE);
    std::fs::write(path, format!("[\n{}\n]\n", lines.join(",\n"))).unwrap();
}

#[tokio::test]
async fn a_queue_that_version_0_1_left_is_read_written_to_and_drained_whole() {
    let stack = Stack::start(&format!("{USERS}{SESSIONS}")).await;
    // The receipt says that the name has landed, so it must not be sent again.
    stack.sql.execute("UPDATE users SET name = 'since' WHERE id = 1").await;
    let mut redis = stack.redis.client().await;
    for command in serde_json::from_str::<Vec<Vec<String>>>(include_str!("format1.json")).unwrap() {
        assert!(!redis.call_args(&command).await.is_error());
    }
    redis.call(HOLD_DRAINING).await;
    let proxy = stack.proxy(&format!("{MAPS}{SESSION_MAPS}")).start().await;
    let strings = proxy.call("MGET visits:1 visits:7 session:a blob:1").await;
    assert_eq!(strings.texts(), ["42", "7", r#"{"id":"a","n":2}"#, "a\0\r\nb"]);
    assert_eq!(proxy.call("HVALS user:1").await.texts(), ["landed", "queued"]);
    assert_eq!(proxy.call("EXISTS user:2").await, 0);
    assert_eq!(proxy.call("INCR visits:7").await, 8);
    assert_eq!(proxy.call("HSET user:3 email twice").await, 0);

    redis.call(RESUME_DRAINING).await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    let users =
        "SELECT string_agg(concat_ws(',', id, name, email, visits), ' ' ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(users).await, "1,since,queued,42 3,twice,0 7,8");
    let sessions = "SELECT concat_ws(',', id, n, extract(epoch FROM until)::int8) FROM sessions";
    assert_eq!(stack.sql.value(sessions).await, "a,2,4102444800");
    assert_eq!(stack.sql.value("SELECT encode(body, 'hex') FROM blobs").await, "61000d0a62");
    assert_eq!(rejected(&stack).await.len(), 1);
    assert_eq!(redis.call(&format!("EXISTS {PENDING} throughline:behind:order")).await, 0);
}

/// To the others, a proxy of version 0.1 is a subscriber to the channel of changes and no other.
async fn older_proxy(stack: &Stack) -> Client {
    let mut client = stack.redis.client().await;
    client.call("SUBSCRIBE throughline:changes:0").await;
    client
}

async fn format(stack: &Stack) -> String {
    stack.redis.client().await.call("HGET throughline:behind:state format").await.text()
}

// Fails without: behind-old-format
#[tokio::test]
async fn format_2_is_written_only_while_no_older_proxy_runs() {
    let stack = Stack::start(USERS).await;
    let mut older = older_proxy(&stack).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    assert_eq!(format(&stack).await, "1");

    older.call("UNSUBSCRIBE").await;
    assert_eq!(proxy.call("INCR visits:1").await, 2);
    assert_eq!(format(&stack).await, "2");
    drop(blocker);
    // This is the step before a downgrade.
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(format(&stack).await, "1");
    assert_eq!(visits(&stack, 1).await, "2");
}

#[tokio::test]
async fn a_busy_key_goes_back_to_format_1_when_an_older_proxy_turns_up() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let (mut client, mut count) = (proxy.client().await, 1);
    assert_eq!(client.call("INCR visits:1").await, count);
    let _older = older_proxy(&stack).await;
    let has_gone_back = async {
        while count == 1 || format(&stack).await != "1" {
            count += 1;
            assert_eq!(client.call("INCR visits:1").await, count);
        }
    };
    within("format 1", has_gone_back).await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, count.to_string());
}

#[tokio::test]
#[ignore = "needs version 0.1: name its binary in TL_OLDER_BIN"]
async fn increments_count_once_through_a_real_upgrade_and_downgrade() {
    let stack = Stack::start(USERS).await;
    let newer = stack.proxy(MAPS).set("changes.max_staleness", "1s");
    let older = newer.clone().program(Path::new(&std::env::var("TL_OLDER_BIN").unwrap()));
    let mut count = 0;
    let mut increment_through = async |proxies: &[&Proxy]| {
        for proxy in proxies.iter().cycle().take(200) {
            count += 1;
            assert_eq!(proxy.call("INCR visits:1").await, count);
        }
    };
    let old = older.start().await;
    increment_through(&[&old]).await;
    let new = newer.start_untrusted().await;
    increment_through(&[&old, &new]).await;
    let blocker = block_draining(&stack).await;
    increment_through(&[&old]).await;
    old.kill().await;
    increment_through(&[&new]).await;
    assert_eq!(format(&stack).await, "2");
    older.expect_exit_2().await.assert_mentions("format 2");
    drop(blocker);

    assert_eq!(new.call("TL.WAIT").await, "OK");
    let old = older.start_untrusted().await;
    increment_through(&[&new, &old]).await;
    new.kill().await;
    increment_through(&[&old]).await;
    assert_eq!(old.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "1200");
}
