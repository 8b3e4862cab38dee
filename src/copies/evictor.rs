//! Evicts keys, by sending the scripts that drop them to wherever a proxy may still be reading
//! them.
//!
//! That is each key's shard, unless a Cluster's slots have moved. Another proxy may then still
//! trust what it read from the former owner, and only a notice from there reaches its barrier.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};

use super::scripts::EVICT;
use crate::failure::Failure;
use crate::mapping::map::{Key, Map};
use crate::redis::{Endpoint, RedisError};
use crate::sabotage;
use crate::store::shards::{Shard, Shards};
use crate::store::{MAX_KEYS, Names};
use crate::trust::Trust;
use crate::trust::leases::AckRequest;

const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// Script calls that drop some keys, and that are safe to repeat.
pub trait DropOperation: Sync {
    type Output: Send;

    /// No more than one script takes.
    fn keys(&self) -> impl Iterator<Item = &Key> + Send;

    /// Whether other proxies may have the keys in memory, and must acknowledge the drops.
    const NEEDS_ACKS: bool = true;

    /// `ack_request` is for each script to publish after its drops.
    fn run(
        &self,
        shards: &Shards,
        ack_request: &str,
    ) -> impl Future<Output = Result<Self::Output, RedisError>> + Send;
}

/// Hears of keys that have gone stale, for a mode that must remember that after their copies are
/// gone.
pub trait ChangeListener: Send + Sync {
    /// Their rows have changed. Their copies are dropped after this.
    fn changed<'a>(&'a self, shards: &'a Shards, keys: &'a [Key]) -> ListenerFuture<'a>;

    /// A client is evicting them.
    fn evicted<'a>(&'a self, shards: &'a Shards, keys: Vec<&'a Key>) -> ListenerFuture<'a>;

    /// The maps have been purged, since any of their rows may have changed unseen.
    fn purged<'a>(&'a self, shards: &'a Shards, maps: &'a [Arc<Map>]) -> ListenerFuture<'a>;

    /// Whether it cares for this map's keys.
    fn listens_to(&self, map: &Map) -> bool;
}

pub type ListenerFuture<'a> = BoxFuture<'a, Result<(), RedisError>>;

pub struct Evictor {
    pub trust: Arc<Trust>,
    pub listener: Arc<dyn ChangeListener>,
    endpoint: Arc<Endpoint>,
    names: Arc<Names>,
}

impl Evictor {
    pub fn new(
        trust: &Arc<Trust>,
        endpoint: &Arc<Endpoint>,
        names: &Arc<Names>,
        listener: Arc<dyn ChangeListener>,
    ) -> Self {
        Self { trust: trust.clone(), listener, endpoint: endpoint.clone(), names: names.clone() }
    }

    /// Drops the keys, and returns how many had a copy.
    pub async fn evict(&self, keys: &[Key]) -> Result<i64, Failure> {
        self.set_lives(&keys.iter().map(|key| (key, Duration::ZERO)).collect::<Vec<_>>()).await
    }

    /// A life of zero evicts.
    pub async fn set_lives(&self, lives: &[(&Key, Duration)]) -> Result<i64, Failure> {
        let mut deleted = 0;
        for chunk in lives.chunks(MAX_KEYS) {
            deleted +=
                self.drop_with(&SetLives { lives: chunk, listener: &*self.listener }).await?;
        }
        Ok(deleted)
    }

    /// With `NEEDS_ACKS`, no proxy answers with what the keys held once this returns.
    pub async fn drop_with<D: DropOperation>(&self, operation: &D) -> Result<D::Output, Failure> {
        let links = self.trust.links_for(operation.keys())?;
        let names = || operation.keys().map(|key| &key.name[..]);
        let acks = match D::NEEDS_ACKS {
            true => links.shards_of(names()).ask_for_acks(),
            false => AckRequest::default(),
        };
        let result = operation.run(&links.shards, acks.text()).await;
        if D::NEEDS_ACKS && sabotage::holds("lease-own-drops") {
            self.trust.forget(names());
        }
        let slots_are_stable = || {
            let epoch = self.trust.epoch(Instant::now());
            result.is_ok() && epoch.is_some_and(|epoch| std::ptr::eq(&*epoch.links, &*links))
        };
        if links.shards.layout.is_none() || slots_are_stable() {
            let output = result?;
            acks.wait().await;
            return Ok(output);
        }
        let shards = links.shards.clone();
        let output = Box::pin(self.drop_while_resharding(operation, shards, result)).await?;
        if D::NEEDS_ACKS {
            let links = self.trust.links()?;
            links.shards_around(names()).wait_for_readers().await;
        }
        Ok(output)
    }

    async fn drop_while_resharding<D: DropOperation>(
        &self,
        operation: &D,
        mut shards: Shards,
        mut result: Result<D::Output, RedisError>,
    ) -> Result<D::Output, Failure> {
        let deadline = Instant::now() + self.endpoint.timeout;
        if let Some(cluster) = &self.endpoint.cluster
            && result.as_ref().is_err_and(is_misplaced)
        {
            loop {
                let layout = cluster.survey().await?;
                self.trust.reread();
                let current = self.trust.links()?.shards.lenient(&self.names, layout);
                std::mem::replace(&mut shards, current).dismiss_those_not_in(&shards).await;
                result = operation.run(&shards, "").await;
                if result.is_ok() || Instant::now() > deadline {
                    break;
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        let output = result?;
        if let Some(layout) = shards.layout.clone() {
            let names: Vec<_> = operation.keys().map(|key| &key.name).collect();
            tell_other_shards(&shards.lenient(&self.names, layout), &names).await;
        }
        Ok(output)
    }
}

/// A new life for each key's copy.
struct SetLives<'a> {
    lives: &'a [(&'a Key, Duration)],
    listener: &'a dyn ChangeListener,
}

impl DropOperation for SetLives<'_> {
    /// How many copies were deleted.
    type Output = i64;

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.lives.iter().map(|(key, _)| *key).collect::<Vec<_>>().into_iter()
    }

    async fn run(&self, shards: &Shards, ack_request: &str) -> Result<i64, RedisError> {
        self.listener.evicted(shards, self.keys().collect()).await?;
        let send = |shard, lives| set_lives(shard, lives, ack_request);
        let deleted = shards.scatter(self.lives.to_vec(), |(key, _)| &key.name, send).await?;
        Ok(deleted.into_iter().sum())
    }
}

async fn set_lives(
    shard: &Shard,
    lives: Vec<(&Key, Duration)>,
    ack_request: &str,
) -> Result<Vec<i64>, RedisError> {
    let mut call = shard.call(&EVICT);
    call.argument("ack_request", ack_request);
    for (key, life) in lives {
        call.key(&key.name).argument("life_ms", life);
    }
    Ok(vec![shard.run(&call).await?.integer().unwrap_or(0)])
}

/// Whether the node does not serve some key now, or no longer takes writes.
fn is_misplaced(error: &RedisError) -> bool {
    error.has_code(&["READONLY"])
        || matches!(error, RedisError::Refused(line) if line.contains("non local key"))
}

/// A shard that cannot be reached is left out: its loss is a failover.
async fn tell_other_shards(shards: &Shards, names: &[&Bytes]) {
    let mut telling = Vec::new();
    for (place, shard) in shards.all.iter().enumerate() {
        let elsewhere: Vec<_> = names.iter().filter(|name| shards.place(name) != place).collect();
        if !elsewhere.is_empty() && !shard.link.is_closed() {
            let mut call = shard.call(&EVICT);
            call.argument("ack_request", "");
            for name in elsewhere {
                call.key(name).argument("life_ms", Duration::ZERO);
            }
            telling.push(async move { shard.run(&call).await });
        }
    }
    join_all(telling).await;
}
