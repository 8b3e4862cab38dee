//! The Redis side of the world: one server, a primary and a replica under Sentinel, or a Cluster.

use std::net::SocketAddr;

use crate::harness::{
    Client, Cluster, Port, Process, Redis, Relay, Scratch, eventually, redis_server,
};

const SERVICE: &str = "chaos";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    #[default]
    Single,
    Sentinel,
    Cluster,
}

pub enum Topology {
    Single(Redis),
    Sentinel(Box<Sentinel>),
    Cluster(Cluster),
}

pub struct Sentinel {
    primary: Redis,
    replica: Redis,
    sentinel_port: Port,
    _sentinel: (Process, Scratch),
}

impl Topology {
    pub async fn start(shape: Shape) -> Self {
        let start = || Redis::start_with(&["--repl-diskless-sync-delay", "0"]);
        match shape {
            Shape::Single => Self::Single(start().await),
            Shape::Sentinel => {
                Self::Sentinel(Box::new(Sentinel::start(start().await, start().await).await))
            }
            Shape::Cluster => Self::Cluster(Cluster::with_replicas().await),
        }
    }

    /// The primary that holds `key`.
    pub fn primary(&self, key: &str) -> &Redis {
        match self {
            Self::Single(redis) => redis,
            Self::Sentinel(sentinel) => &sentinel.primary,
            Self::Cluster(cluster) => &cluster.primaries[cluster.shard_of(key)].redis,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.primary("").address()
    }

    /// Sentinel and Cluster hand out the servers' own addresses, so their proxies do not use the link.
    pub fn url_via(&self, link: &Relay) -> String {
        match self {
            Self::Single(_) => format!("redis://{}", link.address()),
            Self::Sentinel(sentinel) => {
                format!("redis+sentinel://{}/{SERVICE}", sentinel.sentinel_port.address())
            }
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    /// Promotes a replica while the primary of `key` still takes writes, which are lost.
    /// Everything written before the call is kept.
    pub async fn fail_over(&mut self, key: &str, struck: impl FnOnce()) {
        match self {
            Self::Single(_) => panic!("a failover needs a replica"),
            Self::Sentinel(sentinel) => sentinel.fail_over(struck).await,
            Self::Cluster(cluster) => {
                let shard = cluster.shard_of(key);
                cluster.replicate(shard).await;
                cluster.promote(shard).await;
                struck();
                cluster.settle(shard).await;
            }
        }
    }
}

impl Sentinel {
    async fn start(primary: Redis, replica: Redis) -> Self {
        follow(&replica, &primary).await;
        let (sentinel_port, scratch) = (Port::reserve(), Scratch::new());
        let settings = format!(
            "bind 127.0.0.1\nport {}\ndir {}\nsentinel monitor {SERVICE} 127.0.0.1 {} 1\n",
            sentinel_port.number,
            scratch.path().display(),
            primary.port()
        );
        let file = scratch.write("sentinel.conf", settings);
        let sentinel = Process::spawn(redis_server().arg(file).arg("--sentinel"));
        sentinel.wait_for_port(sentinel_port.address()).await;
        Self { primary, replica, sentinel_port, _sentinel: (sentinel, scratch) }
    }

    async fn fail_over(&mut self, struck: impl FnOnce()) {
        let mut old = self.primary.client().await;
        old.call("SET chaos:marker 1").await;
        eventually("the replica to catch up", async || old.call("WAIT 1 100").await == 1).await;

        let mut sentinel = Client::connect(self.sentinel_port.address()).await;
        let order = format!("SENTINEL FAILOVER {SERVICE}");
        eventually("Sentinel to begin", async || sentinel.call(&order).await == "OK").await;
        let (question, new_port) = (format!("SENTINEL MASTER {SERVICE}"), self.replica.port());
        eventually("Sentinel to switch", async || {
            sentinel.call(&question).await.pairs()["port"] == new_port.to_string()
        })
        .await;
        struck();
        std::mem::swap(&mut self.primary, &mut self.replica);
        // Sentinel would do the same, but only after several seconds.
        follow(&self.replica, &self.primary).await;
    }
}

async fn follow(replica: &Redis, primary: &Redis) {
    let mut client = replica.client().await;
    client.call(&format!("REPLICAOF 127.0.0.1 {}", primary.port())).await;
    client.call("CLIENT KILL TYPE normal").await;
    client.call("CLIENT KILL TYPE pubsub").await;
    eventually("the replica to connect", async || {
        client.info("INFO replication").await["master_link_status"] == "up"
    })
    .await;
}
