//! Hot values in the proxy's own memory.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};

use super::entry::Entry;
use crate::mapping::ops::Value;
use crate::sabotage;

const STRIPES: usize = 4096;
/// What an entry costs beyond its bytes: the table's slots, reference counts and allocator slack.
const ENTRY_OVERHEAD: usize = 320;
const FIELD_OVERHEAD: usize = 96;

pub struct LocalCache {
    entries: Cache<Box<[u8]>, Arc<Entry>, Size, RandomState>,
    stripes: Box<[Stripe]>,
    hasher: RandomState,
}

/// Counts the invalidations of the keys that hash to it. It does a placeholder's job in constant
/// memory: an unchanged count shows that a key has not been invalidated since.
#[derive(Default)]
struct Stripe {
    invalidations: AtomicU64,
    changing: Mutex<()>,
}

/// Taken before a key is looked up or fetched.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    stripe: usize,
    invalidations: u64,
}

#[derive(Clone)]
struct Size;

impl Weighter<Box<[u8]>, Arc<Entry>> for Size {
    fn weight(&self, name: &Box<[u8]>, entry: &Arc<Entry>) -> u64 {
        let value = match &entry.value {
            None => 0,
            Some(Value::String(string)) => string.len(),
            Some(Value::Hash(fields)) => fields.iter().map(|f| f.1.len() + FIELD_OVERHEAD).sum(),
        };
        // Allocators round sizes up by as much as an eighth.
        (ENTRY_OVERHEAD + name.len() + value + value / 8) as u64
    }
}

impl LocalCache {
    pub fn new(max_memory: u64) -> Option<Self> {
        let options = OptionsBuilder::new()
            .weight_capacity(max_memory)
            .estimated_items_capacity((max_memory / 1024).max(1) as usize)
            .shards(8)
            .build();
        let options = options.ok().filter(|_| max_memory > 0)?;
        Some(Self {
            entries: Cache::with_options(
                options,
                Size,
                RandomState::default(),
                DefaultLifecycle::default(),
            ),
            stripes: (0..STRIPES).map(|_| Stripe::default()).collect(),
            hasher: RandomState::default(),
        })
    }

    #[inline]
    pub fn stamp(&self, name: &[u8]) -> Stamp {
        let stripe = self.hasher.hash_one(name) as usize % STRIPES;
        Stamp { stripe, invalidations: self.stripes[stripe].invalidations.load(SeqCst) }
    }

    #[inline]
    pub fn survived(&self, stamp: Stamp) -> bool {
        self.stripes[stamp.stripe].invalidations.load(SeqCst) == stamp.invalidations
    }

    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<Arc<Entry>> {
        self.entries.get(name)
    }

    pub fn store(&self, name: &[u8], entry: Arc<Entry>, stamp: Stamp) {
        let _changing = self.stripes[stamp.stripe].changing.lock();
        if self.survived(stamp) || !sabotage::holds("placeholder") {
            self.entries.insert(name.into(), entry);
        }
    }

    pub fn invalidate(&self, name: &[u8]) {
        let stripe = &self.stripes[self.stamp(name).stripe];
        let _changing = stripe.changing.lock();
        // In this order: a reader that still finds the entry has then stamped before the count moves.
        self.entries.remove(name);
        stripe.invalidations.fetch_add(1, SeqCst);
    }

    pub fn bytes(&self) -> u64 {
        self.entries.weight()
    }
}
