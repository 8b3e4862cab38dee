//! A read that the local cache could not answer: Redis, and then Postgres.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashSet;
use futures_util::future::join_all;

use super::copies::{Acquired, Filling, Token};
use super::entry::Entry;
use super::epoch::Epoch;
use super::loader::Loaded;
use super::local::Stamp;
use super::read::Read;
use super::scripts::MAX_KEYS;
use super::{Cache, Failure};
use crate::mapping::map::Key;
use crate::postgres::DbError;
use crate::sabotage;

/// How long a reader leaves a load to another proxy, which may have died.
const PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// The keys that this proxy is loading under a token.
pub type Loading = DashSet<Bytes, foldhash::fast::RandomState>;

/// A key that must come from Postgres.
struct Miss<'a> {
    place: usize,
    token: Option<(Token, Stamp)>,
    _loading: Option<LoadingMark<'a>>,
}

struct LoadingMark<'a>(&'a Loading, Bytes);

impl Drop for LoadingMark<'_> {
    fn drop(&mut self) {
        self.0.remove(&self.1);
    }
}

impl Miss<'_> {
    fn bypass(place: usize) -> Self {
        Self { place, token: None, _loading: None }
    }
}

struct Fetch<'a> {
    cache: &'a Cache,
    keys: &'a [Key],
    epoch: Option<Arc<Epoch>>,
    atomic: bool,
    /// Set once a standby's answer has had to be discarded.
    from_primary: bool,
    /// When it first found another reader loading.
    waiting_since: Option<Instant>,
    reads: Vec<Option<Read>>,
}

impl Cache {
    /// `keys` are distinct. With `atomic`, all come from one script call or one snapshot.
    pub(super) async fn fetch(
        &self,
        keys: Vec<Key>,
        epoch: Option<Arc<Epoch>>,
        atomic: bool,
    ) -> Vec<Read> {
        let epoch = epoch.filter(|_| keys.len() <= MAX_KEYS);
        let (started, reads) = (Instant::now(), vec![None; keys.len()]);
        let mut fetch = Fetch {
            cache: self,
            keys: &keys,
            epoch,
            atomic,
            from_primary: false,
            waiting_since: None,
            reads,
        };
        let mut open: Vec<_> = (0..keys.len()).collect();
        let mut pause = Duration::from_millis(1);
        loop {
            fetch.round(&open).await;
            open.retain(|&place| fetch.reads[place].is_none());
            if open.is_empty() || started.elapsed() > self.database.timeout {
                break;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        let timed_out = || Err(Failure::from(DbError::timed_out()));
        fetch.reads.into_iter().map(|read| read.unwrap_or_else(timed_out)).collect()
    }
}

impl<'a> Fetch<'a> {
    /// Settles each open key, except those that another reader is loading.
    async fn round(&mut self, open: &[usize]) {
        let asked = Instant::now();
        let epoch = self.epoch.clone().filter(|epoch| !epoch.has_ended());
        let vouched =
            |&&place: &&usize| epoch.as_ref().is_some_and(|e| e.vouches_for(&self.keys[place].map));
        let (trusted, untrusted): (Vec<usize>, Vec<usize>) = open.iter().partition(vouched);
        let mut misses: Vec<_> = untrusted.into_iter().map(Miss::bypass).collect();
        if let Some(epoch) = epoch.filter(|_| !trusted.is_empty()) {
            self.acquire(&epoch, &trusted, asked, &mut misses).await;
        }
        if !misses.is_empty() {
            self.load(misses, asked).await;
        }
    }

    async fn acquire(
        &mut self,
        epoch: &Epoch,
        places: &[usize],
        asked: Instant,
        misses: &mut Vec<Miss<'a>>,
    ) {
        let keys: Vec<_> = places.iter().map(|&place| self.keys[place].clone()).collect();
        let stamp = |key: &Key| epoch.local.as_ref().map(|local| local.stamp(&key.name));
        let stamps: Vec<_> = keys.iter().map(|key| stamp(key).unwrap_or_default()).collect();
        // Judged before asking: a load of this proxy's that ends meanwhile makes the answer obsolete.
        let impatient = self.waiting_since.is_some_and(|since| since.elapsed() > PATIENCE);
        let takes_over = |key: &Key| impatient && !self.cache.loading.contains(&key.name);
        let take_overs: Vec<_> = keys.iter().map(takes_over).collect();
        let Ok(Some(answers)) = epoch.acquires.submit(keys, places.len()).await else {
            self.cache.trust.doubt(epoch);
            misses.extend(places.iter().copied().map(Miss::bypass));
            return;
        };
        let all_cached =
            misses.is_empty() && answers.iter().all(|a| matches!(a, Acquired::Copy(..)));
        // Two shards answer at two instants.
        let shard = |&place: &usize| epoch.links.shards.place(&self.keys[place].name);
        let spans_shards = || places.windows(2).any(|pair| shard(&pair[0]) != shard(&pair[1]));
        let needs_snapshot = self.atomic && (!all_cached || spans_shards());
        for (((&place, stamp), takes_over), answer) in
            places.iter().zip(stamps).zip(take_overs).zip(answers)
        {
            let key = &self.keys[place];
            match answer {
                Acquired::Copy(value, life) => {
                    let entry = Arc::new(Entry { value, deadline: asked + life });
                    if let Some(local) = &epoch.local {
                        local.store(&key.name, entry.clone(), stamp);
                    }
                    if needs_snapshot {
                        misses.push(Miss::bypass(place));
                        continue;
                    }
                    key.map.stats.redis_hits.add(1);
                    self.reads[place] = Some(Ok(entry));
                }
                Acquired::Granted(token) => {
                    misses.push(Miss {
                        place,
                        token: Some((token, stamp)),
                        _loading: self.mark(key),
                    });
                }
                Acquired::Loading(token) if !needs_snapshot => {
                    self.waiting_since.get_or_insert_with(Instant::now);
                    if let Some(mark) = takes_over.then(|| self.mark(key)).flatten() {
                        misses.push(Miss {
                            place,
                            token: Some((token, stamp)),
                            _loading: Some(mark),
                        });
                    }
                }
                _ => misses.push(Miss::bypass(place)),
            }
        }
    }

    /// `None` if this proxy is loading the key already.
    fn mark(&self, key: &Key) -> Option<LoadingMark<'a>> {
        let loading = &self.cache.loading;
        loading.insert(key.name.clone()).then(|| LoadingMark(loading, key.name.clone()))
    }

    async fn load(&mut self, mut misses: Vec<Miss<'a>>, asked: Instant) {
        let keys = self.keys;
        let map_of = |miss: &Miss| keys[miss.place].map.fingerprint;
        misses.sort_by_key(map_of);
        let atomic = self.atomic;
        let parts: Vec<_> = misses.chunk_by(|a, b| atomic || map_of(a) == map_of(b)).collect();
        let standby = self.cache.standby_loader.as_ref().filter(|loader| {
            !self.from_primary
                && loader.may_use_standby()
                && misses.iter().all(|miss| miss.token.is_some())
        });
        let load = |part: &&[Miss]| {
            let keys = part.iter().map(|m| keys[m.place].clone()).collect();
            self.cache.load_current(standby.unwrap_or(&self.cache.loader), keys, atomic)
        };
        let results = join_all(parts.iter().map(load)).await;

        let mut fillings = Vec::new();
        for (part, result) in parts.iter().zip(results) {
            let mut result = result.map(Vec::into_iter);
            for miss in *part {
                let key = &keys[miss.place];
                let copy = result.as_mut().map_err(|failure| failure.clone()).map(|rows| {
                    let Loaded { value, row_expiry, now_ms, .. } = rows.next().unwrap_or_default();
                    let life = key.map.life_of_copy(row_expiry, now_ms);
                    (Arc::new(Entry { value, deadline: asked + life }), life)
                });
                self.reads[miss.place] = Some(copy.clone().map(|(entry, _)| entry));
                let stats = &key.map.stats;
                if miss.token.is_some() { &stats.loads } else { &stats.bypasses }.add(1);
                if let Some((token, _)) = &miss.token {
                    fillings.push(Filling {
                        name: key.name.clone(),
                        token: token.clone(),
                        copy: copy.ok(),
                    });
                }
            }
        }
        let all_stored = self.fill(&misses, fillings).await == misses.len();
        let all_read = || misses.iter().all(|miss| matches!(self.reads[miss.place], Some(Ok(_))));
        if !all_stored && standby.is_some() && all_read() {
            // A write is under way, and a standby can show it before the primary does.
            self.from_primary = true;
            misses.iter().for_each(|miss| self.reads[miss.place] = None);
        } else if !all_stored && sabotage::holds("reader-wait") {
            // What was read may be newer than what a leased read elsewhere can still return.
            self.cache.outlast_read_leases(Instant::now()).await;
        }
    }

    /// Returns how many were stored.
    async fn fill(&self, misses: &[Miss<'a>], fillings: Vec<Filling>) -> usize {
        let Some(epoch) = self.epoch.as_ref().filter(|_| !fillings.is_empty()) else {
            return 0;
        };
        let weight = fillings.len();
        let verdicts = epoch.fills.submit(fillings, weight).await.unwrap_or_default();
        let holders = misses.iter().filter_map(|miss| Some((miss.place, miss.token.as_ref()?.1)));
        for ((place, stamp), &stored) in holders.zip(&verdicts) {
            let key = &self.keys[place];
            match (&self.reads[place], &epoch.local) {
                (Some(Ok(_)), _) if !stored => key.map.stats.refused_stores.add(1),
                (Some(Ok(entry)), Some(local)) => local.store(&key.name, entry.clone(), stamp),
                _ => {}
            }
        }
        verdicts.iter().filter(|&&stored| stored).count()
    }
}
