//! The servers that hold copies: one, or the primaries of a Cluster. Each has the guards of its
//! own keys and a trust record, so that they are lost, restored or replaced together.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join_all};
use metrics::{Histogram, counter, histogram};

use super::limits::MAX_KEYS;
use super::names::Names;
use super::notice::Notice;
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

    /// One list for each shard, given each item with the `place` of its key.
    pub fn split<T>(&self, items: impl Iterator<Item = (T, usize)>) -> Vec<Vec<T>> {
        let mut by_shard: Vec<_> = self.all.iter().map(|_| Vec::new()).collect();
        for (item, place) in items {
            by_shard[place].push(item);
        }
        by_shard
    }

    /// Calls `run` for each shard with the items whose keys it holds. The shards run side by side,
    /// on `MAX_KEYS` items at a time. If `run` returns one output for each of its items, they come
    /// in the order of `items`. It may also return just one, or none.
    pub async fn scatter<'a, T, R, F>(
        &'a self,
        items: Vec<T>,
        key: impl Fn(&T) -> &[u8],
        run: impl Fn(&'a Shard, Vec<T>) -> F,
    ) -> Result<Vec<R>, RedisError>
    where
        F: Future<Output = Result<Vec<R>, RedisError>>,
    {
        let (mut items, mut outputs) = (items.into_iter(), Vec::new());
        while items.len() > 0 {
            let batch: Vec<_> = items.by_ref().take(MAX_KEYS).collect();
            if let [only] = &self.all[..] {
                outputs.extend(run(only, batch).await?);
                continue;
            }
            let places: Vec<_> = batch.iter().map(|item| self.place(key(item))).collect();
            let mut running = Vec::new();
            let split = self.split(batch.into_iter().zip(places.iter().copied()));
            for (shard, items) in self.all.iter().zip(split) {
                running.push(OptionFuture::from((!items.is_empty()).then(|| run(shard, items))));
            }
            let mut by_shard = Vec::new();
            for result in Box::pin(join_all(running)).await {
                by_shard.push(result.transpose()?.unwrap_or_default().into_iter());
            }
            outputs.extend(places.into_iter().filter_map(|place| by_shard[place].next()));
        }
        Ok(outputs)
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
            link.call(&["PUBLISH", &names.channel, Notice::NewEpoch.letter()]).await?;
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
            let _ = link.call(&["PUBLISH", &names.channel, Notice::NewEpoch.letter()]).await;
        }
    }

    /// How many proxies are listening.
    pub async fn count_proxies(&self) -> Result<i64, RedisError> {
        let Shard { link, names, .. } = self.home();
        let reply = link.call(&["PUBSUB", "NUMSUB", &names.channel]).await?;
        Ok(reply.items().get(1).and_then(Frame::integer).unwrap_or(0))
    }
}
