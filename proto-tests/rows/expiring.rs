//! `expires_at_column` on a read-through map.

use super::{read_through, write_through};
use crate::harness::{Proxy, Stack};
use crate::pair::{catch_up, warm};

const OFFERS: &str = "
    CREATE TABLE offers (id int PRIMARY KEY, v text, ends timestamptz);
    INSERT INTO offers VALUES (1, 'open', NULL), (2, 'over', now()), (3, 'long', now() + '2 days')";

async fn start() -> (Stack, Proxy) {
    let stack = Stack::start(OFFERS).await;
    let maps = read_through("offer:<id>", "offers", "string = 'v'; expires_at_column = 'ends'")
        + &write_through("edit:<id>", "offers", "string = 'v'");
    let proxy = stack.proxy(&maps).start().await;
    (stack, proxy)
}

#[tokio::test]
async fn a_row_ends_at_its_time_in_redis_and_in_memory_whatever_clients_ask() {
    let (stack, proxy) = start().await;
    let mut client = proxy.client().await;
    let rows =
        "INSERT INTO offers SELECT id, 'brief', now() + '6 s' FROM generate_series(10, 14) id";
    stack.sql.execute(rows).await;
    catch_up(&proxy).await;
    for id in 10..=14 {
        warm(&stack, &proxy, &format!("offer:{id}"), "brief").await;
    }
    assert_eq!(client.call("EXPIRE offer:11 1000").await, 1);
    client.call("PERSIST offer:12").await.integer();
    assert_eq!(client.call("GETEX offer:13 EX 1000").await, "brief");
    assert_eq!(client.call("SET edit:14 brief").await, "OK");
    let reads = Vec::from_iter((10..=14).map(|id| format!("GET offer:{id}")));
    assert!(client.pipeline(&reads).await.iter().all(|reply| *reply == "brief"));
    assert_eq!(client.info("TL.EXPLAIN offer:10").await["in_memory"], "yes");

    stack.sql.wait_for("SELECT now() > ends + '100 ms' FROM offers WHERE id = 10", "t").await;
    for (read, reply) in reads.iter().zip(client.pipeline(&reads).await) {
        assert!(reply.is_nil(), "{read}: {reply:?}");
    }
    stack.sql.execute("UPDATE offers SET ends = NULL WHERE id = 10").await;
    catch_up(&proxy).await;
    assert_eq!(client.call("GET offer:10").await, "brief");
}

#[tokio::test]
async fn ttl_gives_the_rows_end_and_no_command_changes_it() {
    let (stack, proxy) = start().await;
    let mut client = proxy.client().await;
    let rows = "SELECT string_agg(offers::text, ' ' ORDER BY id) FROM offers";
    let before = stack.sql.value(rows).await;
    assert_eq!(
        client.call("MGET offer:1 offer:2 offer:3").await.texts(),
        ["open", "(nil)", "long"]
    );
    assert_eq!(client.call("TTL offer:2").await, -2);
    assert!((170_000..=172_800).contains(&client.call("TTL offer:3").await.integer()));

    let commands =
        ["MULTI", "EXPIRE offer:1 5", "PERSIST offer:3", "DEL offer:3", "TTL offer:3", "EXEC"];
    let replies = client.pipeline(&commands).await;
    assert!(!replies.iter().any(|reply| reply.is_error()), "{replies:?}");
    assert_eq!(stack.sql.value(rows).await, before);
}
