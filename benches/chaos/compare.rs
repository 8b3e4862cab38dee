//! `./dev compare`: one workload and one checker, for hand-written strategies and for Throughline.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use crate::checker::count_stale_reads;
use crate::checker::history::Outcome;
use crate::connection::Connection;
use crate::faults::{self, Fault};
use crate::round::{self, GROUPS};
use crate::strategies::{Application, STRATEGIES, Strategy};
use crate::topology::Shape;
use crate::traffic::Session;
use crate::workload::{PLAIN, Plan};
use crate::world::{Setup, World, aside_map, string_map};

const HEADER: &str = "\
| Strategy | Stale reads | Keys left stale | Operations/s | With faults: stale reads | Keys left stale | Operations/s |
|---|--:|--:|--:|--:|--:|--:|";

/// Prints the table, and returns whether Throughline was never stale.
pub async fn run(seed: u64, rounds: u64) -> bool {
    println!("{HEADER}");
    let direct = STRATEGIES.map(|(strategy, name)| (strategy, name, String::new()));
    // The same code as "Update, then delete", with a proxy's address in place of Redis's.
    let aside = (Strategy::UpdateThenDelete, "Cache-aside through Throughline", aside_map(PLAIN));
    for (strategy, name, maps) in direct.into_iter().chain([aside]) {
        let world = World::start(Setup { maps, ..Setup::default() }).await;
        let instances: Vec<_> =
            world.nodes.iter().map(|node| Application::new(strategy, node.clone())).collect();
        print_row(name, &world, seed, rounds, |node| instances[node].clone()).await;
    }
    let world = World::start(Setup { maps: string_map(PLAIN), ..Setup::default() }).await;
    let session = |node: usize| Connection::new(world.nodes[node].clone());
    print_row("Throughline", &world, seed, rounds, session).await
}

#[derive(Default)]
struct Score {
    reads: usize,
    stale_reads: usize,
    keys: i64,
    stale_keys: usize,
    answered: usize,
    time: Duration,
}

async fn print_row<S: Session>(
    name: &str,
    world: &World,
    seed: u64,
    rounds: u64,
    session: impl Fn(usize) -> S,
) -> bool {
    // The faults that mean the same to a proxy and to an application.
    let mut shared = faults::mix(Shape::Single);
    shared.retain(|fault| {
        !matches!(
            fault,
            Fault::KillFollower | Fault::FreezeFollower | Fault::Terminate | Fault::Reorder
        )
    });
    let calm = score(world, seed, 0..rounds, &[], &session).await;
    let troubled = score(world, seed, rounds..2 * rounds, &shared, &session).await;
    println!("| {name} | {} | {} |", calm.cells(), troubled.cells());
    [calm, troubled].iter().all(|score| score.stale_reads + score.stale_keys == 0)
}

async fn score<S: Session>(
    world: &World,
    seed: u64,
    rounds: std::ops::Range<u64>,
    faults: &[Fault],
    session: &impl Fn(usize) -> S,
) -> Score {
    let (mut score, mut seeds) = (Score::default(), Rng::with_seed(seed));
    for number in rounds {
        let plans: Vec<_> = round::first_ids(number).map(Plan::basic).collect();
        let record = round::play(world, seeds.fork(), &plans, faults, session).await;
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
    fn cells(&self) -> String {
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
