//! Batches that only replace values, and so write their rows without reading them first.

use crate::harness::{Direction, Stack, USER_MAPS, USERS};
use crate::pair::{Pair, SOURCES, copy_of, lock, wait_until_blocked};

const NAMES: &str = "SELECT array_agg(name ORDER BY id) FROM users WHERE id < 10";

#[tokio::test]
async fn rows_are_updated_or_inserted_without_a_lock_first() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        pair.warm("name:1", "ada").await;
        pair.assert_reads("name:4", None).await;
        let locks = pair.a.postgres.count(Direction::ToServer, "FOR NO KEY UPDATE");
        let commands = ["SET name:1 a", "MSET name:4 d name:2 b", "SETEX name:5 100 e"];
        let replies = pair.a.client().await.pipeline(&commands).await;
        assert!(replies.iter().all(|reply| *reply == "OK"), "{replies:?}");
        assert_eq!(locks.get(), 0);
        assert_eq!(pair.stack.sql.value(NAMES).await, "{a,b,cy,d,e}");

        // The other map's copy has the columns that the write did not name.
        let mut redis = pair.stack.redis.client().await;
        assert_eq!(redis.call("HGET user:1 email").await, "ada@example.com");
        assert_eq!(copy_of(&pair.stack, "name:4").await.as_deref(), Some("d"));
        assert!((1..=100).contains(&redis.call("TTL name:5").await.integer()));
        pair.assert_reads("name:1", Some("a")).await;
        pair.assert_reads("name:4", Some("d")).await;
    }
}

#[tokio::test]
async fn a_locked_row_holds_up_only_what_follows_it() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).set("postgres.timeout", "5m").start().await;
    let row = lock(&stack, "SELECT FROM users WHERE id = 2 FOR UPDATE").await;
    let mut client = proxy.client().await;
    client.send_all(&["SET name:1 a", "SET name:2 b", "SET name:3 c"]).await;
    stack.sql.wait_for(NAMES, "{a,bob,cy}").await;
    wait_until_blocked(&stack, 1).await;
    assert_eq!(proxy.call("SET name:4 d").await, "OK");
    assert_eq!(stack.sql.value(NAMES).await, "{a,bob,cy,d}");
    row.execute("COMMIT").await;
    assert!(client.read_many(3).await.iter().all(|reply| *reply == "OK"));
    assert_eq!(stack.sql.value(NAMES).await, "{a,b,c,d}");
}

#[tokio::test]
async fn a_bad_command_fails_alone() {
    let schema = format!("{USERS} ALTER TABLE users ADD CHECK (name <> 'bad')");
    for bad in ["SET name:2 bad", "SET name:2 b EX 0", "SET user:2 b", "SET name:9 bad"] {
        let stack = Stack::start(&schema).await;
        let proxy = stack.proxy(USER_MAPS).start().await;
        let replies = proxy.client().await.pipeline(&["SET name:1 a", bad, "SET name:3 c"]).await;
        let errors: Vec<_> = replies.iter().map(|reply| reply.is_error()).collect();
        assert_eq!(errors, [false, true, false], "{bad}: {replies:?}");
        assert_eq!(stack.sql.value(NAMES).await, "{a,bob,c}");
        assert_eq!(proxy.call("GET name:2").await, "bob");
    }
}
