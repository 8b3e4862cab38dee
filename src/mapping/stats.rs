//! Counts for each map, shown by TL.INFO and /metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use dashmap::DashMap;
use metrics::{Counter, counter};

#[derive(Debug)]
pub struct Stats {
    pub local_hits: Tally,
    pub redis_hits: Tally,
    pub loads: Tally,
    pub bypasses: Tally,
    pub refused_stores: Tally,
    pub writes: Tally,
}

/// A metrics counter cannot be read back, so a plain count goes with it.
#[derive(Debug)]
pub struct Tally(AtomicU64, Counter);

impl Stats {
    /// The same counts for a pattern however often its map is bound again.
    pub fn of(pattern: &str) -> Arc<Self> {
        static ALL: LazyLock<DashMap<String, Arc<Stats>>> = LazyLock::new(DashMap::new);
        let map = || pattern.to_owned();
        let tally = |counter| Tally(AtomicU64::new(0), counter);
        let reads = |source: &'static str| {
            tally(counter!("throughline_reads_total", "map" => map(), "source" => source))
        };
        let create = || Self {
            local_hits: reads("local"),
            redis_hits: reads("redis"),
            loads: reads("load"),
            bypasses: reads("bypass"),
            refused_stores: tally(counter!("throughline_refused_stores_total", "map" => map())),
            writes: tally(counter!("throughline_writes_total", "map" => map())),
        };
        ALL.entry(map()).or_insert_with(|| Arc::new(create())).clone()
    }
}

impl Tally {
    #[inline]
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
        self.1.increment(count);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
