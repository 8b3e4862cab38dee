//! Plays rounds of plain GETs and SETs, and counts what was stale.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use crate::checker::count_stale_reads;
use crate::checker::history::Outcome;
use crate::play::{GROUPS, first_ids, play};
use crate::session::Session;
use crate::trouble::Trouble;
use crate::workload::Plan;
use crate::world::World;

#[derive(Default)]
pub struct Score {
    pub reads: usize,
    pub stale_reads: usize,
    keys: i64,
    pub stale_keys: usize,
    answered: usize,
    time: Duration,
}

/// Each round has a number, which gives it rows of its own.
pub async fn score<S: Session>(
    world: &World,
    seed: u64,
    rounds: impl Iterator<Item = (u64, Trouble<'_>)>,
    session: &impl Fn(usize) -> S,
) -> Score {
    let (mut score, mut seeds) = (Score::default(), Rng::with_seed(seed));
    for (number, trouble) in rounds {
        let plans: Vec<_> = first_ids(number).map(Plan::basic).collect();
        let record = play(world, seeds.fork(), &plans, trouble, session).await;
        for history in &record.histories {
            let answered =
                || history.operations.iter().filter(|asked| asked.outcome == Outcome::Answered);
            score.answered += answered().count();
            score.reads += answered().filter(|operation| !operation.is_write()).count();
            score.stale_reads += count_stale_reads(history);
        }
        score.keys += 2 * GROUPS;
        score.stale_keys +=
            record.left_stale.iter().map(|(key, _)| key).collect::<BTreeSet<_>>().len();
        score.time += record.traffic_time;
    }
    score
}

impl Score {
    pub fn is_never_stale(&self) -> bool {
        self.stale_reads + self.stale_keys == 0
    }

    pub fn cells(&self) -> String {
        let percent = 100.0 * self.stale_reads as f64 / self.reads as f64;
        let rate = self.answered as f64 / self.time.as_secs_f64();
        format!(
            "{} ({percent:.2}%) | {} of {} | {:.0}",
            self.stale_reads,
            self.stale_keys,
            self.keys,
            (rate / 100.0).round() * 100.0
        )
    }
}
