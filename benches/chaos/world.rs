//! The servers under test: Postgres, Redis, and three proxies that reach them through relays.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Mutex, RwLock};

use crate::connection::{Connection, info};
use crate::harness::{Postgres, Proxy, ProxyConfig, Relay, eventually};
use crate::node::{NODES, Node};
use crate::topology::{Shape, Topology};
use crate::workload::{ALIASED, PLAIN};

pub const REDIS_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Setup {
    /// Empty for a world of hand-written clients, which has no proxies.
    pub maps: String,
    pub shape: Shape,
    pub max_staleness: Duration,
    /// `None` leaves the proxies' default.
    pub read_lease: Option<Duration>,
    pub no_local_cache: bool,
    /// Invalid writes fail at COMMIT, after Postgres has returned their rows.
    pub rejects_late: bool,
    pub disabled_rule: Option<&'static str>,
    /// The binary that the proxies start on, in an upgrade.
    pub earlier_build: Option<PathBuf>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            maps: String::new(),
            shape: Shape::Single,
            // Short, so that faults outlast it and recovery is quick.
            max_staleness: Duration::from_millis(500),
            read_lease: None,
            no_local_cache: false,
            rejects_late: false,
            disabled_rule: None,
            earlier_build: None,
        }
    }
}

pub fn string_map(table: &str) -> String {
    map(table, "string:<id>", "mode = 'write-through'\nstring = 'v'\non_del = 'delete-row'")
}

pub fn aside_map(table: &str) -> String {
    map(table, "string:<id>", "mode = 'aside'")
}

pub fn all_maps() -> String {
    let hash =
        |table| map(table, "hash:<id>", "mode = 'write-through'\nhash = ['v']\non_del = 'evict'");
    let json = map(ALIASED, "json:<alias>", "mode = 'read-through'\njson = ['v']");
    [string_map(PLAIN), hash(PLAIN), string_map(ALIASED), hash(ALIASED), json].concat()
}

fn map(table: &str, key: &str, rest: &str) -> String {
    format!("[[map]]\nkey = '{table}:{key}'\ntable = '{table}'\n{rest}\n")
}

pub struct World {
    pub setup: Setup,
    pub nodes: Vec<Arc<Node>>,
    pub redis: Mutex<Topology>,
    pub postgres: Mutex<Postgres>,
    pub postgres_url: String,
    /// A write-behind client shares this for each command, so taking it whole pauses them all.
    pub writers: RwLock<()>,
}

impl World {
    pub async fn start(setup: Setup) -> Self {
        let (postgres, redis) = tokio::join!(Postgres::start(), Topology::start(setup.shape));
        let schema = format!(
            "CREATE TABLE {PLAIN} (id bigint PRIMARY KEY, v bigint NOT NULL CHECK (v >= 0));
             CREATE TABLE {ALIASED} (LIKE {PLAIN} INCLUDING ALL, alias text UNIQUE);
             ALTER TABLE {ALIASED} REPLICA IDENTITY FULL"
        );
        let sql = postgres.sql().await;
        sql.execute(&schema).await;
        if setup.rejects_late {
            sql.execute(&format!(
                "ALTER TABLE {ALIASED} DROP CONSTRAINT {PLAIN}_v_check,
                     ADD EXCLUDE ((v < 0) WITH =) WHERE (v < 0) INITIALLY DEFERRED;
                 INSERT INTO {ALIASED} VALUES (-1, -1)"
            ))
            .await;
        }
        let nodes = join_all((0..NODES).map(|_| start_node(&setup, &redis, &postgres))).await;
        let postgres_url = postgres.url();
        let world = Self {
            setup,
            nodes,
            redis: redis.into(),
            postgres: postgres.into(),
            postgres_url,
            writers: RwLock::default(),
        };
        world.wait_until_trusted().await;
        world
    }

    pub fn has_proxies(&self) -> bool {
        !self.setup.maps.is_empty()
    }

    /// Whether a proxy may answer nil for a row that exists.
    pub fn is_aside(&self) -> bool {
        self.setup.maps == aside_map(PLAIN)
    }

    pub async fn wait_until_trusted(&self) {
        if self.is_mixed() {
            return eventually("a mixed fleet's trust", async || self.mixed_fleet_trusts().await)
                .await;
        }
        for node in &self.nodes {
            if let Some(proxy) = &*node.proxy.lock().await {
                proxy.wait_until_trusted().await;
            }
        }
    }

    fn is_mixed(&self) -> bool {
        let earlier = self.nodes.iter().filter(|node| node.program.lock().is_some());
        (1..NODES).contains(&earlier.count())
    }

    /// Two builds may have different versions of a map, and then only the follower's is trusted.
    async fn mixed_fleet_trusts(&self) -> bool {
        let infos = join_all(self.nodes.iter().map(info)).await;
        infos.iter().any(|info| info.contains("follower:leader") && info.contains("trusted:yes"))
            && infos.iter().all(|info| info.contains("trusted=yes"))
    }

    /// Starts the node's proxy. An earlier build refuses a write-behind queue of a newer format, so
    /// then this takes the manual's step: pause the writers, run TL.WAIT, and start it again.
    pub async fn start_proxy(&self, node: &Node) -> Option<Proxy> {
        if let Ok(proxy) = node.start_proxy().await {
            return proxy;
        }
        println!(
            "The earlier build refused the write-behind queue: pausing the writers to drain it"
        );
        let _paused = self.writers.write().await;
        let mut started = None;
        eventually("the earlier build to accept the queue", async || {
            for other in &self.nodes {
                Connection::new(other.clone()).call("TL.WAIT 1000").await;
            }
            started = node.start_proxy().await.ok().flatten();
            started.is_some()
        })
        .await;
        started
    }

    /// How many reads each running proxy has answered from its memory or from Redis.
    pub async fn hits(&self) -> Vec<(Option<SocketAddr>, u64)> {
        let hits = async |node: &Arc<Node>| {
            let info = info(node).await;
            let counts =
                info.split([',', '\r', '\n']).filter_map(|field| field.split_once("_hits="));
            (node.address(), counts.filter_map(|(_, count)| count.parse::<u64>().ok()).sum())
        };
        join_all(self.nodes.iter().map(hits)).await
    }
}

async fn start_node(setup: &Setup, redis: &Topology, postgres: &Postgres) -> Arc<Node> {
    let redis_link = Relay::to(redis.address()).await;
    let postgres_link = Relay::to(postgres.address()).await;
    let duration = |duration| humantime::format_duration(duration).to_string();
    let mut config = ProxyConfig::new(&setup.maps)
        .set("redis.url", redis.url_via(&redis_link))
        .postgres_via(&postgres_link)
        .set("redis.timeout", duration(REDIS_TIMEOUT))
        .set("changes.max_staleness", duration(setup.max_staleness));
    if let Some(lease) = setup.read_lease {
        config = config.set("local_cache.read_lease", duration(lease));
    }
    if setup.no_local_cache {
        config = config.set("local_cache.max_memory", "0");
    }
    if let Some(rule) = setup.disabled_rule {
        config = config.env("TL_DISABLE_RULE", rule);
    }
    let config = (!setup.maps.is_empty()).then_some(config);
    Node::start(redis_link, postgres_link, config, setup.earlier_build.clone()).await
}
