//! One Postgres and one Redis, with a sample table.

use super::postgres::{Postgres, Sql};
use super::proxy::ProxyConfig;
use super::redis::Redis;

pub const USERS: &str = "
    CREATE TABLE users (
        id bigint PRIMARY KEY,
        name text,
        email text UNIQUE,
        visits bigint NOT NULL DEFAULT 0 CHECK (visits >= 0)
    );
    INSERT INTO users (id, name, email)
    VALUES (1, 'ada', 'ada@example.com'), (2, 'bob', 'bob@example.com'), (3, 'cy', NULL);
";

/// Map 0 is the hash `user:<id>`, whose DEL deletes the row. Map 1 is the string `name:<id>`, whose DEL evicts.
pub const USER_MAPS: &str = r#"
[[map]]
key = "user:<id>"
table = "users"
mode = "write-through"
hash = ["name", "email", "visits"]
on_del = "delete-row"

[[map]]
key = "name:<id>"
table = "users"
mode = "write-through"
string = "name"
on_del = "evict"
"#;

pub struct Stack {
    /// A session as `app`. It does not survive a restart of Postgres.
    pub sql: Sql,
    pub postgres: Postgres,
    pub redis: Redis,
}

impl Stack {
    /// Starts both servers, and runs `schema` as `app`.
    pub async fn start(schema: &str) -> Self {
        let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
        Self::of(postgres, redis, schema).await
    }

    pub async fn of(postgres: Postgres, redis: Redis, schema: &str) -> Self {
        let sql = postgres.sql().await;
        sql.execute(schema).await;
        Self { sql, postgres, redis }
    }

    /// A proxy for these servers, with limits that a loaded machine does not reach by accident.
    /// A test of a timeout or of `max_staleness` sets its own.
    pub fn proxy(&self, maps: &str) -> ProxyConfig {
        self.proxy_with_defaults(maps)
            .set("redis.timeout", "20s")
            .set("redis.command_timeout", "20s")
            .set("postgres.timeout", "20s")
            .set("changes.max_staleness", "10s")
    }

    pub fn proxy_with_defaults(&self, maps: &str) -> ProxyConfig {
        ProxyConfig::new(maps)
            .set("redis.url", self.redis.url())
            .set("postgres.url", self.postgres.url())
    }
}
