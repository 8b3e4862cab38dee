//! Text stops at a colon, unless its placeholder has dots.

use super::{PLAIN_LOCKS, SESSIONS, aside_sessions, reload, written_sessions};
use crate::harness::{Stack, eventually};
use crate::pair::{catch_up, copy_of, lock, warm};
use crate::rows::{map, read_through, write_through};

#[tokio::test]
async fn a_key_that_crosses_a_colon_is_refused_with_both_remedies() {
    let stack = Stack::start(SESSIONS).await;
    let proxy = stack.proxy(&written_sessions("sess:<sid>")).start().await;
    for command in ["SET sess:abc:lock 1 NX", "GET sess:a:b", "MGET sess:abc sess:a:b"] {
        let reply = proxy.call(command).await;
        reply.assert_error("<sid...>");
        reply.assert_error("plain_keys");
    }
    assert_eq!(stack.sql.value("SELECT count(*) FROM sessions").await, "2");
    assert_eq!(stack.redis.client().await.call("EXISTS sess:abc:lock").await, 0);
    assert_eq!(proxy.log().matches("commands on it are refused").count(), 1);
    assert_eq!(proxy.call("GET sess:abc").await, "plain id");
}

#[tokio::test]
async fn dots_let_text_hold_a_colon() {
    let stack = Stack::start(SESSIONS).await;
    let proxy = stack.proxy(&written_sessions("sess:<sid...>")).start().await;
    warm(&stack, &proxy, "sess:a:b", "id with a colon").await;
    stack.sql.execute("UPDATE sessions SET data = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("GET sess:a:b").await, "new");
}

#[tokio::test]
async fn under_an_aside_map_such_a_key_is_plain_but_its_row_evicts_it() {
    let stack = Stack::start(SESSIONS).await;
    let maps = aside_sessions("sess:<sid>") + &written_sessions("row:<sid...>");
    let proxy = stack.proxy(&maps).start().await;
    assert_eq!(proxy.call("SET sess:abc:lock 1 NX").await, "OK");
    assert_eq!(proxy.call("SET sess:a:b old").await, "OK");
    assert_eq!(proxy.call("TTL sess:a:b").await, -1);

    stack.sql.execute("UPDATE sessions SET data = 'new'").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("MGET sess:a:b sess:abc:lock").await.texts(), ["(nil)", "1"]);

    assert_eq!(proxy.call("SET sess:a:b old").await, "OK");
    assert_eq!(proxy.call("SET row:a:b newer").await, "OK");
    proxy.call("GET sess:a:b").await.assert_nil();
    assert_eq!(proxy.log().matches("the row that it names has changed").count(), 1);

    stack.sql.execute("TRUNCATE sessions").await;
    catch_up(&proxy).await;
    proxy.wait_until_trusted().await;
    assert_eq!(proxy.call("GET sess:abc:lock").await, "1");
}

#[tokio::test]
async fn a_write_stores_no_copy_under_a_key_that_crosses_a_colon() {
    let stack = Stack::start(SESSIONS).await;
    let maps = written_sessions("row:<sid...>")
        + &read_through("sess:<sid>", "sessions", "string = 'data'");
    let proxy = stack.proxy(&maps).start().await;
    assert_eq!(proxy.call("SET row:a:b new").await, "OK");
    assert_eq!(copy_of(&stack, "row:a:b").await.as_deref(), Some("new"));
    assert_eq!(copy_of(&stack, "sess:a:b").await, None);
}

#[tokio::test]
async fn a_separator_inside_text_does_not_hide_a_key_from_its_map() {
    let stack = Stack::start(
        "CREATE TABLE posts (slug text, id int, lang text, body text, PRIMARY KEY (slug, id, lang));
         INSERT INTO posts VALUES ('hello-world', 5, 'en', 'old')",
    )
    .await;
    let maps = map("post:<slug>-<id>", "posts", "aside", "")
        + &map("page:<slug>-<lang>", "posts", "aside", "")
        + &write_through("body:<slug>-<id>-<lang>", "posts", "string = 'body'");
    let proxy = stack.proxy(&maps).start().await;
    assert_eq!(proxy.call("GET body:hello-world-5-en").await, "old");
    let keys = ["post:hello-world-5", "page:hello-world-en"];
    for key in keys {
        assert_eq!(proxy.call(&format!("SET {key} old")).await, "OK");
        assert_eq!(proxy.call(&format!("GET {key}")).await, "old");
    }
    stack.sql.execute("UPDATE posts SET body = 'new'").await;
    catch_up(&proxy).await;
    for key in keys {
        assert_eq!(copy_of(&stack, key).await, None, "{key}");
    }
}

#[tokio::test]
#[ignore = "needs version 0.1: name its binary in TL_OLDER_BIN"]
async fn a_fleet_moves_from_the_first_release_and_back_with_the_same_file() {
    let stack = Stack::start(SESSIONS).await;
    let newer = stack.proxy(&written_sessions("sess:<sid>"));
    let older = newer.clone().program(std::env::var("TL_OLDER_BIN").unwrap().as_ref());
    let first = older.start().await;
    warm(&stack, &first, "sess:a:b", "id with a colon").await;
    let second = newer.start_untrusted().await;
    assert!(second.log().contains("last ran under a release"));
    first.terminate().await;
    warm(&stack, &second, "sess:abc", "plain id").await;

    // The new follower does not evict this key, so the older proxy must not cache it.
    let third = older.start_untrusted().await;
    for value in ["one", "two"] {
        stack.sql.execute(&format!("UPDATE sessions SET data = '{value}'")).await;
        catch_up(&third).await;
        assert_eq!(third.call("GET sess:a:b").await, value);
    }
    second.terminate().await;
    warm(&stack, &third, "sess:a:b", "two").await;
}

#[tokio::test]
async fn writes_queued_under_keys_that_the_map_no_longer_takes_still_drain() {
    let stack = Stack::start(SESSIONS).await;
    let behind =
        map("sess:<sid...>", "sessions", "write-behind", "string = 'data'; on_del = 'evict'");
    let proxy = stack.proxy(&behind).start().await;
    let blocker = lock(&stack, "LOCK sessions IN EXCLUSIVE MODE").await;
    assert_eq!(proxy.call("MSET sess:a:b queued sess:x:lock queued sess:by:y queued").await, "OK");

    let later = read_through("sess:by:<sid>", "sessions", "string = 'data'");
    reload(&proxy, |text| format!("{PLAIN_LOCKS}{}{later}", text.replace("<sid...>", "<sid>")))
        .await;
    // The follower has the new maps once it trusts them.
    proxy.wait_until_trusted().await;
    proxy.call("GET sess:a:b").await.assert_error("plain_keys");
    assert_eq!(proxy.call("SET sess:x:lock mine").await, "OK");
    blocker.execute("COMMIT").await;

    let landed = "SELECT string_agg(sid, ' ' ORDER BY sid) FROM sessions WHERE data = 'queued'";
    stack.sql.wait_for(landed, "a:b by:y x:lock").await;
    eventually("an empty queue", async || proxy.info("backlog").await == "0").await;
    catch_up(&proxy).await;
    assert_eq!(proxy.call("GET sess:x:lock").await, "mine");
    proxy.call("GET sess:by:y").await.assert_nil();
}
