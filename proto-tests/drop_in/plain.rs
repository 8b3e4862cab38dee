//! Commands that touch no mapped key get the bytes that Redis gives.

use super::{converse, start_with_users};
use crate::harness::{Client, Redis, Relay, eventually};

/// Each line is one write on a new connection.
const SESSIONS: &str = "
    SET k v; SELECT 1; GET k; SET name:1 other; GET name:1; SELECT 99; SELECT x; DBSIZE; SELECT
    CLIENT GETNAME; CLIENT SETNAME me; CLIENT GETNAME; SELECT 1; RESET; CLIENT GETNAME; GET k
    AUTH nobody pw; HELLO 4; HELLO x; HELLO 3 AUTH; HELLO 3 NOSUCH; AUTH pw; AUTH a b c; GET no
    CLIENT REPLY SKIP; INCR n; INCR n; CLIENT REPLY OFF; INCR n; NOSUCH; CLIENT REPLY ON; INCR n
    CLIENT REPLY NOSUCH; CLIENT REPLY; CLIENT; CLIENT NOSUCH; CLIENT CACHING YES; PING a b
    EXEC; DISCARD; MULTI; MULTI; WATCH k; INCR k; INCR n; EXEC; MULTI; EXEC; MULTI x; UNWATCH
    MULTI; NOSUCH; INCR n; EXEC; MULTI; GET; EXEC; MULTI; CONFIG NOSUCH; INCR n; EXEC; GET n
    MULTI; INCR n; EXEC x; INCR n; EXEC; EXEC x; MULTI; SAVE; INCR n; EXEC; MULTI; INCR n; RESET; EXEC; GET n
    MULTI; SELECT 1; GET name:1; EXEC; GET name:1; MULTI; SELECT 0; DISCARD; GET name:1
    MULTI; BLPOP empty 0; CLIENT SETNAME in; KEYS k; DBSIZE; UNWATCH; EXEC; CLIENT GETNAME
    WATCH k; SET k w; MULTI; INCR n; EXEC; WATCH k; UNWATCH; SET k v; MULTI; INCR n; EXEC
    SUBSCRIBE a b; PING; GET k; GET name:1; MULTI; UNSUBSCRIBE a; UNSUBSCRIBE; UNSUBSCRIBE; GET k
    PSUBSCRIBE a*; SSUBSCRIBE s; PUNSUBSCRIBE; SUNSUBSCRIBE; SUBSCRIBE; SUBSCRIBE a; RESET; GET k
    MULTI; SUBSCRIBE a; EXEC; PING; UNSUBSCRIBE; GET k
    EVALSHA ffffffffffffffffffffffffffffffffffffffff 0; EVAL return{1,KEYS[1]} 1 k; EVAL x 9 k
    WAIT 0 0; BLPOP empty 0.01; XREAD STREAMS no 0; OBJECT ENCODING k; COPY k k2; MOVE k2 2
    SET user:7:lock v; GET user:7:lock; LPUSH name:x a; DEL user:7:lock name:x
";

/// Everything that the server sends before it hangs up.
async fn transcript(mut client: Client, resp3: bool, session: &str) -> Vec<String> {
    if resp3 {
        client.call("HELLO 3").await;
    }
    // A RESP3 subscriber may read rows, which the plain Redis does not have.
    let session =
        if resp3 { session.replace("GET k; GET name:1", "GET k") } else { session.into() };
    client.send_all(&session.split(';').chain(["QUIT", "PING"]).collect::<Vec<_>>()).await;
    let mut replies = Vec::new();
    while let Some(reply) = client.try_read().await {
        replies.push(format!("{reply:?}"));
    }
    replies
}

#[tokio::test]
async fn stateful_sessions_match_redis_byte_for_byte() {
    let (_stack, proxy, _) = start_with_users().await;
    let reference = Redis::start().await;
    for resp3 in [false, true] {
        for session in SESSIONS.trim().lines() {
            let ours = transcript(proxy.client().await, resp3, session).await;
            let theirs = transcript(reference.client().await, resp3, session).await;
            assert_eq!(ours, theirs, "RESP3 {resp3}: {session}");
        }
    }
}

#[tokio::test]
async fn reply_modes_cover_mapped_keys() {
    let (_stack, _proxy, mut client) = start_with_users().await;
    let visit = "HINCRBY user:1 visits 1";
    client.send_all(&["CLIENT REPLY SKIP", visit, visit, "CLIENT REPLY OFF", visit]).await;
    client.send_all(&["GET name:1", "CLIENT REPLY ON", visit]).await;
    assert_eq!(client.read().await, 2);
    assert_eq!(client.read().await, "OK");
    assert_eq!(client.read().await, 4);
}

#[tokio::test]
async fn each_client_has_its_own_id_and_can_be_killed_by_it() {
    let (_stack, proxy, mut client) = start_with_users().await;
    let mut victim = proxy.client().await;
    let id = victim.call("CLIENT ID").await.integer();
    assert_ne!(client.call("CLIENT ID").await, id);
    assert_eq!(client.call(&format!("CLIENT KILL ID {id}")).await, 1);
    victim.assert_closed().await;
}

#[tokio::test]
async fn ordinary_clients_share_connections_after_their_handshake() {
    let (stack, proxy, _) = start_with_users().await;
    let mut clients = Vec::new();
    for _ in 0..100 {
        let mut client = proxy.client().await;
        let replies = client.pipeline(&["HELLO 3", "CLIENT SETINFO lib-name mine", "GET k"]).await;
        clients.push((client, replies[1] == "OK"));
    }
    let mut backend = stack.redis.client().await;
    eventually("few connections", async || {
        backend.info("INFO clients").await["connected_clients"].parse::<u32>().unwrap() < 20
    })
    .await;
    let (client, named) = &mut clients[0];
    client.call("AUTH nobody pw").await.assert_error("WRONGPASS");
    let about = client.call("CLIENT INFO").await.text();
    assert!(about.contains("resp=3") && about.contains("lib-name=mine") == *named, "{about}");
}

#[tokio::test]
async fn a_resp3_subscriber_reads_rows_between_messages() {
    let (_stack, proxy, mut client) = start_with_users().await;
    client.pipeline(&["HELLO 3", "SUBSCRIBE c"]).await;
    converse(&mut client, "GET name:1 => $3 ada \n GET plain => _").await;
    assert_eq!(proxy.call("PUBLISH c x").await, 1);
    assert_eq!(client.read().await.texts(), ["message", "c", "x"]);
    drop(client);
    eventually("the subscription to end", async || proxy.call("PUBLISH c x").await == 0).await;
}

#[tokio::test]
async fn a_paused_write_holds_up_no_one_else() {
    let (_stack, proxy, mut admin) = start_with_users().await;
    admin.call("CLIENT PAUSE 600000 WRITE").await;
    let mut writer = proxy.send("SET plain x").await;
    eventually("the write to be held", async || {
        admin.call("CLIENT LIST").await.text().contains("cmd=set")
    })
    .await;
    proxy.call("GET plain").await.assert_nil();
    admin.call("CLIENT UNPAUSE").await;
    assert_eq!(writer.read().await, "OK");
}

#[tokio::test]
async fn monitor_shows_other_clients() {
    let (_stack, proxy, mut monitor) = start_with_users().await;
    assert_eq!(monitor.call("MONITOR").await, "OK");
    proxy.call("SET plain watched").await;
    while !monitor.read().await.text().contains("watched") {}
}

#[tokio::test]
async fn monitor_shows_a_transaction_as_it_was_sent() {
    let (_stack, proxy, mut monitor) = start_with_users().await;
    assert_eq!(monitor.call("MONITOR").await, "OK");
    proxy.client().await.pipeline(&["SET first 1", "multi", "INCR second", "exec"]).await;
    while !monitor.read().await.text().contains("first") {}
    for expected in [r#""multi""#, r#""INCR" "second""#, r#""exec""#] {
        while !monitor.read().await.text().ends_with(expected) {}
    }
}

/// Such a user cannot move its own connection's mark past the writes on a shared one.
#[tokio::test]
async fn wait_covers_the_writes_of_a_user_who_may_not_publish() {
    let (stack, proxy, mut admin) = start_with_users().await;
    let link = Relay::to(stack.redis.address()).await;
    let _replica = stack.redis.replica_through(&link).await;
    let mut client = proxy.client().await;
    assert_eq!(admin.call("ACL SETUSER writer on nopass ~* +@all -publish").await, "OK");
    assert_eq!(client.call("AUTH writer any").await, "OK");
    assert_eq!(client.pipeline(&["SET plain 1", "WAIT 1 0"]).await[1], 1);

    let held = link.pause();
    assert_eq!(client.pipeline(&["SET plain 2", "WAIT 1 50"]).await[1], 0);
    held.release();
    assert_eq!(client.call("WAIT 1 0").await, 1);
    admin.call("ACL SETUSER writer -wait").await;
    client.call("WAIT 1 0").await.assert_error("NOPERM");
}
