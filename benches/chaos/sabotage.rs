//! Shows that the harness can fail: with any one rule of the protocol off, it finds a violation.

use std::time::{Duration, Instant};

use crate::campaign::Campaign;
use crate::faults::Fault::{self, Delay, FreezeFollower, RestoreRedis, Stall, StallCommits};
use crate::faults::Server::{Postgres, Redis};
use crate::workload::{Plan, SqlWriter};
use crate::world::Setup;

/// A rule, and the part of the usual faults and workload that needs it.
pub struct Rule {
    pub name: &'static str,
    faults: &'static [Fault],
    aim: fn(&mut Plan),
    read_lease: Duration,
}

const RACES: &[Fault] =
    &[Stall(Redis), Stall(Redis), Stall(Postgres), Delay(Redis), Delay(Postgres)];

fn contended(plan: &mut Plan) {
    (plan.sql_writer, plan.silent_after_strikes) = (None, None);
    plan.write_percent = plan.write_percent.max(5);
    plan.longest_pipeline = plan.longest_pipeline.min(4);
}

fn sql_only(plan: &mut Plan, waits: bool) {
    (plan.sql_writer, plan.write_percent) = (Some(SqlWriter { waits }), 0);
}

const fn race(name: &'static str) -> Rule {
    Rule { name, faults: RACES, aim: contended, read_lease: Duration::ZERO }
}

const fn leased(name: &'static str) -> Rule {
    Rule { read_lease: Duration::from_millis(20), ..race(name) }
}

pub const RULES: [Rule; 16] = [
    race("intent"),
    race("overlap"),
    race("writer-cas"),
    race("reader-cas"),
    Rule { faults: &[StallCommits], aim: |plan| sql_only(plan, true), ..race("visibility") },
    race("barrier"),
    race("placeholder"),
    leased("writer-wait"),
    leased("reader-wait"),
    race("other-maps"),
    race("shared-load"),
    race("snapshot"),
    Rule { faults: &[FreezeFollower], aim: |plan| sql_only(plan, false), ..race("staleness") },
    Rule {
        faults: &[RestoreRedis],
        aim: |plan| plan.silent_after_strikes = Some(1),
        ..race("redis-identity")
    },
    race("evict-only"),
    race("store-committed"),
];

impl Rule {
    /// The campaign aimed at this rule, which is off if `disabled`.
    pub fn campaign(&self, base: &Campaign, disabled: bool) -> Campaign {
        let disabled_rule = disabled.then_some(self.name);
        Campaign {
            setup: Setup { disabled_rule, read_lease: self.read_lease, ..base.setup.clone() },
            faults: self.faults.to_vec(),
            aim: self.aim,
            shows_progress: false,
            ..*base
        }
    }
}

/// Whether every rule's absence was caught. As a control, every rule stays on and nothing may be.
pub async fn sweep(base: &Campaign, rules: &[&Rule], control: bool) -> bool {
    let mut as_expected = true;
    for rule in rules {
        let started = Instant::now();
        let result = rule.campaign(base, !control).run().await;
        let (name, seconds) = (rule.name, started.elapsed().as_secs());
        as_expected &= result.is_ok() == control;
        match result {
            Err(failure) => println!(
                "{name}: caught in {seconds} s, {}\n{}\n",
                failure.headline, failure.details
            ),
            Ok(totals) => println!("{name}: NO VIOLATION in {totals}\n"),
        }
    }
    as_expected
}
