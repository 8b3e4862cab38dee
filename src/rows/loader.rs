//! Loads rows from Postgres. The misses of one round trip become one SELECT for each map.
//! That leaves out large rows, which are then loaded apart, so that they hold up only their readers.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use dashmap::DashMap;
use foldhash::HashMap;
use metrics::{Histogram, counter, histogram};
use smallvec::SmallVec;
use tokio::sync::Semaphore;

use super::standby::Standby;
use crate::batch::{Batcher, Work};
use crate::mapping::map::{Key, Map};
use crate::mapping::ops::Value;
use crate::mapping::watch::watched_version;
use crate::postgres::sql::{self, Found};
use crate::postgres::statement::{Param, Statement};
use crate::postgres::{Database, DbError};

/// Clients choose which maps they read together, so the set of queues has no natural end.
const MAX_QUEUES: usize = 1024;
/// A batch returns about this many bytes at most: each row gets an equal share, up to `LARGE_ROW`.
const MAX_BATCH_BYTES: usize = 32 << 20;
const LARGE_ROW: usize = 1 << 20;
const MAX_LARGE_LOADS: usize = 3;

#[derive(Clone, Default)]
pub struct Loaded {
    pub value: Option<Value>,
    /// What WATCH compares: 0 if there is no row.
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
    /// Loads of large rows leave most of the pool to the others.
    large_loads: Semaphore,
}

impl Loader {
    pub fn new(database: Database, standby: Option<Database>) -> Self {
        let standby = standby.map(|standby| Arc::new(Standby::new(standby)));
        let large_loads = Semaphore::new(MAX_LARGE_LOADS);
        Self { database, standby, queues: DashMap::default(), large_loads }
    }

    pub fn may_use_standby(&self) -> bool {
        self.standby.as_ref().is_some_and(|standby| !standby.is_resting())
    }

    /// Reads all the keys from one snapshot, taken after this call.
    pub async fn load(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, DbError> {
        if let Some(rows) = self.load_small(keys.clone()).await?.into_iter().collect() {
            return Ok(rows);
        }
        let permit = tokio::time::timeout(self.database.timeout, self.large_loads.acquire()).await;
        let _permit = permit.map_err(|_| DbError::timed_out())?;
        let mut outputs = Box::pin(self.new_load().run_within(vec![keys], None)).await;
        let rows = outputs.pop().unwrap_or_else(|| Err(DbError::timed_out()))?;
        Ok(rows.into_iter().flatten().collect())
    }

    /// The same, with `None` for a row that is too large to share a batch.
    pub async fn load_small(&self, keys: Vec<Key>) -> Result<Vec<Option<Loaded>>, DbError> {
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
                let load = || Batcher::new(self.new_load());
                self.queues.entry(maps).or_insert_with(load).submit(keys, weight)
            }
        };
        match tokio::time::timeout_at(deadline, loaded).await {
            Ok(Ok(result)) => result,
            _ => Err(DbError::timed_out()),
        }
    }

    fn new_load(&self) -> Load {
        let latency = histogram!("throughline_load_duration_seconds");
        Load { database: self.database.clone(), standby: self.standby.clone(), latency }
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
    type Output = Result<Vec<Option<Loaded>>, DbError>;

    const MAX_WEIGHT: usize = 10_000;
    const MAX_SLOW: usize = 2;
    /// Misses arrive in batches already, so a load starts at once and does not wait for more.
    const GATHERS: bool = false;

    async fn run(&self, jobs: Vec<Vec<Key>>) -> Vec<Self::Output> {
        let keys: usize = jobs.iter().map(Vec::len).sum();
        self.run_within(jobs, Some(LARGE_ROW.min(MAX_BATCH_BYTES / keys.max(1)))).await
    }
}

impl Load {
    /// Leaves out the rows of more than `max_row` bytes.
    async fn run_within(
        &self,
        jobs: Vec<Vec<Key>>,
        max_row: Option<usize>,
    ) -> Vec<<Self as Work>::Output> {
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
        let result = self.select(&selections, max_row).await;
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

    async fn select(
        &self,
        selections: &[Selection<'_>],
        max_row: Option<usize>,
    ) -> Result<Vec<Vec<Option<Loaded>>>, DbError> {
        let fields =
            |map: &Map| map.value_fields().into_iter().chain(map.expires_at).collect::<Vec<_>>();
        let statement = |Selection { map, keys, .. }: &Selection| {
            let (fields, keys) = (fields(map), keys.iter().map(Vec::as_slice).collect::<Vec<_>>());
            let load = sql::load(&map.lookup, &fields, &keys);
            match max_row {
                Some(max_row) => withhold_large_rows(load, fields.len(), max_row),
                None => load,
            }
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
            let (mut loaded, fields) = (vec![Some(Loaded::default()); keys.len()], fields(map));
            for record in &records {
                let Found { nth, version, now_ms, row } =
                    Found::read(record, &map.lookup.relation, &fields);
                loaded[nth] = row.map(|row| {
                    let value = map.value(&row, now_ms);
                    let version = watched_version(version, value.is_some());
                    Loaded { value, version, row_expiry: map.row_expiry(&row), now_ms }
                });
            }
            loaded
        };
        Ok(selections.iter().zip(results).map(decode).collect())
    }
}

/// Wraps a load so that a row of more than `max_row` bytes comes with no version and no cells.
/// Postgres knows the length of a stored string without reading it.
fn withhold_large_rows(load: Statement, cells: usize, max_row: usize) -> Statement {
    let mut params = load.params.unwrap_or_default();
    params.push(Param::one(&max_row.to_string()));
    let cells: Vec<_> = (0..cells).map(|nth| format!("tl_c{nth}")).collect();
    let each = |write: &dyn Fn(&String) -> String| cells.iter().map(write).collect::<String>();
    let size = each(&|cell| format!(" + coalesce(octet_length({cell}), 0)"));
    let fits = format!("0::int8{size} <= (SELECT ${}[1]::int8)", params.len());
    // OFFSET keeps Postgres from computing a cell once for each mention.
    let sql = format!(
        "SELECT tl_n, CASE WHEN tl_fits THEN tl_version END, tl_now{} \
         FROM (SELECT *, {fits} AS tl_fits FROM ({} OFFSET 0) AS tl_load(tl_n, tl_version, tl_now{}) \
         OFFSET 0) AS tl_sized",
        each(&|cell| format!(", CASE WHEN tl_fits THEN {cell} END")),
        load.sql,
        each(&|cell| format!(", {cell}")),
    );
    Statement::new(sql, params)
}
