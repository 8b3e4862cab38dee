//! The reads of one round trip go to Redis together, and their misses go on to Postgres together.

use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use smallvec::SmallVec;
use tokio::sync::oneshot::Sender;

use super::load::{Kind, Load, Loading, Part, Terms};
use super::request::{Answer, Answers, Ask, Need};
use crate::batch::StagedWork;
use crate::copies::fill::{self, Acquired, Token};
use crate::mapping::map::Key;
use crate::rows::loader::Loader;
use crate::sabotage;
use crate::store::scripts::MAX_KEYS;
use crate::trust::Entry;
use crate::trust::epoch::Epoch;

pub(super) struct Waves(pub Arc<Loading>);

/// What Redis said of a key.
enum Found {
    Copy(Arc<Entry>),
    Granted(Token),
    /// The load at this position has the token.
    Taken(usize),
    Loading(Token),
    /// It must be read from Postgres, and not stored.
    Nothing,
}

struct Wave {
    loading: Arc<Loading>,
    terms: Terms,
    keys: IndexSet<Key, RandomState>,
    found: Vec<Found>,
    /// The tokens that this proxy was loading under before it asked Redis, if any reader cares.
    own_tokens: Vec<Token>,
    loads: Vec<Load>,
}

impl StagedWork for Waves {
    type Job = Ask;
    type Output = Answers;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;
    const GATHERS: bool = true;

    async fn start(&self, mut asks: Vec<Ask>, senders: Vec<Sender<Answers>>) {
        let loading = self.0.clone();
        let mut keys = IndexSet::with_capacity_and_hasher(asks.len(), RandomState::default());
        let mut place_of = |key| keys.insert_full(key).0;
        let places: Vec<SmallVec<[usize; 1]>> =
            asks.iter_mut().map(|ask| ask.keys.drain(..).map(&mut place_of).collect()).collect();
        let asked = Instant::now();
        let epoch = loading.trust.epoch(asked);
        let impatient = asks.iter().any(|ask| ask.impatient);
        let mut wave = Wave {
            terms: Terms::new(epoch, asked),
            found: keys.iter().map(|_| Found::Nothing).collect(),
            own_tokens: if impatient { loading.tokens.all() } else { Vec::new() },
            loads: Vec::new(),
            keys,
            loading,
        };
        if let Some(epoch) = wave.terms.epoch.clone() {
            wave.acquire(&epoch).await;
        }
        for ((ask, places), sender) in asks.iter().zip(places).zip(senders) {
            wave.answer(ask, &places, sender);
        }
        for load in wave.loads {
            tokio::spawn(load.run(wave.loading.clone(), wave.terms.clone()));
        }
    }
}

impl Wave {
    async fn acquire(&mut self, epoch: &Epoch) {
        let vouched = self.keys.iter().zip(&mut self.found);
        let (keys, found): (Vec<_>, Vec<_>) =
            vouched.filter(|(key, _)| epoch.vouches_for(&key.map)).unzip();
        if keys.is_empty() {
            return;
        }
        let Ok(answers) = fill::acquire(epoch, &keys).await else {
            return self.loading.trust.doubt(epoch);
        };
        for ((key, found), answer) in keys.into_iter().zip(found).zip(answers) {
            *found = match answer {
                Acquired::Copy(value, life) => {
                    let entry = Arc::new(Entry { value, deadline: self.terms.asked + life });
                    self.terms.keep_locally(key, &entry);
                    Found::Copy(entry)
                }
                Acquired::Granted(token) => Found::Granted(token),
                Acquired::Loading(token) => Found::Loading(token),
                Acquired::Busy => Found::Nothing,
            };
        }
    }

    /// Answers a reader now, or adds it to a load.
    fn answer(&mut self, ask: &Ask, places: &[usize], sender: Sender<Answers>) {
        let needs_snapshot = ask.need.is_atomic() && !self.has_from_one_call(places);
        let takes_copies = ask.need != Need::OneSnapshot;
        let may_store = |&place: &usize| match self.found[place] {
            Found::Granted(_) => true,
            Found::Nothing => false,
            Found::Copy(_) => takes_copies,
            Found::Taken(_) | Found::Loading(_) => !needs_snapshot,
        };
        // A reader that must use the primary does not take the wave's other readers there with it.
        let has_own_choice = sabotage::holds("standby-per-reader")
            || self.found.iter().all(|found| !matches!(found, Found::Nothing));
        let from_standby = !ask.from_primary
            && self.loading.sources.standby.as_ref().is_some_and(Loader::may_use_standby)
            && places.iter().all(may_store)
            && has_own_choice;
        let (mut load, mut parts) = (None, SmallVec::<[Part; 1]>::new());
        for &place in places {
            let key = &self.keys[place];
            let may_have_pending_write = self.loading.sources.pending.covers(&key.map);
            let kind = Kind::new(key, ask.need, from_standby, may_have_pending_write);
            let token = match self.found[place] {
                Found::Granted(token) => Some(token),
                Found::Nothing => None,
                Found::Copy(ref entry) if needs_snapshot && takes_copies => {
                    key.map.stats.redis_hits.add(1);
                    parts.push(Part::Known(Answer::Unconfirmed(entry.clone())));
                    continue;
                }
                _ if needs_snapshot => None,
                Found::Loading(token) if ask.impatient && !self.own_tokens.contains(&token) => {
                    Some(token)
                }
                Found::Taken(holder) if self.loads[holder].is_open_to(kind) => None,
                Found::Taken(_) | Found::Loading(_) => {
                    parts.push(Part::Known(Answer::Wait));
                    continue;
                }
                Found::Copy(ref entry) => {
                    key.map.stats.redis_hits.add(1);
                    parts.push(Part::Known(Answer::Read(Ok(entry.clone()))));
                    continue;
                }
            };
            let load = *load.get_or_insert_with(|| Load::choose(&mut self.loads, kind));
            if token.is_some() {
                self.found[place] = Found::Taken(load);
            }
            parts.push(self.loads[load].add(key, token));
        }
        match load {
            Some(load) => self.loads[load].add_reader(parts, sender),
            None => _ = sender.send(parts.into_iter().filter_map(Part::known).collect()),
        }
    }

    /// Whether one script call gave copies of all these keys.
    fn has_from_one_call(&self, places: &[usize]) -> bool {
        let Some(epoch) = &self.terms.epoch else { return false };
        let shard = |&place: &usize| epoch.links.shards.place(&self.keys[place].name);
        self.keys.len() <= MAX_KEYS
            && places.iter().all(|&place| matches!(self.found[place], Found::Copy(_)))
            && places.windows(2).all(|pair| shard(&pair[0]) == shard(&pair[1]))
    }
}
