//! A private Redis Cluster of three shards.

use futures_util::future::join_all;

use super::client::Client;
use super::port::Port;
use super::redis::Redis;
use super::wait::eventually;

const SLOTS: usize = 16384;
const SHARDS: usize = 3;

pub fn slot_of(key: &str) -> usize {
    redis_protocol::redis_keyslot(key.as_bytes()).into()
}

pub struct Cluster {
    pub primaries: Vec<Node>,
    /// None, or one for each primary.
    replicas: Vec<Node>,
    /// The shard of each slot.
    owners: Vec<usize>,
}

pub struct Node {
    pub redis: Redis,
    id: String,
    bus: Port,
}

impl Node {
    /// No node fails by itself, however loaded the machine is.
    async fn start() -> Self {
        let bus = Port::reserve();
        let settings = format!(
            "--cluster-enabled yes --cluster-port {} --cluster-node-timeout 120000 \
             --cluster-allow-replica-migration no --repl-diskless-sync-delay 0 --hz 50",
            bus.number
        );
        let redis = Redis::start_with(&settings.split_whitespace().collect::<Vec<_>>()).await;
        let id = redis.client().await.call("CLUSTER MYID").await.text();
        Self { redis, id, bus }
    }

    pub async fn client(&self) -> Client {
        self.redis.client().await
    }

    async fn order(&self, command: &str) {
        assert_eq!(self.client().await.call(command).await, "OK", "{command}");
    }

    async fn meet(&self, other: &Self) {
        let (port, bus) = (other.redis.port(), other.bus.number);
        self.order(&format!("CLUSTER MEET 127.0.0.1 {port} {bus}")).await;
    }

    async fn wait_until_it_follows(&self, primary: &Self) {
        eventually("a replica to connect", async || {
            let info = self.client().await.info("INFO replication").await;
            info.get("master_port") == Some(&primary.redis.port().to_string())
                && info["master_link_status"] == "up"
        })
        .await;
    }
}

impl Cluster {
    pub async fn start() -> Self {
        Self::of(SHARDS).await
    }

    pub async fn with_replicas() -> Self {
        Self::of(2 * SHARDS).await
    }

    async fn of(count: usize) -> Self {
        let mut primaries = join_all((0..count).map(|_| Node::start())).await;
        for (nth, node) in primaries.iter().enumerate() {
            node.order(&format!("CLUSTER SET-CONFIG-EPOCH {}", count - nth)).await;
        }
        let replicas = primaries.split_off(SHARDS);
        let owners: Vec<_> = (0..SLOTS).map(|slot| slot * SHARDS / SLOTS).collect();
        for (shard, node) in primaries.iter().enumerate() {
            let [first, end] = [shard, shard + 1].map(|n| owners.partition_point(|&of| of < n));
            node.order(&format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1)).await;
        }
        let cluster = Self { primaries, replicas, owners };
        for (nth, node) in cluster.nodes().enumerate() {
            join_all(cluster.nodes().skip(nth + 1).map(|other| node.meet(other))).await;
        }
        cluster.wait_until_all_agree().await;
        for (replica, primary) in cluster.replicas.iter().zip(&cluster.primaries) {
            replica.order(&format!("CLUSTER REPLICATE {}", primary.id)).await;
        }
        for (replica, primary) in cluster.replicas.iter().zip(&cluster.primaries) {
            replica.wait_until_it_follows(primary).await;
        }
        cluster
    }

    /// Adds a last shard, with no slots yet.
    pub async fn add_primary(&mut self) {
        let new = Node::start().await;
        join_all(self.nodes().map(|node| node.meet(&new))).await;
        self.primaries.push(new);
        self.wait_until_all_agree().await;
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.primaries.iter().chain(&self.replicas)
    }

    async fn wait_until_all_agree(&self) {
        for node in self.nodes() {
            eventually("a node to know the others", async || {
                let mut client = node.client().await;
                let known = client.call("CLUSTER NODES").await.text();
                let is_primary = |line: &str, id| line.starts_with(id) && line.contains("master");
                self.primaries.iter().all(|p| known.lines().any(|line| is_primary(line, &p.id)))
                    && self.nodes().all(|other| known.contains(&other.id))
                    && client.info("CLUSTER INFO").await["cluster_state"] == "ok"
            })
            .await;
        }
    }

    pub fn url(&self) -> String {
        let seeds: Vec<_> = self.primaries.iter().map(|n| n.redis.address().to_string()).collect();
        format!("redis+cluster://{}", seeds.join(","))
    }

    pub fn shard_of(&self, key: &str) -> usize {
        self.owners[slot_of(key)]
    }

    /// The first key of this form that the shard holds.
    pub fn key_on(&self, shard: usize, prefix: &str) -> String {
        let mut keys = (1..).map(|number| format!("{prefix}{number}"));
        keys.find(|key| self.shard_of(key) == shard).unwrap()
    }

    /// A client of the primary that holds `key`.
    pub async fn client_for(&self, key: &str) -> Client {
        self.primaries[self.shard_of(key)].client().await
    }

    /// Moves a slot to the next shard, in the steps that `redis-cli` takes.
    pub async fn move_slot(&mut self, slot: usize) {
        self.begin_move(slot).await;
        self.end_move(slot).await;
    }

    pub async fn begin_move(&self, slot: usize) {
        let (from, to) = self.ends_of_move(slot);
        to.order(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id)).await;
        from.order(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id)).await;
    }

    pub async fn move_key(&self, key: &str) {
        let (from, to) = self.ends_of_move(slot_of(key));
        let migrate = format!("MIGRATE 127.0.0.1 {} {key} 0 20000 REPLACE", to.redis.port());
        let reply = from.client().await.call(&migrate).await;
        assert!(!reply.is_error(), "{reply:?}");
    }

    pub async fn end_move(&mut self, slot: usize) {
        let (from, to) = self.ends_of_move(slot);
        let list = format!("CLUSTER GETKEYSINSLOT {slot} 1");
        while let Some(key) = from.client().await.call(&list).await.texts().pop() {
            self.move_key(&key).await;
        }
        // The new owner must outbid every epoch, so it has to have heard of the latest.
        let epoch = async |node: &Node| -> u64 {
            node.client().await.info("CLUSTER INFO").await["cluster_current_epoch"].parse().unwrap()
        };
        let latest = join_all(self.primaries.iter().map(epoch)).await.into_iter().max();
        eventually("the epoch to spread", async || Some(epoch(to).await) >= latest).await;
        for node in [to, from].into_iter().chain(&self.primaries) {
            node.order(&format!("CLUSTER SETSLOT {slot} NODE {}", to.id)).await;
        }
        self.owners[slot] = (self.owners[slot] + 1) % self.primaries.len();
    }

    fn ends_of_move(&self, slot: usize) -> (&Node, &Node) {
        let owner = self.owners[slot];
        (&self.primaries[owner], &self.primaries[(owner + 1) % self.primaries.len()])
    }

    /// Returns once the shard's replica has everything written so far.
    pub async fn replicate(&self, shard: usize) {
        let (mut client, key) = (self.primaries[shard].client().await, self.key_on(shard, "mark:"));
        client.pipeline(&[format!("SET {key} 1"), format!("DEL {key}")]).await;
        eventually("the replica to catch up", async || client.call("WAIT 1 100").await == 1).await;
    }

    /// Makes the shard's replica miss everything from now on.
    pub async fn cut_replication(&self, shard: usize) {
        self.replicate(shard).await;
        self.replicas[shard].order("CONFIG SET masterauth wrong masteruser nobody").await;
        assert_eq!(self.primaries[shard].client().await.call("CLIENT KILL TYPE replica").await, 1);
    }

    /// Promotes the shard's replica with no regard for its primary, which may be down.
    pub async fn promote(&mut self, shard: usize) {
        self.replicas[shard].order("CLUSTER FAILOVER TAKEOVER").await;
        std::mem::swap(&mut self.primaries[shard], &mut self.replicas[shard]);
    }

    /// Waits until the deposed primary follows its successor.
    pub async fn settle(&self, shard: usize) {
        self.replicas[shard].wait_until_it_follows(&self.primaries[shard]).await;
        self.wait_until_all_agree().await;
    }
}
