//! `./dev compare`: one workload and one checker, for hand-written strategies and for Throughline.

use std::iter::repeat;

use crate::connection::Connection;
use crate::faults::{self, Fault};
use crate::score::{Score, score};
use crate::session::Session;
use crate::strategies::{Application, STRATEGIES, Strategy};
use crate::topology::Shape;
use crate::trouble::Trouble;
use crate::workload::PLAIN;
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
    let calm = score(world, seed, (0..rounds).zip(repeat(Trouble::of(&[]))), &session).await;
    let later = (rounds..2 * rounds).zip(repeat(Trouble::of(&shared)));
    let troubled = score(world, seed, later, &session).await;
    println!("| {name} | {} | {} |", calm.cells(), troubled.cells());
    [calm, troubled].iter().all(Score::is_never_stale)
}
