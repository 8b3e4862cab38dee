//! `throughline audit`

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::{Direction, ProxyConfig, Relay, Stack, USER_MAPS, USERS};

const BEHIND_MAP: &str = r#"
[[map]]
key = "visits:<id>"
table = "users"
mode = "write-behind"
string = "visits"
on_del = "evict"
"#;

/// For the audit only, which waits this long before its second look at a key.
fn hasty(config: ProxyConfig) -> ProxyConfig {
    config.set("changes.max_staleness", "50ms")
}

async fn audit(config: &ProxyConfig, code: i32) -> Value {
    let finished = config.clone().arg("--json").run("audit").await;
    assert_eq!(finished.code, Some(code), "{}", finished.output());
    serde_json::from_str(&finished.stdout).unwrap()
}

fn mismatched_keys(result: &Value) -> Vec<&str> {
    result["mismatches"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["key"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn it_finds_and_repairs_each_kind_of_mismatch_and_prints_no_value() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("changes.source", "proxy-only");
    let proxy = config.start().await;
    for read in ["MGET name:1 name:2 name:3 name:4 name:5", "HGETALL user:1", "HGETALL user:3"] {
        assert!(!proxy.call(read).await.is_error());
    }
    let config = hasty(config);
    assert_eq!(audit(&config, 0).await["checked"], 7);

    let unseen = "UPDATE users SET name = 'private' WHERE id = 1; DELETE FROM users WHERE id = 2;
                  INSERT INTO users (id, name) VALUES (4, 'private')";
    stack.sql.execute(unseen).await;
    assert_eq!(stack.redis.client().await.call("SET user:3 private").await, "OK");
    let wrong = ["name:1", "name:2", "name:4", "user:1", "user:3"];
    assert_eq!(mismatched_keys(&audit(&config, 1).await), wrong);
    let text = config.run("audit").await;
    text.assert_mentions("name:4 is cached as absent");
    assert!(!text.output().contains("private") && !text.output().contains("ada"));

    assert_eq!(mismatched_keys(&audit(&config.clone().arg("--repair"), 1).await), wrong);
    assert_eq!(audit(&config, 0).await["checked"], 2);
    assert_eq!(proxy.call("MGET name:1 name:4").await.texts(), ["private", "private"]);
}

#[tokio::test]
async fn a_write_between_its_two_reads_is_no_mismatch_even_twice_over() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(USER_MAPS).start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    let relay = Relay::to(stack.postgres.address()).await;
    // As a pooler's client, the audit sends the text of each load, where the relay can see it.
    let config = hasty(stack.proxy(USER_MAPS)).postgres_via(&relay).set("postgres.pooler", true);
    let hold_load = || relay.hold(Direction::ToServer, "throughline load");
    let first = hold_load();
    let overtake_both_looks = async {
        first.reached().await;
        assert_eq!(proxy.call("SET name:1 one").await, "OK");
        assert_eq!(proxy.call("GET name:1").await, "one");
        let second = hold_load();
        first.release();
        second.reached().await;
        assert_eq!(proxy.call("SET name:1 two").await, "OK");
    };
    let (result, ()) = tokio::join!(audit(&config, 0), overtake_both_looks);
    assert_eq!(result["checked"], 1);
}

#[tokio::test]
async fn it_compares_write_behind_keys_unless_a_write_is_pending() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(BEHIND_MAP).set("changes.source", "proxy-only");
    let proxy = config.start().await;
    let locker = stack.postgres.sql().await;
    locker.execute("BEGIN; SELECT FROM users WHERE id = 1 FOR UPDATE").await;
    assert_eq!(proxy.call("SET visits:1 7").await, "OK");
    assert_eq!(proxy.call("MGET visits:2 visits:3").await.texts(), ["0", "0"]);
    stack.sql.execute("UPDATE users SET visits = 9 WHERE id = 2").await;

    // A read would cache the queued value, but each attempt to drain it drops the copy again.
    proxy.kill().await;
    assert_eq!(stack.redis.client().await.call("SET visits:1 7").await, "OK");
    let result = audit(&hasty(config.clone()).arg("--repair"), 1).await;
    assert_eq!(mismatched_keys(&result), ["visits:2"]);
    assert_eq!([&result["checked"], &result["pending"]], [2, 1]);
    config.run("audit").await.assert_mentions("skipped until their queued writes land: 1");

    drop(locker);
    let proxy = config.start_untrusted().await;
    stack.sql.wait_for("SELECT visits FROM users WHERE id = 1", "7").await;
    assert_eq!(proxy.call("MGET visits:1 visits:2").await.texts(), ["7", "9"]);
}

#[tokio::test]
async fn queued_writes_that_are_rejected_during_both_looks_are_no_mismatch() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(BEHIND_MAP).set("changes.source", "proxy-only");
    assert!(config.start().await.terminate().await.success());
    // Each look finds a copy of a queued value, and then a queue that has given that value up.
    let mut redis = stack.redis.client().await;
    assert_eq!(redis.call("SET visits:1 -1").await, "OK");
    let relay = Relay::to(stack.redis.address()).await;
    let first = relay.hold(Direction::ToServer, "HEXISTS");
    let replace_the_copy = async {
        first.reached().await;
        assert_eq!(redis.call("SET visits:1 -2").await, "OK");
        first.release();
    };
    let config = hasty(config);
    let held = config.clone().redis_via(&relay);
    let (result, ()) = tokio::join!(audit(&held, 0), replace_the_copy);
    assert_eq!(result["checked"], 1);
    assert_eq!(mismatched_keys(&audit(&config, 1).await), ["visits:1"]);
}

#[tokio::test]
async fn it_says_that_it_skips_an_aside_map() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy("[[map]]\nkey = 'page:<id>'\ntable = 'users'\nmode = 'aside'");
    let proxy = config.start().await;
    assert_eq!(proxy.call("SET page:1 rendered").await, "OK");
    config.run("audit").await.assert_mentions("map 'page:<id>' is skipped");
    let result = audit(&config.arg("--repair"), 0).await;
    assert_eq!(result["checked"], 0);
    assert!(result["notes"][0].as_str().unwrap().contains("aside"));
}

#[tokio::test]
async fn it_samples_and_never_repairs_keys_that_are_not_the_proxys() {
    let rows = "INSERT INTO users (id, name) SELECT n, 'x' FROM generate_series(4, 1000) n";
    let stack = Stack::start(&format!("{USERS}{rows}")).await;
    let config = hasty(stack.proxy(USER_MAPS));
    let mut redis = stack.redis.client().await;
    assert_eq!(redis.call("SET name:1 not-ours").await, "OK");
    assert_eq!(audit(&config.clone().arg("--repair"), 0).await["checked"], 0);
    assert_eq!(redis.call("GETDEL name:1").await, "not-ours");

    let proxy = stack.proxy(USER_MAPS).start().await;
    let keys: String = (1..=1000).map(|id| format!(" name:{id}")).collect();
    assert_eq!(proxy.call(&format!("MGET{keys}")).await.items.len(), 1000);
    assert_eq!(audit(&config, 0).await["checked"], 1000);
    let sampled = audit(&config.arg("--sample=50"), 0).await["checked"].as_u64().unwrap();
    assert!((300..700).contains(&sampled), "{sampled}");
}

#[tokio::test]
async fn it_paces_a_scan_that_finds_no_mapped_key() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("changes.source", "proxy-only");
    assert!(config.start().await.terminate().await.success());
    let plain: String = (0..1500).map(|id| format!(" plain:{id} x")).collect();
    assert_eq!(stack.redis.client().await.call(&format!("MSET{plain}")).await, "OK");

    // An empty page counts as 20 keys, so at this rate the third scan is due 2 s after the first.
    let relay = Relay::to(stack.redis.address()).await;
    let first_page = relay.hold(Direction::ToServer, "\r\nSCAN\r\n");
    let absences = relay.hold(Direction::ToServer, "\r\nHSCAN\r\n");
    let time_the_walk = async {
        first_page.reached().await;
        let started = Instant::now();
        first_page.release();
        absences.reached().await;
        absences.release();
        started.elapsed()
    };
    let config = config.redis_via(&relay).arg("--rate=10");
    let (result, walk) = tokio::join!(audit(&config, 0), time_the_walk);
    assert_eq!(result["checked"], 0);
    // Only a lower bound, which no machine is too slow or too fast for.
    assert!(walk >= Duration::from_secs(2), "two pages took {walk:?}");
}

#[tokio::test]
async fn a_server_that_is_down_is_not_a_mismatch() {
    let mut stack = Stack::start(USERS).await;
    stack.redis.stop();
    assert_eq!(stack.proxy(USER_MAPS).run("audit").await.code, Some(2));
}
