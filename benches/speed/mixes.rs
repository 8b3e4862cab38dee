//! The headline: one application on plain Redis, and through each mode on default settings.

use std::sync::Arc;
use std::time::Duration;

use crate::application::{Job, Jobs, Tasks};
use crate::lab::{Lab, WARM_UP, scatter};
use crate::options::Mode;
use crate::report::{Contestant, Lead, Measure, number};
use crate::site::{Distance, Layout, Site};

const ROWS: u64 = 10_000;
const VALUE_BYTES: usize = 200;
const ZIPF_EXPONENT: f64 = 0.99;
/// A little over the default `fill_timeout`. Until then, the copies of an `aside` map are short-lived.
const ASIDE_LEAD_IN: Duration = Duration::from_millis(5200);
const PLAIN_REDIS: &str = "plain Redis";

#[derive(Clone)]
pub struct Mix {
    pub name: String,
    pub title: String,
    layout: Layout,
    write_percent: u8,
}

pub fn mixes() -> Vec<Mix> {
    let mut mixes = Vec::new();
    for (distance, place, count) in [(Distance::Far, "Far", 8), (Distance::Near, "Near", 50)] {
        for (tasks, sharing, connections) in [
            (Tasks::Own(count), "own", "own connections"),
            (Tasks::Shared(count), "shared", "one shared connection"),
        ] {
            mixes.extend([0, 5, 50].map(|write_percent| Mix {
                name: format!("mix-{}-{sharing}-{write_percent}", place.to_lowercase()),
                title: format!("{place}, {connections}, {write_percent}% writes"),
                layout: Layout { distance, tasks, column: "value" },
                write_percent,
            }));
        }
    }
    mixes
}

impl Mix {
    pub async fn run(self, lab: &Lab) -> MixResult {
        lab.slow_commits(self.layout.distance == Distance::Far).await;
        let plain = if lab.options.alone { None } else { Some(self.measure(lab, None).await) };
        let mut modes = Vec::new();
        for &mode in &lab.options.modes {
            modes.push(self.measure(lab, Some(mode)).await);
        }
        lab.slow_commits(false).await;
        MixResult { title: self.title, plain, modes }
    }

    /// A contestant's rounds run without a break, since `aside` is steady only under steady traffic.
    async fn measure(&self, lab: &Lab, mode: Option<Mode>) -> Contestant {
        lab.create_items(ROWS, VALUE_BYTES).await;
        let (site, jobs) = (Site::start(lab, self.layout, mode).await, self.jobs());
        if mode == Some(Mode::Aside) {
            site.run(&jobs, ASIDE_LEAD_IN).await;
        }
        site.application.warm(ROWS).await;
        site.run(&jobs, WARM_UP).await;
        let mut samples = Vec::new();
        for _ in 0..lab.options.rounds() {
            samples.push(site.run(&jobs, lab.options.turn()).await);
        }
        Contestant { name: mode.map_or(PLAIN_REDIS, Mode::name).into(), samples }
    }

    fn jobs(&self) -> Jobs {
        let (ranks, write_percent) = (Zipf::new(ROWS), self.write_percent);
        Arc::new(move || {
            let id = scatter(ranks.draw(), ROWS);
            let writes = fastrand::u8(..100) < write_percent;
            Some(if writes { Job::Write { id, bytes: VALUE_BYTES } } else { Job::Read(id) })
        })
    }
}

struct Zipf {
    /// For each rank, its weight and that of all before it.
    totals: Vec<f64>,
}

impl Zipf {
    fn new(ranks: u64) -> Self {
        let totals = (1..=ranks).scan(0.0, |total, rank| {
            *total += (rank as f64).powf(-ZIPF_EXPONENT);
            Some(*total)
        });
        Self { totals: totals.collect() }
    }

    /// A rank, from 0.
    fn draw(&self) -> u64 {
        let point = fastrand::f64() * self.totals[self.totals.len() - 1];
        self.totals.partition_point(|&total| total < point) as u64
    }
}

pub struct MixResult {
    title: String,
    plain: Option<Contestant>,
    modes: Vec<Contestant>,
}

impl MixResult {
    fn lead(&self, mode: &Contestant) -> Option<f64> {
        Some(mode.lead_over(self.plain.as_ref()?, Measure::Rate))
    }

    pub fn leads(&self) -> Vec<Lead> {
        let lead = |mode: &Contestant| {
            Some(Lead {
                title: self.title.clone(),
                label: mode.name.clone(),
                ratio: self.lead(mode)?,
            })
        };
        self.modes.iter().filter_map(lead).collect()
    }

    pub fn has_errors(&self) -> bool {
        self.plain.iter().chain(&self.modes).any(Contestant::has_errors)
    }

    /// Rows for the table of contests.
    pub fn rows(&self) -> String {
        let plain = self.plain.iter().map(|plain| (plain, None));
        let all = plain.chain(self.modes.iter().map(|mode| (mode, self.lead(mode))));
        let row = |(index, (contestant, lead)): (usize, (&Contestant, _))| {
            contestant.row(if index == 0 { &self.title } else { "" }, lead, Measure::Rate)
        };
        all.enumerate().map(row).collect()
    }
}

/// A table of each mode's rate as a multiple of plain Redis's; empty if there is nothing to compare.
pub fn summary(results: &[MixResult]) -> String {
    let mut table = String::new();
    for result in results {
        let Some(plain) = &result.plain else { continue };
        if table.is_empty() {
            let names: String =
                result.modes.iter().map(|mode| format!(" {} |", mode.name)).collect();
            let rules = "--:|".repeat(result.modes.len());
            table = format!("| Application | Plain Redis, requests/s |{names}\n|---|--:|{rules}\n");
        }
        let leads: String =
            result.leads().iter().map(|lead| format!(" {}x |", number(lead.ratio))).collect();
        table += &format!("| {} | {} |{leads}\n", result.title, number(plain.rate()));
    }
    table
}
