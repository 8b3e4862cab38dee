//! Proxies come and go, and their maps change.

use super::wait_for_slots;
use crate::harness::{Stack, USER_MAPS, USERS, eventually};
use crate::pair::{Pair, SOURCES, catch_up, copy_of, lock, warm};
use crate::rows::read_through;

#[tokio::test]
async fn a_rolling_deploy_keeps_the_cache_warm() {
    for source in SOURCES {
        let stack = Stack::start(USERS).await;
        let config = stack.proxy(USER_MAPS).set("changes.source", source);
        let mut old = config.start().await;
        warm(&stack, &old, "name:1", "ada").await;
        for _ in 0..3 {
            let new = config.start().await;
            assert!(old.terminate().await.success());
            new.wait_for_info("follower", "leader").await;
            if source == "wal" {
                catch_up(&new).await;
            }
            assert_eq!(new.call("GET name:1").await, "ada");
            assert_eq!((new.counter(1, "loads").await, new.counter(1, "bypasses").await), (0, 0));
            old = new;
        }
        wait_for_slots(&stack, usize::from(source == "wal")).await;
    }
}

#[tokio::test]
async fn a_handover_misses_no_change() {
    let pair = Pair::start("wal").await;
    pair.stack
        .sql
        .execute("INSERT INTO users (id, name) SELECT n, 'old' FROM generate_series(1000, 2999) n")
        .await;
    catch_up(&pair.a).await;
    let reads = Vec::from_iter((1000..3000).map(|id| format!("GET name:{id}")));
    pair.a.client().await.pipeline(&reads).await;
    pair.warm("name:1", "ada").await;
    let open = lock(&pair.stack, "UPDATE users SET name = 'spanning' WHERE id = 2").await;
    pair.warm("name:2", "bob").await;

    pair.b.signal(libc::SIGTERM);
    let mut updated = 0;
    while updated < reads.len() && pair.b.process.exit_status().is_none() {
        pair.stack
            .sql
            .execute(&format!("UPDATE users SET name = 'new' WHERE id = {}", 1000 + updated))
            .await;
        updated += 1;
    }
    assert!(pair.b.process.wait().await.success());
    open.execute("COMMIT").await;
    catch_up(&pair.a).await;

    assert_eq!(copy_of(&pair.stack, "name:1").await.as_deref(), Some("ada"));
    assert_eq!(pair.a.call("GET name:2").await, "spanning");
    for (index, reply) in pair.a.client().await.pipeline(&reads).await.iter().enumerate() {
        assert_eq!(*reply, if index < updated { "new" } else { "old" }, "{}", reads[index]);
    }
}

#[tokio::test]
async fn a_deploy_that_adds_a_map_keeps_the_others_warm() {
    let stack = Stack::start(USERS).await;
    stack
        .sql
        .execute(
            "CREATE TABLE items (id int PRIMARY KEY, v text); INSERT INTO items VALUES (1, 'old')",
        )
        .await;
    let old = stack.proxy(USER_MAPS).start().await;
    warm(&stack, &old, "name:1", "ada").await;

    let maps = format!("{USER_MAPS}{}", read_through("item:<id>", "items", "string = 'v'"));
    let new = stack.proxy(&maps).start_untrusted().await;
    assert_eq!(new.call("GET item:1").await, "old");
    stack.sql.execute("UPDATE items SET v = 'new'").await;
    catch_up(&new).await;
    assert_eq!(new.call("GET item:1").await, "new");

    assert!(old.terminate().await.success());
    warm(&stack, &new, "item:1", "new").await;
    assert_eq!(copy_of(&stack, "name:1").await.as_deref(), Some("ada"));
    stack.sql.execute("UPDATE items SET v = 'newer'").await;
    catch_up(&new).await;
    assert_eq!(new.call("GET item:1").await, "newer");
}

#[tokio::test]
async fn during_a_deploy_that_changes_a_map_each_proxy_answers_by_its_own() {
    for source in SOURCES {
        let stack = Stack::start(USERS).await;
        let config = |maps: &str| stack.proxy(maps).set("changes.source", source);
        let old = config(USER_MAPS).start().await;
        warm(&stack, &old, "name:1", "ada").await;
        let new = config(&USER_MAPS.replace(r#"string = "name""#, r#"string = "email""#))
            .start_untrusted()
            .await;
        for round in ["a", "b"] {
            assert_eq!(new.call(&format!("SET name:1 mail-{round}")).await, "OK");
            assert_eq!(old.call(&format!("SET name:1 name-{round}")).await, "OK");
            for _ in 0..2 {
                assert_eq!(new.call("GET name:1").await.text(), format!("mail-{round}"));
                assert_eq!(old.call("GET name:1").await.text(), format!("name-{round}"));
            }
        }
        assert!(old.terminate().await.success());
        warm(&stack, &new, "name:1", "mail-b").await;
    }
}

#[tokio::test]
async fn a_map_that_was_removed_and_comes_back_starts_cold() {
    let stack = Stack::start(USERS).await;
    let fewer = stack.proxy(&read_through("email:<id>", "users", "string = 'email'"));
    let first = stack.proxy(USER_MAPS).start().await;
    warm(&stack, &first, "name:1", "ada").await;
    let second = fewer.start_untrusted().await;
    first.terminate().await;
    second.wait_until_trusted().await;
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    catch_up(&second).await;

    let third = stack.proxy(USER_MAPS).start_untrusted().await;
    assert_eq!(third.call("GET name:1").await, "new");
    second.terminate().await;
    warm(&stack, &third, "name:1", "new").await;
}

#[tokio::test]
async fn a_proxy_of_another_database_does_not_use_the_cache() {
    // Twins in every name and number, as a staging copy is.
    let (stack, other) = (Stack::start(USERS).await, Stack::start(USERS).await);
    other.sql.execute("UPDATE users SET name = 'elsewhere'").await;
    let ours = stack.proxy(USER_MAPS).set("changes.max_staleness", "3s");
    let proxy = ours.start().await;
    warm(&stack, &proxy, "name:1", "ada").await;
    let stranger = ours.set("postgres.url", other.postgres.url()).start_untrusted().await;
    for _ in 0..2 {
        assert_eq!(stranger.call("GET name:1").await, "elsewhere");
        assert_eq!(proxy.call("GET name:1").await, "ada");
    }
    proxy.terminate().await;
    warm(&stack, &stranger, "name:1", "elsewhere").await;
}

#[tokio::test]
async fn a_proxy_that_follows_does_not_believe_one_that_does_not() {
    let stack = Stack::start(USERS).await;
    let config = stack.proxy(USER_MAPS).set("changes.max_staleness", "3s");
    let lax = config.clone().set("changes.source", "proxy-only").start().await;
    warm(&stack, &lax, "name:1", "ada").await;
    let strict = config.start_untrusted().await;
    stack.sql.execute("UPDATE users SET name = 'new'").await;
    eventually("the update", async || strict.call("GET name:1").await == "new").await;
    lax.terminate().await;
    warm(&stack, &strict, "name:1", "new").await;
}
