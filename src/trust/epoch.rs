//! An epoch is a period in which the same maps are trusted and no connection is lost. A new one
//! starts with an empty local cache, and nothing begun in an old one can be stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::links::ShardLinks;
use super::local_cache::LocalCache;
use super::recent_drops::RecentDrops;
use crate::mapping::map::Map;

pub struct Epoch {
    pub id: String,
    pub links: Arc<ShardLinks>,
    pub local: Option<LocalCache>,
    pub drops: RecentDrops,
    fingerprints: foldhash::HashSet<u64>,
    started: Instant,
    /// How long after `started` the record is known to be within `max_staleness`.
    fresh_for_us: AtomicU64,
    ended: AtomicBool,
}

impl Epoch {
    pub fn new(
        id: String,
        links: Arc<ShardLinks>,
        fingerprints: impl Iterator<Item = u64>,
        max_memory: u64,
    ) -> Self {
        Self {
            id,
            links,
            local: LocalCache::new(max_memory),
            drops: RecentDrops::default(),
            fingerprints: fingerprints.collect(),
            started: Instant::now(),
            fresh_for_us: AtomicU64::new(0),
            ended: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn trusts(&self, map: &Map) -> bool {
        self.fingerprints.contains(&map.fingerprint)
    }

    #[inline]
    pub fn is_fresh(&self, now: Instant) -> bool {
        now - self.started < Duration::from_micros(self.fresh_for_us.load(SeqCst))
            && !self.has_ended()
    }

    /// `None` is for ever.
    pub fn set_fresh_until(&self, until: Option<Instant>) {
        let micros = until.map_or(u64::MAX, |until| (until - self.started).as_micros() as u64);
        self.fresh_for_us.store(micros, SeqCst);
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }

    pub fn end(&self) {
        self.ended.store(true, SeqCst);
    }
}
