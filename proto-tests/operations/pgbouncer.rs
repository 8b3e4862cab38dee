//! PgBouncer in transaction mode, where consecutive transactions land on different sessions.

use std::process::Command;

use futures_util::future::join_all;

use crate::harness::{Direction, Port, Process, Relay, Scratch, Sql, Stack, eventually};
use crate::rows::read_through;

const SCHEMA: &str = "
    CREATE TYPE status AS ENUM ('new', 'paid');
    CREATE TABLE orders (id int PRIMARY KEY, status status NOT NULL, total int NOT NULL);
    INSERT INTO orders SELECT id, 'new', id FROM generate_series(1, 20) id;
";

const MAP: &str = r#"
[[map]]
key = "order:<id>"
table = "orders"
mode = "write-through"
hash = ["status", "total"]
on_del = "evict"
"#;

async fn start_pgbouncer(stack: &Stack, port: &Port, scratch: &Scratch) -> Process {
    let settings = format!(
        "[databases]\nshop = host=127.0.0.1 port={} user=app\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir =\n\
         auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n",
        stack.postgres.port(),
        port.number
    );
    let mut command = Command::new("pgbouncer");
    if whoami::username().is_ok_and(|name| name == "root") {
        command.args(["--user", "postgres"]);
    }
    let process = Process::spawn(command.arg(scratch.write("pgbouncer.ini", settings)));
    process.wait_for_port(port.address()).await;
    process
}

#[tokio::test]
async fn two_proxies_share_a_pool_of_two_across_a_change_of_type() {
    let (stack, port, scratch) = (Stack::start(SCHEMA).await, Port::reserve(), Scratch::new());
    let _pgbouncer = start_pgbouncer(&stack, &port, &scratch).await;
    let config = stack
        .proxy(MAP)
        .set("postgres.url", format!("postgres://app@{}/shop", port.address()))
        .set("postgres.replication_url", stack.postgres.url());
    let proxies = [config.start().await, config.start().await];
    let write_and_read_all = async |status: &str, fraction: &str| {
        join_all((1..=20).map(async |id| {
            let (writer, reader) = (&proxies[id % 2], &proxies[(id + 1) % 2]);
            assert_eq!(writer.call(&format!("HSET order:{id} status {status}")).await, 0);
            writer.call(&format!("DEL order:{id}")).await.integer();
            let row = reader.call(&format!("HMGET order:{id} status total")).await;
            assert_eq!(row.texts(), [status, &format!("{id}{fraction}")]);
        }))
        .await;
    };
    write_and_read_all("paid", "").await;

    stack.sql.execute("ALTER TABLE orders ALTER total TYPE numeric(10, 2)").await;
    for proxy in &proxies {
        eventually("the new type", async || proxy.call("HGET order:1 total").await == "1.00").await;
    }
    write_and_read_all("new", ".00").await;
    for proxy in &proxies {
        proxy.wait_until_trusted().await;
        assert!(!proxy.log().contains("prepared statement"), "{}", proxy.log());
    }
}

#[tokio::test]
async fn nothing_is_left_in_the_sessions_of_a_pooler_that_the_configuration_does_not_mention() {
    let (stack, port, scratch) = (Stack::start(SCHEMA).await, Port::reserve(), Scratch::new());
    let _pgbouncer = start_pgbouncer(&stack, &port, &scratch).await;
    let url = format!("postgres://app@{}/shop", port.address());
    let filtered = read_through("total:<id>", "orders", "string = 'total'; where = 'total > 0'");
    let config = stack.proxy(&format!("{MAP}{filtered}")).set("postgres.url", url.as_str());
    let assert_sessions_are_clean = async || {
        let leftovers = "SELECT concat(
            ARRAY(SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
                ('application_name', 'client_encoding', 'DateStyle', 'TimeZone') AND name !~ '^transaction'),
            ARRAY(SELECT name FROM pg_prepared_statements))";
        // Two open transactions hold both of the pool's sessions.
        let applications = [Sql::connect(&url).await, Sql::connect(&url).await];
        for application in &applications {
            assert_eq!(application.value(&format!("BEGIN; {leftovers}")).await, "{}{}");
        }
        for application in &applications {
            application.execute("COMMIT").await;
        }
    };
    config.run("check").await;
    assert_sessions_are_clean().await;

    let limits = "ALTER TABLE orders ADD timeout text DEFAULT current_setting('statement_timeout')";
    stack.sql.execute(limits).await;
    let proxy = config.set("changes.source", "proxy-only").start().await;
    assert_eq!(proxy.call("HSET order:21 status paid total 5").await, 2);
    assert_eq!(proxy.call("MGET total:1 total:21").await.texts(), ["1", "5"]);
    assert_eq!(stack.sql.value("SELECT timeout FROM orders WHERE id = 21").await, "20s");
    assert_sessions_are_clean().await;
}

#[tokio::test]
async fn a_direct_connection_gets_its_settings_once() {
    let stack = Stack::start(SCHEMA).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let config = stack.proxy(MAP).postgres_via(&relay).set("postgres.pool_size", 1);
    let proxy = config.start().await;
    assert_eq!(proxy.call("HGET order:1 total").await, "1");
    let loads = relay.count(Direction::ToServer, "throughline load");
    let settings = relay.count(Direction::ToServer, "plan_cache_mode");
    for id in 2..=20 {
        assert_eq!(proxy.call(&format!("HGET order:{id} total")).await.text(), id.to_string());
    }
    // The second control connection may open at any time.
    assert!(loads.get() == 0 && settings.get() <= 1, "{} {}", loads.get(), settings.get());
}
