//! Write-behind counters under faults: every acknowledged increment reaches Postgres exactly once.
//!
//! Each increment returns the new count. A lost one would make a count come up twice, or leave
//! Postgres short. A doubled one would leave a gap that no increment of unknown outcome explains.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::clock::sleep_ms;
use crate::connection::Connection;
use crate::faults::{self, Fault};
use crate::harness::{Sql, eventually};
use crate::node::NODES;
use crate::round::Round;
use crate::session::Session;
use crate::trouble::Course;
use crate::workload::PLAIN;
use crate::world::{Setup, World};

const COUNTERS: usize = 24;
const CLIENTS: usize = 9;

#[derive(Default)]
struct Counter {
    acknowledged: BTreeSet<i64>,
    unknown: i64,
    violations: Vec<String>,
}

impl Counter {
    fn highest(&self) -> i64 {
        self.acknowledged.last().copied().unwrap_or(0)
    }

    fn judge(mut self, stored: i64) -> Vec<String> {
        let (count, unknown) = (self.acknowledged.len() as i64, self.unknown);
        if !(self.highest()..=count + unknown).contains(&stored) {
            self.violations.push(format!(
                "Postgres has {stored} after {count} acknowledged increments, up to {}, and \
                 {unknown} of unknown outcome",
                self.highest()
            ));
        }
        self.violations
    }
}

pub async fn run(setup: &Setup, seed: u64, course: Course) -> bool {
    let maps = format!(
        "[[map]]\nkey = 'count:<id>'\ntable = '{PLAIN}'\nmode = 'write-behind'\nstring = 'v'\n\
         on_del = 'evict'\n"
    );
    let world = World::start(Setup { maps, ..setup.clone() }).await;
    // The queue is as durable as Redis, so faults in which Redis itself forgets are left out.
    let mut mix = faults::mix(setup.shape);
    mix.retain(|fault| !fault.makes_redis_forget());
    mix.extend([Fault::Kill, Fault::CrashPostgres].repeat(6));

    let mut rng = Rng::with_seed(seed);
    let (mut acknowledged, mut unknown, mut struck) = (0, 0, BTreeMap::<_, usize>::new());
    for (first_id, trouble) in (0..).step_by(COUNTERS).zip(course.rounds(&mix)) {
        let counters: Vec<Mutex<Counter>> = (0..COUNTERS).map(|_| Mutex::default()).collect();
        let round = Round::new(&world, rng.u64(..), &[]);
        let clients = (0..CLIENTS).map(|nth| count(&world, &round, nth, first_id, &counters));
        tokio::join!(join_all(clients), trouble.cause(&world, &round, &mut rng));
        round.faults.lock().iter().for_each(|(fault, ..)| *struck.entry(*fault).or_default() += 1);

        let mut waiter = Connection::new(world.nodes[0].clone());
        let drained = async || waiter.call("TL.WAIT").await.is_some_and(|reply| reply == "OK");
        eventually("the queue to drain", drained).await;
        let sql = Sql::connect(&world.postgres_url).await;
        for (id, counter) in (first_id..).zip(counters.into_iter().map(Mutex::into_inner)) {
            let stored = sql.optional(&format!("SELECT v FROM {PLAIN} WHERE id = {id}")).await;
            acknowledged += counter.acknowledged.len();
            unknown += counter.unknown;
            if let Some(violation) = counter.judge(stored.map_or(0, |v| v.parse().unwrap())).first()
            {
                println!("VIOLATION with seed {seed}, write-behind key count:{id}: {violation}");
                println!("{:?}", round.faults.lock());
                return false;
            }
        }
    }
    println!(
        "Write-behind: {acknowledged} increments acknowledged, {unknown} of unknown outcome\n{struck:?}"
    );
    println!("{}", if acknowledged > 0 { "Each reached Postgres once." } else { "NOT A PASS." });
    acknowledged > 0
}

async fn count(
    world: &World,
    round: &Round,
    nth: usize,
    first_id: usize,
    counters: &[Mutex<Counter>],
) {
    let mut rng = Rng::with_seed(round.seed + nth as u64);
    let mut connection = Connection::new(world.nodes[nth % NODES].clone());
    while !round.is_over() {
        if !connection.connect().await {
            sleep_ms(10).await;
            continue;
        }
        // The first counters never leave the queue, and the last ones come and go.
        let place = (rng.f64().powi(6) * COUNTERS as f64) as usize;
        let (key, counter) = (format!("count:{}", first_id + place), &counters[place]);
        let before = counter.lock().highest();
        let command: &[&str] = match rng.u16(..1000) {
            0 => &["FLUSHALL"],
            1..10 => &["DEL", &key],
            10..300 => &["GET", &key],
            _ => &["INCR", &key],
        };
        let writing = world.writers.read().await;
        let reply = connection.call(&command.join(" ")).await;
        drop(writing);
        let unknown = reply.as_ref().is_none_or(|r| r.raw.starts_with(b"-ERR outcome unknown"));
        let value = reply.filter(|reply| !reply.is_error() && matches!(command[0], "GET" | "INCR"));
        let value = value.map(|reply| reply.optional().map_or(0, |text| text.parse().unwrap()));
        {
            let mut counter = counter.lock();
            let wrong = match (command[0], value) {
                ("INCR", Some(value)) => !counter.acknowledged.insert(value) || value <= before,
                ("INCR", None) => {
                    counter.unknown += i64::from(unknown);
                    false
                }
                (_, value) => value.is_some_and(|value| value < before),
            };
            if wrong {
                let name = command[0];
                counter.violations.push(format!("{name} gave {value:?}, twice or after {before}"));
            }
        }
        sleep_ms(rng.u64(..3)).await;
    }
}
