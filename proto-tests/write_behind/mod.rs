//! Write-behind maps.

mod commands;
mod draining;
mod formats;
mod increments;
mod keeping;
mod landed_table;
mod reading;
mod rejections;
mod restoring;

use crate::harness::{Sql, Stack};

/// Map 0 is the string `visits:<id>`, whose DEL evicts. Map 1 is the hash `user:<id>`, whose DEL
/// deletes the row.
const MAPS: &str = r#"
[[map]]
key = "visits:<id>"
table = "users"
mode = "write-behind"
string = "visits"
on_del = "evict"

[[map]]
key = "user:<id>"
table = "users"
mode = "write-behind"
hash = ["name", "email"]
on_del = "delete-row"
"#;

/// Counts each UPDATE of `users` in `attempts`, and fails it as a full disk would until `broken` is
/// emptied.
const BREAKABLE: &str = "
    CREATE TABLE broken AS SELECT 1; CREATE SEQUENCE attempts;
    CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM nextval('attempts');
        IF EXISTS (SELECT FROM broken) THEN RAISE disk_full; END IF;
        RETURN NEW; END $$;
    CREATE TRIGGER fail BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION fail()";

const PENDING: &str = "throughline:behind:pending";
const REJECTED: &str = "throughline:behind:rejected";

/// Keeps every write in the queue until the session is dropped. Rows can still be read.
async fn block_draining(stack: &Stack) -> Sql {
    let session = stack.postgres.sql().await;
    session.execute("BEGIN; LOCK users IN EXCLUSIVE MODE").await;
    session
}

/// The records of rejected writes, by key.
async fn rejected(stack: &Stack) -> Vec<serde_json::Value> {
    let records = stack.redis.client().await.call(&format!("HGETALL {REJECTED}")).await.pairs();
    records.values().map(|record| serde_json::from_str(record).unwrap()).collect()
}

async fn visits(stack: &Stack, id: u32) -> String {
    stack.postgres.sql().await.value(&format!("SELECT visits FROM users WHERE id = {id}")).await
}
