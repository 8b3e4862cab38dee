//! Redis Cluster as the backend.

mod aside;
mod mapped;
mod plain;
mod sessions;
mod topology;

use crate::harness::{Cluster, Postgres, Proxy, ProxyConfig, Sql, USER_MAPS, USERS, eventually};

/// With no maps, the proxy never connects to Postgres.
const UNUSED: &str = "postgres://unused@127.0.0.1/unused";

struct Site {
    sql: Sql,
    postgres: Postgres,
    cluster: Cluster,
}

impl Site {
    async fn start() -> Self {
        Self::of(Cluster::start()).await
    }

    /// Users 10 to 99 are all named `old`.
    async fn of(cluster: impl Future<Output = Cluster>) -> Self {
        let (postgres, cluster) = tokio::join!(Postgres::start(), cluster);
        let sql = postgres.sql().await;
        sql.execute(USERS).await;
        sql.execute("INSERT INTO users (id, name) SELECT generate_series(10, 99), 'old'").await;
        Self { sql, postgres, cluster }
    }

    fn config(&self) -> ProxyConfig {
        patient(USER_MAPS, &self.cluster).set("postgres.url", self.postgres.url())
    }

    /// A key of a user named `old` on each shard.
    fn names(&self) -> [String; 3] {
        let on = |shard| {
            let mut keys = (10..100).map(|id| format!("name:{id}"));
            keys.find(|key| self.cluster.shard_of(key) == shard).unwrap()
        };
        [0, 1, 2].map(on)
    }

    /// Reads the key until it comes from the proxy's memory.
    async fn warm(&self, proxy: &Proxy, key: &str, value: &str) {
        eventually("a local hit", async || {
            let before = proxy.counter(1, "local_hits").await;
            assert_eq!(proxy.call(&format!("GET {key}")).await, value);
            proxy.counter(1, "local_hits").await > before
        })
        .await;
    }
}

fn patient(maps: &str, cluster: &Cluster) -> ProxyConfig {
    ProxyConfig::new(maps)
        .set("redis.url", cluster.url())
        .set("redis.timeout", "20s")
        .set("redis.command_timeout", "20s")
        .set("postgres.timeout", "20s")
        .set("changes.max_staleness", "10s")
}

async fn without_maps() -> (Cluster, Proxy) {
    let cluster = Cluster::start().await;
    let config = patient("", &cluster).set("postgres.url", UNUSED);
    let proxy = config.start().await;
    (cluster, proxy)
}

fn id(key: &str) -> &str {
    key.split_once(':').unwrap().1
}
