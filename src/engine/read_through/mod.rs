//! A read of rows that the local cache could not answer: Redis, and then Postgres. The maps that
//! write rows are read this way too.

mod instant;
mod load;
mod read_batch;
mod request;
mod sources;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use self::instant::fetch_at_one_instant;
use self::load::LoadServices;
use self::read_batch::ReadBatches;
use self::request::{Answer, LoadPolicy, ReadRequest};
pub use self::sources::{PendingWrites, Sources};
use crate::batch::Batcher;
use crate::copies::local_reads::{Fetch, KeyRef, Read};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::postgres::DbError;
use crate::rows::loader::Loaded;
use crate::trust::Trust;
use crate::trust::tracking::Tracking;

/// How long a reader leaves a load to another proxy, which may have died.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

pub struct ReadThrough {
    batches: Batcher<ReadBatches>,
    services: Arc<LoadServices>,
    timeout: Duration,
}

impl Fetch for ReadThrough {
    async fn fetch_missed(&self, wanted: Vec<&KeyRef<'_>>, atomic: bool) -> Vec<Read> {
        if let [only] = wanted[..] {
            return self.fetch(&[only.to_key()], false).await;
        }
        let (mut places, mut keys) = (HashMap::default(), Vec::new());
        let place_of = |key| {
            let key: &KeyRef = key;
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

impl ReadThrough {
    /// `timeout` is Postgres's.
    pub fn new(
        sources: Sources,
        trust: &Arc<Trust>,
        tracking: &Arc<Tracking>,
        timeout: Duration,
    ) -> Self {
        let (trust, tracking) = (trust.clone(), tracking.clone());
        let services =
            Arc::new(LoadServices { sources, trust, tracking, tokens: Default::default() });
        Self { batches: Batcher::new(ReadBatches(services.clone())), services, timeout }
    }

    /// The rows and their pending writes, from one instant. The cache is left alone.
    pub async fn load_current(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, Failure> {
        let sources = &self.services.sources;
        sources.load(&sources.primary, keys, true).await
    }

    /// The rows as Postgres has them, whatever is queued for them.
    pub async fn load_committed(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, Failure> {
        let sources = &self.services.sources;
        sources.primary.load(keys).await.map_err(|error| sources.schema.note_failure(error))
    }

    /// `keys` are distinct. With `atomic`, all come from one instant.
    pub async fn fetch(&self, keys: &[Key], atomic: bool) -> Vec<Read> {
        if atomic {
            return Box::pin(fetch_at_one_instant(&self.services.trust, &self.batches, keys)).await;
        }
        let (started, mut reads) = (Instant::now(), vec![None; keys.len()]);
        let map_of = |&place: &usize| keys[place].map.fingerprint;
        let mut open: SmallVec<[usize; 1]> = (0..keys.len()).collect();
        open.sort_by_key(map_of);
        let (mut waiting_since, mut from_primary) = (None::<Instant>, false);
        let (mut pause, mut policy) = (Duration::from_millis(1), LoadPolicy::Shared);
        loop {
            let takes_over = waiting_since.is_some_and(|since| since.elapsed() > TAKE_OVER_AFTER);
            let request = |places: &[usize]| {
                let keys = places.iter().map(|&place| keys[place].clone()).collect();
                let request = ReadRequest { keys, policy, takes_over, from_primary };
                self.batches.submit(request, places.len())
            };
            let parts = || open.chunk_by(|a, b| map_of(a) == map_of(b));
            let asked: SmallVec<[_; 1]> = parts().map(request).collect();
            for (places, answers) in parts().collect::<SmallVec<[_; 1]>>().into_iter().zip(asked) {
                for (&place, answer) in places.iter().zip(answers.await.unwrap_or_default()) {
                    match answer {
                        Answer::Wait => {
                            waiting_since.get_or_insert_with(Instant::now);
                        }
                        Answer::AskPrimary => from_primary = true,
                        Answer::TooLargeToShare => policy = LoadPolicy::LargeRows,
                        answer => reads[place] = answer.into_read(),
                    }
                }
            }
            open.retain(|place| reads[*place].is_none());
            if open.is_empty() || started.elapsed() > self.timeout {
                break;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        let timed_out = || Err(Failure::from(DbError::timed_out()));
        reads.into_iter().map(|read| read.unwrap_or_else(timed_out)).collect()
    }
}
