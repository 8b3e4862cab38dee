//! The reads of one round trip go to Redis together, and their misses go on to Postgres together.

use std::sync::Arc;
use std::time::Instant;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use smallvec::SmallVec;
use tokio::sync::oneshot::Sender;

use super::load::{AnswerSource, Load, LoadGroup, LoadServices, ReadContext};
use super::request::{Answer, Answers, LoadPolicy, ReadRequest};
use crate::batch::StagedWork;
use crate::copies::fill::{self, Acquired, Token};
use crate::mapping::map::Key;
use crate::rows::loader::Loader;
use crate::sabotage;
use crate::store::MAX_KEYS;
use crate::trust::Entry;
use crate::trust::epoch::Epoch;

pub(super) struct ReadBatches(pub Arc<LoadServices>);

/// What Redis said of a key.
enum Lookup {
    Copy(Arc<Entry>),
    Granted(Token),
    /// The load at this position has the token.
    Taken(usize),
    Loading(Token),
    /// It must be read from Postgres, and not stored.
    Nothing,
}

struct ReadBatch {
    services: Arc<LoadServices>,
    context: ReadContext,
    keys: IndexSet<Key, RandomState>,
    found: Vec<Lookup>,
    /// The tokens that this proxy was loading under before it asked Redis, if any reader cares.
    own_tokens: Vec<Token>,
    loads: Vec<Load>,
}

impl StagedWork for ReadBatches {
    type Job = ReadRequest;
    type Output = Answers;

    const MAX_WEIGHT: usize = MAX_KEYS;
    const MAX_SLOW: usize = 4;
    const GATHERS: bool = true;

    async fn start(&self, mut requests: Vec<ReadRequest>, senders: Vec<Sender<Answers>>) {
        let services = self.0.clone();
        let mut keys = IndexSet::with_capacity_and_hasher(requests.len(), RandomState::default());
        let mut place_of = |key| keys.insert_full(key).0;
        let places: Vec<SmallVec<[usize; 1]>> = requests
            .iter_mut()
            .map(|request| request.keys.drain(..).map(&mut place_of).collect())
            .collect();
        let asked = Instant::now();
        let epoch = services.trust.epoch(asked);
        let takes_over = requests.iter().any(|request| request.takes_over);
        let mut batch = ReadBatch {
            context: ReadContext::new(epoch, asked),
            found: keys.iter().map(|_| Lookup::Nothing).collect(),
            own_tokens: if takes_over { services.tokens.all() } else { Vec::new() },
            loads: Vec::new(),
            keys,
            services,
        };
        if let Some(epoch) = batch.context.epoch.clone() {
            batch.acquire(&epoch).await;
        }
        for ((request, places), sender) in requests.iter().zip(places).zip(senders) {
            batch.answer(request, &places, sender);
        }
        for load in batch.loads {
            tokio::spawn(load.run(batch.services.clone(), batch.context.clone()));
        }
    }
}

impl ReadBatch {
    async fn acquire(&mut self, epoch: &Epoch) {
        let trusted = self.keys.iter().zip(&mut self.found);
        let (keys, found): (Vec<_>, Vec<_>) =
            trusted.filter(|(key, _)| epoch.trusts(&key.map)).unzip();
        if keys.is_empty() {
            return;
        }
        let Ok(answers) = fill::acquire(epoch, &keys).await else {
            return self.services.trust.doubt(epoch);
        };
        for ((key, found), answer) in keys.into_iter().zip(found).zip(answers) {
            *found = match answer {
                Acquired::Copy(value, life) => {
                    let entry = Arc::new(Entry { value, deadline: self.context.asked + life });
                    self.context.keep_locally(key, &entry);
                    Lookup::Copy(entry)
                }
                Acquired::Granted(token) => Lookup::Granted(token),
                Acquired::Loading(token) => Lookup::Loading(token),
                Acquired::Busy => Lookup::Nothing,
            };
        }
    }

    /// Answers a reader now, or adds it to a load.
    fn answer(&mut self, request: &ReadRequest, places: &[usize], sender: Sender<Answers>) {
        let needs_snapshot = request.policy.is_atomic() && !self.has_from_one_call(places);
        let takes_copies = request.policy != LoadPolicy::OneSnapshot;
        let may_store = |&place: &usize| match self.found[place] {
            Lookup::Granted(_) => true,
            Lookup::Nothing => false,
            Lookup::Copy(_) => takes_copies,
            Lookup::Taken(_) | Lookup::Loading(_) => !needs_snapshot,
        };
        // A reader that must use the primary does not take the batch's other readers there with it.
        let has_own_choice = sabotage::holds("standby-per-reader")
            || self.found.iter().all(|found| !matches!(found, Lookup::Nothing));
        let from_standby = !request.from_primary
            && self.services.sources.standby.as_ref().is_some_and(Loader::may_use_standby)
            && places.iter().all(may_store)
            && has_own_choice;
        let (mut load, mut parts) = (None, SmallVec::<[AnswerSource; 1]>::new());
        for &place in places {
            let key = &self.keys[place];
            let may_have_pending_write = self.services.sources.pending.covers(&key.map);
            let group = LoadGroup::new(key, request.policy, from_standby, may_have_pending_write);
            let token = match self.found[place] {
                Lookup::Granted(token) => Some(token),
                Lookup::Nothing => None,
                Lookup::Copy(ref entry) if needs_snapshot && takes_copies => {
                    key.map.stats.redis_hits.add(1);
                    parts.push(AnswerSource::Known(Answer::Unconfirmed(entry.clone())));
                    continue;
                }
                _ if needs_snapshot => None,
                Lookup::Loading(token)
                    if request.takes_over && !self.own_tokens.contains(&token) =>
                {
                    Some(token)
                }
                Lookup::Taken(holder) if self.loads[holder].is_open_to(group) => None,
                Lookup::Taken(_) | Lookup::Loading(_) => {
                    parts.push(AnswerSource::Known(Answer::Wait));
                    continue;
                }
                Lookup::Copy(ref entry) => {
                    key.map.stats.redis_hits.add(1);
                    parts.push(AnswerSource::Known(Answer::Read(Ok(entry.clone()))));
                    continue;
                }
            };
            let load = *load.get_or_insert_with(|| Load::choose(&mut self.loads, group));
            if token.is_some() {
                self.found[place] = Lookup::Taken(load);
            }
            parts.push(self.loads[load].add(key, token));
        }
        match load {
            Some(load) => self.loads[load].add_reader(parts, sender),
            None => {
                let _ = sender.send(parts.into_iter().filter_map(AnswerSource::known).collect());
            }
        }
    }

    /// Whether one script call gave copies of all these keys.
    fn has_from_one_call(&self, places: &[usize]) -> bool {
        let Some(epoch) = &self.context.epoch else { return false };
        let shard = |&place: &usize| epoch.links.shards.place(&self.keys[place].name);
        self.keys.len() <= MAX_KEYS
            && places.iter().all(|&place| matches!(self.found[place], Lookup::Copy(_)))
            && places.windows(2).all(|pair| shard(&pair[0]) == shard(&pair[1]))
    }
}
