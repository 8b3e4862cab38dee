//! PgBouncer in transaction mode, where consecutive transactions land on different sessions.

use std::process::Command;

use futures_util::future::join_all;

use crate::harness::{Port, Process, Scratch, Stack, eventually};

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
