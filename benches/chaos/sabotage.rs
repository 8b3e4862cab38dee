//! Shows that the harness can fail: with any one rule of the protocol off, it finds a violation.

use std::time::{Duration, Instant};

use crate::campaign::Campaign;
use crate::faults::Fault::{
    self, Delay, FreezeFollower, Kill, Reorder, RestoreRedis, Stall, StallCommits,
};
use crate::node::Server::{Postgres, Redis};
use crate::workload::{ALIASED, Plan, SqlWriter, Write};
use crate::world::Setup;

/// A rule, and the part of the usual faults and workload that needs it.
pub struct Rule {
    pub name: &'static str,
    faults: &'static [Fault],
    aim: fn(&mut Plan),
    read_lease: Duration,
    max_staleness: Duration,
    rejects_late: bool,
}

const RACES: &[Fault] =
    &[Stall(Redis), Stall(Redis), Stall(Postgres), Delay(Redis), Delay(Postgres)];

fn proxy_only(plan: &mut Plan) {
    (plan.sql_writer, plan.silent_after_strikes) = (None, None);
    plan.write_percent = plan.write_percent.max(1);
    plan.longest_pipeline = plan.longest_pipeline.min(4);
}

fn writing(plan: &mut Plan, writes: &'static [Write]) {
    proxy_only(plan);
    plan.writes = writes;
}

/// Only a miss shows a commit before its `finish`.
fn evicting(plan: &mut Plan) {
    writing(plan, &[Write::Set, Write::Evict]);
    (plan.write_percent, plan.writes_a_second) = (plan.write_percent.max(20), 600);
}

/// Few writers, since each one clears a wrong copy. The map that is never stored shows the newer
/// commit meanwhile.
fn overlapping(plan: &mut Plan) {
    writing(plan, &[Write::Set]);
    (plan.write_percent, plan.writes_a_second, plan.longest_pipeline) = (25, 60, 2);
    (plan.rows.table, plan.deletes) = (ALIASED, false);
}

/// Copies live long enough to be hit.
fn rare_writes(plan: &mut Plan) {
    writing(plan, &[Write::Set]);
    (plan.write_percent, plan.writes_a_second) = (2, 40);
}

fn sql_only(plan: &mut Plan, waits: bool) {
    (plan.sql_writer, plan.write_percent) = (Some(SqlWriter { waits }), 0);
}

const fn race(name: &'static str) -> Rule {
    // Long, so that the cache stays in use on a busy machine.
    let max_staleness = Duration::from_secs(5);
    Rule {
        name,
        faults: RACES,
        aim: |plan| writing(plan, &[Write::Set]),
        read_lease: Duration::ZERO,
        max_staleness,
        rejects_late: false,
    }
}

const fn leased(name: &'static str) -> Rule {
    let faults = &[Delay(Redis), Stall(Redis), Reorder];
    Rule { faults, aim: rare_writes, read_lease: Duration::from_millis(300), ..race(name) }
}

/// `shared-load` is not here: without it, loads are repeated but no reply is wrong.
pub const RULES: [Rule; 15] = [
    Rule { faults: &[Stall(Redis), Reorder], aim: evicting, ..race("intent") },
    Rule { faults: &[Reorder], aim: overlapping, ..race("overlap") },
    race("writer-cas"),
    race("reader-cas"),
    Rule { faults: &[StallCommits], aim: |plan| sql_only(plan, true), ..race("visibility") },
    Rule { faults: &[Delay(Redis), Stall(Redis), Reorder], aim: rare_writes, ..race("barrier") },
    race("placeholder"),
    leased("lease-acks"),
    race("other-maps"),
    Rule { aim: |plan| writing(plan, &[Write::SetBoth]), ..race("snapshot") },
    Rule {
        faults: &[FreezeFollower],
        aim: |plan| sql_only(plan, false),
        max_staleness: Duration::from_secs(1),
        ..race("staleness")
    },
    Rule {
        faults: &[FreezeFollower, Kill],
        aim: |plan| sql_only(plan, false),
        max_staleness: Duration::from_secs(2),
        ..race("fresh-start")
    },
    Rule {
        faults: &[RestoreRedis],
        aim: |plan| {
            writing(plan, &[Write::Set]);
            plan.silent_after_strikes = Some(1);
        },
        max_staleness: Duration::from_secs(2),
        ..race("redis-identity")
    },
    Rule { aim: proxy_only, ..race("evict-only") },
    Rule {
        aim: |plan| writing(plan, &[Write::Rejected]),
        rejects_late: true,
        ..race("store-committed")
    },
];

impl Rule {
    /// The campaign aimed at this rule, which is off if `disabled`.
    pub fn campaign(&self, base: &Campaign, disabled: bool) -> Campaign {
        let disabled_rule = disabled.then_some(self.name);
        Campaign {
            setup: Setup {
                disabled_rule,
                read_lease: Some(self.read_lease),
                max_staleness: self.max_staleness,
                rejects_late: self.rejects_late,
                ..base.setup.clone()
            },
            faults: self.faults.to_vec(),
            aim: self.aim,
            varies_clients: false,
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
