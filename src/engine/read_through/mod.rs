//! A read of rows that the local cache could not answer: Redis, and then Postgres. The maps that
//! write rows are read this way too.

mod instant;
mod load;
mod request;
mod sources;
mod wave;

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use self::instant::fetch_at_one_instant;
use self::load::Loading;
use self::request::{Answer, Ask, Need};
pub use self::sources::{PendingWrites, Sources};
use self::wave::Waves;
use crate::batch::Batcher;
use crate::copies::local_reads::{Fetch, Read, Wanted};
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::postgres::DbError;
use crate::rows::loader::Loaded;
use crate::trust::Trust;
use crate::trust::tracking::Tracking;

/// How long a reader leaves a load to another proxy, which may have died.
const PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

pub struct ReadThrough {
    waves: Batcher<Waves>,
    loading: Arc<Loading>,
    timeout: Duration,
}

impl Fetch for ReadThrough {
    async fn fetch_missed(&self, wanted: Vec<&Wanted<'_>>, atomic: bool) -> Vec<Read> {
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

impl ReadThrough {
    /// `timeout` is Postgres's.
    pub fn new(
        sources: Sources,
        trust: &Arc<Trust>,
        tracking: &Arc<Tracking>,
        timeout: Duration,
    ) -> Self {
        let (trust, tracking) = (trust.clone(), tracking.clone());
        let loading = Arc::new(Loading { sources, trust, tracking, tokens: Default::default() });
        Self { waves: Batcher::new(Waves(loading.clone())), loading, timeout }
    }

    /// The rows and their pending writes, from one instant. The cache is left alone.
    pub async fn load_current(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, Failure> {
        let sources = &self.loading.sources;
        sources.load(&sources.primary, keys, true).await
    }

    /// The rows as Postgres has them, whatever is queued for them.
    pub async fn load_committed(&self, keys: Vec<Key>) -> Result<Vec<Loaded>, Failure> {
        let sources = &self.loading.sources;
        sources.primary.load(keys).await.map_err(|error| sources.schema.note_failure(error))
    }

    /// `keys` are distinct. With `atomic`, all come from one instant.
    pub async fn fetch(&self, keys: &[Key], atomic: bool) -> Vec<Read> {
        if atomic {
            return Box::pin(fetch_at_one_instant(&self.loading.trust, &self.waves, keys)).await;
        }
        let (started, mut reads) = (Instant::now(), vec![None; keys.len()]);
        let map_of = |&place: &usize| keys[place].map.fingerprint;
        let mut open: SmallVec<[usize; 1]> = (0..keys.len()).collect();
        open.sort_by_key(map_of);
        let (mut waiting_since, mut from_primary) = (None::<Instant>, false);
        let (mut pause, mut need) = (Duration::from_millis(1), Need::Shared);
        loop {
            let impatient = waiting_since.is_some_and(|since| since.elapsed() > PATIENCE);
            let ask = |places: &[usize]| {
                let keys = places.iter().map(|&place| keys[place].clone()).collect();
                let ask = Ask { keys, need, impatient, from_primary };
                self.waves.submit(ask, places.len())
            };
            let parts = || open.chunk_by(|a, b| map_of(a) == map_of(b));
            let asked: SmallVec<[_; 1]> = parts().map(ask).collect();
            for (places, answers) in parts().collect::<SmallVec<[_; 1]>>().into_iter().zip(asked) {
                for (&place, answer) in places.iter().zip(answers.await.unwrap_or_default()) {
                    match answer {
                        Answer::Wait => _ = waiting_since.get_or_insert_with(Instant::now),
                        Answer::AskPrimary => from_primary = true,
                        Answer::TooLargeToShare => need = Need::LargeRows,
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
