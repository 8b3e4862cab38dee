//! Loads rows from Postgres. The misses of one round trip become one SELECT for each map.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use dashmap::DashMap;
use foldhash::HashMap;
use metrics::{Histogram, counter, histogram};
use smallvec::SmallVec;

use super::standby::Standby;
use crate::batch::{Batcher, Work};
use crate::mapping::map::{Key, Map};
use crate::mapping::ops::Value;
use crate::postgres::sql::{self, Found};
use crate::postgres::{Database, DbError};

/// Clients choose which maps they read together, so the set of queues has no natural end.
const MAX_QUEUES: usize = 1024;

#[derive(Clone, Default)]
pub struct Loaded {
    pub value: Option<Value>,
    /// What WATCH compares: 0 for a key that does not exist.
    pub version: u32,
    /// The row's own expiry, and the time, by Postgres's clock.
    pub row_expiry: Option<i64>,
    pub now_ms: i64,
}

pub struct Loader {
    database: Database,
    pub standby: Option<Arc<Standby>>,
    /// A queue for each set of maps, so that one locked table holds up only its own readers.
    queues: DashMap<SmallVec<[u64; 2]>, Batcher<Load>, foldhash::fast::RandomState>,
}

impl Loader {
    pub fn new(database: Database, standby: Option<Database>) -> Self {
        let standby = standby.map(|standby| Arc::new(Standby::new(standby)));
        Self { database, standby, queues: DashMap::default() }
    }

    pub fn may_use_standby(&self) -> bool {
        self.standby.as_ref().is_some_and(|standby| !standby.is_resting())
    }

    /// Reads all the keys from one snapshot, taken after this call.
    pub async fn load(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, DbError> {
        let mut maps = SmallVec::<[u64; 2]>::new();
        for key in &keys {
            if let Err(place) = maps.binary_search(&key.map.fingerprint) {
                maps.insert(place, key.map.fingerprint);
            }
        }
        let deadline = tokio::time::Instant::now() + self.database.timeout;
        let weight = keys.len();
        let loaded = match self.queues.get(&maps) {
            Some(queue) => queue.submit(keys, weight),
            None => {
                if self.queues.len() >= MAX_QUEUES {
                    self.queues.clear();
                }
                let latency = histogram!("throughline_load_duration_seconds");
                let (database, standby) = (self.database.clone(), self.standby.clone());
                let load = || Batcher::new(Load { database, standby, latency });
                self.queues.entry(maps).or_insert_with(load).submit(keys, weight)
            }
        };
        match tokio::time::timeout_at(deadline, loaded).await {
            Ok(Ok(result)) => result,
            _ => Err(DbError::timed_out()),
        }
    }
}

struct Load {
    database: Database,
    standby: Option<Arc<Standby>>,
    latency: Histogram,
}

/// The distinct keys of one map in a batch.
struct Selection<'a> {
    map: &'a Arc<Map>,
    places: HashMap<&'a Bytes, usize>,
    keys: Vec<Vec<Bytes>>,
}

impl Work for Load {
    type Job = Vec<Key>;
    type Output = Result<Vec<Loaded>, DbError>;

    const MAX_WEIGHT: usize = 10_000;
    const MAX_SLOW: usize = 2;
    /// Misses come in waves already, and Postgres can work while the ready clients are answered.
    const GATHERS: bool = false;

    async fn run(&self, jobs: Vec<Vec<Key>>) -> Vec<Self::Output> {
        let mut selections: Vec<Selection> = Vec::new();
        let place_of = |key| {
            let key: &Key = key;
            let known = selections.iter().position(|s| s.map.fingerprint == key.map.fingerprint);
            let nth = known.unwrap_or_else(|| {
                selections.push(Selection {
                    map: &key.map,
                    places: HashMap::default(),
                    keys: Vec::new(),
                });
                selections.len() - 1
            });
            let Selection { places, keys, .. } = &mut selections[nth];
            let place = places.entry(&key.name).or_insert_with(|| {
                keys.push(key.column_values());
                keys.len() - 1
            });
            (nth, *place)
        };
        let places: Vec<_> = jobs.iter().flatten().map(place_of).collect();
        let started = Instant::now();
        let result = self.select(&selections).await;
        self.latency.record(started.elapsed());
        match result {
            Ok(loaded) => {
                let mut answers = places.into_iter().map(|(nth, place)| loaded[nth][place].clone());
                jobs.iter().map(|keys| Ok(answers.by_ref().take(keys.len()).collect())).collect()
            }
            Err(error) => {
                counter!("throughline_errors_total", "backend" => "postgres").increment(1);
                vec![Err(error); jobs.len()]
            }
        }
    }
}

impl Load {
    async fn select(&self, selections: &[Selection<'_>]) -> Result<Vec<Vec<Loaded>>, DbError> {
        let fields =
            |map: &Map| map.value_fields().into_iter().chain(map.expires_at).collect::<Vec<_>>();
        let statement = |Selection { map, keys, .. }: &Selection| {
            sql::load(
                &map.lookup,
                &fields(map),
                &keys.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            )
        };
        let deadline = tokio::time::Instant::now() + self.database.timeout;
        let statements = || selections.iter().map(statement).collect();
        let select = || self.database.snapshot(statements(), deadline);
        let from_standby = match self.standby.as_ref().filter(|standby| !standby.is_resting()) {
            Some(standby) => standby.snapshot(&self.database, statements()).await,
            None => None,
        };
        let first_try = match from_standby {
            Some(results) => Ok(results),
            None => select().await,
        };
        let results = match first_try {
            // A pooled connection may have died unnoticed, and a read is safe to repeat.
            Err(error) if error.spoils_connection() && tokio::time::Instant::now() < deadline => {
                select().await?
            }
            result => result?,
        };
        let decode = |(Selection { map, keys, .. }, records): (&Selection, Vec<_>)| {
            let (mut loaded, fields) = (vec![Loaded::default(); keys.len()], fields(map));
            for record in &records {
                let Found { nth, version, now_ms, row } =
                    Found::read(record, &map.lookup.relation, &fields);
                let Some(row) = row else { continue };
                let value = map.value(&row, now_ms);
                let version = if value.is_some() { version } else { 0 };
                loaded[nth] = Loaded { value, version, row_expiry: map.row_expiry(&row), now_ms };
            }
            loaded
        };
        Ok(selections.iter().zip(results).map(decode).collect())
    }
}
