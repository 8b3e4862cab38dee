//! Plays round after round, and judges each while the next one runs.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use fastrand::Rng;

use crate::checker;
use crate::checker::history::{History, Outcome, milliseconds};
use crate::connection::Connection;
use crate::faults::Fault;
use crate::multiplexed::Multiplexed;
use crate::play::{Record, first_ids, play};
use crate::traffic::has_failed;
use crate::trouble::{Course, Trouble};
use crate::workload::{Plan, SqlWriter};
use crate::world::{Setup, World};

const PROGRESS_EVERY: Duration = Duration::from_secs(10);
const EVIDENCE: &str = "target/chaos";

pub struct Campaign {
    pub setup: Setup,
    pub seed: u64,
    pub course: Course,
    pub faults: Vec<Fault>,
    /// Bends each drawn plan toward one rule.
    pub aim: fn(&mut Plan),
    /// Whether some rounds are full of writes, and some share a connection to each proxy.
    pub varies_clients: bool,
    pub shows_progress: bool,
}

#[derive(Default)]
pub struct Totals {
    pub rounds: u64,
    /// Answered operations in histories that the checker accepted.
    checked: usize,
    strict: usize,
    writes: usize,
    failed: usize,
    hits: u64,
    pub faults: BTreeMap<Fault, usize>,
}

pub struct Failure {
    pub round: u64,
    pub headline: String,
    pub details: String,
    history: Option<History>,
}

impl Campaign {
    /// Runs, prints the result, and returns whether it is a pass.
    pub async fn run_and_report(&self) -> bool {
        match self.run().await {
            Err(failure) => {
                println!("VIOLATION with seed {}, {failure}", self.seed);
                false
            }
            Ok(totals) => {
                println!("{totals}\n{:?}", totals.faults);
                let weakness = totals.weakness();
                println!(
                    "{}",
                    weakness.map_or("No violation.".into(), |why| format!("NOT A PASS: {why}."))
                );
                weakness.is_none()
            }
        }
    }

    pub async fn run(&self) -> Result<Totals, Box<Failure>> {
        let world = World::start(self.setup.clone()).await;
        let result = self.run_in(&world).await;
        if let Err(failure) = &result {
            keep_evidence(&world, failure).await;
        }
        result
    }

    async fn run_in(&self, world: &World) -> Result<Totals, Box<Failure>> {
        let (started, mut reported) = (Instant::now(), Instant::now());
        let mut seeds = Rng::with_seed(self.seed);
        let mut judging = tokio::spawn(async { Ok(Totals::default()) });
        for (number, trouble) in (0..).zip(self.course.rounds(&self.faults)) {
            let (record, hits) = self.play(world, number, trouble, seeds.fork()).await;
            let mut totals: Totals = judging.await.expect("the checker runs")?;
            if self.shows_progress && reported.elapsed() >= PROGRESS_EVERY {
                eprintln!("{:4} s  {totals}", started.elapsed().as_secs());
                reported = Instant::now();
            }
            totals.hits += hits;
            judging = tokio::task::spawn_blocking(move || totals.judge(record));
        }
        judging.await.expect("the checker runs")
    }

    async fn play(
        &self,
        world: &World,
        number: u64,
        trouble: Trouble<'_>,
        mut rng: Rng,
    ) -> (Record, u64) {
        // One TL.WAIT tightens every group's deadlines, so some rounds have none.
        let waits = rng.bool();
        let writers = [Some(SqlWriter { waits }), Some(SqlWriter { waits: false })];
        let writers = writers.into_iter().chain(std::iter::repeat(None));
        let mut plans: Vec<_> = (first_ids(number).zip(writers))
            .map(|(first_id, sql_writer)| Plan::draw(&mut rng, first_id, sql_writer))
            .collect();
        if self.varies_clients && rng.u8(..3) > 0 {
            plans.iter_mut().for_each(|plan| plan.fill_with_writes(&mut rng));
        }
        plans.iter_mut().for_each(self.aim);

        let before = world.hits().await;
        let record = if self.varies_clients && rng.u8(..3) == 0 {
            let shared: Vec<_> = world.nodes.iter().cloned().map(Multiplexed::new).collect();
            play(world, rng, &plans, trouble, |node| shared[node].clone()).await
        } else {
            let own = |node: usize| Connection::new(world.nodes[node].clone());
            play(world, rng, &plans, trouble, own).await
        };
        // A proxy that died took its counts along, so this errs on the low side.
        let gained = |(old, new): (&(_, u64), (_, u64))| {
            new.1.saturating_sub(if old.0 == new.0 { old.1 } else { 0 })
        };
        (record, before.iter().zip(world.hits().await).map(gained).sum())
    }
}

impl Totals {
    fn judge(mut self, record: Record) -> Result<Self, Box<Failure>> {
        let failure = |round, headline, mut details: String, history: Option<&History>| {
            details += "\nFaults in this round:";
            for (fault, node, span) in &record.faults {
                let (start, end) = (milliseconds(span.start), milliseconds(span.end));
                write!(details, "\n  {start:9.3} ..{end:9.3} ms  {fault:?}").unwrap();
                details.extend(fault.hits_one_node().then(|| format!(", proxy {node}")));
            }
            Box::new(Failure { round, headline, details, history: history.cloned() })
        };
        for history in &record.histories {
            let judgement = checker::judge(history, &record.conditions).map_err(|violation| {
                let text = violation.to_string();
                let (headline, proof) = text.split_once('\n').unwrap_or((&text, ""));
                failure(self.rounds, headline.into(), proof.into(), Some(history))
            })?;
            let operations = || history.operations.iter();
            let answered = || operations().filter(|asked| asked.outcome == Outcome::Answered);
            self.failed += operations().filter(|operation| has_failed(operation)).count();
            self.checked += answered().count();
            self.strict += judgement.strict;
            self.writes += answered().filter(|operation| operation.is_write()).count();
        }
        if !record.left_stale.is_empty() {
            let copies: Vec<_> =
                record.left_stale.iter().map(|(key, state)| format!("  {key} {state}")).collect();
            let headline = "the cache differs from Postgres at rest, after TL.WAIT".into();
            return Err(failure(self.rounds, headline, copies.join("\n"), None));
        }
        record.faults.iter().for_each(|&(fault, ..)| *self.faults.entry(fault).or_default() += 1);
        self.rounds += 1;
        Ok(self)
    }

    /// Why a run with no violation still proves nothing.
    fn weakness(&self) -> Option<&'static str> {
        if self.failed >= self.checked {
            Some("most operations failed")
        } else if self.hits * 100 < self.checked as u64 {
            Some("hardly any operation was answered from a cache")
        } else if self.writes == 0 || self.faults.is_empty() {
            Some("no write or no fault took place")
        } else {
            None
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, checked, strict, writes, failed, hits, .. } = self;
        let faults: usize = self.faults.values().sum();
        write!(
            f,
            "{rounds} rounds, {faults} faults, {checked} operations checked ({strict} as linearizable, \
             {writes} writes), {hits} keys served from a cache, {failed} failed"
        )
    }
}

fn keep(name: &str, text: &str) {
    fs::create_dir_all(EVIDENCE).expect("target/ is writable");
    fs::write(Path::new(EVIDENCE).join(name), text).expect("target/ is writable");
}

fn transcript(history: &History) -> String {
    let mut order: Vec<_> = (0..history.operations.len()).collect();
    order.sort_by_key(|&index| history.operations[index].call);
    order.into_iter().map(|index| history.describe(index) + "\n").collect()
}

async fn keep_evidence(world: &World, failure: &Failure) {
    keep("report.txt", &format!("{failure}\n"));
    keep("history.txt", &failure.history.as_ref().map(transcript).unwrap_or_default());
    for (index, node) in world.nodes.iter().enumerate() {
        let log = node.proxy.lock().await.as_ref().map(|proxy| proxy.log()).unwrap_or_default();
        keep(&format!("proxy{index}.log"), &log);
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { round, headline, details, .. } = self;
        write!(
            f,
            "round {round}: {headline}\n{details}\nThe history and the logs are in {EVIDENCE}/"
        )
    }
}
