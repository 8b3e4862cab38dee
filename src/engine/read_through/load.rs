//! Some of a batch's misses: one SELECT, one `fill`, and the answers to their readers.

use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot::Sender;

use super::request::{Answer, Answers, LoadPolicy};
use super::sources::Sources;
use crate::copies::fill::{self, Filling, Token};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::rows::loader::{Loaded, Loader};
use crate::sabotage;
use crate::trust::epoch::Epoch;
use crate::trust::local_cache::Stamp;
use crate::trust::tracking::Tracking;
use crate::trust::{Entry, Trust};

/// From this many readers on, they are answered while `fill` is on its way, where that is safe.
const MANY_READERS: usize = 4;

/// What every load works with.
pub struct LoadServices {
    pub sources: Sources,
    pub trust: Arc<Trust>,
    pub tracking: Arc<Tracking>,
    pub tokens: TokensInUse,
}

/// The epoch and the clocks just before a batch asked Redis.
#[derive(Clone)]
pub struct ReadContext {
    pub epoch: Option<Arc<Epoch>>,
    pub asked: Instant,
    stamp: Stamp,
}

impl ReadContext {
    pub fn new(epoch: Option<Arc<Epoch>>, asked: Instant) -> Self {
        let local = epoch.as_ref().and_then(|epoch| epoch.local.as_ref());
        Self { stamp: local.map(|local| local.stamp()).unwrap_or_default(), epoch, asked }
    }

    pub fn keep_locally(&self, key: &Key, entry: &Arc<Entry>) {
        if let Some(local) = self.epoch.as_ref().and_then(|epoch| epoch.local.as_ref()) {
            local.store(&key.name, entry.clone(), self.stamp);
        }
    }
}

/// The tokens that this proxy is loading under, once for each load.
#[derive(Default)]
pub struct TokensInUse(Mutex<Vec<Token>>);

impl TokensInUse {
    pub fn all(&self) -> Vec<Token> {
        self.0.lock().clone()
    }

    fn release(&self, tokens: &[Token]) {
        let mut all = self.0.lock();
        for token in tokens {
            if let Some(place) = all.iter().position(|known| known == token) {
                all.swap_remove(place);
            }
        }
    }
}

/// Where a reader's answer for one key comes from.
pub enum AnswerSource {
    Known(Answer),
    /// A position among the load's keys.
    Loaded(usize),
}

impl AnswerSource {
    pub fn known(self) -> Option<Answer> {
        match self {
            Self::Known(answer) => Some(answer),
            Self::Loaded(_) => None,
        }
    }
}

/// For each key of a load, its entry, or `None` if the row is too large to share the load.
type Entries = Vec<Option<Arc<Entry>>>;

type Reader = (SmallVec<[AnswerSource; 1]>, Sender<Answers>);

/// Readers may share a load only if these are equal for all of them.
#[derive(Clone, Copy, PartialEq)]
pub struct LoadGroup {
    /// The fingerprint of a load's one map, so that a locked table holds up only its own readers.
    /// `None` for a load that is not shared.
    map: Option<u64>,
    atomic: bool,
    from_standby: bool,
}

impl LoadGroup {
    pub fn new(
        key: &Key,
        policy: LoadPolicy,
        from_standby: bool,
        may_have_pending_write: bool,
    ) -> Self {
        // A pending write that this proxy cannot decode must fail only the readers of its key.
        let is_queued = may_have_pending_write && sabotage::holds("behind-unshared-load");
        let map = (policy == LoadPolicy::Shared && !is_queued).then_some(key.map.fingerprint);
        Self { map, atomic: policy.is_atomic(), from_standby }
    }
}

/// Every reader arrived before the SELECT is sent, so all may share it.
pub struct Load {
    group: LoadGroup,
    keys: IndexMap<Key, Option<Token>, RandomState>,
    readers: Vec<Reader>,
}

impl Load {
    /// The position of the load for a reader.
    pub fn choose(loads: &mut Vec<Self>, group: LoadGroup) -> usize {
        loads.iter().position(|load| load.is_open_to(group)).unwrap_or_else(|| {
            loads.push(Self { group, keys: IndexMap::default(), readers: Vec::new() });
            loads.len() - 1
        })
    }

    pub fn is_open_to(&self, group: LoadGroup) -> bool {
        group.map.is_some() && self.group == group
    }

    pub fn add(&mut self, key: &Key, token: Option<Token>) -> AnswerSource {
        let known = self.keys.entry(key.clone());
        let (place, stats) = (known.index(), &key.map.stats);
        let held = known.or_default();
        match (token, &*held) {
            (_, Some(_)) => stats.redis_hits.add(1),
            (Some(_), None) => stats.loads.add(1),
            (None, None) => stats.bypasses.add(1),
        }
        *held = held.or(token);
        AnswerSource::Loaded(place)
    }

    pub fn add_reader(&mut self, parts: SmallVec<[AnswerSource; 1]>, sender: Sender<Answers>) {
        self.readers.push((parts, sender));
    }

    /// Notes its tokens at once, so that the next batch finds them.
    pub fn run(
        self,
        services: Arc<LoadServices>,
        context: ReadContext,
    ) -> impl Future<Output = ()> {
        let mut tokens = Vec::new();
        for token in self.keys.values().flatten() {
            if !tokens.contains(token) {
                tokens.push(*token);
            }
        }
        services.tokens.0.lock().extend(&tokens);
        async move {
            self.load_and_answer(&services, &context).await;
            services.tokens.release(&tokens);
        }
    }

    async fn load_and_answer(mut self, services: &LoadServices, context: &ReadContext) {
        let standby = services.sources.standby.as_ref().filter(|_| self.group.from_standby);
        let loaded = self.select(services, standby.unwrap_or(&services.sources.primary)).await;
        let entries = loaded.map(|rows| self.entries(rows, context.asked));
        let mut readers = std::mem::take(&mut self.readers);
        let fill = self.fill(context, entries.as_ref().ok());

        // An answer must wait for `fill` only with a standby, an older lease or a tracking client.
        let is_final = standby.is_none()
            && services.trust.older_lease().is_zero()
            && !services.tracking.is_in_use();
        if is_final && readers.len() >= MANY_READERS {
            let answering = async { answer(readers, &entries) };
            tokio::join!(biased; fill, answering);
            return;
        }
        let stored = fill.await;
        let is_stored =
            |part: &AnswerSource| !matches!(part, AnswerSource::Loaded(place) if !stored[*place]);
        answer(readers.extract_if(.., |reader| reader.0.iter().all(is_stored)), &entries);
        if standby.is_some() && entries.is_ok() {
            return send(readers, |_| Answer::AskPrimary);
        }
        if !readers.is_empty() {
            // A writer of the first release waits out the leases only after its commit.
            services.trust.outlast_older_leases().await;
        }
        answer(readers, &entries);
    }

    async fn select(
        &self,
        services: &LoadServices,
        loader: &Loader,
    ) -> Result<Vec<Option<Loaded>>, Failure> {
        let keys = self.keys.keys().cloned().collect();
        if self.group.map.is_some() {
            return loader
                .load_small(keys)
                .await
                .map_err(|error| services.sources.schema.note_failure(error));
        }
        let rows = services.sources.load(loader, keys, self.group.atomic).await?;
        Ok(rows.into_iter().map(Some).collect())
    }

    fn entries(&self, rows: Vec<Option<Loaded>>, asked: Instant) -> Entries {
        let entry = |(key, row): (&Key, Option<Loaded>)| {
            let Loaded { value, row_expiry, now_ms, .. } = row?;
            let deadline = asked + key.map.life_of_copy(row_expiry, now_ms);
            Some(Arc::new(Entry { value, deadline }))
        };
        self.keys.keys().zip(rows).map(entry).collect()
    }

    /// Returns whether each key was stored. A key with nothing to store gives its token back.
    async fn fill(&self, context: &ReadContext, entries: Option<&Entries>) -> Vec<bool> {
        let to_store = |place: usize, key: &Key| {
            entries?[place].as_ref().filter(|entry| key.map.may_cache(entry.value.as_ref()))
        };
        let mut stored = vec![false; self.keys.len()];
        let filling = |(place, (key, token)): (usize, (_, &Option<Token>))| {
            let entry = to_store(place, key);
            let copy = entry.map(|entry| (entry.value.as_ref(), entry.deadline - context.asked));
            Some((place, Filling { key, token: (*token)?, copy }))
        };
        let (places, fillings): (Vec<_>, Vec<_>) =
            self.keys.iter().enumerate().filter_map(filling).unzip();
        let Some(epoch) = &context.epoch else { return stored };
        let verdicts = fill::fill(epoch, &fillings).await;
        for ((place, Filling { key, .. }), verdict) in
            places.into_iter().zip(fillings).zip(verdicts)
        {
            stored[place] = verdict;
            match to_store(place, key) {
                Some(entry) if verdict => context.keep_locally(key, entry),
                Some(_) => key.map.stats.refused_stores.add(1),
                None => {}
            }
        }
        stored
    }
}

fn answer(readers: impl IntoIterator<Item = Reader>, entries: &Result<Entries, Failure>) {
    send(readers, |place| match entries.as_ref().map(|entries| &entries[place]) {
        Ok(Some(entry)) => Answer::Read(Ok(entry.clone())),
        Ok(None) => Answer::TooLargeToShare,
        Err(failure) => Answer::Read(Err(failure.clone())),
    });
}

fn send(readers: impl IntoIterator<Item = Reader>, loaded: impl Fn(usize) -> Answer) {
    for (parts, sender) in readers {
        let answer = |part| match part {
            AnswerSource::Known(answer) => answer,
            AnswerSource::Loaded(place) => loaded(place),
        };
        let _ = sender.send(parts.into_iter().map(answer).collect());
    }
}
