//! Reads several keys as of one instant, and loads only those that have no copy.
//!
//! A write through a proxy drops its keys before it commits. So take the copies, load the other
//! keys from one snapshot, and then pass a barrier. If no drop of a copy has been announced by
//! then, each was still current at the snapshot, whichever shard it came from. model/instant.pml
//! checks this.

use std::time::Instant;

use super::read_batch::ReadBatches;
use super::request::{Answer, LoadPolicy, ReadRequest};
use crate::batch::Batcher;
use crate::copies::local_reads::Read;
use crate::failure::Failure;
use crate::mapping::map::Key;
use crate::postgres::DbError;
use crate::sabotage;
use crate::trust::Trust;
use crate::trust::epoch::Epoch;
use crate::trust::recent_drops::Position;

/// After this many tries, every key is loaded, which no writer can spoil.
const TRIES_WITH_COPIES: usize = 3;

/// `keys` are distinct.
pub async fn fetch_at_one_instant(
    trust: &Trust,
    batches: &Batcher<ReadBatches>,
    keys: &[Key],
) -> Vec<Read> {
    for attempt in 0..=TRIES_WITH_COPIES {
        let epoch = trust.epoch(Instant::now()).filter(|_| attempt < TRIES_WITH_COPIES);
        let before = epoch.as_deref().map(|epoch| (epoch, epoch.drops.position()));
        let policy =
            if before.is_some() { LoadPolicy::OneInstant } else { LoadPolicy::OneSnapshot };
        let from_primary = attempt > 0;
        let request = ReadRequest {
            keys: keys.iter().cloned().collect(),
            policy,
            takes_over: false,
            from_primary,
        };
        let answers = batches.submit(request, keys.len()).await.unwrap_or_default();
        if let Some((epoch, position)) = before
            && sabotage::holds("copies-confirmed")
            && !copies_have_lasted(epoch, position, keys, &answers).await
        {
            continue;
        }
        let reads: Vec<_> = answers.into_iter().filter_map(Answer::into_read).collect();
        if reads.len() == keys.len() {
            return reads;
        }
    }
    vec![Err(Failure::from(DbError::timed_out())); keys.len()]
}

async fn copies_have_lasted(
    epoch: &Epoch,
    since: Position,
    keys: &[Key],
    answers: &[Answer],
) -> bool {
    let (mut names, now) = (Vec::new(), Instant::now());
    for (key, answer) in keys.iter().zip(answers) {
        match answer {
            // Nobody announces that a row has expired.
            Answer::Unconfirmed(copy) if copy.deadline <= now => return false,
            Answer::Unconfirmed(_) => names.push(&key.name[..]),
            _ => {}
        }
    }
    if names.is_empty() {
        return true;
    }
    let shards = epoch.links.shards_of(names.iter().copied());
    shards.pass_barriers().await
        && !epoch.has_ended()
        && epoch.drops.spared(names.into_iter(), since)
}
