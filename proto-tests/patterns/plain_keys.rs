//! `plain_keys`: globs that no map takes.

use super::{PLAIN_LOCKS, SESSIONS, aside_sessions, reload, written_sessions};
use crate::harness::{Stack, USER_MAPS, USERS};
use crate::pair::{catch_up, warm};

#[tokio::test]
async fn a_listed_key_is_never_counted_stored_under_evicted_or_purged() {
    for map in [
        written_sessions("sess:<sid>"),
        written_sessions("sess:<sid...>"),
        aside_sessions("sess:<sid>"),
        aside_sessions("sess:<sid...>"),
    ] {
        let stack = Stack::start(SESSIONS).await;
        assert_eq!(stack.redis.client().await.call("SET sess:abc:lock first").await, "OK");
        let maps = format!("{PLAIN_LOCKS}{map}{}", written_sessions("row:<sid...>"));
        let proxy = stack.proxy(&maps).start().await;
        assert_eq!(proxy.call("SET sess:new:lock 1 NX").await, "OK");
        assert_eq!(stack.sql.value("SELECT count(*) FROM sessions").await, "2");

        assert_eq!(proxy.call("SET row:abc:lock written").await, "OK");
        for change in ["UPDATE sessions SET data = 'changed'", "TRUNCATE sessions"] {
            stack.sql.execute(change).await;
            catch_up(&proxy).await;
            proxy.wait_until_trusted().await;
            assert_eq!(proxy.call("GET sess:abc:lock").await, "first", "{map}");
        }
    }
}

#[tokio::test]
async fn another_spelling_does_not_reach_a_listed_key() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&format!("plain_keys = ['name:1']\n{USER_MAPS}")).start().await;
    assert_eq!(proxy.call("SET name:1 mine").await, "OK");
    assert_eq!(proxy.call("SET name:01 also-mine").await, "OK");
    assert_eq!(proxy.call("MGET name:1 name:01").await.texts(), ["mine", "also-mine"]);
}

#[tokio::test]
async fn sighup_reads_the_list_again() {
    let stack = Stack::start(SESSIONS).await;
    let proxy = stack.proxy(&written_sessions("sess:<sid>")).start().await;
    proxy.call("SET sess:abc:lock 1 NX").await.assert_error("plain_keys");
    reload(&proxy, |text| format!("{PLAIN_LOCKS}{text}")).await;
    assert_eq!(proxy.call("SET sess:abc:lock 1 NX").await, "OK");
    warm(&stack, &proxy, "sess:abc", "plain id").await;
    assert_eq!(proxy.call("GET sess:abc:lock").await, "1");
}

#[tokio::test]
async fn a_proxy_caches_no_key_that_the_follower_takes_for_plain() {
    let stack =
        Stack::start(&format!("{SESSIONS}; INSERT INTO sessions VALUES ('x:lock', 'old')")).await;
    let map = written_sessions("sess:<sid...>");
    let follower = stack.proxy(&format!("{PLAIN_LOCKS}{map}")).start().await;
    let other = stack.proxy(&map).start_untrusted().await;
    catch_up(&other).await;
    assert_eq!(other.call("GET sess:x:lock").await, "old");
    stack.sql.execute("UPDATE sessions SET data = 'new'").await;
    catch_up(&follower).await;
    assert_eq!(other.call("GET sess:x:lock").await, "new");
}

#[tokio::test]
async fn a_row_cannot_evict_the_proxys_own_keys() {
    let stack = Stack::start(SESSIONS).await;
    let proxy = stack.proxy(&aside_sessions("t<sid>")).start().await;
    let epoch = proxy.info("epoch").await;
    stack.sql.execute("INSERT INTO sessions VALUES ('hroughline:trust', '')").await;
    catch_up(&proxy).await;
    proxy.wait_until_trusted().await;
    assert_eq!(proxy.info("epoch").await, epoch);
}
