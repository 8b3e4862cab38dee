//! Sends the scripts that drop keys to wherever a proxy may still be reading them.
//!
//! That is each key's shard, unless a Cluster's slots have moved. Another proxy may then still
//! trust what it read from the former owner, and only a notice from there reaches its barrier.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::scripts::EVICT;
use super::shards::Shards;
use super::{Cache, Failure};
use crate::mapping::map::Key;
use crate::redis::RedisError;

const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// Script calls that drop some keys, and that are safe to repeat.
pub(super) trait Dropping: Sync {
    type Output: Send;

    /// No more than one script takes.
    fn keys(&self) -> impl Iterator<Item = &Key> + Send;

    fn run(&self, shards: &Shards)
    -> impl Future<Output = Result<Self::Output, RedisError>> + Send;
}

impl Cache {
    pub(super) async fn drop_with<D: Dropping>(&self, dropping: &D) -> Result<D::Output, Failure> {
        let links = self.trust.links_for(dropping.keys())?;
        let result = dropping.run(&links.shards).await;
        let at_rest = || {
            let epoch = self.trust.epoch(Instant::now());
            result.is_ok() && epoch.is_some_and(|epoch| std::ptr::eq(&*epoch.links, &*links))
        };
        if links.shards.layout.is_none() || at_rest() {
            return Ok(result?);
        }
        Box::pin(self.drop_amid_moves(dropping, links.shards.clone(), result)).await
    }

    async fn drop_amid_moves<D: Dropping>(
        &self,
        dropping: &D,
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
                result = dropping.run(&shards).await;
                if result.is_ok() || Instant::now() > deadline {
                    break;
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        let output = result?;
        if let Some(layout) = shards.layout.clone() {
            let names: Vec<_> = dropping.keys().map(|key| &key.name).collect();
            tell_other_shards(&shards.lenient(&self.names, layout), &names).await;
        }
        Ok(output)
    }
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
            elsewhere.into_iter().fold(&mut call, |call, name| call.key(name).number(0));
            telling.push(async move { shard.run(&call).await });
        }
    }
    join_all(telling).await;
}
