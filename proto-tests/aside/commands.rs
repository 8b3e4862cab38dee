//! What commands mean on an `aside` key when no row changes.

use futures_util::future::join_all;

use super::*;
use crate::harness::eventually;

#[tokio::test]
async fn springs_redis_cache_runs_as_on_redis() {
    let stack = Stack::start(USERS).await;
    let map = "[[map]]\nkey = 'users::<id>'\ntable = 'users'\nmode = 'aside'";
    let proxy = stack.proxy(map).start().await;
    // get and put; time to idle; putIfAbsent; a locking writer; evict; clear by KEYS and by SCAN.
    let commands = "GET users::1; SET users::1 VALUE PX 600000; GET users::1
        GETEX users::1 PX 900000; GETEX users::2 PX 900000; SET users::2 VALUE; GET users::2
        SET users::2 other PX 600000 NX; SETNX users::2 other; GET users::2; SETNX users::3 VALUE
        EXISTS users~lock; SET users~lock 0 NX; PEXPIRE users::3 600000; DEL users~lock
        UNLINK users::1; DEL users::2; GET users::1; SET users::1 VALUE PX 600000; UNLINK users::3
        KEYS users::*; DEL users::1; KEYS users::*
        SET users::2 VALUE; SCAN 0 MATCH users::* COUNT 1000; DBSIZE; UNLINK users::2; DBSIZE";
    let serialised = b"\xac\xed\x00\x05t\x00\x05\r\n\xffad";
    assert_answers_as_redis(&mut proxy.client().await, "2", &script(commands, serialised)).await;
    assert_eq!(stack.sql.value("SELECT count(*) FROM users").await, "3");
}

#[tokio::test]
async fn string_commands_answer_as_redis_does() {
    let pair = start(LONG).await;
    let commands = "SET page:1 a XX; SET page:1 a NX; SET page:1 b NX; SET page:1 c XX GET
        SET page:1 d EX 0; SET page:1 d NX XX; APPEND page:1 VALUE; STRLEN page:1; TYPE page:1
        SETEX page:2 600 5; INCRBY page:2 3; INCR page:1; GETSET page:2 1; GETDEL page:2
        MSETNX page:1 x page:3 y; MSET page:3 y page:3 z plain p; MGET page:1 plain page:3
        SET page:3 gone PXAT 1; EXISTS page:3; EXPIRE page:1 -1; EXISTS page:1
        MULTI; MSET page:4 a page:5 b; EXPIRE page:4 300; EXPIRE page:5 300; SET plain q; EXEC
        MULTI; GET page:4; DEL page:4; GET page:4; INCR page:5; SETNX page:4 c; EXEC
        MGET page:4 page:5; HGET page:4 field; DEL page:4 page:5 plain";
    assert_answers_as_redis(&mut pair.a.client().await, "2", &script(commands, b"\0\xff")).await;
    assert_eq!(pair.stack.sql.value("SELECT string_agg(name, ' ') FROM users").await, "ada bob cy");
}

#[tokio::test]
async fn a_copy_lives_as_asked_up_to_cache_ttl() {
    let pair = start(LONG).await;
    for (command, seconds) in [
        ("SET page:1 a", 3000..=3600),
        ("SET page:1 b EX 900", 800..=900),
        ("SET page:1 c KEEPTTL", 800..=900),
        ("APPEND page:1 d", 800..=900),
        ("GETEX page:1 EX 2000", 1900..=2000),
        ("EXPIRE page:1 999999", 3500..=3600),
    ] {
        assert!(!pair.a.call(command).await.is_error());
        assert!(seconds.contains(&pair.b.call("TTL page:1").await.integer()), "{command}");
    }
}

#[tokio::test]
async fn a_deadline_is_given_back_to_the_millisecond() {
    let pair = start(LONG).await;
    set(&pair.a, "page:1", "a").await;
    for _ in 0..20 {
        let deadline =
            pair.stack.redis.client().await.call("PEXPIRETIME page:1").await.integer() - 1;
        assert_eq!(pair.a.call(&format!("PEXPIREAT page:1 {deadline}")).await, 1);
        assert_eq!(pair.a.call("PEXPIRETIME page:1").await, deadline);
    }
}

#[tokio::test]
async fn hits_come_from_memory_and_a_new_value_shows_through_every_proxy() {
    for lease in ["0ms", "50ms"] {
        let pair = start_with(LONG, |config| config.set("local_cache.read_lease", lease)).await;
        for value in ["first", "second", "third"] {
            set(&pair.a, "page:1", value).await;
            let before = pair.b.counter(0, "local_hits").await;
            eventually("a hit in memory", async || {
                assert_eq!(pair.b.call("GET page:1").await, value);
                pair.b.counter(0, "local_hits").await > before
            })
            .await;
        }
    }
}

#[tokio::test]
async fn concurrent_increments_all_count() {
    let pair = start(LONG).await;
    let count =
        async |nth: usize| pair.both()[nth % 2].client().await.pipeline(&["INCR page:1"; 20]).await;
    join_all((0..10).map(count)).await;
    pair.assert_reads("page:1", Some("200")).await;
}

#[tokio::test]
async fn a_transaction_may_hold_rows_and_aside_keys() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    let transaction =
        ["MULTI", "SET page:2 a", "SET name:1 new", "GET page:2", "GET name:2", "EXEC"];
    assert_eq!(client.pipeline(&transaction).await[5].texts(), ["OK", "OK", "a", "bob"]);
    assert_eq!(client.call("MGET name:1 page:2 name:2").await.texts(), ["new", "a", "bob"]);
    client.call("MSET name:1 newer page:2 b").await.assert_error("cannot be atomic");

    client.call("WATCH name:1").await;
    assert_eq!(pair.b.call("SET name:1 other").await, "OK");
    assert!(client.pipeline(&["MULTI", "SET page:2 b", "EXEC"]).await[2].is_nil());
    assert_copy(&pair.stack, "page:2", Some("a")).await;
}

#[tokio::test]
async fn a_command_may_name_more_keys_than_a_script_can() {
    let pair = start(LONG).await;
    let words = |each: fn(u32) -> String| (0..7000).map(each).collect::<String>();
    let (keys, pairs) = (words(|id| format!(" page:{id}")), words(|id| format!(" page:{id} {id}")));
    assert!(pair.a.call(&format!("MGET{keys}")).await.items.iter().all(|item| item.is_nil()));
    assert_eq!(pair.a.call(&format!("MSET{pairs}")).await, "OK");
    assert_eq!(pair.b.call(&format!("MGET{keys}")).await.texts()[6999], "6999");
    assert_eq!(pair.b.call(&format!("UNLINK{keys}")).await.integer(), 7000);
}

#[tokio::test]
async fn a_pipeline_of_stores_is_one_call_and_keeps_its_order() {
    let pair = start(LONG).await;
    set(&pair.a, "page:9", "loads-the-script").await;
    let calls = pair.a.redis.count(crate::harness::Direction::ToServer, "\r\naside_check\r\n");
    let mut client = pair.a.client().await;
    client.pipeline(&["SET page:1 a", "SETEX page:2 50 b", "SET page:3 c PX 50000"]).await;
    assert_eq!(calls.get(), 1);

    let commands = [
        ("SET page:1 first", "OK"),
        ("SET page:2 x NX", "(nil)"),
        ("GETSET page:1 second", "first"),
        ("GETEX page:1 EX 100", "second"),
        ("GETEX page:2 EX 10", "b"),
        ("GETEX page:4 EX 100", "(nil)"),
        ("GETEX page:2 EX 200", "b"),
        ("SET page:4 d", "OK"),
        ("GET page:4", "d"),
    ];
    let replies = client.pipeline(&commands.map(|(command, _)| command)).await;
    for ((command, expected), reply) in commands.into_iter().zip(replies) {
        assert_eq!(reply.optional().as_deref().unwrap_or("(nil)"), expected, "{command}");
    }
    assert!(life_ms(&pair.stack, "page:2").await > 100_000);
}
