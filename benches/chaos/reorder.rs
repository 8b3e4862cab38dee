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
use crate::world::World;

const LENGTH: Duration = Duration::from_millis(600);
const STEP_HOLD_MS: Range<f64> = 15.0..200.0;
/// Longer, since each `invalidate` that gets through repairs whatever the other holds did.
const FOLLOWER_HOLD_MS: Range<f64> = 150.0..400.0;

/// A held script also holds the later ones of its proxy, so the clients of `witness` are spared to
/// see the result. Returns whether anything was held.
pub async fn reorder(world: &World, witness: usize, rng: &mut Rng) -> bool {
    let until = Instant::now() + LENGTH;
    let mut holders = Vec::new();
    for (index, node) in world.nodes.iter().enumerate() {
        let mut hold = |link, step, lengths, rng| {
            holders.push(hold_repeatedly(link, step, lengths, until, rng))
        };
        hold(&node.redis_link, "\ninvalidate\r", FOLLOWER_HOLD_MS, rng.fork());
        // Each with the percentage of faults that hold it. The first is a write's BEGIN.
        let steps = [
            (&node.postgres_link, "READ COMMITTED", 80),
            (&node.postgres_link, "COMMIT\0", 15),
            (&node.redis_link, "\nbegin\r", 15),
            (&node.redis_link, "\nfill\r", 15),
            (&node.redis_link, "\nfinish\r", 80),
        ];
        for (link, step, percent) in steps {
            if index != witness && rng.u8(..100) < percent {
                hold(link, step, STEP_HOLD_MS, rng.fork());
            }
        }
    }
    join_all(holders).await.contains(&true)
}

/// Within `lengths_ms`, each doubling of a hold is as likely as the next.
async fn hold_repeatedly(
    link: &Relay,
    step: &str,
    lengths_ms: Range<f64>,
    until: Instant,
    mut rng: Rng,
) -> bool {
    let Range { start: shortest, end: longest } = lengths_ms;
    let mut hit = false;
    while Instant::now() < until {
        let held = link.hold(Direction::ToServer, step);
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
