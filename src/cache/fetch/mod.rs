//! A read that the local cache could not answer: Redis, and then Postgres.

mod instant;
mod load;
mod wave;

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use self::instant::fetch_at_one_instant;
use self::load::TokensInUse;
use self::wave::Waves;
use super::read::Read;
use super::{Cache, Entry, Failure};
use crate::batch::Batcher;
use crate::mapping::map::Key;
use crate::postgres::DbError;

/// How long a reader leaves a load to another proxy, which may have died.
const PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

pub struct Fetcher {
    waves: Batcher<Waves>,
    tokens: TokensInUse,
}

impl Fetcher {
    pub fn new(cache: Weak<Cache>) -> Self {
        Self { waves: Batcher::new(Waves(cache)), tokens: TokensInUse::default() }
    }
}

/// One try at some keys: all of one map, or all from one instant.
struct Ask {
    keys: SmallVec<[Key; 1]>,
    need: Need,
    /// Whether it takes over a load that another proxy has left unfinished.
    impatient: bool,
    from_primary: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Each key from any instant, so the load can be shared.
    Shared,
    /// The same, but the rows are known to be too large to share a load.
    LargeRows,
    /// The keys that have no copy from one snapshot. The reader confirms the copies.
    OneInstant,
    /// All keys from one script call, or all from one snapshot.
    OneSnapshot,
}

impl Need {
    fn is_atomic(self) -> bool {
        matches!(self, Self::OneInstant | Self::OneSnapshot)
    }
}

#[derive(Clone)]
enum Answer {
    Read(Read),
    /// A copy that may have been dropped before the other keys were read.
    Unconfirmed(Arc<Entry>),
    /// The row would hold up the other readers of a shared load.
    TooLargeToShare,
    /// Another reader is loading the key.
    Wait,
    /// A write is under way, and a standby can show it before the primary does.
    AskPrimary,
}

impl Answer {
    fn into_read(self) -> Option<Read> {
        match self {
            Self::Read(read) => Some(read),
            Self::Unconfirmed(copy) => Some(Ok(copy)),
            Self::TooLargeToShare | Self::Wait | Self::AskPrimary => None,
        }
    }
}

type Answers = SmallVec<[Answer; 1]>;

impl Cache {
    /// `keys` are distinct. With `atomic`, all come from one instant.
    pub(super) async fn fetch(&self, keys: &[Key], atomic: bool) -> Vec<Read> {
        if atomic {
            return Box::pin(fetch_at_one_instant(self, keys)).await;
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
                self.fetcher.waves.submit(ask, places.len())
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
            if open.is_empty() || started.elapsed() > self.database.timeout {
                break;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        let timed_out = || Err(Failure::from(DbError::timed_out()));
        reads.into_iter().map(|read| read.unwrap_or_else(timed_out)).collect()
    }
}
