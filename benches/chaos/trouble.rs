//! What strikes in each round, and how many rounds there are.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;

use crate::clock::sleep_ms;
use crate::faults::Fault;
use crate::node::NODES;
use crate::round::Round;
use crate::strike::inflict;
use crate::workload::pick;
use crate::world::World;

/// Faults in different lanes overlap.
const LANES: usize = 2;
const FAULTS_A_LANE: usize = 3;
const SHORTEST_ROUND: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy)]
pub enum Course {
    /// At least one round, and more until this time is up.
    Lasting(Duration),
    /// One proxy a round moves from the earlier binary to this one, and then one a round moves
    /// back. There is also a round with no move before, between and after.
    UpgradeAndBack { with_faults: bool },
}

impl Course {
    pub fn rounds(self, faults: &[Fault]) -> impl Iterator<Item = Trouble<'_>> {
        let started = Instant::now();
        let each_node = |change| (0..NODES).map(move |node| Some((change, node)));
        let there = [None].into_iter().chain(each_node(Fault::Upgrade));
        let mut deploys = there.chain([None]).chain(each_node(Fault::Downgrade)).chain([None]);
        (0..).map_while(move |number| match self {
            Self::Lasting(length) => {
                (number == 0 || started.elapsed() < length).then_some(Trouble::of(faults))
            }
            Self::UpgradeAndBack { with_faults } => {
                let faults = if with_faults { faults } else { &[] };
                deploys.next().map(|deploy| Trouble { faults, deploy })
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Trouble<'a> {
    /// What each fault is drawn from.
    faults: &'a [Fault],
    /// An upgrade or a downgrade, and its node.
    deploy: Option<(Fault, usize)>,
}

impl<'a> Trouble<'a> {
    pub fn of(faults: &'a [Fault]) -> Self {
        Self { faults, deploy: None }
    }

    /// Inflicts the round's faults, and then ends it.
    pub async fn cause(self, world: &World, round: &Round, rng: &mut Rng) {
        let lanes = join_all((0..LANES).map(|_| self.run_lane(world, round, rng.fork())));
        let deploy = self.run_deploy(world, round, rng.fork());
        tokio::join!(lanes, deploy, tokio::time::sleep(SHORTEST_ROUND));
        round.end();
    }

    async fn run_lane(self, world: &World, round: &Round, mut rng: Rng) {
        for _ in 0..if self.faults.is_empty() { 0 } else { FAULTS_A_LANE } {
            sleep_ms(rng.u64(20..300)).await;
            let (fault, node) = (pick(&mut rng, self.faults), rng.usize(..NODES));
            inflict(fault, node, world, round, rng.fork()).await;
        }
        // Time for the last fault's damage to be read.
        sleep_ms(100).await;
    }

    async fn run_deploy(self, world: &World, round: &Round, mut rng: Rng) {
        let Some((change, node)) = self.deploy else { return };
        sleep_ms(rng.u64(200..600)).await;
        inflict(change, node, world, round, rng).await;
        // Time for the newcomer to serve the rows that its predecessor did.
        sleep_ms(600).await;
    }
}
