//! `./dev upgrade`: a fleet moves from an earlier binary to this one and back, in every mode.

use crate::campaign::Campaign;
use crate::counters;
use crate::faults::{self, Fault};
use crate::node::Server::Redis;
use crate::score::score;
use crate::strategies::{Application, Strategy};
use crate::trouble::Course;
use crate::workload::PLAIN;
use crate::world::{Setup, World, all_maps, aside_map};

/// Each part has a fleet of its own.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Part {
    /// Read-through and write-through maps
    Rows,
    WriteBehind,
    Aside,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Rows, Self::WriteBehind, Self::Aside];

    /// Prints the result, and returns whether it is a pass.
    pub async fn run(self, setup: &Setup, seed: u64, course: Course) -> bool {
        match self {
            Self::Rows => rows(setup, seed, course).await,
            Self::WriteBehind => counters::run(setup, seed, course).await,
            Self::Aside => aside(setup, seed, course).await,
        }
    }
}

async fn rows(setup: &Setup, seed: u64, course: Course) -> bool {
    let campaign = Campaign {
        setup: Setup { maps: all_maps(), ..setup.clone() },
        seed,
        course,
        faults: faults::mix(setup.shape),
        aim: |_| (),
        varies_clients: true,
        shows_progress: true,
    };
    campaign.run_and_report().await
}

async fn aside(setup: &Setup, seed: u64, course: Course) -> bool {
    let world = World::start(Setup { maps: aside_map(PLAIN), ..setup.clone() }).await;
    // No fault excuses a stale read here, so those that the mode's limits name are left out.
    let mut mix = faults::mix(setup.shape);
    mix.retain(|&fault| {
        !fault.makes_redis_forget() && !matches!(fault, Fault::Cut(Redis) | Fault::LoseReply(Redis))
    });
    let application = |node| Application::new(Strategy::UpdateThenDelete, node);
    let instances: Vec<_> = world.nodes.iter().cloned().map(application).collect();
    let rounds = (0..).zip(course.rounds(&mix));
    let score = score(&world, seed, rounds, &|node: usize| instances[node].clone()).await;
    let hits: u64 = world.hits().await.iter().map(|(_, hits)| hits).sum();
    println!(
        "Aside: {} reads, {} stale, {} keys left stale, {hits} hits on the last proxies",
        score.reads, score.stale_reads, score.stale_keys
    );
    if !score.is_never_stale() {
        println!("VIOLATION with seed {seed}.");
    } else if hits == 0 {
        println!("NOT A PASS: no read was answered from a cache.");
    } else {
        println!("No violation.");
    }
    score.is_never_stale() && hits > 0
}
