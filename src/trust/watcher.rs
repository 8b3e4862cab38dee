//! Keeps the connections to Redis open, and this proxy's trust in step with the record.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::epoch::Epoch;
use super::links::ShardLinks;
use super::ownership::{Ownership, wait_for_claims};
use super::record::Record;
use super::state::Trust;
use super::tracking::Tracking;
use crate::config::{LiveConfig, Source};
use crate::redis::{Endpoint, RedisError};
use crate::sabotage;
use crate::store::Names;
use crate::store::notice::Notice;

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub struct Watcher {
    config: Arc<LiveConfig>,
    trust: Arc<Trust>,
    ownership: Arc<Ownership>,
    tracking: Arc<Tracking>,
    endpoint: Arc<Endpoint>,
    names: Arc<Names>,
    /// The first Redis that this proxy saw, and its time then. The proxy must show every write
    /// committed before its start, so only a later heartbeat counts.
    first_seen: Option<(String, i64)>,
    /// The names that a Cluster's shards have used, by their hash tag.
    names_seen: HashMap<String, Arc<Names>>,
}

impl Watcher {
    pub fn new(
        config: &Arc<LiveConfig>,
        trust: &Arc<Trust>,
        ownership: &Arc<Ownership>,
        tracking: &Arc<Tracking>,
    ) -> Self {
        Self {
            config: config.clone(),
            trust: trust.clone(),
            ownership: ownership.clone(),
            tracking: tracking.clone(),
            endpoint: ownership.endpoint.clone(),
            names: ownership.names.clone(),
            first_seen: None,
            names_seen: HashMap::new(),
        }
    }

    pub async fn run(mut self) {
        loop {
            tokio::select! {
                biased;
                () = self.config.wait_for_maps() => {}
                () = wait_for_claims(&self.ownership) => {}
            }
            let (cause, is_partial) = match self.connect().await {
                Ok(links) => {
                    let pause = self.endpoint.pause.clone();
                    tokio::select! {
                        cause = self.watch(&links) => (cause, links.shards.layout.is_some()),
                        never = links.keep_leases(&pause) => match never {},
                    }
                }
                Err(error) => (error, false),
            };
            // The rest of a Cluster still takes writes.
            if !is_partial && let Some(links) = self.trust.links.swap(None) {
                links.close();
            }
            self.replace_epoch(None);
            self.trust
                .latest_record
                .send_modify(|latest_record| *latest_record = Err(cause.to_string()));
            tokio::select! {
                () = tokio::time::sleep(RECONNECT_PAUSE) => {}
                () = self.trust.reread.notified(), if is_partial => {}
            }
        }
    }

    async fn connect(&self) -> Result<Arc<ShardLinks>, RedisError> {
        let (trust, tracking) = (self.trust.clone(), self.tracking.clone());
        let on_notice = move |notice: Notice| {
            let epoch = trust.epoch.load();
            match notice {
                Notice::Dropped(names) => {
                    let local = epoch.as_ref().and_then(|epoch| epoch.local.as_ref());
                    for name in names.split(|&byte| byte == 0) {
                        local.inspect(|local| local.invalidate(name));
                        epoch.iter().for_each(|epoch| epoch.drops.record(name));
                        tracking.dropped(name);
                    }
                }
                Notice::NewEpoch => {
                    epoch.iter().for_each(|epoch| epoch.end());
                    trust.reread();
                }
                Notice::Heartbeat => {
                    let fresh = epoch.as_ref().is_some_and(|epoch| epoch.is_fresh(Instant::now()));
                    if !fresh || trust.waiters.load(SeqCst) > 0 {
                        trust.reread();
                    }
                }
                Notice::Election => trust.reread(),
            }
        };
        let config = self.config.get().local_cache;
        let previous = self.trust.links.load_full();
        let links =
            ShardLinks::open(&self.endpoint, &self.names, &config, previous.as_deref(), on_notice);
        let links = links.await?;
        if let Some(previous) = &previous {
            previous.shards.dismiss_those_not_in(&links.shards).await;
        }
        Ok(Arc::new(links))
    }

    /// Returns why the connections were lost.
    async fn watch(&mut self, links: &Arc<ShardLinks>) -> RedisError {
        self.trust.links.store(Some(links.clone()));
        let all_names = links.shards.all.iter().map(|shard| &shard.names);
        self.names_seen.extend(all_names.map(|names| (names.tag.clone(), names.clone())));
        loop {
            let read = tokio::select! {
                biased;
                read = self.read(links) => read,
                () = links.closed() => Err(RedisError::unavailable("the connection was lost")),
            };
            if let Err(error) = read {
                return error;
            }
            tokio::select! {
                () = self.trust.reread.notified() => {}
                () = tokio::time::sleep(self.config.get().changes.heartbeat_interval()) => {}
                () = links.closed() => {}
            }
        }
    }

    async fn read(&mut self, links: &Arc<ShardLinks>) -> Result<(), RedisError> {
        let record = Record::read(&links.shards).await?;
        self.ownership.keep_claims_announced(&links.shards, &record).await?;
        if self.config.get().maps.is_empty() && !self.ownership.has_claims() {
            return Err(RedisError::unavailable("no proxy has a map"));
        }
        if record.is_moving {
            return Err(RedisError::unavailable("the Cluster is resharding or failing over"));
        }
        self.remove_abandoned_keys(links).await?;
        if links.is_closed() {
            return Err(RedisError::unavailable("the connection was lost"));
        }
        let current =
            self.trust.latest_epoch().filter(|epoch| Some(&epoch.id) == record.epoch.as_ref());
        let epoch = current.or_else(|| {
            let max_memory = self.config.get().local_cache.max_memory;
            let maps = record.fingerprints.iter().copied();
            let epoch = record
                .epoch
                .clone()
                .map(|id| Arc::new(Epoch::new(id, links.clone(), maps, max_memory)));
            self.replace_epoch(epoch.clone());
            epoch
        });
        let fresh_until = self.fresh_until(&record);
        epoch.inspect(|epoch| epoch.set_fresh_until(fresh_until));
        if self
            .trust
            .epoch(Instant::now() + self.config.get().changes.heartbeat_interval())
            .is_none()
        {
            self.tracking.drop_all();
        }
        self.trust.latest_record.send_modify(|latest_record| *latest_record = Ok(Arc::new(record)));
        Ok(())
    }

    /// A node changes its tag when that slot leaves it, and leaves the proxy's keys behind.
    async fn remove_abandoned_keys(&mut self, links: &ShardLinks) -> Result<(), RedisError> {
        let in_use = |tag: &String| links.shards.all.iter().any(|shard| shard.names.tag == *tag);
        let abandoned: Vec<_> = self.names_seen.extract_if(|tag, _| !in_use(tag)).collect();
        for (_, names) in abandoned {
            let Names { trust, guards, absent, ledger, owned, .. } = &*names;
            let unlink = ["UNLINK", trust, guards, absent, ledger, owned];
            links.shards.of(trust.as_bytes()).link.call(&unlink).await?;
        }
        Ok(())
    }

    /// `None` is for ever.
    fn fresh_until(&mut self, record: &Record) -> Option<Instant> {
        let config = self.config.get();
        if config.changes.source == Source::ProxyOnly || !sabotage::holds("staleness") {
            return None;
        }
        let (identity, seen_at) =
            self.first_seen.get_or_insert_with(|| (record.identity.clone(), record.now_us));
        if *identity != record.identity || *seen_at > record.now_us {
            identity.clone_from(&record.identity);
            *seen_at = record.now_us;
        }
        // A leased read may be one lease behind on top of this.
        let bound = config.changes.max_staleness.min(record.max_staleness);
        let left = bound.saturating_sub(config.local_cache.read_lease).saturating_sub(record.lag());
        let shows_start = record.as_of_us >= *seen_at || !sabotage::holds("fresh-start");
        Some(record.asked + if shows_start { left } else { Duration::ZERO })
    }

    fn replace_epoch(&self, epoch: Option<Arc<Epoch>>) {
        if let Some(old) = self.trust.epoch.swap(epoch) {
            old.end();
            self.tracking.drop_all();
        }
    }
}
