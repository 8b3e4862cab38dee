//! The Redis side of the world: one server, or a primary and a replica under Sentinel.

use std::net::SocketAddr;

use crate::harness::{Client, Port, Process, Redis, Relay, Scratch, eventually, redis_server};

const SERVICE: &str = "chaos";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    #[default]
    Single,
    Sentinel,
}

pub struct Topology {
    pub primary: Redis,
    standby: Option<Standby>,
}

struct Standby {
    replica: Redis,
    sentinel_port: Port,
    _sentinel: (Process, Scratch),
}

impl Topology {
    pub async fn start(shape: Shape) -> Self {
        let start = || Redis::start_with(&["--repl-diskless-sync-delay", "0"]);
        let primary = start().await;
        let standby = match shape {
            Shape::Single => None,
            Shape::Sentinel => Some(Standby::start(&primary, start().await).await),
        };
        Self { primary, standby }
    }

    pub fn address(&self) -> SocketAddr {
        self.primary.address()
    }

    /// Sentinel hands out the servers' own addresses, so its proxies do not use the link.
    pub fn url_via(&self, link: &Relay) -> String {
        match &self.standby {
            None => format!("redis://{}", link.address()),
            Some(standby) => {
                format!("redis+sentinel://{}/{SERVICE}", standby.sentinel_port.address())
            }
        }
    }

    /// Has Sentinel promote the replica while the old primary still takes writes, which are lost.
    /// Everything written before the call is kept.
    pub async fn fail_over(&mut self, struck: impl FnOnce()) {
        let standby = self.standby.as_mut().expect("a failover needs Sentinel");
        let mut old = self.primary.client().await;
        old.call("SET chaos:marker 1").await;
        eventually("the replica to catch up", async || old.call("WAIT 1 100").await == 1).await;

        let mut sentinel = Client::connect(standby.sentinel_port.address()).await;
        let order = format!("SENTINEL FAILOVER {SERVICE}");
        eventually("Sentinel to begin", async || sentinel.call(&order).await == "OK").await;
        let (question, new_port) = (format!("SENTINEL MASTER {SERVICE}"), standby.replica.port());
        eventually("Sentinel to switch", async || {
            sentinel.call(&question).await.pairs()["port"] == new_port.to_string()
        })
        .await;
        struck();
        std::mem::swap(&mut self.primary, &mut standby.replica);
        // Sentinel would do the same, but only after several seconds.
        follow(&standby.replica, &self.primary).await;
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

impl Standby {
    async fn start(primary: &Redis, replica: Redis) -> Self {
        follow(&replica, primary).await;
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
        Self { replica, sentinel_port, _sentinel: (sentinel, scratch) }
    }
}
