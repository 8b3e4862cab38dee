//! A map that does not fit the database stops the start, and says where and why.

use super::{map, read_through};
use crate::harness::{Stack, USER_MAPS, USERS};

#[tokio::test]
async fn a_bad_map_exits_2_with_its_place_and_cause() {
    let stack = Stack::start(USERS).await;
    stack
        .sql
        .execute(
            "CREATE TABLE measures (size float8 PRIMARY KEY, v text);
             CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
             CREATE TABLE tags (tag text COLLATE blind PRIMARY KEY, v text);
             CREATE TABLE partly (id int, v text);
             CREATE UNIQUE INDEX ON partly (id) WHERE v IS NOT NULL",
        )
        .await;
    for (bad, cause) in [
        (read_through("x:<id>", "nosuch", "string = 'name'"), "nosuch"),
        (read_through("x:<id>", "Users", "string = 'name'"), "Users"),
        (read_through("x:<id>", "users", "string = 'nickname'"), "nickname"),
        (read_through("x:<uid>", "users", "string = 'name'"), "uid"),
        (read_through("x:<name>", "users", "string = 'email'"), "unique"),
        (read_through("x:<id>", "partly", "string = 'v'"), "unique"),
        (read_through("x:<size>", "measures", "string = 'v'"), "size"),
        (read_through("x:<tag>", "tags", "string = 'v'"), "tag"),
        (read_through("x:<id>", "users", "string = 'name'; where = 'gone IS NULL'"), "gone"),
        (read_through("x:<id>", "users", "string = 'name'; colour = 'red'"), "colour"),
        (read_through("x:<id>", "users", "string = 'name'; hash = ['name']"), "hash"),
        (map("x:<id>", "users", "write-through", "string = 'name'"), "on_del"),
        (
            map(
                "x:<id>",
                "users",
                "write-through",
                "string = 'name'; on_del = 'evict'; where = 'true'",
            ),
            "where",
        ),
        (map("x:<id>", "users", "write-around", "string = 'name'"), "write-through"),
    ] {
        let refused = stack.proxy(&format!("{USER_MAPS}{bad}")).expect_exit_2().await;
        refused.assert_mentions(cause);
        let lines = refused.config.lines().count();
        let mut lines_of_the_map = lines - bad.lines().count() + 1..=lines;
        let output = refused.output();
        assert!(
            lines_of_the_map.any(|line| output.contains(&format!("throughline.toml:{line}"))),
            "{bad}{output}"
        );
    }
    assert_eq!(stack.sql.value("SELECT count(*) FROM pg_publication").await, "0");
}
