//! Misses and writes: one application, with hand-written cache-aside and with `write-through`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::application::Tasks::{self, Own, Shared};
use crate::application::{Job, Jobs};
use crate::lab::{CACHE_ASIDE, Lab, THROUGHLINE, WARM_UP, scatter};
use crate::options::Mode;
use crate::report::{Contest, Measure};
use crate::sample::Sample;
use crate::site::{Distance, Layout, Site};

const VALUE_BYTES: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    ColdReads,
    Writes,
    IncrementsOfOneRow,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    work: Work,
    rows: u64,
    tasks: Tasks,
    distance: Distance,
    slow_commit: bool,
}

pub fn scenarios() -> Vec<Scenario> {
    let busy = |work, rows, name, title| Scenario {
        name,
        title,
        work,
        rows,
        tasks: Own(50),
        distance: Distance::Near,
        slow_commit: false,
    };
    let shared = |scenario| Scenario { tasks: Shared(50), ..scenario };
    let slow = |scenario| Scenario { slow_commit: true, ..scenario };
    let lone = |scenario| Scenario { tasks: Own(1), ..scenario };
    let far = |scenario| Scenario { distance: Distance::Far, ..slow(lone(scenario)) };
    let (cold, writes, increments) = (Work::ColdReads, Work::Writes, Work::IncrementsOfOneRow);
    vec![
        far(busy(cold, 100_000, "one-client-miss-far", "Cold misses, one client, far")),
        far(busy(writes, 100_000, "one-client-write-far", "Writes, one client, far")),
        lone(busy(cold, 100_000, "one-client-miss", "Cold misses, one client")),
        lone(busy(writes, 100_000, "one-client-write", "Writes, one client")),
        busy(cold, 400_000, "miss", "Cold misses"),
        shared(busy(cold, 400_000, "miss-shared", "Cold misses, one shared connection")),
        busy(writes, 100_000, "write", "Writes"),
        shared(busy(writes, 100_000, "write-shared", "Writes, one shared connection")),
        slow(busy(writes, 100_000, "write-slow-commit", "Writes, 1.2 ms commit")),
        busy(increments, 1000, "increment", "Increments of one row"),
        slow(busy(
            increments,
            1000,
            "increment-slow-commit",
            "Increments of one row, 1.2 ms commit",
        )),
    ]
}

impl Scenario {
    pub async fn run(self, lab: &Lab) -> Contest {
        lab.create_items(self.rows, VALUE_BYTES).await;
        lab.slow_commits(self.slow_commit).await;
        let modes = [Some(Mode::WriteThrough), None];
        let turn =
            async |contestant: usize, length| self.turn(lab, modes[contestant], length).await;
        let contestants = lab.interleave(&[THROUGHLINE, CACHE_ASIDE], turn).await;
        lab.slow_commits(false).await;
        let is_lone = matches!(self.tasks, Own(1));
        let measure = if is_lone { Measure::MedianLatency } else { Measure::Rate };
        Contest { title: self.title, measure, contestants }
    }

    async fn turn(self, lab: &Lab, mode: Option<Mode>, length: Duration) -> Sample {
        let column = if self.work == Work::IncrementsOfOneRow { "visits" } else { "value" };
        let layout = Layout { distance: self.distance, tasks: self.tasks, column };
        let (site, jobs) = (Site::start(lab, layout, mode).await, self.jobs());
        site.run(&jobs, WARM_UP).await;
        site.run(&jobs, length).await
    }

    fn jobs(self) -> Jobs {
        let issued = AtomicU64::new(0);
        Arc::new(move || match self.work {
            Work::ColdReads => {
                let count = issued.fetch_add(1, Ordering::Relaxed);
                (count < self.rows).then(|| Job::Read(scatter(count, self.rows)))
            }
            Work::Writes => Some(Job::Write { id: fastrand::u64(..self.rows), bytes: VALUE_BYTES }),
            Work::IncrementsOfOneRow => Some(Job::Increment(0)),
        })
    }
}
