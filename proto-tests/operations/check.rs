//! `throughline check`

use crate::harness::{Finished, Postgres, ProxyConfig, Redis, Stack, USER_MAPS, USERS};
use crate::rows::read_through;

async fn check(config: &ProxyConfig, code: i32) -> Finished {
    let finished = config.run("check").await;
    assert_eq!(finished.code, Some(code), "{}", finished.output());
    finished
}

#[tokio::test]
async fn a_sound_set_up_passes_and_is_left_untouched() {
    let stack = Stack::start(USERS).await;
    check(&stack.proxy(USER_MAPS), 0).await.assert_mentions("Faults: 0. Warnings: 0.");
    assert_eq!(stack.sql.value("SELECT count(*) FROM pg_publication").await, "0");
    assert_eq!(stack.redis.client().await.call("DBSIZE").await, 0);

    let proxy = stack.proxy(USER_MAPS).start().await;
    assert_eq!(proxy.call("GET name:1").await, "ada");
    check(&stack.proxy(USER_MAPS), 0).await;
}

#[tokio::test]
async fn running_the_sql_that_it_prints_leads_to_a_working_proxy() {
    let postgres =
        Postgres::start_with(&["wal_level = replica", "max_replication_slots = 0"]).await;
    let schema = "CREATE TABLE people (id int PRIMARY KEY, email text UNIQUE, name text);
                  INSERT INTO people VALUES (1, 'a@b', 'ada')";
    let mut stack = Stack::of(postgres, Redis::start().await, schema).await;
    stack.postgres.admin().await.execute("CREATE ROLE newcomer LOGIN").await;
    let map = "[[map]]\nkey = 'name:<email>'\ntable = 'people'\nmode = 'write-through'\n\
               string = 'name'\non_del = 'delete-row'";
    let config = stack.proxy(map).set("postgres.url", stack.postgres.url_for("newcomer", "shop"));

    let mut applied = String::new();
    while let finished = config.run("check").await
        && finished.code != Some(0)
    {
        assert_eq!(finished.code, Some(2));
        let fixes: Vec<_> = finished.stdout.lines().filter(|line| line.ends_with(';')).collect();
        assert!(!fixes.is_empty(), "{}", finished.output());
        for fix in fixes {
            assert!(!applied.contains(fix), "{fix} did not help");
            stack.postgres.admin().await.execute(fix).await;
            applied += fix;
        }
        if finished.stdout.contains("restart Postgres") {
            stack.postgres.restart().await;
        }
    }
    for fix in ["wal_level", "REPLICATION;", "REPLICA IDENTITY", "GRANT", "PUBLICATION"] {
        assert!(applied.contains(fix), "no {fix} in {applied}");
    }
    assert_eq!(config.start().await.call("GETSET name:a@b new").await, "ada");
}

#[tokio::test]
async fn it_reports_every_fault_of_the_servers_in_one_run() {
    let mut stack = Stack::start(USERS).await;
    stack.postgres.set("synchronous_standby_names", "*").await;
    let mut redis = stack.redis.client().await;
    for command in [
        "SET user:1 not-ours",
        "CONFIG SET maxmemory 100mb maxmemory-policy allkeys-lru",
        "ACL SETUSER narrow on >hunter2 ~throughline:* ~user:* &* +@all",
    ] {
        assert_eq!(redis.call(command).await, "OK");
    }
    let config = stack
        .proxy(USER_MAPS)
        .set("redis.url", format!("redis://narrow:hunter2@{}", stack.redis.address()));
    let config = config.set("postgres.replica_url", stack.postgres.url());
    let finished = check(&config, 2).await;
    finished.assert_mentions("not a standby");
    for finding in
        ["synchronous_standby_names", "--purge-existing-keys", "volatile-lru", "SET on name:<id>"]
    {
        finished.assert_mentions(finding);
    }

    stack.postgres.stop().await;
    stack.redis.stop();
    let finished = check(&config, 2).await;
    finished.assert_mentions("`postgres.url`").assert_mentions("`redis.url`");
    assert!(!finished.output().contains("hunter2"));
}

#[tokio::test]
async fn a_key_that_is_not_unique_gets_advice_and_no_index() {
    let stack = Stack::start(
        "CREATE TABLE orders (id int PRIMARY KEY, user_id int, total int);
         INSERT INTO orders VALUES (1, 1, 5)",
    )
    .await;
    let map = read_through("orders:<user_id>", "orders", "string = 'total'");
    let finished = check(&stack.proxy(&map), 2).await;
    finished.assert_mentions("A list needs another kind of map").assert_mentions("aside");
    assert!(!finished.output().contains("CREATE UNIQUE"), "{}", finished.output());
}
