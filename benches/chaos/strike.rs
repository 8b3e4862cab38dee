//! Inflicts one fault, and notes what it tells the checker.

use std::time::Duration;

use fastrand::Rng;

use crate::checker::deadlines::Loss;
use crate::checker::history::Time;
use crate::clock::{nanoseconds, sleep_ms};
use crate::connection::{Connection, info};
use crate::faults::Fault::{self, *};
use crate::harness::{Direction, Hold, Relay, slot_of};
use crate::node::Server::{self, Postgres, Redis};
use crate::node::{NODES, Node};
use crate::reorder::reorder;
use crate::round::Round;
use crate::topology::Topology;
use crate::workload::pick;
use crate::world::World;

/// Causes `fault`, heals it, and notes it in the round unless it found nothing to hit.
pub async fn inflict(fault: Fault, mut node: usize, world: &World, round: &Round, rng: Rng) {
    if matches!(fault, KillFollower | FreezeFollower) {
        let Some(follower) = follower(world).await else { return };
        node = follower;
    }
    let start = round.clock.now();
    let mut strike = Strike { world, round, node: &world.nodes[node], rng };
    if !strike.run(fault, node).await {
        return;
    }
    let span = round.clock.since(start);
    if matches!(fault, Freeze | FreezeFollower | Cut(Redis) | Stall(Redis) | LoseReply(Redis)) {
        round.conditions.lock().outages.push((node, span));
    }
    if fault == Reorder {
        // Only `invalidate` is held on the witness, and the follower has a connection of its own.
        let held = (0..NODES).filter(|&other| other != node);
        round.conditions.lock().outages.extend(held.map(|node| (node, span)));
    }
    round.faults.lock().push((fault, node, span));
}

async fn follower(world: &World) -> Option<usize> {
    for (index, node) in world.nodes.iter().enumerate() {
        if node.proxy.try_lock().is_ok() && info(node).await.contains("follower:leader") {
            return Some(index);
        }
    }
    None
}

struct Strike<'a> {
    world: &'a World,
    round: &'a Round,
    node: &'a Node,
    rng: Rng,
}

impl<'a> Strike<'a> {
    async fn run(&mut self, fault: Fault, node: usize) -> bool {
        match fault {
            Kill | KillFollower => self.restart(node, libc::SIGKILL).await,
            Terminate => self.restart(node, libc::SIGTERM).await,
            Upgrade | Downgrade => {
                let earlier = self.world.setup.earlier_build.clone();
                *self.node.program.lock() = earlier.filter(|_| fault == Downgrade);
                self.restart(node, libc::SIGTERM).await;
            }
            Freeze | FreezeFollower => self.freeze(fault == FreezeFollower).await,
            Cut(server) => self.cut(server).await,
            Delay(server) => self.delay(server).await,
            Stall(server) => return self.stall(server).await,
            Reorder => {
                // The same for the whole round, since two such faults may overlap.
                let witness = self.round.seed as usize % NODES;
                return reorder(self.world, witness, &mut self.rng).await;
            }
            LoseReply(server) => return self.lose_reply(server).await,
            Evict => return self.limit_memory(true).await,
            OutOfMemory => return self.limit_memory(false).await,
            FlushAll => return self.flush_all(node).await,
            ScriptFlush => {
                let redis = self.world.redis.lock().await;
                assert_eq!(
                    redis.primary(self.key()).client().await.call("SCRIPT FLUSH").await,
                    "OK"
                );
            }
            RestoreRedis => self.restore_redis().await,
            FailOver => self.fail_over().await,
            Reshard => self.reshard().await,
            CrashPostgres => {
                let mut postgres = self.world.postgres.lock().await;
                self.round.strike();
                postgres.crash().await;
                postgres.restart().await;
            }
            StallCommits => self.stall_commits().await,
        }
        true
    }

    fn link(&self, server: Server) -> &'a Relay {
        self.node.link(server)
    }

    /// A key in play, which also picks a shard.
    fn key(&mut self) -> &'a str {
        self.rng.choice(&self.round.keys).map_or("", String::as_str)
    }

    async fn linger(&mut self, longest_ms: u64) {
        sleep_ms(self.rng.u64(..=longest_ms)).await;
    }

    /// In milliseconds. Short holds make many races; on a busy machine only long ones make any.
    fn longest_hold(&mut self) -> u64 {
        pick(&mut self.rng, &[25, 25, 250])
    }

    fn note_loss(&self, start: Time, rolled_back_to: Option<Time>) {
        let losses = &mut self.round.conditions.lock().losses;
        losses.push(Loss { during: self.round.clock.since(start), rolled_back_to });
        losses.sort_by_key(|loss| loss.during.start);
    }

    /// Half the time, the proxy dies between a commit and its `finish`.
    async fn restart(&mut self, node: usize, signal: i32) {
        let mut slot = self.node.proxy.lock().await;
        let Some(proxy) = slot.take() else {
            std::mem::take(&mut *self.node.life.lock()).cancel();
            return [Redis, Postgres].into_iter().for_each(|server| self.link(server).cut());
        };
        let held = (signal == libc::SIGKILL && self.rng.bool())
            .then(|| self.link(Redis).hold_script("finish"));
        if let Some(held) = &held {
            is_reached(held).await;
        }
        self.round.strike();
        proxy.process.stop(signal).await;
        held.into_iter().for_each(Hold::cut);
        self.node.forget_address();
        drop(proxy);
        self.round.conditions.lock().starts.push((node, self.round.clock.now()));
        *slot = self.world.start_proxy(self.node).await;
    }

    /// A long freeze outlasts the staleness bound, and often the follower's lease too.
    async fn freeze(&mut self, long: bool) {
        let proxy = self.node.proxy.lock().await;
        let bound = self.world.setup.max_staleness.as_millis() as u64;
        let length = self.rng.u64(if long { bound..3 * bound } else { 0..bound / 2 });
        // An application that lives in this process is frozen by pausing its links.
        let _paused = proxy.is_none().then(|| [Redis, Postgres].map(|to| self.link(to).pause()));
        proxy.iter().for_each(|proxy| proxy.freeze());
        sleep_ms(length / 8).await;
        self.round.strike();
        sleep_ms(length - length / 8).await;
        proxy.iter().for_each(|proxy| proxy.thaw());
    }

    async fn cut(&mut self, server: Server) {
        self.link(server).refuse(true);
        self.link(server).cut();
        self.round.strike();
        self.linger(150).await;
        self.link(server).refuse(false);
    }

    async fn delay(&mut self, server: Server) {
        let longest = self.longest_hold() / 2;
        self.link(server).delay(Duration::from_millis(self.rng.u64(1..longest)));
        self.linger(400).await;
        self.link(server).delay(Duration::ZERO);
    }

    fn hold_somewhere(&mut self, server: Server, reply: bool) -> Hold {
        let link = self.link(server);
        // Hand-written clients call no scripts, so any request has to do for them.
        let steps: &[&str] = match server {
            Redis if !self.world.has_proxies() => &["\r\n"],
            Redis => {
                &["\r\n", "\r\nPING\r\n", "\nacquire\r", "\nfill\r", "\nbegin\r", "\nfinish\r"]
            }
            Postgres if reply => &["SELECT ", "UPDATE ", "COMMIT"],
            Postgres => &["\0"],
        };
        let step = pick(&mut self.rng, steps);
        match (server, reply) {
            (_, false) => link.hold(Direction::ToServer, step),
            (Redis, true) => link.hold_reply_to(step),
            (Postgres, true) => link.hold(Direction::ToClient, step),
        }
    }

    async fn stall(&mut self, server: Server) -> bool {
        let (until, mut hit) =
            (self.round.clock.now() + nanoseconds(Duration::from_millis(400)), false);
        while self.round.clock.now() < until {
            let reply = self.rng.bool();
            let held = self.hold_somewhere(server, reply);
            if is_reached(&held).await {
                hit = true;
                let longest = self.longest_hold();
                self.linger(longest).await;
            }
        }
        hit
    }

    async fn lose_reply(&mut self, server: Server) -> bool {
        let held = self.hold_somewhere(server, true);
        let hit = is_reached(&held).await;
        if hit {
            self.round.strike();
            held.cut();
            // The proxy has yet to notice.
            sleep_ms(20).await;
        }
        hit
    }

    /// Pushes ballast into a full Redis.
    async fn limit_memory(&mut self, evicts: bool) -> bool {
        let redis = self.world.redis.lock().await;
        let key = self.key();
        let mut client = redis.primary(key).client().await;
        let ballast = |id| format!("SET ballast:{{{key}}}{id} {} EX 2", "x".repeat(4000));
        let policy = pick(&mut self.rng, &["allkeys-random", "allkeys-lru", "volatile-random"]);
        let policy = if evicts { policy } else { "noeviction" };
        client.pipeline(&(0..100).map(ballast).collect::<Vec<_>>()).await;
        let before = client.info("INFO").await;

        let start = self.round.clock.now();
        let limit = if evicts { &before["used_memory"] } else { "1" };
        client.call(&format!("CONFIG SET maxmemory-policy {policy} maxmemory {limit}")).await;
        for id in 100..self.rng.usize(110..200) {
            client.call(&ballast(id)).await;
            sleep_ms(1).await;
        }
        client.call("CONFIG SET maxmemory 0").await;
        self.round.strike();
        let evicted = client.info("INFO").await["evicted_keys"] != before["evicted_keys"];
        if evicted {
            self.note_loss(start, None);
        }
        evicted || !evicts
    }

    async fn flush_all(&mut self, node: usize) -> bool {
        let redis = self.world.redis.lock().await;
        let mut direct = redis.primary(self.key()).client().await;
        let start = self.round.clock.now();
        if self.world.has_proxies() && self.rng.bool() {
            let reply = Connection::new(self.world.nodes[node].clone()).call("FLUSHALL").await;
            if !reply.is_some_and(|reply| reply == "OK") {
                // It may be held in a link, and land later.
                sleep_ms(100).await;
                self.note_loss(start, None);
                return false;
            }
        } else {
            assert_eq!(direct.call("FLUSHALL").await, "OK");
        }
        self.round.strike();
        self.note_loss(start, None);
        true
    }

    async fn restore_redis(&mut self) {
        let Topology::Single(redis) = &mut *self.world.redis.lock().await else { return };
        let saved = self.round.clock.now();
        assert_eq!(redis.client().await.call("SAVE").await, "OK");
        self.linger(400).await;
        let start = self.round.clock.now();
        self.round.strike();
        redis.restart().await;
        self.note_loss(start, Some(saved));
    }

    async fn fail_over(&mut self) {
        let mut redis = self.world.redis.lock().await;
        let start = self.round.clock.now();
        redis.fail_over(self.key(), || self.round.strike()).await;
        self.note_loss(start, Some(start));
        if let Topology::Cluster(_) = *redis {
            self.let_cache_warm().await;
        }
    }

    /// Nothing is lost, so this excuses nothing.
    async fn reshard(&mut self) {
        let Topology::Cluster(cluster) = &mut *self.world.redis.lock().await else { return };
        for _ in 0..self.rng.usize(1..4) {
            let key = self.key();
            cluster.begin_move(slot_of(key)).await;
            if self.rng.bool() {
                cluster.move_key(key).await;
                self.linger(100).await;
            }
            cluster.end_move(slot_of(key)).await;
            self.round.strike();
        }
        self.let_cache_warm().await;
    }

    /// A change of topology turns the whole cache off, and the next one proves little until it is on.
    async fn let_cache_warm(&self) {
        let deadline = self.round.clock.now() + nanoseconds(6 * self.world.setup.max_staleness);
        sleep_ms(100).await;
        while self.round.clock.now() < deadline
            && !info(&self.world.nodes[0]).await.contains("trusted:yes")
        {
            sleep_ms(20).await;
        }
        sleep_ms(600).await;
    }

    async fn stall_commits(&mut self) {
        let postgres = self.world.postgres.lock().await;
        postgres.set("synchronous_standby_names", "nobody").await;
        self.linger(300).await;
        self.round.strike();
        postgres.set("synchronous_standby_names", "").await;
    }
}

async fn is_reached(held: &Hold) -> bool {
    tokio::time::timeout(Duration::from_millis(100), held.reached()).await.is_ok()
}
