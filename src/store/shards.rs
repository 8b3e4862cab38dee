//! The servers that hold copies: one, or the primaries of a Cluster. Each has the guards of its
//! own keys and a trust record, so that they are lost, restored or replaced together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use metrics::{Histogram, counter, histogram};

use super::scripts::Names;
use crate::redis::cluster::{Layout, Node, slot_of};
use crate::redis::{Call, Endpoint, Link, RedisError, Script};
use crate::resp::Frame;

#[derive(Clone)]
pub struct Shard {
    pub names: Arc<Names>,
    pub link: Arc<Link>,
    /// `None` for a single server.
    pub node: Option<Arc<Node>>,
    latency: Histogram,
}

impl Shard {
    fn new(names: &Arc<Names>, node: Option<&Arc<Node>>, link: Arc<Link>) -> Self {
        Self {
            names: node.map_or_else(|| names.clone(), |node| Arc::new(names.on(node))),
            link,
            node: node.cloned(),
            latency: histogram!("throughline_redis_call_duration_seconds"),
        }
    }

    pub fn call(&self, script: &'static Script) -> Call {
        self.names.call(script)
    }

    pub async fn run(&self, call: &Call) -> Result<Frame, RedisError> {
        let started = Instant::now();
        let result = call.run(&self.link).await;
        self.latency.record(started.elapsed());
        if result.is_err() {
            counter!("throughline_errors_total", "backend" => "redis").increment(1);
        }
        result
    }
}

#[derive(Clone)]
pub struct Shards {
    pub layout: Option<Arc<Layout>>,
    pub all: Vec<Shard>,
}

impl Shards {
    /// Keeps the links of `previous` that still work. A shard that is out of reach gets a link that
    /// has failed, so that the others can be used.
    pub async fn open(
        endpoint: &Endpoint,
        names: &Arc<Names>,
        timeout: Duration,
        previous: Option<&Self>,
    ) -> Result<Self, RedisError> {
        let Some(cluster) = &endpoint.cluster else {
            let link = Arc::new(endpoint.own_link(timeout).await?);
            return Ok(Self { layout: None, all: vec![Shard::new(names, None, link)] });
        };
        let layout = cluster.survey().await?;
        let open = |node: Arc<Node>| async move {
            let node = &node;
            let link = match previous.and_then(|shards| shards.link_to(node)) {
                Some(link) => link,
                None => Arc::new(match cluster.connect(node, &endpoint.own_login).await {
                    Ok(connection) => Link::spawn(connection, timeout, None),
                    Err(error) => Link::failed(error),
                }),
            };
            Shard::new(names, Some(node), link)
        };
        let opening: Vec<_> = layout.shards().iter().cloned().map(open).collect();
        let all = join_all(opening).await;
        Ok(Self { layout: Some(layout), all })
    }

    /// The same links under another layout, for dropping keys that a shard may not hold.
    pub fn lenient(&self, names: &Names, layout: Arc<Layout>) -> Self {
        let names = Arc::new(names.lenient());
        let unknown = || Arc::new(Link::failed(RedisError::unavailable("a node is not connected")));
        let shard =
            |node| Shard::new(&names, Some(node), self.link_to(node).unwrap_or_else(unknown));
        Self { all: layout.shards().iter().map(shard).collect(), layout: Some(layout) }
    }

    /// The position of the shard that is on this node.
    pub fn position(&self, node: &Node) -> Option<usize> {
        let is_on = |known: &Arc<Node>| known.report.id == node.report.id;
        self.all.iter().position(|shard| shard.node.as_ref().is_some_and(is_on))
    }

    fn link_to(&self, node: &Node) -> Option<Arc<Link>> {
        Some(self.all[self.position(node)?].link.clone()).filter(|link| !link.is_closed())
    }

    /// The shard whose clock times heartbeats, and whose record decides an election.
    pub fn home(&self) -> &Shard {
        &self.all[0]
    }

    /// The position of the shard that holds this key.
    #[inline]
    pub fn place(&self, key: &[u8]) -> usize {
        self.layout.as_ref().map_or(0, |layout| layout.owner(slot_of(key)))
    }

    pub fn of(&self, key: &[u8]) -> &Shard {
        &self.all[self.place(key)]
    }

    /// Gives each shard the items whose keys it holds, all at once. If `run` returns one output
    /// for each of its items, they come in the order of `items`. It may also return just one.
    pub async fn scatter<'a, T, R, F>(
        &'a self,
        items: Vec<T>,
        key: impl Fn(&T) -> &[u8],
        run: impl Fn(&'a Shard, Vec<T>) -> F,
    ) -> Result<Vec<R>, RedisError>
    where
        F: Future<Output = Result<Vec<R>, RedisError>>,
    {
        if let [only] = &self.all[..] {
            return run(only, items).await;
        }
        let places: Vec<_> = items.iter().map(|item| self.place(key(item))).collect();
        let mut parts: Vec<_> = self.all.iter().map(|_| Vec::new()).collect();
        items.into_iter().zip(&places).for_each(|(item, &place)| parts[place].push(item));
        let mut running = Vec::new();
        for (shard, part) in self.all.iter().zip(parts) {
            let part = (!part.is_empty()).then(|| run(shard, part));
            running.push(futures_util::future::OptionFuture::from(part));
        }
        let mut outputs = Vec::new();
        for part in Box::pin(join_all(running)).await {
            outputs.push(part.transpose()?.unwrap_or_default().into_iter());
        }
        Ok(places.into_iter().filter_map(|place| outputs[place].next()).collect())
    }

    /// Runs one call on each shard, all at once.
    pub async fn run_on_all(
        &self,
        call: impl FnMut(&Shard) -> Call,
    ) -> Result<Vec<Frame>, RedisError> {
        let calls: Vec<_> = self.all.iter().map(call).collect();
        let running: Vec<_> =
            self.all.iter().zip(&calls).map(|(on, call)| call.run(&on.link)).collect();
        join_all(running).await.into_iter().collect()
    }

    /// Ends every proxy's epoch, which empties the local caches.
    pub async fn announce_new_epoch(&self) -> Result<(), RedisError> {
        for Shard { link, names, .. } in &self.all {
            link.call(&["PUBLISH", &names.channel, "E"]).await?;
        }
        Ok(())
    }

    /// A demoted primary still answers barriers, so proxies that listen to it are told to stop
    /// before anything is written to its successor.
    pub async fn dismiss_those_not_in(&self, current: &Self) {
        let has_left = |shard: &&Shard| {
            shard.node.as_ref().is_some_and(|node| current.position(node).is_none())
        };
        for Shard { link, names, .. } in self.all.iter().filter(has_left).collect::<Vec<_>>() {
            let _ = link.call(&["PUBLISH", &names.channel, "E"]).await;
        }
    }

    /// How many proxies are listening.
    pub async fn count_proxies(&self) -> Result<i64, RedisError> {
        let Shard { link, names, .. } = self.home();
        let reply = link.call(&["PUBSUB", "NUMSUB", &names.channel]).await?;
        Ok(reply.items().get(1).and_then(Frame::integer).unwrap_or(0))
    }
}
