//! WATCH notices writes that leave a key as they found it.

use crate::harness::{Client, Direction, Proxy, Reply, Stack, USER_MAPS, USERS};
use crate::pair::{Pair, SOURCES, lock, wait_until_blocked};

async fn watching(proxy: &Proxy, key: &str) -> Client {
    let mut client = proxy.client().await;
    assert_eq!(client.call(&format!("WATCH {key}")).await, "OK");
    client
}

async fn exec(client: &mut Client, command: &str) -> Reply {
    client.pipeline(&["MULTI", command, "EXEC"]).await.remove(2)
}

// Fails without: watch-mark
#[tokio::test]
async fn a_row_that_comes_and_goes_through_any_proxy_fails_the_watch() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        for writer in pair.both() {
            for (key, writes) in [
                ("user:9", &["HSET user:9 name x", "DEL user:9"][..]),
                ("name:9", &["SET name:9 x", "DEL user:9"]),
                ("user:9", &["MULTI", "HSET user:9 name x", "DEL user:9", "EXEC"]),
            ] {
                let mut client = watching(&pair.a, key).await;
                let replies = writer.client().await.pipeline(writes).await;
                assert!(!replies.iter().any(Reply::is_error), "{replies:?}");
                // A later watcher's mark is not taken for the first one's.
                let mut later = watching(&pair.b, key).await;
                exec(&mut client, "SET name:1 lost").await.assert_nil();
                assert_eq!(exec(&mut later, "GET name:1").await.texts(), ["ada"]);
            }
        }
    }
}

#[tokio::test]
async fn a_value_that_comes_and_goes_in_a_row_that_stays_fails_the_watch() {
    let pair = Pair::start("proxy-only").await;
    pair.b.call("HDEL user:3 name").await;
    let mut client = watching(&pair.a, "name:3").await;
    pair.b.client().await.pipeline(&["SET name:3 x", "HDEL user:3 name"]).await;
    exec(&mut client, "SET name:1 lost").await.assert_nil();
    let mut client = watching(&pair.a, "name:3").await;
    assert_eq!(exec(&mut client, "SET name:3 mine").await.texts(), ["OK"]);
}

#[tokio::test]
async fn a_row_that_moves_to_a_key_and_away_fails_the_watch() {
    let stack = Stack::start(USERS).await;
    let by_email = "[[map]]\nkey = 'mail:<email>'\ntable = 'users'\nmode = 'read-through'\n\
                    string = 'name'";
    let config = stack.proxy(&format!("{USER_MAPS}{by_email}"));
    let proxy = config.set("changes.source", "proxy-only").start().await;
    let mut client = watching(&proxy, "mail:free").await;
    proxy.call("HSET user:1 email free").await;
    proxy.call("HSET user:1 email other").await;
    exec(&mut client, "SET name:1 lost").await.assert_nil();
}

#[tokio::test]
async fn a_row_that_comes_and_goes_in_sql_fails_the_watch_with_no_tl_wait() {
    let pair = Pair::start("wal").await;
    let come_and_go =
        "INSERT INTO users (id, name) VALUES (9, 'x'); DELETE FROM users WHERE id = 9";
    for is_watched_first in [true, false] {
        // The follower stays behind until A asks it to catch up.
        let mut client = pair.a.client().await;
        if is_watched_first {
            client.call("WATCH name:9").await;
        }
        let invalidation = pair.b.redis.hold_script("invalidate");
        pair.stack.sql.execute(come_and_go).await;
        invalidation.reached().await;
        let heartbeat = pair.a.postgres.hold(Direction::ToServer, "throughline:changes");
        let transaction = async {
            if !is_watched_first {
                client.call("WATCH name:9").await;
            }
            exec(&mut client, "GET name:1").await
        };
        let mut transaction = std::pin::pin!(transaction);
        let reply = tokio::select! {
            reply = &mut transaction => reply,
            () = heartbeat.reached() => {
                drop((heartbeat, invalidation));
                transaction.await
            }
        };
        assert_eq!(reply.is_nil(), is_watched_first, "{reply:?}");
    }
}

#[tokio::test]
async fn a_row_that_comes_and_goes_while_exec_waits_for_a_lock_fails_the_watch() {
    let pair = Pair::start("proxy-only").await;
    let mut client = watching(&pair.a, "user:9").await;
    let row = lock(&pair.stack, "SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    client.send_all(&["MULTI", "SET name:1 lost", "EXEC"]).await;
    wait_until_blocked(&pair.stack, 1).await;
    assert_eq!(pair.b.call("HSET user:9 name x").await, 1);
    assert_eq!(pair.b.call("DEL user:9").await, 1);
    row.execute("COMMIT").await;
    client.read_many(3).await[2].assert_nil();
}

#[tokio::test]
async fn commands_that_change_nothing_leave_the_watch_of_a_missing_row_alone() {
    for source in SOURCES {
        let pair = Pair::start(source).await;
        let (mut first, mut second) =
            (watching(&pair.a, "name:9").await, watching(&pair.b, "name:9").await);
        for command in ["GET name:9", "TL.EVICT name:9", "DEL user:9", "SET name:9 x XX"] {
            assert!(!pair.b.call(command).await.is_error());
        }
        let (first, second) = tokio::join!(
            exec(&mut first, "SET name:9 first"),
            exec(&mut second, "SET name:9 second")
        );
        assert_eq!(first.items.len() + second.items.len(), 1, "{first:?} {second:?}");
    }
}

#[tokio::test]
async fn a_role_that_cannot_read_row_versions_notices_a_value_that_returns() {
    let grants = "REVOKE ALL ON users FROM app;
        GRANT SELECT (id, name), INSERT (id, name), UPDATE (name) ON users TO app";
    let stack = Stack::start(&format!("{USERS}{grants}")).await;
    let map = "[[map]]\nkey = 'name:<id>'\ntable = 'users'\nmode = 'write-through'\n\
               string = 'name'\non_del = 'evict'";
    let proxy = stack.proxy(map).set("changes.source", "proxy-only").start().await;
    let mut client = watching(&proxy, "name:1").await;
    proxy.call("SET name:1 other").await;
    proxy.call("SET name:1 ada").await;
    exec(&mut client, "SET name:1 lost").await.assert_nil();
    let mut client = watching(&proxy, "name:1").await;
    assert_eq!(exec(&mut client, "SET name:1 mine").await.texts(), ["OK"]);
}

// Fails without: watch-mark
#[tokio::test]
async fn queued_writes_that_cancel_out_fail_the_watch() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(&USER_MAPS.replace("write-through", "write-behind"));
    let pair = Pair::of(stack, config).await;
    for (key, writes) in [
        ("user:9", ["HSET user:9 name x", "DEL user:9"]),
        ("user:1", ["HINCRBY user:1 visits 1", "HINCRBY user:1 visits -1"]),
    ] {
        let mut client = watching(&pair.a, key).await;
        for write in writes {
            assert!(!pair.b.call(write).await.is_error());
        }
        let mut later = watching(&pair.a, key).await;
        assert_eq!(pair.b.call("TL.WAIT").await, "OK");
        exec(&mut client, "SET name:2 lost").await.assert_nil();
        assert_eq!(exec(&mut later, "GET name:2").await.texts(), ["bob"]);
    }
}
