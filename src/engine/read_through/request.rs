//! What a reader asks of a batch of reads, and what it is answered.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::copies::local_reads::Read;
use crate::mapping::map::Key;
use crate::trust::Entry;

/// One try at some keys: all of one map, or all from one instant.
pub struct ReadRequest {
    pub keys: SmallVec<[Key; 1]>,
    pub policy: LoadPolicy,
    /// Whether it takes over a load that another proxy has left unfinished.
    pub takes_over: bool,
    pub from_primary: bool,
}

/// How the keys that have no copy are loaded.
#[derive(Clone, Copy, PartialEq)]
pub enum LoadPolicy {
    /// Each key from any instant, so the load can be shared.
    Shared,
    /// The same, but the rows are known to be too large to share a load.
    LargeRows,
    /// The keys that have no copy from one snapshot. The reader confirms the copies.
    OneInstant,
    /// All keys from one script call, or all from one snapshot.
    OneSnapshot,
}

impl LoadPolicy {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::OneInstant | Self::OneSnapshot)
    }
}

#[derive(Clone)]
pub enum Answer {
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
    pub fn into_read(self) -> Option<Read> {
        match self {
            Self::Read(read) => Some(read),
            Self::Unconfirmed(copy) => Some(Ok(copy)),
            Self::TooLargeToShare | Self::Wait | Self::AskPrimary => None,
        }
    }
}

pub type Answers = SmallVec<[Answer; 1]>;
