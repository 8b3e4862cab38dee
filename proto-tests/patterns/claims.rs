//! A claim keeps a map's keys from proxies that lack the map, and ends once none has it.

use super::{SESSIONS, aside_sessions, reload, written_sessions};
use crate::harness::{Client, Cluster, Postgres, Proxy, ProxyConfig, Stack, USERS, eventually};
use crate::pair::{SOURCES, catch_up, copy_of, lock, warm};
use crate::rows::{map, read_through, write_through};

const RECORD: &str = "throughline:owned";
const LACKS: &str = "this proxy lacks";
const ENDED: &str = "its claim has ended";

fn names() -> String {
    write_through("s:<id>", "users", "string = 'name'")
}

fn emails() -> String {
    read_through("email:<id>", "users", "string = 'email'")
}

/// Makes it seem that the claims were last announced long ago, and have been watched ever since.
async fn age(redis: &mut Client, record: &str) {
    let script = "for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
                    if field ~= '<watch>by' and field ~= '<watch>at' then
                      redis.call('HSET', KEYS[1], field, 1)
                    end
                  end";
    redis.call_args(&["EVAL", script, "1", record]).await.assert_nil();
}

async fn age_until(stack: &Stack, proxy: &Proxy, logged: &str) {
    let mut redis = stack.redis.client().await;
    eventually(logged, async || {
        age(&mut redis, RECORD).await;
        proxy.log().contains(logged)
    })
    .await;
}

/// Returns once a proxy has judged the claims as they are now, and has acted on that.
async fn wait_for_judgement(redis: &mut Client) {
    for _ in 0..2 {
        let before = redis.call(&format!("HGET {RECORD} <watch>at")).await.optional();
        eventually("a look at the claims", async || {
            let at = redis.call(&format!("HGET {RECORD} <watch>at")).await.optional();
            at != before || has_no_claims(redis).await
        })
        .await;
    }
}

async fn has_no_claims(redis: &mut Client) -> bool {
    let fields = redis.call(&format!("HKEYS {RECORD}")).await.texts();
    let has = |start: &str| fields.iter().any(|field| field.starts_with(start));
    has("<ended>") && !has("<claim>")
}

async fn set_when_plain(proxy: &Proxy, key: &str, value: &str) {
    eventually("the key to be plain", async || {
        !proxy.call(&format!("SET {key} {value}")).await.is_error()
    })
    .await;
}

// Fails without: claim-refuses
#[tokio::test]
async fn a_proxy_that_lacks_a_new_map_refuses_writes_to_its_keys() {
    for old_maps in [emails(), String::new()] {
        let stack = Stack::start(USERS).await;
        let old = stack.proxy(&old_maps).start().await;
        let new = stack.proxy(&(emails() + &names())).start_untrusted().await;
        let later = stack.proxy(&old_maps).start_untrusted().await;
        for proxy in [&old, &later] {
            let mut client = proxy.client().await;
            for command in
                ["SET s:1 x", "SETEX s:1 100 x", "MSET a 1 s:1 x", "DEL s:1", "EVAL return 1 s:1"]
            {
                client.call(command).await.assert_error(LACKS);
            }
            let moved = client.pipeline(&["SELECT 1", "SET s:1 x", "MOVE s:1 0", "SELECT 0"]).await;
            assert_eq!(moved[1], "OK");
            moved[2].assert_error(LACKS);
            let queued = client.pipeline(&["MULTI", "SET s:1 x", "EXEC"]).await;
            queued[2].assert_error("EXECABORT");
            assert_eq!(client.call("SET s:1:lock x").await, "OK");
            assert!(!client.call("GET s:1").await.is_error());
        }
        assert_eq!(new.call("GET s:1").await, "ada");
    }
}

#[tokio::test]
async fn the_proxys_own_commands_heed_a_claim() {
    let stack = Stack::start(USERS).await;
    let new = stack.proxy(&names()).start().await;
    let old = stack.proxy("").start().await;
    warm(&stack, &new, "s:1", "ada").await;
    old.call("TL.EVICT s:1").await.assert_error(LACKS);
    assert!(old.call("TL.EXPLAIN s:1").await.text().contains("'s:<id>'"));

    new.freeze();
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    old.call("TL.WAIT 100").await.assert_error("timed out");
    new.thaw();
    catch_up(&old).await;
    assert_eq!(new.call("GET s:1").await, "new");
}

// Fails without: claim-outlasts-flush
#[tokio::test]
async fn a_claim_that_redis_loses_is_heeded_until_it_is_put_back() {
    let stack = Stack::start(USERS).await;
    let new = stack.proxy(&names()).start().await;
    let old = stack.proxy("").start().await;
    let mut redis = stack.redis.client().await;
    new.freeze();
    assert_eq!(redis.call("FLUSHALL").await, "OK");
    // It either times the lost claim, or goes back to listening for new ones.
    eventually("the proxy to notice", async || {
        let listeners = redis.call("PUBSUB NUMSUB throughline:changes:0:claims").await;
        listeners.items[1] == 1 || redis.call(&format!("EXISTS {RECORD}")).await == 1
    })
    .await;
    old.call("SET s:1 x").await.assert_error(LACKS);
}

#[tokio::test]
async fn a_proxy_that_lacks_an_aside_map_leaves_no_value_under_its_keys() {
    let stack = Stack::start(SESSIONS).await;
    let new = stack.proxy(&aside_sessions("sess:<sid>")).start().await;
    let old = stack.proxy("").start().await;
    old.wait_for_log(LACKS).await;
    assert_eq!(new.call("SET sess:abc current").await, "OK");
    assert_eq!(new.call("GET sess:abc").await, "current");
    old.call("GET sess:abc").await.assert_nil();
    assert_eq!(old.call("SET sess:abc stale").await, "OK");
    assert_eq!(copy_of(&stack, "sess:abc").await, None);
    new.call("GET sess:abc").await.assert_nil();
}

#[tokio::test]
async fn a_removed_maps_keys_become_plain_and_are_kept_when_it_comes_back() {
    for (source, others) in SOURCES.into_iter().flat_map(|s| [(s, emails()), (s, String::new())]) {
        let stack = Stack::start(USERS).await;
        let config = |maps: &str| stack.proxy(maps).set("changes.source", source);
        let with_map = config(&(names() + &others));
        let first = with_map.start().await;
        warm(&stack, &first, "s:1", "ada").await;
        first.terminate().await;

        let second = config(&others).start().await;
        second.call("SET s:2 mine").await.assert_error(LACKS);
        age_until(&stack, &second, ENDED).await;
        set_when_plain(&second, "s:2", "mine EX 1000").await;
        second.call("GET s:1").await.assert_nil();
        second.terminate().await;

        let refused = with_map.run("check").await;
        assert_eq!(refused.code, Some(2));
        with_map.expect_exit_2().await.assert_mentions("'s:2'");
        assert_eq!(copy_of(&stack, "s:2").await.as_deref(), Some("mine"));
        let third = with_map.arg("--purge-existing-keys").start().await;
        assert_eq!(third.call("GET s:2").await, "bob");
    }
}

#[tokio::test]
async fn sighup_gives_a_claim_up_and_purges_nothing_to_take_it_again() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&(emails() + &names())).arg("--purge-existing-keys").start().await;
    warm(&stack, &proxy, "email:1", "ada@example.com").await;
    reload(&proxy, |text| text.replace(&names(), "")).await;
    proxy.call("SET s:5 mine").await.assert_error(LACKS);
    age_until(&stack, &proxy, ENDED).await;
    set_when_plain(&proxy, "s:5", "mine").await;

    reload(&proxy, |text| text + &names()).await;
    assert!(proxy.log().contains("such as 's:5'"));
    assert_eq!(proxy.call("GET s:5").await, "mine");
    assert!(copy_of(&stack, "email:1").await.is_some());
}

#[tokio::test]
async fn a_claim_stands_while_a_proxy_has_the_map_even_without_postgres() {
    let mut stack = Stack::start(USERS).await;
    let mut redis = stack.redis.client().await;
    stack.proxy(&names()).start().await.terminate().await;
    stack.postgres.stop().await;
    age(&mut redis, RECORD).await;
    let _unbound = stack.proxy(&names()).start_untrusted().await;
    eventually("an announcement", async || {
        !redis.call(&format!("HVALS {RECORD}")).await.texts().contains(&"1".to_owned())
    })
    .await;

    let lacking = stack.proxy("").start().await;
    wait_for_judgement(&mut redis).await;
    redis.call(&format!("HSET {RECORD} <watch>since 1")).await;
    wait_for_judgement(&mut redis).await;
    lacking.call("SET s:1 x").await.assert_error(LACKS);
}

#[tokio::test]
async fn time_in_which_no_proxy_watched_does_not_count() {
    let stack = Stack::start(USERS).await;
    let mut redis = stack.redis.client().await;
    stack.proxy(&names()).start().await.terminate().await;
    age(&mut redis, RECORD).await;
    let lacking = stack.proxy("").start().await;
    lacking.wait_for_log(LACKS).await;
    wait_for_judgement(&mut redis).await;
    lacking.call("SET s:1 x").await.assert_error(LACKS);
}

// Fails without: claim-older-proxies
#[tokio::test]
async fn no_claim_ends_while_a_proxy_that_announces_nothing_is_running() {
    let stack = Stack::start(USERS).await;
    let (mut older, mut redis) = tokio::join!(stack.redis.client(), stack.redis.client());
    stack.proxy(&names()).start().await.terminate().await;
    // To the others, that is all that a proxy of the first release is.
    older.call("SUBSCRIBE throughline:changes:0").await;
    let lacking = stack.proxy("").start().await;
    wait_for_judgement(&mut redis).await;
    age(&mut redis, RECORD).await;
    wait_for_judgement(&mut redis).await;
    assert!(!has_no_claims(&mut redis).await);
    drop(older);
    age_until(&stack, &lacking, ENDED).await;
}

// Fails without: claim-queued
#[tokio::test]
async fn queued_writes_keep_a_claim() {
    let stack = Stack::start(USERS).await;
    let behind = map("s:<id>", "users", "write-behind", "string = 'name'; on_del = 'evict'");
    let first = stack.proxy(&behind).start().await;
    let blocker = lock(&stack, "LOCK users IN EXCLUSIVE MODE").await;
    assert_eq!(first.call("SET s:1 queued").await, "OK");
    first.kill().await;
    blocker.execute("COMMIT").await;

    let lacking = stack.proxy("").start().await;
    lacking.call("SET s:1 x").await.assert_error(LACKS);
    let mut redis = stack.redis.client().await;
    wait_for_judgement(&mut redis).await;
    age(&mut redis, RECORD).await;
    wait_for_judgement(&mut redis).await;
    lacking.call("SET s:1 x").await.assert_error(LACKS);
    assert!(lacking.log().contains("writes are queued under 's:<id>'"));

    let _again = stack.proxy(&behind).start_untrusted().await;
    stack.sql.wait_for("SELECT name FROM users WHERE id = 1", "queued").await;
}

// Fails without: claim-stays-ended
#[tokio::test]
async fn a_proxy_that_was_away_does_not_take_an_ended_claim_back() {
    let stack = Stack::start(USERS).await;
    let config = |maps: &str| stack.proxy(maps).set("changes.source", "proxy-only");
    let away = config(&names()).start().await;
    warm(&stack, &away, "s:1", "ada").await;
    away.freeze();
    let lacking = config("").start().await;
    lacking.wait_for_log(LACKS).await;
    age_until(&stack, &lacking, ENDED).await;
    set_when_plain(&lacking, "s:2", "mine EX 1000").await;

    away.thaw();
    let mut redis = stack.redis.client().await;
    eventually("the proxy to notice", async || {
        assert!(has_no_claims(&mut redis).await);
        away.log().contains("such as 's:2'")
    })
    .await;
    assert_eq!(away.call("GET s:2").await, "bob");
    assert_eq!(lacking.call("GET s:2").await, "mine");
}

// Fails without: unattended-claim
#[tokio::test]
async fn keys_written_while_no_proxy_ran_stop_the_start_but_copies_do_not() {
    let stack = Stack::start(USERS).await;
    let (config, mut redis) = (stack.proxy(&names()), stack.redis.client().await);
    for _ in 0..2 {
        let proxy = config.start().await;
        warm(&stack, &proxy, "s:1", "ada").await;
        proxy.terminate().await;
        age(&mut redis, RECORD).await;
    }
    assert_eq!(redis.call("SET s:5 mine").await, "OK");
    let checked = config.run("check").await;
    assert_eq!(checked.code, Some(2));
    config.expect_exit_2().await.assert_mentions("'s:5'");
    let uninstalled = config.run("uninstall").await;
    assert_eq!(uninstalled.code, Some(0), "{}", uninstalled.output());
    assert_eq!(redis.call("GET s:5").await, "mine");
}

#[tokio::test]
async fn widening_a_pattern_takes_no_plain_key_but_keeps_the_copies_claimed() {
    let stack = Stack::start(SESSIONS).await;
    let proxy = stack.proxy(&aside_sessions("sess:<sid>")).start().await;
    assert_eq!(proxy.call("MSET sess:abc copy sess:abc:lock mine").await, "OK");
    let wider = stack.proxy(&aside_sessions("sess:<sid...>"));
    wider.expect_exit_2().await.assert_mentions("'sess:abc:lock'");
    assert_eq!(proxy.call("DEL sess:abc:lock").await, 1);
    wider.start_untrusted().await;
}

/// The first release notes only a pattern's signature, and lets text hold colons.
#[tokio::test]
async fn the_first_releases_claims_are_honoured_and_end_without_a_purge() {
    let stack = Stack::start(&format!("{USERS}{SESSIONS}")).await;
    let mut redis = stack.redis.client().await;
    redis.call(&format!("HSET {RECORD} sess:<text> 1 row:<text> 1 s:<integer> 1")).await;
    for key in ["sess:abc", "row:a:b", "s:5"] {
        assert_eq!(redis.call(&format!("SET {key} old EX 1000")).await, "OK");
    }
    let maps = written_sessions("sess:<sid>") + &written_sessions("row:<sid...>");
    let proxy = stack.proxy(&maps).start().await;
    assert!(proxy.log().contains("map 'sess:<sid>' last ran under a release"));
    assert_eq!(proxy.call("MGET sess:abc row:a:b").await.texts(), ["plain id", "id with a colon"]);

    eventually("the unused claim to end", async || {
        age(&mut redis, RECORD).await;
        redis.call(&format!("HEXISTS {RECORD} s:<integer>")).await == 0
    })
    .await;
    assert_eq!(proxy.call("GET s:5").await, "old");
    // A rollback finds the claims that it knows.
    assert_eq!(redis.call(&format!("HEXISTS {RECORD} sess:<text>")).await, 1);
    catch_up(&proxy).await;
}

#[tokio::test]
async fn a_claim_ends_on_every_shard_of_a_cluster() {
    let (postgres, cluster) = tokio::join!(Postgres::start(), Cluster::start());
    let rows = "INSERT INTO users (id, name) SELECT generate_series(10, 29), 'old'";
    postgres.sql().await.execute(&format!("{USERS}{rows}")).await;
    let config = |maps: &str| {
        let config = ProxyConfig::new(maps).set("redis.url", cluster.url());
        config.set("postgres.url", postgres.url()).set("redis.timeout", "20s")
    };
    let lacking = config("").start().await;
    let first = config(&names()).set("changes.max_staleness", "10s").start().await;
    lacking.wait_for_log(LACKS).await;
    let keys = Vec::from_iter((10..30).map(|id| format!("s:{id}")));
    for key in &keys {
        assert_eq!(first.call(&format!("GET {key}")).await, "old");
    }
    assert_eq!(lacking.call("GET s:10").await, "old");
    first.kill().await;

    eventually("the claim to end", async || {
        for primary in &cluster.primaries {
            let mut node = primary.client().await;
            for record in node.call("KEYS throughline:*owned").await.texts() {
                age(&mut node, &record).await;
            }
        }
        lacking.log().contains(ENDED)
    })
    .await;
    for key in &keys {
        lacking.call(&format!("GET {key}")).await.assert_nil();
    }
    set_when_plain(&lacking, "s:10", "mine").await;
}

#[tokio::test]
async fn keys_that_were_listed_as_plain_are_kept_while_the_old_claim_still_stands() {
    let stack = Stack::start(USERS).await;
    let (proxy, mut redis) = (stack.proxy(&names()).start().await, stack.redis.client().await);
    let listed = "plain_keys = [\"s:5\"]\n";
    reload(&proxy, |text| format!("{listed}{text}")).await;
    assert_eq!(proxy.call("SET s:5 mine").await, "OK");
    let is_recorded = format!("HEXISTS {RECORD} <plain>s:5");
    eventually("the record", async || redis.call(&is_recorded).await == 1).await;

    reload(&proxy, |text| text.replace(listed, "")).await;
    assert!(proxy.log().contains("such as 's:5'"));
    assert_eq!(proxy.call("GET s:5").await, "mine");

    proxy.call("DEL s:5").await;
    reload(&proxy, |text| text.replace(listed, "")).await;
    assert_eq!(redis.call(&is_recorded).await, 0);
}
