//! Passwords and ACL rules hold for rows, whether they come from memory, Redis or Postgres.

use super::{converse, start_with_users, stored_name};
use crate::harness::{Client, Postgres, Proxy, Redis, Stack, USER_MAPS, USERS, encode, eventually};

async fn start_with_password() -> (Stack, Proxy) {
    let redis = Redis::start_with(&["--requirepass", "pw"]).await;
    let url = format!("redis://:pw@{}", redis.address());
    let stack = Stack::of(Postgres::start().await, redis, USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("redis.url", url).start_untrusted().await;
    let mut client = proxy.client().await;
    assert_eq!(client.call("AUTH pw").await, "OK");
    eventually("trust", async || client.info("TL.INFO").await["trusted"] == "yes").await;
    (stack, proxy)
}

async fn log_in(stack: &Stack, proxy: &Proxy, name: &str, rules: &str) -> Client {
    let create = format!("ACL SETUSER {name} on >secret {rules}");
    assert_eq!(stack.redis.client().await.call(&create).await, "OK");
    let mut client = proxy.client().await;
    assert_eq!(client.call(&format!("AUTH {name} secret")).await, "OK");
    client
}

#[tokio::test]
async fn nothing_is_served_before_the_right_password() {
    let (stack, proxy) = start_with_password().await;
    let mut member = proxy.client().await;
    assert_eq!(member.call("HELLO 3 AUTH default pw SETNAME x").await.kind(), b'%');
    converse(&mut member, "GET name:1 => $3 ada \n GET name:1 => $3 ada").await;
    assert_eq!(member.call("CLIENT GETNAME").await, "x");

    // Any SQL on the table would now hang.
    stack.sql.execute("BEGIN; LOCK users").await;
    let refusals = "
        HELLO 3 AUTH default wrong => -WRONGPASS ...
        AUTH wrong => -WRONGPASS ...
        HELLO 3 => -NOAUTH ...
        GET name:1 => -NOAUTH ...
        GET name:2 => -NOAUTH ...
        SET name:1 x => -NOAUTH ...
        GET plain => -NOAUTH ...
        MULTI => -NOAUTH ...
        TL.INFO => -NOAUTH ...
        TL.EXPLAIN name:1 => -NOAUTH ...";
    converse(&mut proxy.client().await, refusals).await;
    converse(&mut member, "AUTH wrong => -WRONGPASS ... \n PING => +PONG \n RESET => +RESET").await;
    converse(&mut member, refusals).await;
}

#[tokio::test]
async fn auth_and_a_read_may_share_a_write_or_be_split() {
    let (_stack, proxy) = start_with_password().await;
    let inline = b"AUTH pw\r\nGET name:1\r\n";
    for piece in [inline.len(), 1] {
        let mut client = proxy.client().await;
        for bytes in inline.chunks(piece) {
            client.send_raw(bytes).await;
            tokio::task::yield_now().await;
        }
        assert_eq!(client.read_many(2).await, ["OK", "ada"]);
    }
}

#[tokio::test]
async fn limits_are_tight_until_auth() {
    let (_stack, proxy) = start_with_password().await;
    for frame in ["*11\r\n", "*1\r\n$16385\r\n"] {
        let mut guest = proxy.client().await;
        guest.send_raw(frame).await;
        guest.read().await.assert_error("unauthenticated");
        guest.assert_closed().await;
    }
    let mut client = proxy.client().await;
    let large = encode(&["SET", "plain", &"x".repeat(20_000)]);
    client.send_raw([encode(&["AUTH", "pw"]), large].concat()).await;
    assert_eq!(client.read_many(2).await, ["OK", "OK"]);
}

#[tokio::test]
async fn command_and_key_rules_cover_hits_misses_and_writes() {
    let (stack, proxy, mut admin) = start_with_users().await;
    admin.pipeline(&["HGETALL user:1", "HGETALL user:1"]).await;
    let script = "
        GET name:1 => $3 ada
        HGETALL user:1 => -NOPERM ...
        HGETALL user:2 => -NOPERM ...
        MGET name:1 plain => -NOPERM ...
        SET name:1 x => -NOPERM ...
        CAS name:1 ada x => -NOPERM ...
        DEL name:1 => -NOPERM ...
        FLUSHALL => -NOPERM ...
        MULTI => -NOPERM ...
        TL.EVICT name:1 => -NOPERM ...
        TL.EXPLAIN user:1 => -NOPERM ...";
    converse(&mut log_in(&stack, &proxy, "reader", "+@read ~name:*").await, script).await;

    let script = "
        SET name:2 b => +OK
        GET name:2 => -NOPERM ...
        SET name:2 x GET => -NOPERM ...
        SET name:1 x => -NOPERM ...
        GET name:+1 => -NOPERM ...
        WATCH user:1 => -NOPERM ...
        MULTI => +OK
        SET name:2 x => +QUEUED
        DEL user:1 => -NOPERM ...
        EXEC => -EXECABORT ...";
    converse(&mut log_in(&stack, &proxy, "writer", "+@all %W~name:2").await, script).await;
    assert_eq!(stored_name(&stack, 1).await.unwrap(), "ada");
    assert_eq!(stored_name(&stack, 2).await.unwrap(), "b");
}

#[tokio::test]
async fn another_spelling_of_a_key_grants_nothing() {
    let (stack, proxy, _) = start_with_users().await;
    let mut client = log_in(&stack, &proxy, "narrow", "+@all ~name:0*").await;
    converse(&mut client, "GET name:01 => -NOPERM ... \n SET name:01 x => -NOPERM ...").await;
}

#[tokio::test]
async fn changed_rules_reach_open_connections() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("changes.max_staleness", "2s").start().await;
    let mut backend = stack.redis.client().await;
    let mut client = log_in(&stack, &proxy, "staff", "+@all ~*").await;
    let mut anonymous = proxy.client().await;
    assert_eq!(anonymous.call("GET name:1").await, "ada");

    proxy.call("ACL SETUSER staff -get").await;
    client.call("GET name:1").await.assert_error("NOPERM");
    backend.call("ACL SETUSER staff +get").await;
    eventually("the grant", async || client.call("GET name:1").await == "ada").await;

    // As on Redis, a new password leaves open connections logged in.
    backend.call("ACL SETUSER staff resetpass >new").await;
    eventually("the new password", async || proxy.call("AUTH staff secret").await.is_error()).await;
    assert_eq!(client.call("GET name:1").await, "ada");

    backend.call("ACL DELUSER staff").await;
    eventually("the removal", async || {
        client.try_call_args(&["GET", "name:1"]).await.is_none_or(|reply| reply.is_error())
    })
    .await;
}

#[tokio::test]
async fn a_new_user_does_not_inherit_the_clients_of_its_name() {
    let (stack, proxy, mut admin) = start_with_users().await;
    let mut client = log_in(&stack, &proxy, "staff", "+@all ~name:*").await;
    admin.pipeline(&["ACL DELUSER staff", "ACL SETUSER staff on >other +@all ~*"]).await;
    eventually("the old client to be closed", async || {
        client.try_call_args(&["GET", "name:1"]).await.is_none()
    })
    .await;
}

#[tokio::test]
async fn the_last_known_rules_hold_while_redis_is_down() {
    let (mut stack, proxy, _) = start_with_users().await;
    let mut client = log_in(&stack, &proxy, "reader", "+@read ~name:*").await;
    stack.redis.stop();
    proxy.wait_for_info("redis", "down").await;
    let reads = "GET name:1 => $3 ada \n HGETALL user:1 => -NOPERM ...";
    converse(&mut client, reads).await;
    let mut newcomer = proxy.client().await;
    converse(&mut newcomer, "AUTH reader wrong => -... \n AUTH reader secret => +OK").await;
    converse(&mut newcomer, reads).await;
}

#[tokio::test]
async fn the_proxy_never_lends_its_own_user() {
    let stack = Stack::start(USERS).await;
    let mut backend = stack.redis.client().await;
    backend.pipeline(&["ACL SETUSER proxy on >pw +@all ~* &*", "SET plain secret"]).await;
    backend.call("ACL SETUSER default -@all +@connection").await;
    let url = format!("redis://proxy:pw@{}", stack.redis.address());
    let proxy = stack.proxy(USER_MAPS).set("redis.url", url).start_untrusted().await;
    let mut client = proxy.client().await;
    for command in ["GET plain", "GET name:1", "KEYS *", "DBSIZE", "RANDOMKEY", "FLUSHALL"] {
        client.call(command).await.assert_error("NOPERM");
    }
}

#[tokio::test]
async fn no_odd_command_gives_a_client_another_users_rights() {
    let (_stack, proxy) = start_with_password().await;
    let mut low = proxy.client().await;
    let shifted = "
        AUTH pw => +OK
        ACL SETUSER low on >secret ~low:* &* +@all => +OK
        AUTH low secret => +OK
        MULTI => +OK
        UNSUBSCRIBE a b => +QUEUED
        AUTH default wrong => -ERR Command not allowed ...
        EXEC => -EXECABORT ...
        GET name:1 => -NOPERM ...";
    converse(&mut low, shifted).await;

    let mut low = proxy.client().await;
    assert_eq!(low.call_args(&["HELLO", "2", "AUTH\0", "low", "secret"]).await.kind(), b'*');
    low.call("GET name:1").await.assert_error("NOPERM");
}

#[tokio::test]
async fn a_command_behind_a_blocking_one_is_judged_when_its_turn_comes() {
    let (stack, proxy, mut admin) = start_with_users().await;
    let mut worker = log_in(&stack, &proxy, "worker", "~* +@all").await;
    worker.send_all(&["BLPOP jobs 0", "SET name:1 late"]).await;
    eventually("the block", async || admin.info("INFO").await["blocked_clients"] == "1").await;
    converse(&mut admin, "ACL SETUSER worker resetkeys ~jobs => +OK \n LPUSH jobs x => :1").await;
    worker.read_many(2).await[1].assert_error("NOPERM");
    assert_eq!(stored_name(&stack, 1).await.as_deref(), Some("ada"));
}
