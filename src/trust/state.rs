//! Whether this proxy may use the cache now, and if not, why.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::epoch::Epoch;
use super::leases::longest_lease;
use super::links::ShardLinks;
use super::record::Record;
use crate::config::LocalCacheConfig;
use crate::failure::Failure;
use crate::mapping::claim::STAND_IN_FINGERPRINT;
use crate::mapping::map::{Key, Map};

/// The trust record as it was last read, or why there is none.
pub type LatestRecord = Result<Arc<Record>, String>;

pub struct Trust {
    longest_lease: Duration,
    older_lease: Duration,
    pub(super) links: ArcSwapOption<ShardLinks>,
    pub(super) epoch: ArcSwapOption<Epoch>,
    /// The fingerprints of the maps whose keys are known to be the proxy's.
    owned: ArcSwap<HashSet<u64>>,
    pub(super) latest_record: watch::Sender<LatestRecord>,
    pub(super) reread: Notify,
    /// How many tasks want to hear of each heartbeat.
    pub(super) waiters: AtomicUsize,
    /// What stops this proxy from following, when it last tried.
    follow_error: Mutex<Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distrust {
    /// One of `Distrust::KINDS`, for a metric's label.
    pub kind: &'static str,
    pub explanation: String,
}

impl Distrust {
    pub const KINDS: [&str; 6] = [
        "redis_down",
        "unusable_map",
        "foreign_keys",
        "no_follower",
        "not_followed",
        "follower_behind",
    ];
}

impl Trust {
    pub fn new(config: &LocalCacheConfig) -> Self {
        Self {
            longest_lease: longest_lease(config),
            older_lease: config.older_read_lease,
            links: ArcSwapOption::empty(),
            epoch: ArcSwapOption::empty(),
            owned: ArcSwap::from_pointee(HashSet::from([STAND_IN_FINGERPRINT])),
            latest_record: watch::Sender::new(Err("not connected yet".into())),
            reread: Notify::new(),
            waiters: AtomicUsize::new(0),
            follow_error: Mutex::new(None),
        }
    }

    /// Removes keys that this proxy has just dropped from its own memory. Under a lease, its next
    /// read would not wait for Redis's notice.
    pub fn forget<'a>(&self, names: impl Iterator<Item = &'a [u8]>) {
        if let Some(local) = self.epoch.load().as_ref().and_then(|epoch| epoch.local.as_ref()) {
            names.for_each(|name| local.invalidate(name));
        }
    }

    /// Returns once no proxy can answer with anything that was dropped before the call.
    pub async fn wait_for_all_readers(&self) {
        match self.links.load_full() {
            Some(links) => links.all_shards().wait_for_readers().await,
            None => tokio::time::sleep(self.longest_lease).await,
        }
    }

    /// For how long a proxy of the first release may go on answering with a key that was dropped.
    pub fn older_lease(&self) -> Duration {
        self.links.load().as_ref().map_or(self.older_lease, |links| links.older_lease())
    }

    /// Such a proxy takes a lease without telling anyone, so only time ends it.
    pub async fn outlast_older_leases(&self) {
        let lease = self.older_lease();
        if !lease.is_zero() {
            tokio::time::sleep(lease).await;
        }
    }

    /// The epoch, if a read that arrives at `now` may use it.
    #[inline]
    pub fn epoch(&self, now: Instant) -> Option<Arc<Epoch>> {
        self.epoch.load_full().filter(|epoch| epoch.is_fresh(now))
    }

    /// The epoch, however far behind the follower is. That is enough to store in.
    pub fn latest_epoch(&self) -> Option<Arc<Epoch>> {
        self.epoch.load_full().filter(|epoch| !epoch.has_ended())
    }

    /// Stops using an epoch until the record has been read again.
    pub fn doubt(&self, epoch: &Epoch) {
        epoch.end();
        self.reread.notify_one();
    }

    pub fn links(&self) -> Result<Arc<ShardLinks>, Failure> {
        self.links.load_full().ok_or_else(|| {
            let cause = self.latest_record.borrow().as_ref().err().cloned();
            Failure::new(format!("Redis: {}", cause.as_deref().unwrap_or("reconnecting")))
        })
    }

    /// The connections, for dropping these keys.
    pub fn links_for<'a>(
        &self,
        mut keys: impl Iterator<Item = &'a Key>,
    ) -> Result<Arc<ShardLinks>, Failure> {
        let links = self.links()?;
        keys.try_for_each(|key| self.require_ownership(&key.map))?;
        Ok(links)
    }

    pub fn require_ownership(&self, map: &Map) -> Result<(), Failure> {
        if self.owns(map) { Ok(()) } else { Err(Failure::new(foreign_keys(map))) }
    }

    pub fn owns(&self, map: &Map) -> bool {
        self.owned.load().contains(&map.fingerprint)
    }

    pub fn own(&self, fingerprints: impl Iterator<Item = u64>) {
        let added: Vec<_> = fingerprints.collect();
        self.owned.rcu(|owned| owned.iter().chain(&added).copied().collect::<HashSet<_>>());
    }

    pub fn disown(&self, map: &Map) {
        self.owned.rcu(|owned| &**owned - &HashSet::from([map.fingerprint]));
    }

    pub fn record_updates(&self) -> watch::Receiver<LatestRecord> {
        self.latest_record.subscribe()
    }

    pub fn reread(&self) {
        self.reread.notify_one();
    }

    /// Waits for a record that passes `test`, and reads the record at each heartbeat meanwhile.
    pub async fn wait_for(&self, mut test: impl FnMut(&Record) -> bool) {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.waiters.fetch_add(1, SeqCst);
        let _waiting = Waiting(&self.waiters);
        let _ = self
            .record_updates()
            .wait_for(|latest_record| latest_record.as_ref().is_ok_and(|record| test(record)))
            .await;
    }

    /// Resolves at the next read that finds no record.
    pub async fn record_lost(&self) {
        let mut records = self.record_updates();
        while records.changed().await.is_ok()
            && !matches!(&*records.borrow(), Ok(r) if r.epoch.is_none())
        {}
    }

    /// Returns whether it differs from the last one.
    pub fn set_follow_error(&self, follow_error: Option<String>) -> bool {
        let mut known = self.follow_error.lock();
        let is_new = *known != follow_error;
        *known = follow_error;
        is_new
    }

    /// Why reads of `map` go to Postgres, if they do.
    pub fn distrust(&self, map: &Map) -> Option<Distrust> {
        if self.epoch(Instant::now()).is_some_and(|epoch| epoch.trusts(map)) {
            return None;
        }
        let follow_error = self.follow_error.lock().clone();
        let (kind, explanation) = match &*self.latest_record.borrow() {
            Err(cause) => ("redis_down", format!("Redis cannot be used: {cause}")),
            Ok(_) if !self.owns(map) => ("foreign_keys", foreign_keys(map)),
            Ok(record) if !record.has_leader() => {
                let cause = follow_error.as_deref().unwrap_or("one is being elected");
                ("no_follower", format!("no proxy is following Postgres: {cause}"))
            }
            Ok(record) if !record.fingerprints.contains(&map.fingerprint) => {
                let cause = follow_error.as_deref().unwrap_or(
                    "it is starting or purging, or its maps differ from this proxy's, as during a deploy",
                );
                ("not_followed", format!("the follower does not list '{}' as trusted: {cause}", map.config.key))
            }
            Ok(_) => (
                "follower_behind",
                "no recent heartbeat has come through the WAL; look for a very large transaction, a \
                 commit that waits for a standby, or a stalled follower"
                    .into(),
            ),
        };
        Some(Distrust { kind, explanation })
    }

    pub fn epoch_id(&self) -> Option<String> {
        self.latest_epoch().map(|epoch| epoch.id.clone())
    }

    pub fn lag(&self) -> Option<Duration> {
        let latest_record = self.latest_record.borrow();
        latest_record.as_ref().ok().filter(|record| record.as_of_us > 0).map(|record| record.lag())
    }

    pub fn local_bytes(&self) -> u64 {
        self.latest_epoch().and_then(|epoch| Some(epoch.local.as_ref()?.bytes())).unwrap_or(0)
    }
}

fn foreign_keys(map: &Map) -> String {
    format!(
        "the keys of '{}' are not known to be the proxy's; if Redis held such keys first, start \
         once with --purge-existing-keys",
        map.config.key
    )
}
