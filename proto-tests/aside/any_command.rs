//! An `aside` key takes whatever Redis takes, with Redis's replies and atomicity.

use futures_util::future::join_all;

use super::*;
use crate::harness::{Client, eventually};

/// What django-redis sends for `incr`, in effect.
const INCREMENT: &str = "return redis.call('EXISTS', KEYS[1]) == 1 and redis.call('INCR', KEYS[1])";

async fn eval(client: &mut Client, script: &str, key: &str) -> crate::harness::Reply {
    client.call_args(&["EVAL", script, "1", key]).await
}

async fn wait_until_blocked(pair: &Pair) {
    let mut redis = pair.stack.redis.client().await;
    eventually("a blocked client", async || redis.info("INFO").await["blocked_clients"] == "1")
        .await;
}

#[tokio::test]
async fn every_type_answers_as_on_redis_in_both_protocols() {
    let pair = start(LONG).await;
    let commands = "HGETALL page:1; HSET page:1 a 1 b VALUE; HGETALL page:1; HMGET page:1 a x
        GET page:1; MGET page:1 page:2; EXISTS page:1; TYPE page:1; STRLEN page:1; GETEX page:1 EX 9
        RPUSH page:2 a b; RPUSH page:2 c; LRANGE page:2 0 -1; LMOVE page:2 plain LEFT LEFT
        SORT page:2 ALPHA DESC STORE page:3; LRANGE page:3 0 -1; LPOP page:3 5; LPOP page:3 5
        ZADD page:4 1.5 a 2 b; ZSCORE page:4 a; ZRANGE page:4 0 -1 WITHSCORES; ZINCRBY page:4 1 a
        SADD page:5 1 2; SADD set 2 3; SUNIONSTORE page:6 page:5 set; SMEMBERS page:6
        XADD page:7 1-1 a b; XRANGE page:7 - +; XREAD STREAMS page:7 0; PFADD page:8 a; PFCOUNT page:8
        SET page:9 9223372036854775806; INCR page:9; INCR page:9; SETBIT page:9 0 1; INCR page:1
        RENAME page:6 page:10; COPY page:10 page:11; COPY page:10 page:11; OBJECT ENCODING page:11
        MOVE page:11 1; SELECT 1; SCARD page:11; MOVE page:11 0; SELECT 0; SCARD page:11; HSET page:1
        MULTI; SET plain2 x; HSET page:12 a 1; SELECT 1; SET page:12 y; SELECT 0; HLEN page:12; EXEC
        MULTI; HSET page:13 a 1; NOSUCH; SET plain3 x; EXEC; EXISTS page:13 plain3
        MULTI; SET plain3 x; GET; HSET page:13 a 1; EXEC; EXISTS page:13 plain3
        DEL page:1 page:2 page:4 page:5 page:7 page:8 page:9 page:10 page:11 page:12 plain plain2 set
        SELECT 1; DEL page:12";
    for protocol in ["2", "3"] {
        let mut client = pair.a.client().await;
        assert_answers_as_redis(&mut client, protocol, &script(commands, b"\0\xff")).await;
    }
}

#[tokio::test]
async fn a_value_of_any_type_is_capped_evicted_and_kept_from_going_stale() {
    let pair = start(LONG).await;
    let ways = [("HGETALL", "HSET KEY a 1"), ("LLEN", "RPUSH KEY a"), ("ZCARD", "ZADD KEY 1 a")];
    for (id, (read, store)) in (1..).zip(ways) {
        let key = &format!("page:{id}");
        let (read, store) = (&format!("{read} {key}"), &store.replace("KEY", key));
        pair.a.call(read).await;
        assert_eq!(pair.a.call(store).await, 1);
        assert!((3_000_000..=3_600_000).contains(&life_ms(&pair.stack, key).await));
        rename(&pair, id, "new").await;
        assert_missing(&pair, key).await;

        pair.a.call(read).await;
        rename(&pair, id, "newer").await;
        let whole = ["MULTI", &format!("DEL {key}"), store, "EXEC"];
        pair.b.client().await.pipeline(&whole).await;
        assert_missing(&pair, key).await;
        pair.a.call(read).await;
        pair.b.client().await.pipeline(&whole).await;
        assert!((1..=LONG_MS).contains(&life_ms(&pair.stack, key).await), "{store}");
    }
}

#[tokio::test]
async fn a_scripts_increments_all_count() {
    let pair = start(LONG).await;
    set(&pair.a, "page:1", "0").await;
    let count = async |nth: usize| {
        let mut client = pair.both()[nth % 2].client().await;
        for _ in 0..200 {
            eval(&mut client, INCREMENT, "page:1").await.integer();
        }
    };
    join_all((0..4).map(count)).await;
    pair.assert_reads("page:1", Some("800")).await;
}

#[tokio::test]
async fn a_script_misses_and_stores_as_commands_do() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    eval(&mut client, "return redis.call('GET', KEYS[1])", "page:1").await.assert_nil();
    rename(&pair, 1, "new").await;
    let store = "return redis.call('SETNX', KEYS[1], 'old')";
    assert_eq!(eval(&mut client, store, "page:1").await, 1);
    assert_missing(&pair, "page:1").await;
}

#[tokio::test]
async fn a_watch_fails_on_a_write_or_a_change_and_on_nothing_else() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    let transaction = ["MULTI", "SET plain x", "INCR page:01", "EXEC"];
    for interference in ["none", "write", "change"] {
        set(&pair.a, "page:1", "1").await;
        let reads = client.pipeline(&["WATCH page:1", "GET page:1", "HSET page:2 a 1"]).await;
        assert_eq!(reads[1], "1");
        match interference {
            "write" => set(&pair.b, "page:1", "5").await,
            "change" => rename(&pair, 1, "new").await,
            _ => {}
        }
        let reply = client.pipeline(&transaction).await.remove(3);
        reply.assert_raw(if interference == "none" { "*2\r\n+OK\r\n:2\r\n" } else { "*-1\r\n" });
    }
}

#[tokio::test]
async fn a_blocked_client_gets_only_what_is_kept() {
    let pair = start(LONG).await;
    assert_eq!(pair.a.call("LLEN page:1").await, 0);
    rename(&pair, 1, "new").await;
    let mut blocked = pair.b.send("BLPOP page:1 page:2 0").await;
    wait_until_blocked(&pair).await;
    pair.a.client().await.pipeline(&["RPUSH page:1 old", "RPUSH page:2 first"]).await;
    assert_eq!(blocked.read().await.texts(), ["page:2", "first"]);

    blocked.send("BLMOVE jobs page:2 LEFT RIGHT 0").await;
    wait_until_blocked(&pair).await;
    pair.a.call("RPUSH jobs second").await;
    assert_eq!(blocked.read().await, "second");
    assert!(life_ms(&pair.stack, "page:2").await > 0);
    blocked.call("BRPOPLPUSH jobs page:2 0.01").await.assert_raw("*-1\r\n");
}

// Fails without: aside-moves
#[tokio::test]
async fn plain_data_is_not_moved_to_where_it_would_be_dropped() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    client.pipeline(&["LLEN page:1", "RPUSH built a b"]).await;
    rename(&pair, 1, "new").await;
    for command in ["RENAME built page:1", "LMOVE built page:1 LEFT LEFT"] {
        client.call(command).await.assert_error("nothing was moved");
        client.pipeline(&["MULTI", command, "EXEC"]).await[2].assert_error("nothing was moved");
    }
    miss(&pair.b, "page:3").await;
    let evicts_first = ["MULTI", "GETDEL page:3", "RENAME built page:3", "EXEC"];
    client.pipeline(&evicts_first).await[3].assert_error("nothing was moved");
    assert_eq!(client.call("RENAME built page:2").await, "OK");
    assert_eq!(client.call("LRANGE page:2 0 -1").await.texts(), ["a", "b"]);
}

// Fails without: aside-fallback
#[tokio::test]
async fn a_value_is_never_left_unjudged_when_redis_forgets_the_scripts() {
    let pair = start(LONG).await;
    let mut redis = pair.stack.redis.client().await;
    miss(&pair.a, "page:1").await;
    rename(&pair, 1, "new").await;
    redis.call("SCRIPT FLUSH").await;
    let second_try =
        pair.a.redis.hold(crate::harness::Direction::ToServer, "local function admits");
    let mut client = pair.a.send("SET page:1 old").await;
    second_try.reached().await;
    assert_missing(&pair, "page:1").await;
    second_try.release();
    assert_eq!(client.read().await, "OK");

    for (command, reply) in [("SET page:2 1", "+OK"), ("INCR page:2", ":2"), ("DEL page:2", ":1")] {
        redis.call("SCRIPT FLUSH").await;
        client.call(command).await.assert_raw(format!("{reply}\r\n"));
        assert_ne!(life_ms(&pair.stack, "page:2").await, -1);
    }
}

#[tokio::test]
async fn a_restricted_user_has_its_own_rights_and_no_more() {
    let pair = start(LONG).await;
    let mut redis = pair.stack.redis.client().await;
    redis.call("SET secret 1").await;
    let log_in = async |name: &str| {
        let mut client = pair.a.client().await;
        assert_eq!(client.call(&format!("AUTH {name} pw")).await, "OK");
        client
    };
    pair.a.call("ACL SETUSER plain on >pw ~page:* +@all -@scripting").await;
    pair.a.call("ACL SETUSER scripted on >pw ~page:* +@all").await;

    let mut client = log_in("plain").await;
    assert_eq!(client.call("RPUSH page:1 a").await, 1);
    client.call("COPY secret page:2").await.assert_error("NOPERM");
    client.call("SORT page:1 BY nosort GET sec*").await.assert_error("denied");
    let watched = ["WATCH page:1", "MULTI", "RPUSH page:1 b", "EXEC", "GET secret"];
    let replies = client.pipeline(&watched).await;
    replies[3].assert_raw("*1\r\n:2\r\n");
    replies[4].assert_error("NOPERM");

    let mut client = log_in("scripted").await;
    let steal = "return redis.call('GET', 'secret')";
    assert_eq!(eval(&mut client, "return redis.call('LLEN', KEYS[1])", "page:1").await, 2);
    assert!(eval(&mut client, steal, "page:1").await.is_error());
    client.pipeline(&["WATCH page:1", "MULTI"]).await;
    assert_eq!(eval(&mut client, steal, "page:1").await, "QUEUED");
    assert!(client.call("EXEC").await.items[0].is_error());
    redis.call("ACL SETUSER scripted resetpass >other").await;
    eval(&mut client, steal, "page:1").await.assert_error("WRONGPASS");
}

#[tokio::test]
async fn a_tracking_client_hears_of_an_evicted_hash() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    client.pipeline(&["HELLO 3", "HSET page:1 a 1", "CLIENT TRACKING ON"]).await;
    assert_eq!(client.call("HGET page:1 a").await, "1");
    rename(&pair, 1, "new").await;
    assert_eq!(client.read().await.items[1].texts(), ["page:1"]);
}

#[tokio::test]
async fn a_transaction_on_aside_keys_cannot_subscribe() {
    let pair = start(LONG).await;
    let transaction = ["MULTI", "SET page:1 a NX", "SUBSCRIBE a b", "EXEC", "EXISTS page:1"];
    let replies = pair.a.client().await.pipeline(&transaction).await;
    replies[3].assert_error("EXECABORT");
    assert_eq!(replies[4], 0);
}
