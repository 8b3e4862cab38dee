//! A SET that comes after a change.

use futures_util::future::join_all;

use super::*;
use crate::harness::eventually;
use crate::pair::SOURCES;

#[tokio::test]
async fn a_value_read_before_a_change_is_not_stored_after_it() {
    let pair = start(LONG).await;
    for (key, sql) in [
        ("page:1", "UPDATE users SET name = 'new' WHERE id = 1"),
        ("page:404", "INSERT INTO users (id) VALUES (404)"),
        ("page:2", "DELETE FROM users WHERE id = 2"),
        ("page:3", "TRUNCATE users"),
    ] {
        miss(&pair.a, key).await;
        pair.change(sql).await;
        pair.wait_until_trusted().await;
        set(&pair.b, key, "old").await;
        assert_copy(&pair.stack, key, None).await;
        fill(&pair.b, key, "new").await;
        pair.assert_reads(key, Some("new")).await;
    }
    assert_eq!(pair.b.counter(0, "refused_stores").await, 4);
}

// Fails without: aside-suspects
#[tokio::test]
async fn a_late_set_is_not_taken_for_that_of_a_later_miss() {
    let pair = start(LONG).await;
    for (id, order) in [(1, ["old", "new"]), (2, ["new", "old"])] {
        let key = &format!("page:{id}");
        miss(&pair.a, key).await;
        rename(&pair, id, "new").await;
        let mut later = pair.b.client().await;
        later.call(&format!("GET {key}")).await.assert_nil();
        for value in order {
            assert_eq!(later.call(&format!("SET {key} {value}")).await, "OK");
            assert_copy(&pair.stack, key, None).await;
        }
        fill(&pair.a, key, "new").await;
        pair.assert_reads(key, Some("new")).await;
    }
}

#[tokio::test]
async fn each_miss_in_a_pipeline_may_be_a_filler() {
    let pair = start(LONG).await;
    let mut shared = pair.a.client().await;
    shared.pipeline(&["GET page:1", "GET page:01", "MGET page:1 name:1"]).await;
    rename(&pair, 1, "new").await;
    miss(&pair.b, "page:1").await;
    for _ in 0..3 {
        assert_eq!(shared.call("SET page:1 old").await, "OK");
        assert_copy(&pair.stack, "page:1", None).await;
    }
}

#[tokio::test]
async fn every_way_to_miss_and_to_store_obeys_the_rule() {
    let pair = start(LONG).await;
    let mut client = pair.a.client().await;
    let ways: [(&[&str], &[&str], &str); 5] = [
        (&["GETEX page:1 EX 9"], &["SETEX page:1 60 old"], "+OK\r\n"),
        (&["MGET page:1 plain"], &["SETNX page:1 old"], ":0\r\n"),
        (&["EXISTS page:1"], &["SET page:1 old NX PX 60000"], "$-1\r\n"),
        (&["MULTI", "GET page:1", "EXEC"], &["GETSET page:1 old"], "$-1\r\n"),
        (
            &["MULTI", "GET page:1", "DEL page:2", "EXEC"],
            &["MULTI", "MSET page:1 old", "EXPIRE page:1 60", "EXEC"],
            "*2\r\n+OK\r\n:1\r\n",
        ),
    ];
    for (misses, stores, reply) in ways {
        client.pipeline(misses).await;
        rename(&pair, 1, "new").await;
        miss(&pair.b, "page:1").await;
        client.pipeline(stores).await.last().unwrap().assert_raw(reply);
        assert_copy(&pair.stack, "page:1", None).await;
        set(&pair.b, "page:1", "new").await;
    }
}

#[tokio::test]
async fn the_writers_own_set_does_not_let_a_late_one_in() {
    let pair = start(LONG).await;
    miss(&pair.a, "page:1").await;
    rename(&pair, 1, "new").await;
    set(&pair.b, "page:1", "new").await;
    set(&pair.a, "page:1", "old").await;
    assert_copy(&pair.stack, "page:1", None).await;
}

// Fails without: aside-cap
#[tokio::test]
async fn a_set_with_no_miss_does_not_outlive_the_oldest_recent_change() {
    let pair = start(LONG).await;
    rename(&pair, 1, "newer").await;
    let latest = now_ms(&pair.stack).await + LONG_MS;
    eventually("time to pass", async || now_ms(&pair.stack).await + LONG_MS > latest + 200).await;
    rename(&pair, 1, "newest").await;
    for command in
        ["SET page:1 old", "EXPIRE page:1 3000", "PERSIST page:1", "GETEX page:1 EX 3000"]
    {
        assert!(!pair.a.call(command).await.is_error());
        let deadline = deadline_ms(&pair.stack, "page:1").await;
        assert!((latest - LONG_MS..=latest).contains(&deadline), "{command}");
    }
    set(&pair.a, "page:2", "unchanged").await;
    assert!(life_ms(&pair.stack, "page:2").await > LONG_MS);
}

#[tokio::test]
async fn a_write_through_the_proxy_is_a_change_at_once() {
    for source in SOURCES {
        let pair = start_with(LONG, |config| config.set("changes.source", source)).await;
        fill(&pair.a, "page:1", "old").await;
        pair.assert_reads("page:1", Some("old")).await;
        miss(&pair.b, "page:2").await;
        assert_eq!(pair.a.call("MSET name:1 new name:2 new").await, "OK");
        miss(&pair.b, "page:1").await;
        set(&pair.b, "page:2", "old").await;
        assert_copy(&pair.stack, "page:2", None).await;
    }
}

#[tokio::test]
async fn a_writer_killed_after_its_commit_lets_no_old_value_in() {
    let pair = start_with(LONG, |config| config.set("changes.source", "proxy-only")).await;
    miss(&pair.b, "page:1").await;
    let committed = pair.a.redis.hold_script("aside_change");
    let _writer = pair.a.send("SET name:1 new").await;
    committed.reached().await;
    pair.a.kill().await;
    committed.cut();
    set(&pair.b, "page:1", "old").await;
    assert_copy(&pair.stack, "page:1", None).await;
}

#[tokio::test]
async fn an_eviction_outdates_the_open_misses() {
    let pair = start(LONG).await;
    for (id, command) in (1..).zip(["DEL", "UNLINK", "GETDEL", "TL.EVICT"]) {
        let key = &format!("page:{id}");
        miss(&pair.a, key).await;
        assert!(!pair.b.call(&format!("{command} {key}")).await.is_error());
        set(&pair.a, key, "old").await;
        assert_copy(&pair.stack, key, None).await;
    }
}

/// One connection carries every filler, as with a multiplexing client, so none waits for another.
#[tokio::test]
async fn no_order_of_fillers_and_changes_stores_an_old_value() {
    let stack = Stack::start(USERS).await;
    let proxy = stack.proxy(&maps(LONG)).set("changes.source", "proxy-only").start().await;
    let (mut client, mut rng) = (proxy.client().await, fastrand::Rng::with_seed(7));
    let mut hits = 0;
    for id in 10..30 {
        let (mut version, mut fillers) = (0, Vec::new());
        for _ in 0..40 {
            match rng.u8(..20) {
                0..3 => {
                    version += 1;
                    assert_eq!(client.call(&format!("SET name:{id} {version}")).await, "OK");
                }
                3 => _ = fillers.pop(),
                4..12 if !fillers.is_empty() => {
                    let read = fillers.swap_remove(rng.usize(..fillers.len()));
                    assert_eq!(client.call(&format!("SET page:{id} {read}")).await, "OK");
                }
                _ => match client.call(&format!("GET page:{id}")).await.optional() {
                    Some(page) => {
                        assert_eq!(page, version.to_string(), "page:{id}");
                        hits += 1;
                    }
                    None => fillers.push(version),
                },
            }
        }
    }
    assert!(hits > 20, "only {hits} hits");
}

#[tokio::test]
async fn no_renewal_saves_a_copy_in_the_last_millisecond_of_its_cap() {
    let pair = start("500ms").await;
    for renewal in ["GETEX page:1 EX 900", "EXPIRE page:1 900"] {
        eventually("a copy with a cap", async || {
            rename(&pair, 1, "new").await;
            set(&pair.a, "page:1", "old").await;
            (1..=500).contains(&life_ms(&pair.stack, "page:1").await)
        })
        .await;
        let renew = async || {
            let mut client = pair.a.client().await;
            loop {
                client.call(renewal).await;
            }
        };
        let mut redis = pair.stack.redis.client().await;
        let expiry = eventually("the end of the cap", async || {
            let life = redis.call("PTTL page:1").await.integer();
            assert!(life <= 500, "{renewal} gave it {life} ms");
            life < 0
        });
        tokio::select! {
            _ = join_all([renew(), renew(), renew(), renew()]) => {}
            () = expiry => {}
        }
        // The misses of these clients must not count against the next SET.
        pair.stack.redis.client().await.call("HDEL throughline:ledger page:1").await;
    }
}
