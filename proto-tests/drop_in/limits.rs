//! Bad, huge and unread traffic costs a bounded amount, and only its own sender's time.

use super::{converse, peak_memory, start_with_users};
use crate::harness::{Client, Stack, USER_MAPS, USERS, encode, eventually};

const MIB: usize = 1 << 20;

#[tokio::test]
async fn bad_frames_get_the_error_of_redis_after_earlier_replies() {
    let (stack, proxy, mut bystander) = start_with_users().await;
    let nested = "*1\r\n".repeat(100);
    for frame in ["*x\r\n", "*1\r\n$-2\r\n", "*1\r\n$600000000\r\n", "GET \"a\r\n", &nested] {
        let mut replies = Vec::new();
        for mut client in [proxy.client().await, stack.redis.client().await] {
            client.send_raw(format!("PING\r\n\r\n*0\r\n{frame}")).await;
            replies.push(client.read_many(2).await);
            client.assert_closed().await;
        }
        assert_eq!(replies[0], replies[1]);
    }
    assert_eq!(bystander.call("GET name:1").await, "ada");
}

#[tokio::test]
async fn a_declared_length_allocates_nothing() {
    let (_stack, proxy, _) = start_with_users().await;
    let before = peak_memory(&proxy);
    let mut clients = Vec::new();
    for frame in ["*2000000000\r\n", "*1\r\n$500000000\r\nx"].repeat(20) {
        let mut client = proxy.client().await;
        client.send_raw(format!("PING\r\n{frame}")).await;
        assert_eq!(client.read().await, "PONG");
        clients.push(client);
    }
    assert!(peak_memory(&proxy) - before < 64 * MIB);
}

#[tokio::test]
async fn huge_values_and_key_lists_pass() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    let value = "x".repeat(100 * MIB);
    assert_eq!(client.call_args(&["SET", "plain", &value]).await, "OK");
    assert!(client.call("GET plain").await == value.as_str());
    for prefix in ["other", "name"] {
        let keys: String = (1..=100_000).map(|id| format!(" {prefix}:{id}")).collect();
        let reply = client.call(&format!("MGET{keys}")).await;
        assert_eq!(reply.items.len(), 100_000);
        assert_eq!(reply.items[1] == "bob", prefix == "name");
    }
}

#[tokio::test]
async fn a_whole_pipeline_may_be_written_before_any_reply_is_read() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    let echo = "x".repeat(1000);
    let round = [encode(&["ECHO", &echo]), encode(&["GET", "name:1"])].concat();
    client.send_raw(round.repeat(100_000)).await;
    for _ in 0..100_000 {
        assert_eq!(client.read_many(2).await, [&echo, "ada"]);
    }
}

#[tokio::test]
async fn a_client_that_never_reads_stalls_no_one_and_holds_little() {
    let stack = Stack::start(USERS).await;
    stack.sql.execute("UPDATE users SET name = repeat('x', 1 << 20) WHERE id = 3").await;
    let proxy = stack.proxy(USER_MAPS).set("limits.max_reply_buffer", "8MiB").start().await;
    let mut other = proxy.client().await;
    let value = "x".repeat(MIB);
    other.call_args(&["SET", "plain", &value]).await;
    let before = peak_memory(&proxy);

    let mut idlers = Vec::new();
    for command in ["GET plain", "GET name:3"] {
        let mut idler = proxy.client().await;
        idler.send_all(&[command; 1000]).await;
        idlers.push(idler);
    }
    let mut subscriber = proxy.client().await;
    subscriber.call("SUBSCRIBE c").await;
    for _ in 0..500 {
        other.call_args(&["PUBLISH", "c", &value]).await.integer();
    }
    converse(&mut other, "GET name:1 => $3 ada \n PUBLISH c x => :0").await;
    let growth = peak_memory(&proxy) - before;
    assert!(growth < 300 * MIB, "grew by {} MiB", growth / MIB);
}

#[tokio::test]
async fn a_slow_reader_gets_every_reply() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("limits.max_reply_buffer", "1MiB").start().await;
    let (mut client, value) = (proxy.client().await, "x".repeat(MIB / 2));
    client.call_args(&["SET", "plain", &value]).await;
    client.send_all(&["GET plain"; 200]).await;
    for _ in 0..200 {
        assert!(client.read().await == value.as_str());
    }
}

#[tokio::test]
async fn a_request_or_transaction_past_the_buffer_limit_ends_its_connection() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("limits.max_request_buffer", "1MiB").start().await;
    let refused = async |client: &mut Client, value: &str| {
        client.try_call_args(&["SET", "plain", value]).await.is_none_or(|reply| reply.is_error())
    };
    assert!(refused(&mut proxy.client().await, &"x".repeat(8 * MIB)).await);
    let mut client = proxy.client().await;
    client.call("MULTI").await;
    let mut queued = 0;
    while !refused(&mut client, &"x".repeat(MIB / 8)).await {
        queued += 1;
        assert!(queued < 32);
    }
    proxy.call("GET plain").await.assert_nil();
}

#[tokio::test]
async fn clients_past_the_limit_are_told_so() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("limits.max_clients", 3).start_untrusted().await;
    let admit = async || {
        let mut client = proxy.client().await;
        (client.try_call_args(&["PING"]).await? == "PONG").then_some(client)
    };
    let mut clients = Vec::new();
    eventually("three clients", async || {
        clients.extend(admit().await);
        clients.len() == 3
    })
    .await;
    proxy.client().await.read().await.assert_error("max number of clients reached");
    clients.pop();
    eventually("a free place", async || admit().await.is_some()).await;
}

#[tokio::test]
async fn a_write_behind_a_transaction_and_large_replies_runs_once() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("limits.max_reply_buffer", "64KiB");
    let proxy = config.start().await;
    let mut client = proxy.client().await;
    assert_eq!(client.call(&format!("SET large {}", "x".repeat(50_000))).await, "OK");
    let commands = ["MULTI", "EXEC", "GET large", "GET large", "GET large", "INCR count"];
    assert_eq!(client.pipeline(&commands).await[5], 1);
}
