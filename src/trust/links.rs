//! The cache's two connections to each shard: one for scripts, one for invalidations.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use smallvec::SmallVec;

use super::leases::{AckRequest, LeaseEnd, ShardLeases};
use super::listener::Listener;
use crate::config::LocalCacheConfig;
use crate::redis::{Endpoint, Link, Pause, RedisError};
use crate::store::Names;
use crate::store::notice::Notice;
use crate::store::shards::{Shard, Shards};

pub struct ShardLinks {
    pub shards: Shards,
    /// One for each shard, as are the leases.
    listeners: Vec<Arc<Listener>>,
    leases: Vec<Arc<ShardLeases>>,
}

/// The shards that hold some keys.
pub struct KeyShards<'a> {
    links: &'a ShardLinks,
    places: SmallVec<[usize; 4]>,
}

impl ShardLinks {
    /// Keeps the connections of `previous` that still work.
    pub async fn open(
        endpoint: &Endpoint,
        names: &Arc<Names>,
        config: &LocalCacheConfig,
        previous: Option<&Self>,
        on_notice: impl Fn(Notice) + Clone + Send + Sync + 'static,
    ) -> Result<Self, RedisError> {
        let shards = Shards::open(endpoint, names, endpoint.timeout, previous.map(|p| &p.shards));
        let (shards, mut opening) = (shards.await?, Vec::new());
        for shard in &shards.all {
            let known = previous.zip(shard.node.as_ref()).and_then(|(old, node)| {
                let place = old.shards.position(node)?;
                Arc::ptr_eq(&old.shards.all[place].link, &shard.link).then(|| &old.listeners[place])
            });
            let on_notice = on_notice.clone();
            opening.push(async move {
                match known.filter(|known| !known.subscriber.is_closed()) {
                    Some(known) => Ok(known.clone()),
                    None => Listener::open(endpoint, shard, on_notice).await.map(Arc::new),
                }
            });
        }
        let listeners = join_all(opening).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let leases_on = |(shard, listener): (&Shard, &Arc<Listener>)| {
            let (barrier, acks) = (listener.barrier.clone(), listener.acks.clone());
            Arc::new(ShardLeases::new(shard.clone(), barrier, acks, listener.connected, config))
        };
        let leases = shards.all.iter().zip(&listeners).map(leases_on).collect();
        Ok(Self { shards, listeners, leases })
    }

    /// Keeps this proxy's leases and its views of the others' for as long as it is polled.
    pub async fn keep_leases(&self, pause: &Pause) -> Infallible {
        let keeping = self.leases.iter().map(|leases| Box::pin(leases.keep_up(pause)));
        select_all(keeping.collect::<Vec<_>>()).await.0
    }

    pub fn holds_leases(&self) -> bool {
        self.leases.iter().all(|leases| leases.last_lease().is_ahead())
    }

    pub fn home(&self) -> &Shard {
        self.shards.home()
    }

    #[inline]
    pub fn shards_of<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> KeyShards<'_> {
        if self.listeners.len() == 1 {
            return self.all_shards();
        }
        let mut places: SmallVec<_> = keys.map(|key| self.shards.place(key)).collect();
        places.sort_unstable();
        places.dedup();
        KeyShards { links: self, places }
    }

    #[inline]
    pub fn all_shards(&self) -> KeyShards<'_> {
        KeyShards { links: self, places: (0..self.listeners.len()).collect() }
    }

    /// The keys' shards, and every other that can be reached.
    pub fn shards_around<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> KeyShards<'_> {
        let (own, mut all) = (self.shards_of(keys), self.all_shards());
        all.places.retain(|at| own.places.contains(at) || !self.shards.all[*at].link.is_closed());
        all
    }

    /// For how long a proxy of the first release may go on answering with a key that was dropped.
    pub fn older_lease(&self) -> Duration {
        self.leases.iter().map(|leases| leases.older_lease()).max().unwrap_or_default()
    }

    /// Takes no more leases, so that no writer waits for this proxy once it has stopped.
    pub async fn resign(&self) {
        join_all(self.leases.iter().map(|leases| leases.resign()).collect::<Vec<_>>()).await;
    }

    fn all(&self) -> impl Iterator<Item = &Link> {
        let subscribers = self.listeners.iter().map(|listener| &*listener.subscriber);
        self.shards.all.iter().map(|shard| &*shard.link).chain(subscribers)
    }

    /// Resolves when any connection is lost.
    pub async fn closed(&self) {
        let closings: Vec<_> = self.all().map(|link| Box::pin(link.closed())).collect();
        select_all(closings).await;
    }

    pub fn is_closed(&self) -> bool {
        self.all().any(Link::is_closed)
    }

    pub fn close(&self) {
        self.all().for_each(Link::close);
    }
}

impl KeyShards<'_> {
    /// The earliest end of this proxy's leases on them.
    #[inline]
    pub fn own_lease(&self) -> LeaseEnd {
        let ends = self.places.iter().map(|&place| self.links.leases[place].own_lease());
        ends.min().unwrap_or(LeaseEnd::NO_LEASE)
    }

    /// For a script that is about to drop the keys.
    pub fn ask_for_acks(&self) -> AckRequest {
        AckRequest::new(self.places.iter().map(|&place| self.links.leases[place].clone()))
    }

    /// Returns once no proxy can answer with anything that was dropped there before the call.
    pub async fn wait_for_readers(&self) {
        let leases = || self.places.iter().map(|&place| &self.links.leases[place]);
        let others = AckRequest::afterwards(leases().cloned());
        if !tokio::join!(others.wait(), self.pass_barriers()).1 {
            // A connection is lost, and the watcher may not have ended the epoch yet.
            leases().for_each(|leases| leases.give_up_own_lease());
        }
    }

    /// False if a connection is lost.
    pub async fn pass_barriers(&self) -> bool {
        let barrier = |place: &usize| &self.links.listeners[*place].barrier;
        if let [only] = &self.places[..] {
            return barrier(only).pass().await;
        }
        let passing: Vec<_> = self.places.iter().map(|place| barrier(place).pass()).collect();
        Box::pin(join_all(passing)).await.into_iter().all(|passed| passed)
    }
}
