//! Writes that meet locks, triggers and cascades.

use crate::harness::{Direction, Stack, USER_MAPS, USERS};
use crate::pair::{Pair, lock, wait_until_blocked};

#[tokio::test]
async fn a_cascading_delete_does_not_pass_an_earlier_write() {
    let stack = Stack::start(
        "CREATE TABLE teams (id int PRIMARY KEY, name text);
         CREATE TABLE members (id int PRIMARY KEY, team int REFERENCES teams ON DELETE CASCADE);
         INSERT INTO teams VALUES (1, 'old'), (2, 'new'); INSERT INTO members VALUES (1, 1)",
    )
    .await;
    let map = |table: &str, column: &str| {
        format!(
            "[[map]]\nkey = '{table}:<id>'\ntable = '{table}'\nmode = 'write-through'\n\
             string = '{column}'\non_del = 'delete-row'\n"
        )
    };
    let proxy = stack.proxy(&(map("teams", "name") + &map("members", "team"))).start().await;
    proxy.client().await.pipeline(&["MULTI", "SET members:1 2", "DEL teams:1", "EXEC"]).await;
    assert_eq!(stack.sql.value("SELECT array_agg(team) FROM members").await, "{2}");
    assert_eq!(stack.sql.value("SELECT array_agg(id) FROM teams").await, "{2}");
}

#[tokio::test]
async fn a_row_that_is_replaced_during_the_wait_for_it_still_exists() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("postgres.timeout", "5m").start().await;
    let replace = "DELETE FROM users WHERE id = 1; INSERT INTO users (id, name) VALUES (1, 'new')";
    let row = lock(&stack, replace).await;
    let mut client = proxy.send("DEL user:1").await;
    wait_until_blocked(&stack, 1).await;
    row.execute("COMMIT").await;
    assert_eq!(client.read().await.integer(), 1);
    assert_eq!(stack.sql.value("SELECT count(*) FROM users WHERE id = 1").await, "0");
}

#[tokio::test]
async fn a_transaction_that_waited_holds_no_other_row_and_keeps_its_own_errors() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("postgres.timeout", "5m").start().await;
    let row = lock(&stack, "SELECT FROM users WHERE id = 3 FOR UPDATE").await;
    let mut client = proxy.client().await;
    client.send_all(&["MULTI", "HSET user:1 visits -1", "SET name:3 late", "EXEC"]).await;
    wait_until_blocked(&stack, 1).await;
    stack.sql.execute("SELECT FROM users WHERE id = 1 FOR UPDATE NOWAIT").await;
    row.execute("COMMIT").await;
    assert_eq!(client.read_many(4).await[3].kind(), b'*');
    let outcome = "SELECT array_agg(name || visits ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(outcome).await, "{ada0,bob0,late0}");
}

#[tokio::test]
async fn long_pipelines_to_a_table_with_a_trigger_all_commit_in_order() {
    let stack = Stack::start(&format!(
        "{USERS} CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER pass BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION pass()"
    ))
    .await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    let mut clients = Vec::new();
    for id in 1..=3 {
        let mut client = proxy.client().await;
        client.send_all(&vec![format!("HINCRBY user:{id} visits 1"); 300]).await;
        clients.push(client);
    }
    for client in &mut clients {
        let counts: Vec<_> = client.read_many(300).await.iter().map(|r| r.integer()).collect();
        assert_eq!(counts, (1..=300).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn a_write_that_finds_no_row_does_not_pass_the_write_before_it() {
    let pair = Pair::start_with(|config| config.set("postgres.timeout", "5m")).await;
    for (id, command) in [(8, "DEL user:8"), (9, "SET name:9 x XX")] {
        let commit = pair.a.postgres.hold(Direction::ToServer, "COMMIT\0");
        let mut first = pair.a.client().await;
        first.send_all(&[&format!("SET name:1 new{id}"), command]).await;
        commit.reached().await;
        // If this insert got through, a reader could see it and then the old name.
        let mut second = pair.b.send(&format!("SET name:{id} inserted")).await;
        tokio::select! {
            reply = second.read() => panic!("{reply:?} passed {command}"),
            () = wait_until_blocked(&pair.stack, 1) => {}
        }
        commit.release();
        assert!(first.read_many(2).await.iter().all(|reply| !reply.is_error()));
        assert_eq!(second.read().await, "OK");
        pair.assert_reads(&format!("name:{id}"), Some("inserted")).await;
    }
}
