//! The keys that Redis has lately announced as dropped, so that a reader can ask afterwards whether
//! its copies are among them. The local cache's stripes would too often say yes for many keys.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use parking_lot::Mutex;

const REMEMBERED: usize = 32_768;

#[derive(Default)]
pub struct RecentDrops {
    log: Mutex<Log>,
    hasher: RandomState,
}

#[derive(Default)]
struct Log {
    /// The hashes of the names, the latest first.
    hashes: VecDeque<u64>,
    total: usize,
}

/// A place in the sequence of drops.
#[derive(Clone, Copy)]
pub struct Position(usize);

impl RecentDrops {
    pub fn record(&self, name: &[u8]) {
        let hash = self.hasher.hash_one(name);
        let mut log = self.log.lock();
        log.hashes.truncate(REMEMBERED - 1);
        log.hashes.push_front(hash);
        log.total += 1;
    }

    pub fn position(&self) -> Position {
        Position(self.log.lock().total)
    }

    /// Whether none of the keys has been dropped since. False if that is too long ago to tell.
    pub fn spared<'a>(&self, mut names: impl Iterator<Item = &'a [u8]>, since: Position) -> bool {
        let dropped: HashSet<u64> = {
            let log = self.log.lock();
            let count = log.total - since.0;
            if count > log.hashes.len() {
                return false;
            }
            log.hashes.iter().take(count).copied().collect()
        };
        dropped.is_empty() || names.all(|name| !dropped.contains(&self.hasher.hash_one(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_spared_unless_it_was_dropped_or_may_have_been() {
        let drops = RecentDrops::default();
        drops.record(b"earlier");
        let since = drops.position();
        let spared = |name: &[u8]| drops.spared([name].into_iter(), since);
        drops.record(b"later");
        assert!(spared(b"earlier") && !spared(b"later"));
        (0..REMEMBERED).for_each(|_| drops.record(b"other"));
        assert!(!spared(b"later"));
    }
}
