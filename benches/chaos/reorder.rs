//! Holds steps of the protocol on every proxy at once, each for its own random time.
//!
//! A single held link lets one step be overtaken. Some races need several steps, on different
//! proxies, to be late together.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::clock::sleep_ms;
use crate::harness::{Direction, Relay};
use crate::node::Server::{self, Postgres, Redis};
use crate::world::World;

const LENGTH: Duration = Duration::from_millis(600);
const SHORT_MS: Range<f64> = 15.0..200.0;
/// For invalidations, each of which repairs whatever the other holds did.
const LONG_MS: Range<f64> = 150.0..400.0;

struct Step {
    server: Server,
    direction: Direction,
    pattern: &'static str,
    /// Within these, each doubling of a hold is as likely as the next.
    lengths_ms: Range<f64>,
    /// How likely a fault is to hold this step of a proxy.
    percent: u8,
}

const fn request(server: Server, pattern: &'static str, percent: u8) -> Step {
    Step { server, direction: Direction::ToServer, pattern, lengths_ms: SHORT_MS, percent }
}

static FOLLOWER_STEP: Step = Step { lengths_ms: LONG_MS, ..request(Redis, "\ninvalidate\r", 100) };
static CLIENT_STEPS: [Step; 6] = [
    // The start of a write's transaction.
    request(Postgres, "READ COMMITTED", 80),
    request(Postgres, "COMMIT\0", 15),
    request(Redis, "\nbegin\r", 15),
    request(Redis, "\nfill\r", 15),
    request(Redis, "\nfinish\r", 80),
    // An invalidation on its way to the local cache.
    Step {
        direction: Direction::ToClient,
        lengths_ms: LONG_MS,
        ..request(Redis, "\nmessage\r", 30)
    },
];

/// A held script also holds the later ones of its proxy, so the clients of `witness` are spared to
/// see the result. Returns whether anything was held.
pub async fn reorder(world: &World, witness: usize, rng: &mut Rng) -> bool {
    let until = Instant::now() + LENGTH;
    let mut holders = Vec::new();
    for (index, node) in world.nodes.iter().enumerate() {
        for step in CLIENT_STEPS.iter().filter(|_| index != witness).chain([&FOLLOWER_STEP]) {
            if rng.u8(..100) < step.percent {
                holders.push(hold_repeatedly(node.link(step.server), step, until, rng.fork()));
            }
        }
    }
    join_all(holders).await.contains(&true)
}

async fn hold_repeatedly(link: &Relay, step: &Step, until: Instant, mut rng: Rng) -> bool {
    let Range { start: shortest, end: longest } = step.lengths_ms;
    let mut hit = false;
    while Instant::now() < until {
        let held = link.hold(step.direction, step.pattern);
        if timeout_at(until, held.reached()).await.is_ok() {
            hit = true;
            sleep_ms((shortest * (longest / shortest).powf(rng.f64())) as u64).await;
        }
        held.release();
        // Or the next hold would catch the same bytes.
        sleep_ms(1).await;
    }
    hit
}
