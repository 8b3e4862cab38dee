//! What clients see while writes are pending.

use futures_util::future::join_all;

use super::{MAPS, PENDING, block_draining, visits};
use crate::harness::{Relay, Stack, USERS};

#[tokio::test]
async fn a_pending_write_shows_through_every_proxy_before_postgres_has_it() {
    let stack = Stack::start(USERS).await;
    let (a, b) = (stack.proxy(MAPS).start().await, stack.proxy(MAPS).start().await);
    let blocker = block_draining(&stack).await;
    for expected in 1..=3 {
        assert_eq!(b.call("GET visits:1").await.text(), (expected - 1).to_string());
        assert_eq!(b.call("GET visits:1").await.text(), (expected - 1).to_string());
        assert_eq!(a.call("INCR visits:1").await, expected);
    }
    assert_eq!(a.call("HSET user:2 name bea").await, 0);
    assert_eq!(b.call("HGETALL user:2").await.texts(), ["name", "bea", "email", "bob@example.com"]);
    assert_eq!(a.call("DEL user:3").await, 1);
    assert_eq!(b.call("EXISTS user:3").await, 0);
    assert_eq!(b.call("MGET visits:1 visits:2 visits:9").await.texts(), ["3", "0", "(nil)"]);
    assert_eq!(visits(&stack, 1).await, "0");
    assert!(b.call("TL.EXPLAIN visits:1").await.text().contains("pending_write:yes"));
    b.call("TL.WAIT 50").await.assert_error("timed out");

    drop(blocker);
    assert_eq!(b.call("TL.WAIT").await, "OK");
    let rows = "SELECT string_agg(name || visits, ' ' ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(rows).await, "ada3 bea0");
    assert_eq!(stack.redis.client().await.call(&format!("EXISTS {PENDING}")).await, 0);
}

#[tokio::test]
async fn random_commands_answer_as_redis_does_whenever_the_queue_is_drained() {
    let table = "CREATE TABLE things (id int PRIMARY KEY, a text, b text);
                 CREATE TABLE notes (id int PRIMARY KEY, body text)";
    let map = |key, table, shape| {
        format!(
            "[[map]]\nkey = '{key}:<id>'\ntable = '{table}'\nmode = 'write-behind'\n\
             on_del = 'delete-row'\n{shape}\n"
        )
    };
    let maps = map("h", "things", "hash = ['a', 'b']") + &map("s", "notes", "string = 'body'");
    let stack = Stack::start(table).await;
    let proxies = [stack.proxy(&maps).start().await, stack.proxy(&maps).start().await];
    let mut clients = [proxies[0].client().await, proxies[1].client().await];
    let mut oracle = stack.redis.client().await;
    oracle.call("SELECT 1").await;
    let templates = "SET s:# 5,SET s:# x NX,SET s:# 7 XX GET,INCR s:#,APPEND s:# 1,GETDEL s:#,\
        MSET s:# 1 s:0 2,MSETNX s:# 3 s:1 4,GET s:#,MGET s:0 s:1 s:2,DEL s:# h:#,HSET h:# a 1,\
        HINCRBY h:# b 2,HSETNX h:# a 9,HDEL h:# a,HDEL h:# b,HMGET h:# a b,EXISTS h:# s:#";
    let templates: Vec<_> = templates.split(',').collect();
    let mut rng = fastrand::Rng::with_seed(8);
    for _ in 0..120 {
        let mut draw = |_| rng.choice(&templates).unwrap().replace('#', &rng.u8(..3).to_string());
        let mut commands: Vec<_> = (0..4).map(&mut draw).collect();
        if rng.u8(..4) == 0 {
            commands.insert(0, "MULTI".into());
            commands.push("EXEC".into());
        }
        let client = &mut clients[rng.usize(..2)];
        assert_eq!(
            client.pipeline(&commands).await,
            oracle.pipeline(&commands).await,
            "{commands:?}"
        );
        if rng.u8(..4) == 0 {
            assert_eq!(client.call("TL.WAIT").await, "OK");
            let id = rng.u8(..3);
            let body = stack.sql.optional(&format!("SELECT body FROM notes WHERE id = {id}")).await;
            assert_eq!(body, oracle.call(&format!("GET s:{id}")).await.optional());
            let a = stack.sql.optional(&format!("SELECT a FROM things WHERE id = {id}")).await;
            assert_eq!(a, oracle.call(&format!("HGET h:{id} a")).await.optional());
        }
    }
}

#[tokio::test]
async fn increments_through_several_proxies_each_count_once() {
    let stack = Stack::start(USERS).await;
    let proxies = join_all((0..3).map(|_| async { stack.proxy(MAPS).start().await })).await;
    let count = async |nth: usize| {
        let (mut client, mut seen) = (proxies[nth % 3].client().await, Vec::new());
        for round in 0..100 {
            seen.push(client.call("INCR visits:1").await.integer());
            if round % 20 == nth {
                assert_eq!(client.call("TL.WAIT").await, "OK");
            }
        }
        seen
    };
    let mut seen = join_all((0..9).map(count)).await.concat();
    seen.sort_unstable();
    assert_eq!(seen, (1..=900).collect::<Vec<_>>());
    assert_eq!(proxies[0].call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "900");
}

// Fails without: behind-enqueue-cas
#[tokio::test]
async fn an_increment_notices_one_that_was_queued_and_drained_while_it_was_under_way() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let quick = stack.proxy(MAPS).start().await;
    let slow = stack.proxy(MAPS).redis_via(&relay).start().await;
    let held = relay.hold_script("enqueue");
    let mut client = slow.send("INCR visits:1").await;
    held.reached().await;
    assert_eq!(quick.call("INCR visits:1").await, 1);
    assert_eq!(quick.call("TL.WAIT").await, "OK");
    held.release();
    assert_eq!(client.read().await, 2);
}

#[tokio::test]
async fn the_loser_of_a_race_gets_the_turn_on_that_key_alone() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let quick = stack.proxy(MAPS).start().await;
    let slow = stack.proxy(MAPS).redis_via(&relay).start().await;
    let _blocker = block_draining(&stack).await;
    assert_eq!(slow.call("INCR visits:1").await, 1);
    let first_try = relay.hold_script("enqueue");
    let mut loser = slow.send("INCR visits:1").await;
    first_try.reached().await;
    assert_eq!(quick.call("INCR visits:1").await, 2);
    let second_try = relay.hold_script("peek");
    first_try.release();
    second_try.reached().await;

    // The turn is made to last, so that the test does not depend on its length.
    let (mut redis, tickets) = (stack.redis.client().await, "throughline:behind:tickets");
    let holder = redis.call(&format!("HGET {tickets} \0visits:1")).await.text();
    redis.call(&format!("HSET {tickets} \0visits:1 {}9999999999999", &holder[..16])).await;
    redis.call("HSET throughline:behind:state turns_until 9999999999999").await;
    let mut waiter = quick.send("INCR visits:1").await;
    assert_eq!(quick.call("INCR visits:2").await, 1);
    second_try.release();
    assert_eq!(loser.read().await, 3);
    assert_eq!(waiter.read().await, 4);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_not_repeated() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let other = stack.proxy(MAPS).start().await;
    let proxy = stack.proxy(MAPS).redis_via(&relay).start().await;
    assert_eq!(proxy.call("INCR visits:2").await, 1);
    let held = relay.hold_reply_to("\r\nenqueue\r\n");
    let mut client = proxy.send("INCR visits:1").await;
    stack.sql.wait_for("SELECT visits FROM users WHERE id = 1", "1").await;
    held.cut();
    client.read().await.assert_error("outcome unknown");
    assert_eq!(other.call("GET visits:1").await, "1");
}

#[tokio::test]
async fn a_write_builds_on_a_copy_only_while_the_cache_is_trusted() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let config = stack.proxy(MAPS).set("changes.max_staleness", "3s");
    let proxy = config.postgres_via(&relay).start().await;
    proxy.client().await.pipeline(&["MGET visits:1 visits:2", "HGETALL user:1"]).await;
    let _outage = relay.pause();
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    assert_eq!(proxy.call("HSETNX user:1 name eve").await, 0);

    relay.refuse(true);
    relay.cut();
    proxy.wait_for_info("trusted", "no").await;
    proxy.call("INCR visits:2").await.assert_error("Postgres");
}

#[tokio::test]
async fn watch_sees_a_pending_write_and_not_its_draining() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let mut client = proxy.client().await;
    let transaction = ["MULTI", "INCRBY visits:1 10", "EXEC"];
    let blocker = block_draining(&stack).await;
    client.call("WATCH visits:1").await;
    proxy.call("INCR visits:1").await;
    client.pipeline(&transaction).await[2].assert_nil();

    client.call("WATCH visits:1").await;
    drop(blocker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(client.pipeline(&transaction).await[2].texts(), ["11"]);
}

#[tokio::test]
async fn other_modes_can_be_read_beside_a_queued_write_but_not_written() {
    let name = "[[map]]\nkey = 'name:<id>'\ntable = 'users'\nmode = 'write-through'\n\
                string = 'name'\non_del = 'evict'";
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&format!("{MAPS}{name}")).start().await;
    let mut client = proxy.client().await;
    let replies = client.pipeline(&["MULTI", "INCR visits:1", "GET name:1", "EXEC"]).await;
    assert_eq!(replies[3].texts(), ["1", "ada"]);
    client.call("MSET visits:1 5 name:1 eve").await.assert_error("other modes");
    let replies = client.pipeline(&["INCR visits:1", "SET name:1 eve", "INCR visits:1"]).await;
    assert!(replies[0] == 2 && replies[1] == "OK" && replies[2] == 3, "{replies:?}");

    assert_eq!(client.call("GET name:2").await, "bob");
    client.pipeline(&["HSET user:2 name bea", "TL.WAIT"]).await;
    assert_eq!(client.call("GET name:2").await, "bea");
}

#[tokio::test]
async fn a_write_through_to_the_same_row_does_not_hide_a_pending_write() {
    let name = "[[map]]\nkey = 'name:<id>'\ntable = 'users'\nmode = 'write-through'\n\
                string = 'name'\non_del = 'evict'";
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&format!("{MAPS}{name}")).start().await;
    let lease = "HSET throughline:behind:state drainer other drainer_until 9999999999999";
    stack.redis.client().await.call(lease).await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    assert_eq!(proxy.call("SET name:1 eve").await, "OK");
    assert_eq!(proxy.call("GET visits:1").await, "1");
    assert_eq!(visits(&stack, 1).await, "0");
}

#[tokio::test]
async fn json_rows_and_expiry_columns_are_queued_too() {
    let table = "CREATE TABLE sessions (id text PRIMARY KEY, n int, until timestamptz, note text);
                 INSERT INTO sessions VALUES ('old', 1, now() - interval '1h', 'stale')";
    let map = "[[map]]\nkey = 's:<id>'\ntable = 'sessions'\nmode = 'write-behind'\n\
               json = ['id', 'n']\non_del = 'delete-row'\nexpires_at_column = 'until'";
    let stack = Stack::start(table).await;
    let proxy = stack.proxy(map).start().await;
    let blocker = stack.postgres.sql().await;
    blocker.execute("BEGIN; LOCK sessions IN EXCLUSIVE MODE").await;
    assert_eq!(proxy.call(r#"SET s:new {"n":2} EX 1000"#).await, "OK");
    assert_eq!(proxy.call(r#"SET s:old {"n":3} NX"#).await, "OK");
    let check = async || {
        assert_eq!(proxy.call("GET s:new").await, r#"{"id":"new","n":2}"#);
        assert!((900..=1000).contains(&proxy.call("TTL s:new").await.integer()));
        assert_eq!(proxy.call("TTL s:old").await, -1);
    };
    check().await;
    drop(blocker);
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    check().await;
    let old = "SELECT concat(n, note, until) FROM sessions WHERE id = 'old'";
    assert_eq!(stack.sql.value(old).await, "3");
}

#[tokio::test]
async fn known_values_go_on_through_a_postgres_outage() {
    let mut stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).set("changes.max_staleness", "500ms").start().await;
    let blocker = block_draining(&stack).await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    stack.postgres.crash().await;
    drop(blocker);
    proxy.wait_for_info("trusted", "no").await;

    assert_eq!(proxy.call("INCR visits:1").await, 2);
    assert_eq!(proxy.call("GET visits:1").await, "2");
    proxy.call("INCR visits:2").await.assert_error("nothing was written");
    assert_eq!(proxy.call("SET visits:3 30").await, "OK");
    assert_eq!(proxy.call("INCR visits:3").await, 31);

    stack.postgres.restart().await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    let all = "SELECT string_agg(visits::text, ' ' ORDER BY id) FROM users";
    assert_eq!(stack.postgres.sql().await.value(all).await, "2 0 31");
}

#[tokio::test]
async fn without_redis_a_read_is_an_error_and_never_the_older_row() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let proxy = stack.proxy(MAPS).redis_via(&relay).start().await;
    let _blocker = block_draining(&stack).await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    assert_eq!(proxy.call("GET visits:1").await, "1");
    relay.refuse(true);
    relay.cut();
    proxy.wait_for_info("redis", "down").await;
    proxy.call("GET visits:1").await.assert_error("Redis");
    proxy.call("INCR visits:1").await.assert_error("nothing was written");
}
