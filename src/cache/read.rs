//! The first stop of a read: the local cache.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::entry::Entry;
use super::epoch::Epoch;
use super::{Cache, Failure};
use crate::mapping::map::{Key, Map};
use crate::sabotage;

/// A mapped key in normal form. Unlike `Key`, it costs no allocation.
pub struct Wanted<'a> {
    pub map: &'a Arc<Map>,
    pub name: Cow<'a, [u8]>,
}

pub type Read = Result<Arc<Entry>, Failure>;

impl Wanted<'_> {
    pub fn to_key(&self) -> Key {
        Key { map: self.map.clone(), name: Bytes::copy_from_slice(&self.name) }
    }
}

impl<'a> From<&'a Key> for Wanted<'a> {
    fn from(key: &'a Key) -> Self {
        Self { map: &key.map, name: Cow::Borrowed(&key.name) }
    }
}

impl Cache {
    /// Reads the keys. Those within each of `groups` come from one instant, and so do all
    /// mentions of one key.
    pub async fn read(&self, keys: &[Wanted<'_>], groups: &[Range<usize>]) -> Vec<Read> {
        let groups = if sabotage::holds("snapshot") { groups } else { &[] };
        let arrival = Instant::now();
        let epoch = self.trust.epoch(arrival);
        let mut hits = match &epoch {
            Some(epoch) => from_memory(epoch, keys, arrival, !groups.is_empty()).await,
            None => Vec::new(),
        };
        hits.resize(keys.len(), None);
        let mut fetched = Vec::new().into_iter();
        if hits.iter().any(Option::is_none) {
            let atomic = give_up_torn_hits(keys, groups, &mut hits);
            let missed = keys.iter().zip(&hits).filter(|(_, hit)| hit.is_none());
            // Boxed, so that a connection's state stays small while it only hits.
            fetched = Box::pin(self.fetch_missed(missed.map(|(key, _)| key).collect(), atomic))
                .await
                .into_iter();
        }
        let mut rest = &hits[..];
        for alike in keys.chunk_by(|a, b| Arc::ptr_eq(a.map, b.map)) {
            let found = rest.split_off(..alike.len()).unwrap_or_default();
            alike[0].map.stats.local_hits.add(found.iter().flatten().count() as u64);
        }
        let mut reads = Vec::with_capacity(keys.len());
        reads.extend(hits.into_iter().filter_map(|hit| hit.map(Ok).or_else(|| fetched.next())));
        reads
    }

    pub(super) async fn fetch_once_each(
        &self,
        wanted: Vec<&Wanted<'_>>,
        atomic: bool,
    ) -> Vec<Read> {
        if let [only] = wanted[..] {
            return self.fetch(&[only.to_key()], false).await;
        }
        let (mut places, mut keys) = (HashMap::default(), Vec::new());
        let place_of = |key| {
            let key: &Wanted = key;
            *places.entry(&key.name).or_insert_with(|| {
                keys.push(key.to_key());
                keys.len() - 1
            })
        };
        let places: Vec<_> = wanted.iter().copied().map(place_of).collect();
        let atomic = atomic && keys.len() > 1;
        let fetched = self.fetch(&keys, atomic).await;
        places.into_iter().map(|place| fetched[place].clone()).collect()
    }
}

/// An entry counts if it was there before a barrier and no invalidation has come for it by the
/// end of that barrier. All such entries were current together, when it was sent.
async fn from_memory(
    epoch: &Epoch,
    keys: &[Wanted<'_>],
    arrival: Instant,
    together: bool,
) -> Vec<Option<Arc<Entry>>> {
    let Some(local) = &epoch.local else {
        return Vec::new();
    };
    let barriers = epoch.links.barriers(keys.iter().map(|key| &*key.name));
    // Judged before the entries are looked up, so that the barrier's invalidations precede them.
    let covered = !together && barriers.cover(arrival);
    let (stamp, mut found) = (local.stamp(), Vec::with_capacity(keys.len()));
    {
        let view = local.view();
        for alike in keys.chunk_by(|a, b| Arc::ptr_eq(a.map, b.map)) {
            let vouched = epoch.vouches_for(alike[0].map);
            let usable = |entry: &&Arc<Entry>| vouched && entry.deadline > arrival;
            found.extend(alike.iter().map(|key| view.get(&key.name).filter(usable).cloned()));
        }
    }
    if found.iter().all(Option::is_none) {
        return found;
    }
    if !covered && !barriers.pass().await {
        epoch.end();
    }
    if epoch.has_ended() {
        return Vec::new();
    }
    for (key, entry) in keys.iter().zip(&mut found) {
        if !local.survived(&key.name, stamp) {
            *entry = None;
        }
    }
    found
}

/// Hits come from an earlier instant than what is fetched. Where that would show, all is fetched,
/// and this returns whether it must be from one instant.
fn give_up_torn_hits(
    keys: &[Wanted],
    groups: &[Range<usize>],
    hits: &mut [Option<Arc<Entry>>],
) -> bool {
    let mut torn = groups.iter().any(|group| hits[group.clone()].iter().any(Option::is_none));
    if !torn && hits.iter().any(Option::is_some) {
        let names =
            |hit: bool| keys.iter().zip(&*hits).filter(move |(_, found)| found.is_some() == hit);
        let missed: HashSet<_> = names(false).map(|(key, _)| &key.name).collect();
        torn = names(true).any(|(key, _)| missed.contains(&key.name));
    }
    if torn {
        hits.fill(None);
    }
    torn && !groups.is_empty()
}
