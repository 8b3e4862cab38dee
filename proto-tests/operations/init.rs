//! `throughline init`

use crate::harness::{Process, ProxyConfig, Stack, throughline};

const SCHEMA: &str = r#"
    CREATE TABLE users (id int PRIMARY KEY, name text, password_hash text, "apiKey" text);
    INSERT INTO users VALUES (1, 'ada', 'hunter2', 'hunter3');
    CREATE SCHEMA billing;
    CREATE TABLE billing."Order Lines" (region text, n int, "say ""hi""" text, PRIMARY KEY (region, n))
        PARTITION BY LIST (region);
    CREATE TABLE billing.eu PARTITION OF billing."Order Lines" FOR VALUES IN ('eu');
    INSERT INTO billing."Order Lines" VALUES ('eu', 7, 'hello');
    CREATE TABLE keyless (line text);
    CREATE TABLE readings (at float8 PRIMARY KEY);
"#;

async fn init(stack: &Stack, tables: &[&str]) -> (Option<i32>, Process) {
    let mut command = throughline();
    command.args(["init", "--postgres", &stack.postgres.url(), "--redis", &stack.redis.url()]);
    let process = Process::spawn(command.args(tables));
    (process.wait().await.code(), process)
}

#[tokio::test]
async fn its_output_passes_check_and_serves_everything_but_secrets() {
    let stack = Stack::start(SCHEMA).await;
    let (code, printed) = init(&stack, &[]).await;
    assert_eq!(code, Some(0));
    for left_out in ["keyless is left out", "readings is left out"] {
        assert!(printed.stderr().contains(left_out), "{}", printed.stderr());
    }
    // The harness chooses the port.
    let config = ProxyConfig::new(&printed.stdout().replace("listen =", "# listen ="));
    let checked = config.run("check").await;
    assert_eq!(checked.code, Some(0), "{}", checked.output());

    let proxy = config.start().await;
    assert_eq!(proxy.call("HGETALL users:1").await.texts(), ["id", "1", "name", "ada"]);
    let awkward = ["HGET", "billing.Order Lines:eu:7", "say \"hi\""];
    assert_eq!(proxy.client().await.call_args(&awkward).await, "hello");
    proxy.call("HSET users:1 name x").await.assert_error("mode");
}

#[tokio::test]
async fn it_maps_only_the_tables_named_and_refuses_an_unknown_one() {
    let stack = Stack::start(SCHEMA).await;
    let (code, printed) = init(&stack, &["users", "users"]).await;
    assert_eq!((code, printed.stdout().matches("[[map]]").count()), (Some(0), 1));

    let (code, printed) = init(&stack, &["Users"]).await;
    assert_eq!((code, printed.stdout().as_str()), (Some(2), ""));
    assert!(printed.stderr().contains("case-sensitive"));
}
