//! The first stop of a read: the local cache.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::join;

use crate::failure::Failure;
use crate::mapping::map::{Key, Map};
use crate::sabotage;
use crate::trust::epoch::Epoch;
use crate::trust::leases::LeaseEnd;
use crate::trust::links::KeyShards;
use crate::trust::local_cache::{LocalCache, Stamp};
use crate::trust::{Entry, Trust};

/// A mapped key in normal form. Unlike `Key`, it costs no allocation.
pub struct KeyRef<'a> {
    pub map: &'a Arc<Map>,
    pub name: Cow<'a, [u8]>,
}

pub type Read = Result<Arc<Entry>, Failure>;

impl KeyRef<'_> {
    pub fn to_key(&self) -> Key {
        Key { map: self.map.clone(), name: Bytes::copy_from_slice(&self.name) }
    }
}

impl<'a> From<&'a Key> for KeyRef<'a> {
    fn from(key: &'a Key) -> Self {
        Self { map: &key.map, name: Cow::Borrowed(&key.name) }
    }
}

/// Whether a read lease is enough to answer from memory. Without one, a read passes a barrier, and
/// so shows even those drops that no writer has waited for yet.
#[derive(Clone, Copy, PartialEq)]
pub enum Lease {
    Used,
    Ignored,
}

/// Where the keys come from that the local cache does not have.
pub trait Fetch: Sync {
    /// A key may be named twice. With `atomic`, all come from one instant.
    fn fetch_missed(
        &self,
        wanted: Vec<&KeyRef<'_>>,
        atomic: bool,
    ) -> impl Future<Output = Vec<Read>> + Send;
}

/// Reads the keys. Those within each of `groups` come from one instant.
pub async fn read(
    trust: &Trust,
    source: &impl Fetch,
    keys: &[KeyRef<'_>],
    groups: &[Range<usize>],
    lease: Lease,
) -> Vec<Read> {
    let groups = if sabotage::holds("snapshot") { groups } else { &[] };
    let arrival = Instant::now();
    let epoch = trust.epoch(arrival);
    let mut reads = Vec::with_capacity(keys.len());
    let together = !groups.is_empty();
    let hits = epoch
        .as_deref()
        .and_then(|e| LocalHits::new(e, keys, arrival, together, lease, &mut reads));
    reads.resize(keys.len(), None);
    // Hits are from an earlier instant than what is fetched, so a group cannot mix the two.
    let is_torn = |reads: &[Option<Read>]| {
        groups.iter().any(|group| reads[group.clone()].iter().any(Option::is_none))
    };
    let mut fetched = Vec::new();
    if let Some(hits) = hits.filter(|_| !is_torn(&reads)) {
        // Futures are boxed, so that a connection's state stays small while it only hits.
        match together || reads.iter().all(Option::is_some) {
            true => hits.wait().await,
            false => {
                let rest = fetch_rest(source, keys, &reads, false);
                fetched = Box::pin(join(hits.wait(), rest)).await.1;
            }
        }
        hits.discard_invalidated(keys, &mut reads);
    }
    let atomic = is_torn(&reads);
    if atomic {
        reads.fill(None);
    }
    count_local_hits(keys, &reads);
    for (place, read) in fetched {
        reads[place] = Some(read);
    }
    if reads.iter().any(Option::is_none) {
        for (place, read) in Box::pin(fetch_rest(source, keys, &reads, atomic)).await {
            reads[place] = Some(read);
        }
    }
    let mut all = Vec::with_capacity(keys.len());
    all.extend(reads.into_iter().flatten());
    all
}

/// Returns each read that is lacking, with its place.
async fn fetch_rest(
    source: &impl Fetch,
    keys: &[KeyRef<'_>],
    reads: &[Option<Read>],
    atomic: bool,
) -> Vec<(usize, Read)> {
    let places = || (0..keys.len()).filter(|&place| reads[place].is_none());
    let fetched = source.fetch_missed(places().map(|place| &keys[place]).collect(), atomic).await;
    places().zip(fetched).collect()
}

/// Entries found in memory. One counts if it was there before a barrier and no invalidation has
/// come for it by the end of that barrier. All such entries were current together, when it was
/// sent.
struct LocalHits<'a> {
    epoch: &'a Epoch,
    local: &'a LocalCache,
    stamp: Stamp,
    /// `None` if a read lease covers them.
    barriers: Option<KeyShards<'a>>,
}

impl<'a> LocalHits<'a> {
    /// Appends what it finds to `reads`. `None` if that is nothing.
    fn new(
        epoch: &'a Epoch,
        keys: &[KeyRef],
        arrival: Instant,
        together: bool,
        lease: Lease,
        reads: &mut Vec<Option<Read>>,
    ) -> Option<Self> {
        let local = epoch.local.as_ref()?;
        let shards = epoch.links.shards_of(keys.iter().map(|key| &*key.name));
        // Read before the entries are, since a lease covers only what is in memory once it starts.
        let mut lease_end = shards.own_lease();
        let (stamp, view) = (local.stamp(), local.view());
        for same_map in by_map(keys) {
            if lease == Lease::Ignored || !may_use_lease(same_map[0].map, together) {
                lease_end = LeaseEnd::NO_LEASE;
            }
            let trusted = epoch.trusts(same_map[0].map);
            let usable = |entry: &&Arc<Entry>| trusted && entry.deadline > arrival;
            reads.extend(
                same_map.iter().map(|key| view.get(&key.name).filter(usable).cloned().map(Ok)),
            );
        }
        let barriers = (!lease_end.is_ahead()).then_some(shards);
        reads.iter().any(Option::is_some).then_some(Self { epoch, local, stamp, barriers })
    }

    async fn wait(&self) {
        if let Some(barriers) = &self.barriers
            && !barriers.pass_barriers().await
        {
            self.epoch.end();
        }
    }

    /// Goes in order, so that a later mention of a key is never the older.
    fn discard_invalidated(&self, keys: &[KeyRef], reads: &mut [Option<Read>]) {
        let has_ended = self.epoch.has_ended();
        for (key, read) in keys.iter().zip(reads) {
            if has_ended || !self.local.survived(&key.name, self.stamp) {
                *read = None;
            }
        }
    }
}

/// Only a row's writer collects its acks before the change can be seen. A queued write must still be
/// linearizable, and an `aside` write atomic to those who read its keys together.
fn may_use_lease(map: &Map, together: bool) -> bool {
    !map.queues_writes() && (map.loads_rows() || !together)
}

fn by_map<'a, 'k>(keys: &'a [KeyRef<'k>]) -> impl Iterator<Item = &'a [KeyRef<'k>]> {
    keys.chunk_by(|a, b| Arc::ptr_eq(a.map, b.map))
}

fn count_local_hits(keys: &[KeyRef], mut reads: &[Option<Read>]) {
    for same_map in by_map(keys) {
        let found = reads.split_off(..same_map.len()).unwrap_or_default();
        same_map[0].map.stats.local_hits.add(found.iter().flatten().count() as u64);
    }
}
