//! Real clients at their defaults, on mapped and unmapped keys.

use std::fmt::Write;
use std::process::Command;

use redis::AsyncTypedCommands;

use crate::harness::{Process, Proxy, Scratch, Stack, USER_MAPS, USERS};

async fn start() -> (Stack, Proxy) {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy_with_defaults(USER_MAPS).start().await;
    (stack, proxy)
}

/// Every client renames user 1, counts two visits for it, and deletes user 3.
async fn assert_rows_changed(stack: &Stack) {
    let rows = "SELECT string_agg(concat_ws(' ', id, name, visits), ', ' ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(rows).await, "1 grace 2, 2 bob 0");
}

async fn run_script(interpreter: &str, script: &str) {
    let (stack, proxy) = start().await;
    Process::run(Command::new(interpreter).arg(script).arg(proxy.port().to_string())).await;
    assert_rows_changed(&stack).await;
}

#[tokio::test]
async fn redis_py() {
    run_script("python3", "compat/python/redis_py.py").await;
}

#[tokio::test]
async fn ioredis() {
    run_script("node", "compat/node/ioredis.js").await;
}

#[tokio::test]
async fn node_redis() {
    run_script("node", "compat/node/node-redis.js").await;
}

#[tokio::test]
async fn bullmq() {
    run_script("node", "compat/node/bullmq.js").await;
}

#[tokio::test]
async fn redis_cli() {
    let (stack, proxy) = start().await;
    let scratch = Scratch::new();
    let cli = async |flags: &str, input: &str| {
        let script = format!("redis-cli -h 127.0.0.1 -p {} {flags} <\"$0\"", proxy.port());
        Process::run(Command::new("sh").args(["-c", &script]).arg(scratch.write("input", input)))
            .await
    };
    let session = "GET name:1\nSET name:1 grace\nHINCRBY user:1 visits 2\nDEL user:3\nINCR plain\n";
    assert_eq!(cli("", session).await, "ada\nOK\n2\n1\n1\n");
    let json = cli("--json HGETALL user:2", "").await;
    assert_eq!(json.trim(), r#"{"name":"bob","email":"bob@example.com","visits":"0"}"#);
    assert_eq!(cli("--scan --pattern '[pt]*'", "").await, "plain\n");

    let mut bulk_load = String::new();
    (0..5_000_000).for_each(|n| write!(bulk_load, "SET k{} v\r\n", n % 1000).unwrap());
    assert!(cli("--pipe", &bulk_load).await.contains("errors: 0, replies: 5000000"));
    assert_rows_changed(&stack).await;
}

#[tokio::test]
async fn redis_rs() -> redis::RedisResult<()> {
    let (stack, proxy) = start().await;
    for (protocol, visits) in [("resp2", 1), ("resp3", 2)] {
        let client =
            redis::Client::open(format!("redis://{}?protocol={protocol}", proxy.address()))?;
        let mut redis = client.get_multiplexed_async_connection().await?;
        assert_eq!(redis.hgetall("user:2").await?["email"], "bob@example.com");
        assert_eq!(redis.get("name:404").await?, None);
        let mut transaction = redis::pipe();
        transaction.atomic().set("name:1", "grace").ignore().hincr("user:1", "visits", 1);
        assert_eq!(transaction.query_async::<(i64,)>(&mut redis).await?, (visits,));
        redis.del("user:3").await?;
        redis.rpush("queue", protocol).await?;
        assert_eq!(redis.blpop("queue", 0.0).await?.unwrap()[1], protocol);
    }
    assert_rows_changed(&stack).await;
    Ok(())
}
