//! MULTI, WATCH and compare-and-set on mapped keys.

use futures_util::future::join_all;

use super::{converse, start_with_users, stored_name};
use crate::harness::{Client, Postgres, Redis, Reply, Stack, USER_MAPS, USERS};

async fn transact(client: &mut Client, commands: &[&str]) -> Reply {
    client.pipeline(&[&["MULTI"], commands, &["EXEC"]].concat()).await.pop().unwrap()
}

#[tokio::test]
async fn a_cold_transaction_sees_its_own_writes() {
    let (stack, _proxy, mut client) = start_with_users().await;
    let commands = ["HGET user:1 name", "HSET user:1 name b", "GET name:1", "GET plain"];
    assert_eq!(transact(&mut client, &commands).await.texts(), ["ada", "0", "b", "(nil)"]);
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "b");
}

#[tokio::test]
async fn an_unfinished_transaction_leaves_the_row_alone() {
    let (stack, _proxy, mut client) = start_with_users().await;
    for ending in [&["DISCARD"][..], &["RESET"], &["NOSUCH", "EXEC"], &["GET", "EXEC"], &["QUIT"]] {
        client.pipeline(&[&["MULTI", "SET name:1 b"], ending].concat()).await;
        assert_eq!(stored_name(&stack, 1).await.unwrap(), "ada", "{ending:?}");
    }
}

#[tokio::test]
async fn a_command_that_fails_at_run_time_fails_alone() {
    let (stack, _proxy, mut client) = start_with_users().await;
    for (failing, name) in [
        ("INCR name:3", "a"),
        ("HSET user:3 nosuch 1", "b"),
        ("HSET user:3 visits -1", "c"),
        ("HSET user:3 visits many", "d"),
        ("HSET user:3 email ada@example.com", "e"),
    ] {
        let (first, last) = (format!("SET name:1 {name}"), format!("SET name:2 {name}"));
        let reply = transact(&mut client, &[&first, failing, &last]).await;
        let errors: Vec<_> = reply.items.iter().map(Reply::is_error).collect();
        assert_eq!(errors, [false, true, false], "{failing}: {reply:?}");
        let renamed = format!("SELECT count(*) FROM users WHERE name = '{name}'");
        assert_eq!(stack.sql.value(&renamed).await, "2");
    }
}

#[tokio::test]
async fn one_multi_is_one_postgres_transaction() {
    let schema = format!(
        "{USERS} ALTER TABLE users ADD xid xid8;
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.xid = pg_current_xact_id(); RETURN NEW; END';
        CREATE TRIGGER stamp BEFORE INSERT OR UPDATE ON users FOR EACH ROW EXECUTE FUNCTION stamp()"
    );
    let (stack, _proxy, mut client) = super::start(&schema, USER_MAPS).await;
    transact(&mut client, &["SET name:1 a", "HINCRBY user:2 visits 1", "SET name:9 new"]).await;
    let counts = "SELECT count(xid) || ' in ' || count(DISTINCT xid) FROM users";
    assert_eq!(stack.sql.value(counts).await, "3 in 1");
}

#[tokio::test]
async fn writing_rows_and_plain_keys_together_needs_a_setting() {
    let stack = Stack::start(USERS).await;
    let strict = stack.proxy(USER_MAPS).start().await;
    let mut client = strict.client().await;
    let both = ["MULTI", "SET name:1 b", "SET plain b", "EXEC"];
    let replies = client.pipeline(&both).await;
    assert!(replies[3].is_error() && format!("{replies:?}").contains("allow_non_atomic_multi"));
    for command in ["MSET name:1 b plain b", "DEL user:1 plain"] {
        client.call(command).await.assert_error("allow_non_atomic_multi");
    }
    converse(&mut client, "MGET name:1 plain => *2 $3 ada $-1").await;

    let lax = stack.proxy(USER_MAPS).set("allow_non_atomic_multi", true).start().await;
    let mut client = lax.client().await;
    assert_eq!(client.pipeline(&both).await[3].texts(), ["OK", "OK"]);
    let script = "
        MSET name:1 c plain c => +OK
        MGET name:1 plain => *2 $1 c $1 c
        DEL user:1 plain missing => :2
        EXISTS user:1 plain => :0";
    converse(&mut client, script).await;
}

#[tokio::test]
async fn watch_notices_every_kind_of_write() {
    let (stack, proxy, mut client) = start_with_users().await;
    let sql = async |statement| stack.sql.execute(statement).await;
    for (key, statement) in [
        ("name:1", "UPDATE users SET name = 'sql' WHERE id = 1"),
        ("user:3", "DELETE FROM users WHERE id = 3"),
        ("name:9", "INSERT INTO users VALUES (9, 'new')"),
        (
            "name:1",
            "UPDATE users SET name = 'x' WHERE id = 1; COMMIT; UPDATE users SET name = 'sql' WHERE id = 1",
        ),
    ] {
        assert_eq!(client.call(&format!("WATCH {key}")).await, "OK");
        sql(statement).await;
        transact(&mut client, &["SET name:2 lost"]).await.assert_nil();
    }
    for (key, queued) in
        [("name:1", "SET name:2 lost"), ("plain", "SET name:2 lost"), ("name:1", "SET other lost")]
    {
        client.call(&format!("WATCH {key}")).await;
        proxy.call(&format!("APPEND {key} !")).await;
        transact(&mut client, &[queued]).await.assert_nil();
    }
    converse(&mut client, "MGET name:2 other => *2 $3 bob $-1").await;
    assert_eq!(transact(&mut client, &["SET name:2 unwatched"]).await.texts(), ["OK"]);
}

#[tokio::test]
async fn watch_ignores_fills_and_evictions() {
    let (_stack, proxy, mut client) = start_with_users().await;
    client.call("WATCH name:1 name:404 plain").await;
    for command in ["MGET name:1 name:404", "TL.EVICT name:1", "GET name:1", "SET name:2 other"] {
        assert!(!proxy.call(command).await.is_error());
    }
    assert_eq!(transact(&mut client, &["SET name:1 b"]).await.texts(), ["OK"]);
}

#[tokio::test]
async fn watched_increments_from_two_proxies_lose_nothing() {
    let (stack, a, _) = start_with_users().await;
    let b = stack.proxy(USER_MAPS).start().await;
    let count = async |mut client: Client| {
        let mut done = 0;
        while done < 10 {
            let read = client.pipeline(&["WATCH user:1", "HGET user:1 visits"]).await;
            let next = read[1].text().parse::<u32>().unwrap() + 1;
            let reply = transact(&mut client, &[&format!("HSET user:1 visits {next}")]).await;
            done += reply.items.len();
        }
    };
    join_all([&a, &a, &b, &b].map(async |proxy| count(proxy.client().await).await)).await;
    assert_eq!(stack.sql.value("SELECT visits FROM users WHERE id = 1").await, "40");
}

#[tokio::test]
async fn postgres_decides_a_compare_and_set() {
    let maps = USER_MAPS.replace("\"evict\"", "\"delete-row\"");
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&maps).set("changes.source", "proxy-only").start().await;
    let mut client = proxy.client().await;
    assert_eq!(client.call("GET name:1").await, "ada");
    stack.sql.execute("UPDATE users SET name = 'a' WHERE id = 1").await;
    let script = "
        SET name:1 x IFEQ ada => $-1
        SET name:1 b IFEQ a => +OK
        SET name:9 x IFEQ a => $-1
        SET name:1 x IFNE b => $-1
        SET name:1 c IFNE a => +OK
        SET name:8 new IFNE a => +OK
        CAS name:1 b x => :0
        CAS name:1 c d => :1
        CAS name:9 c d => :-1
        CAD name:1 c => :0
        CAD name:1 d => :1
        CAD name:1 d => :-1
        DELEX name:2 IFEQ x => :0
        DELEX name:2 IFEQ bob => :1
        DELEX name:2 IFEQ bob => :0
        DELIFEQ name:3 x => :0
        DELIFEQ name:3 cy => :1
        DELIFEQ name:3 cy => :0";
    converse(&mut client, script).await;
    assert_eq!(stack.sql.value("SELECT string_agg(id || name, ',') FROM users").await, "8new");
}

#[tokio::test]
async fn a_queued_select_takes_later_commands_only_to_a_database_that_exists() {
    let redis = Redis::start_with(&["--databases", "32"]).await;
    let stack = Stack::of(Postgres::start().await, redis, USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    for (database, name) in [(20, Some("ada")), (40, None)] {
        let select = format!("SELECT {database}");
        proxy.client().await.pipeline(&["MULTI", &select, "DEL user:1", "EXEC"]).await;
        assert_eq!(stored_name(&stack, 1).await.as_deref(), name);
    }
}

#[tokio::test]
async fn pipelined_transactions_of_reads_answer_as_they_do_a_command_at_a_time() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    let transactions: [&[&str]; 8] = [
        &["MULTI", "GET name:1", "MGET name:2 name:9", "HGETALL user:1", "EXEC"],
        &["GET plain", "multi", "GET user:1", "exec", "GET name:3"],
        &["MULTI", "EXEC"],
        &["MULTI", "GET name:1", "GET plain", "EXEC"],
        &["MULTI", "GET name:1", "MULTI", "EXEC", "EXEC"],
        &["MULTI", "GET name:1", "EXEC now", "MULTI", "GET name:1", "DISCARD"],
        &["WATCH name:3", "SET name:3 cy", "MULTI", "GET name:1", "EXEC"],
        &["WATCH plain", "DEL plain", "MULTI", "GET name:1", "EXEC"],
    ];
    let commands = transactions.concat();
    let (cold, warm) = (client.pipeline(&commands).await, client.pipeline(&commands).await);
    for ((command, cold), warm) in commands.iter().zip(cold).zip(warm) {
        let alone = client.call(command).await;
        assert_eq!((&cold.raw, &warm.raw), (&alone.raw, &alone.raw), "{command}");
    }
}

#[tokio::test]
async fn a_malformed_command_gets_its_own_error_and_later_ones_are_queued() {
    let (stack, _proxy, mut client) = start_with_users().await;
    let conversation = "
        MULTI => +OK
        SET name:3 x => +QUEUED
        SET name:3 => -ERR wrong number of arguments for 'set' command
        NOSUCH => -ERR unknown command ...
        SET plain x => -ERR writing both rows and plain ...
        SET name:2 x => +QUEUED
        EXEC => -EXECABORT ...";
    converse(&mut client, conversation).await;
    assert_eq!(stack.sql.value("SELECT name FROM users WHERE id = 3").await, "cy");
}
