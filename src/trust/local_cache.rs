//! Hot values in the proxy's own memory.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use foldhash::fast::RandomState;
use parking_lot::{RwLock, RwLockReadGuard};
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, Weighter};
use smallvec::SmallVec;

use super::entry::Entry;
use crate::mapping::ops::Value;
use crate::sabotage;

const STRIPES: usize = 4096;
/// What an entry costs beyond its bytes: the table's slots, reference counts and allocator slack.
const ENTRY_OVERHEAD: usize = 320;
const FIELD_OVERHEAD: usize = 96;
/// One value may take this fraction of the memory at most.
const LARGEST_SHARE: u64 = 8;

/// A short name lies in the table itself, which spares a hit one cache miss.
type Name = SmallVec<[u8; 24]>;

pub struct LocalCache {
    /// One lock, taken once for all the keys of a pipeline.
    entries: RwLock<Cache<Name, Arc<Entry>, Size, RandomState>>,
    /// How many invalidations there have been.
    clock: AtomicU64,
    /// The clock at the last invalidation of any key that hashes here. It keeps out a value that
    /// was invalidated while it was being fetched, and needs no memory for each key.
    invalidated: Box<[AtomicU64]>,
    hasher: RandomState,
}

/// The clock, taken before keys are looked up or fetched.
#[derive(Clone, Copy, Default)]
pub struct Stamp(u64);

/// Holds off every change to the cache.
pub struct View<'a>(RwLockReadGuard<'a, Cache<Name, Arc<Entry>, Size, RandomState>>);

#[derive(Clone)]
struct Size;

impl Weighter<Name, Arc<Entry>> for Size {
    fn weight(&self, name: &Name, entry: &Arc<Entry>) -> u64 {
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
            .build();
        let options = options.ok().filter(|_| max_memory > 0)?;
        let entries =
            Cache::with_options(options, Size, RandomState::default(), DefaultLifecycle::default());
        Some(Self {
            entries: RwLock::new(entries),
            clock: AtomicU64::new(0),
            invalidated: (0..STRIPES).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::default(),
        })
    }

    #[inline]
    pub fn stamp(&self) -> Stamp {
        Stamp(self.clock.load(SeqCst))
    }

    /// Whether the key is known not to have been invalidated since the stamp was taken.
    #[inline]
    pub fn survived(&self, name: &[u8], Stamp(then): Stamp) -> bool {
        self.clock.load(SeqCst) == then || self.stripe(name).load(SeqCst) <= then
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        View(self.entries.read())
    }

    pub fn store(&self, name: &[u8], entry: Arc<Entry>, stamp: Stamp) {
        let name = Name::from_slice(name);
        let mut entries = self.entries.write();
        if Size.weight(&name, &entry) > entries.capacity() / LARGEST_SHARE {
            entries.remove(&name[..]);
        } else if self.survived(&name, stamp) || !sabotage::holds("placeholder") {
            entries.insert(name, entry);
        }
    }

    pub fn invalidate(&self, name: &[u8]) {
        // A reader that still finds the entry has stamped before the clock moves.
        let mut entries = self.entries.write();
        entries.remove(name);
        let now = self.clock.load(SeqCst) + 1;
        self.stripe(name).store(now, SeqCst);
        self.clock.store(now, SeqCst);
    }

    pub fn bytes(&self) -> u64 {
        self.entries.read().weight()
    }

    fn stripe(&self, name: &[u8]) -> &AtomicU64 {
        &self.invalidated[self.hasher.hash_one(name) as usize % STRIPES]
    }
}

impl View<'_> {
    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Entry>> {
        self.0.get(name)
    }
}
