//! An increment adds to the row as Postgres has it when the increment lands.

use super::{BREAKABLE, MAPS, PENDING, block_draining, rejected, visits};
use crate::harness::{Direction, Relay, Stack, USERS, eventually};

fn map(key: &str, table: &str, rest: &str) -> String {
    format!("[[map]]\nkey = '{key}'\ntable = '{table}'\nmode = 'write-behind'\n{rest}\n")
}

// Fails without: behind-deltas
#[tokio::test]
async fn every_kind_of_increment_adds_to_what_sql_did_meanwhile() {
    let stack = Stack::start(
        "CREATE TABLE stats (id int PRIMARY KEY, hits int, price numeric(10, 2), score float8, note text);
         INSERT INTO stats SELECT generate_series(1, 5), 100, 1.50, 0.25, NULL",
    )
    .await;
    let maps = map("hits:<id>", "stats", "string = 'hits'\non_del = 'evict'")
        + &map("price:<id>", "stats", "string = 'price'\non_del = 'evict'")
        + &map("all:<id>", "stats", "hash = ['hits', 'score', 'note']\non_del = 'evict'");
    let proxy = stack.proxy(&maps).start().await;
    let blocker = stack.postgres.sql().await;
    blocker.execute("BEGIN; LOCK stats IN EXCLUSIVE MODE").await;
    let writes = [
        "INCR hits:1",
        "INCRBY hits:1 5",
        "DECR hits:2",
        "DECRBY hits:2 5",
        "INCRBYFLOAT price:3 0.1",
        "HINCRBY all:4 hits 2",
        "HINCRBYFLOAT all:4 score 1.5",
        "HINCRBY all:4 note 3",
        // A SET replaces what SQL did, and so do the increments after it.
        "SET hits:5 7",
        "INCR hits:5",
    ];
    assert!(!proxy.client().await.pipeline(&writes).await.iter().any(|reply| reply.is_error()));
    let sql =
        "UPDATE stats SET hits = hits + 10, price = price + 10, score = score + 10, note = '10'";
    blocker.execute(&format!("{sql}; COMMIT")).await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");

    let strings = proxy.call("MGET hits:1 hits:2 price:3 hits:5").await;
    assert_eq!(strings.texts(), ["116", "104", "11.60", "8"]);
    assert_eq!(proxy.call("HVALS all:4").await.texts(), ["112", "11.75", "13"]);
    let hits = "SELECT string_agg(hits::text, ' ' ORDER BY id) FROM stats";
    assert_eq!(stack.sql.value(hits).await, "116 104 110 112 8");
}

#[tokio::test]
async fn an_increment_adds_to_what_another_key_or_a_trigger_does_in_the_same_delivery() {
    let stack = Stack::start(
        "CREATE TABLE articles (id int PRIMARY KEY, views int, likes int);
         INSERT INTO articles VALUES (1, 0, 0), (2, 0, 0);
         CREATE TABLE votes (id int PRIMARY KEY, article int);
         CREATE FUNCTION count_vote() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             UPDATE articles SET likes = likes + 1 WHERE id = NEW.article; RETURN NEW; END $$;
         CREATE TRIGGER counted AFTER INSERT ON votes FOR EACH ROW EXECUTE FUNCTION count_vote()",
    )
    .await;
    let maps = map("views:<id>", "articles", "string = 'views'\non_del = 'evict'")
        + &map("article:<id>", "articles", "hash = ['views', 'likes']\non_del = 'evict'")
        + &map("vote:<id>", "votes", "string = 'article'\non_del = 'evict'");
    let proxy = stack.proxy(&maps).start().await;
    let blocker = stack.postgres.sql().await;
    blocker.execute("BEGIN; LOCK articles, votes IN EXCLUSIVE MODE").await;
    let mut client = proxy.client().await;
    let writes = [
        "MULTI",
        "SET vote:1 2",
        "INCRBY views:1 5",
        "HINCRBY article:1 views 100",
        "HINCRBY article:2 likes 10",
        "EXEC",
    ];
    assert!(!client.pipeline(&writes).await.iter().any(|reply| reply.is_error()));
    blocker.execute("COMMIT").await;
    assert_eq!(client.call("TL.WAIT").await, "OK");
    let rows = "SELECT string_agg(views || '/' || likes, ' ' ORDER BY id) FROM articles";
    assert_eq!(stack.sql.value(rows).await, "105/0 0/11");
}

// Fails without: behind-stays-deleted
#[tokio::test]
async fn a_row_that_sql_deletes_stays_deleted_and_one_that_it_inserts_is_added_to() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(MAPS).start().await;
    let blocker = block_draining(&stack).await;
    let writes = ["INCR visits:1", "HDEL user:2 email", "INCR visits:8", "INCR visits:9"];
    proxy.client().await.pipeline(&writes).await;
    let sql = "DELETE FROM users; INSERT INTO users (id, visits) VALUES (8, 10); COMMIT";
    blocker.execute(sql).await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    let rows = "SELECT string_agg(id || '=' || visits, ' ' ORDER BY id) FROM users";
    assert_eq!(stack.sql.value(rows).await, "8=11 9=1");
    proxy.call("GET visits:1").await.assert_nil();
    assert_eq!(rejected(&stack).await.len(), 0);
}

// Fails without: behind-seal
#[tokio::test]
async fn increments_during_a_delivery_land_after_it_on_top_of_sql() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.postgres.address()).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let proxy = config.postgres_via(&relay).start().await;
    let blocker = block_draining(&stack).await;
    assert_eq!(proxy.call("INCR visits:1").await, 1);
    let delivery = relay.hold(Direction::ToClient, "UPDATE 1");
    blocker.execute("UPDATE users SET visits = 10; COMMIT").await;
    delivery.reached().await;
    assert_eq!(proxy.call("INCR visits:1").await, 2);
    delivery.release();
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "12");
}

// Fails without: behind-landed
#[tokio::test]
async fn an_increment_counts_once_when_its_drainer_dies_after_the_commit() {
    let stack = Stack::start(USERS).await;
    let relay = Relay::to(stack.redis.address()).await;
    let config = stack.proxy(MAPS).set("changes.source", "proxy-only");
    let dying = config.clone().redis_via(&relay).start().await;
    let settle = relay.hold_script("settle");
    assert_eq!(dying.call("INCRBY visits:1 5").await, 5);
    settle.reached().await;
    dying.kill().await;
    settle.cut();

    let blocker = block_draining(&stack).await;
    let heir = config.start_untrusted().await;
    heir.wait_for_info("redis", "up").await;
    assert_eq!(heir.call("INCR visits:1").await, 6);
    blocker.execute("UPDATE users SET visits = visits + 10; COMMIT").await;
    assert_eq!(heir.call("TL.WAIT").await, "OK");
    assert_eq!(visits(&stack, 1).await, "16");
    assert_eq!(heir.call("GET visits:1").await, "16");
}

#[tokio::test]
async fn a_key_that_is_held_up_takes_any_number_of_writes() {
    let stack = Stack::start(&format!("{USERS}{BREAKABLE}")).await;
    let proxy = stack.proxy(MAPS).start().await;
    let mut redis = stack.redis.client().await;
    let attempts = async || stack.sql.value("SELECT last_value FROM attempts").await;
    let mut sizes = Vec::new();
    for count in 1..=6 {
        assert_eq!(proxy.call("INCR visits:1").await, count);
        let before = attempts().await;
        eventually("another attempt", async || attempts().await != before).await;
        sizes.push(redis.call(&format!("HSTRLEN {PENDING} visits:1")).await.integer());
    }
    assert_eq!(sizes[2], sizes[5], "{sizes:?}");
    stack.sql.execute("DELETE FROM broken").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call("GET visits:1").await, "6");
    assert_eq!(visits(&stack, 1).await, "6");
}

#[tokio::test]
async fn an_increment_that_has_nothing_to_add_to_is_rejected_with_its_amount() {
    let table =
        "CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, '5')";
    let stack = Stack::start(table).await;
    let map = map("note:<id>", "notes", "string = 'body'\non_del = 'evict'");
    let proxy = stack.proxy(&map).start().await;
    let blocker = stack.postgres.sql().await;
    blocker.execute("BEGIN; LOCK notes IN EXCLUSIVE MODE").await;
    assert_eq!(proxy.call("INCRBY note:1 2").await, 7);
    blocker.execute("UPDATE notes SET body = 'words'; COMMIT").await;
    assert_eq!(proxy.call("TL.WAIT").await, "OK");
    assert_eq!(proxy.call("GET note:1").await, "words");
    let records = rejected(&stack).await;
    assert_eq!(records.iter().map(|record| &record["add"]["body"]).collect::<Vec<_>>(), ["2"]);
}
