//! Misses and writes, against hand-written cache-aside.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::cache_aside::{Application, Job, Jobs, new_value};
use crate::harness::Redis;
use crate::lab::{CACHE_ASIDE, Lab, STRING_SHAPE, THROUGHLINE, WARM_UP, map};
use crate::load::{Batch, Load};
use crate::report::{Contest, Measure, Target};
use crate::sample::Sample;

const PREFIX: &str = "item:";
/// A prime, so that stepping by it visits every row once, in no helpful order.
const SCATTER: u64 = 7919;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    ColdReads,
    Writes { percent: u8 },
    IncrementsOfOneRow,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    work: Work,
    rows: u64,
    clients: usize,
    slow_commit: bool,
    target: Option<f64>,
}

pub fn scenarios() -> Vec<Scenario> {
    let busy = |work, rows, target, name, title| Scenario {
        name,
        title,
        work,
        rows,
        clients: 50,
        slow_commit: false,
        target,
    };
    let slow = |scenario| Scenario { slow_commit: true, ..scenario };
    let lone = |scenario| Scenario { clients: 1, ..scenario };
    let (cold, increments) = (Work::ColdReads, Work::IncrementsOfOneRow);
    let writes = |percent| Work::Writes { percent };
    vec![
        busy(cold, 400_000, Some(2.0), "miss", "Cold misses"),
        busy(writes(100), 100_000, Some(2.0), "write", "Writes"),
        slow(busy(writes(100), 100_000, Some(2.0), "write-slow-commit", "Writes, 1.2 ms commit")),
        busy(increments, 1000, Some(8.0), "increment", "Increments of one row"),
        slow(busy(
            increments,
            1000,
            Some(20.0),
            "increment-slow-commit",
            "Increments of one row, 1.2 ms commit",
        )),
        busy(writes(5), 1000, None, "mixed-5", "5% writes"),
        busy(writes(50), 1000, None, "mixed-50", "50% writes"),
        lone(busy(cold, 100_000, None, "one-client-miss", "Cold misses, one client")),
        lone(busy(writes(100), 100_000, None, "one-client-write", "Writes, one client")),
    ]
}

impl Scenario {
    pub async fn run(self, lab: &Lab) -> Contest {
        lab.create_items(self.rows, 100).await;
        lab.postgres.set("commit_siblings", "0").await;
        lab.postgres.set("commit_delay", if self.slow_commit { "1000" } else { "0" }).await;
        // Each turn starts its own servers: caches are cold, and no follower burdens the baseline.
        let turn = async |contestant, length| match contestant {
            0 => self.through_proxy(lab, length).await,
            _ => self.by_hand(lab, length).await,
        };
        let results = lab.interleave(&[THROUGHLINE, CACHE_ASIDE], turn).await;
        lab.postgres.set("commit_delay", "0").await;
        Contest {
            title: self.title,
            measure: if self.clients == 1 { Measure::MedianLatency } else { Measure::Rate },
            target: self.target.map(|ratio| Target { against: CACHE_ASIDE, ratio }),
            results,
        }
    }

    async fn through_proxy(self, lab: &Lab, length: Duration) -> Sample {
        let counts = self.work == Work::IncrementsOfOneRow;
        let shape = if counts { r#"string = "visits""# } else { STRING_SHAPE };
        let deployment = lab.deploy(&map(PREFIX, shape), &[]).await;
        let jobs = self.jobs();
        let requests = move |batch: &mut Batch| {
            match jobs() {
                Some(Job::Read(id)) => batch.keyed("GET", PREFIX, id, &[]),
                Some(Job::Write(id)) => batch.keyed("SET", PREFIX, id, &[&new_value()]),
                Some(Job::Increment(id)) => batch.keyed("INCR", PREFIX, id, &[]),
                None => return false,
            }
            true
        };
        let requests = Arc::new(requests);
        let load = Load { connections: self.clients, pipeline: 1, requests, expects_nil: false };
        let processes = lab.processes(Some(&deployment.proxy.process), &deployment.redis);
        load.run(deployment.proxy.address(), WARM_UP, processes).await;
        load.run(deployment.proxy.address(), length, processes).await
    }

    async fn by_hand(self, lab: &Lab, length: Duration) -> Sample {
        let redis = Redis::start().await;
        let application = Application::connect(&lab.postgres.url(), &redis.url()).await;
        let (jobs, processes) = (self.jobs(), lab.processes(None, &redis));
        application.run(&jobs, self.clients, WARM_UP, processes).await;
        application.run(&jobs, self.clients, length, processes).await
    }

    fn jobs(self) -> Jobs {
        let issued = AtomicU64::new(0);
        Arc::new(move || match self.work {
            Work::ColdReads => {
                let count = issued.fetch_add(1, Ordering::Relaxed);
                (count < self.rows).then_some(Job::Read(count * SCATTER % self.rows))
            }
            Work::Writes { percent } => {
                let job = if fastrand::u8(..100) < percent { Job::Write } else { Job::Read };
                Some(job(fastrand::u64(..self.rows)))
            }
            Work::IncrementsOfOneRow => Some(Job::Increment(0)),
        })
    }
}
