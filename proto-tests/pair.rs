//! Two proxies, A and B, each behind its own relays to Redis and to Postgres.

use std::ops::Deref;

use crate::harness::{Proxy, ProxyConfig, Relay, Sql, Stack, USER_MAPS, USERS, eventually};

/// With `proxy-only` no follower can repair, and so hide, a fault of the guard protocol.
pub const SOURCES: [&str; 2] = ["proxy-only", "wal"];

/// The id of a row named `old`. Its digits appear in no other traffic, so a relay can hold at them.
pub const ID: &str = "918273645";
pub const NAME: &str = "name:918273645";
pub const USER: &str = "user:918273645";

pub struct Relayed {
    proxy: Proxy,
    pub redis: Relay,
    pub postgres: Relay,
}

impl Relayed {
    pub async fn start(stack: &Stack, config: ProxyConfig) -> Self {
        let (redis, postgres) =
            (Relay::to(stack.redis.address()).await, Relay::to(stack.postgres.address()).await);
        Self {
            proxy: config.redis_via(&redis).postgres_via(&postgres).start().await,
            redis,
            postgres,
        }
    }
}

impl Deref for Relayed {
    type Target = Proxy;

    fn deref(&self) -> &Proxy {
        &self.proxy
    }
}

pub struct Pair {
    pub a: Relayed,
    /// Starts first, so it is the follower.
    pub b: Relayed,
    pub stack: Stack,
}

impl Pair {
    pub async fn start(source: &str) -> Self {
        Self::start_with(|config| config.set("changes.source", source)).await
    }

    pub async fn start_with(configure: impl FnOnce(ProxyConfig) -> ProxyConfig) -> Self {
        let stack = Stack::start(USERS).await;
        stack.sql.execute(&format!("INSERT INTO users (id, name) VALUES ({ID}, 'old')")).await;
        let config = configure(stack.proxy(USER_MAPS));
        Self::of(stack, config).await
    }

    pub async fn of(stack: Stack, config: ProxyConfig) -> Self {
        let b = Relayed::start(&stack, config.clone()).await;
        let a = Relayed::start(&stack, config).await;
        assert_eq!(b.info("follower").await, "leader");
        Self { a, b, stack }
    }

    pub fn both(&self) -> [&Proxy; 2] {
        [&self.a, &self.b]
    }

    /// Reads a string until Redis holds its copy, and both proxies have seen that.
    pub async fn warm(&self, key: &str, value: &str) {
        warm(&self.stack, &self.a, key, value).await;
        self.assert_reads(key, Some(value)).await;
    }

    /// Reads a string through each proxy, twice: the second read meets what the first has cached.
    pub async fn assert_reads(&self, key: &str, expected: Option<&str>) {
        for proxy in [self.both(), self.both()].concat() {
            assert_eq!(
                proxy.call(&format!("GET {key}")).await.optional().as_deref(),
                expected,
                "GET {key}"
            );
        }
    }

    pub async fn wait_until_trusted(&self) {
        for proxy in self.both() {
            proxy.wait_until_trusted().await;
        }
    }

    /// Runs SQL, and waits until every proxy must show it.
    pub async fn change(&self, sql: &str) {
        self.stack.sql.execute(sql).await;
        catch_up(&self.a).await;
    }

    pub async fn wait_for_name(&self, name: &str) {
        self.stack.sql.wait_for(&format!("SELECT name FROM users WHERE id = {ID}"), name).await;
    }
}

/// The string that Redis itself holds.
pub async fn copy_of(stack: &Stack, key: &str) -> Option<String> {
    stack.redis.client().await.call(&format!("GET {key}")).await.optional()
}

/// Reads a string, which must always be `value`, until Redis holds its copy.
pub async fn warm(stack: &Stack, proxy: &Proxy, key: &str, value: &str) {
    eventually(&format!("a copy of {key}"), async || {
        assert_eq!(proxy.call(&format!("GET {key}")).await, value);
        copy_of(stack, key).await.as_deref() == Some(value)
    })
    .await;
}

pub async fn catch_up(proxy: &Proxy) {
    assert_eq!(proxy.call("TL.WAIT 50000").await, "OK");
}

/// A session that holds the locks of `statement` until it commits or is dropped.
pub async fn lock(stack: &Stack, statement: &str) -> Sql {
    let session = stack.postgres.sql().await;
    session.execute(&format!("BEGIN; {statement}")).await;
    session
}

pub async fn wait_until_blocked(stack: &Stack, sessions: usize) {
    let query = format!("SELECT count(DISTINCT pid) >= {sessions} FROM pg_locks WHERE NOT granted");
    stack.sql.wait_for(&query, "t").await;
}
