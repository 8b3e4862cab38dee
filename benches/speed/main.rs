//! `./dev bench`: an application on plain Redis and through the proxy, then single kinds of work.

mod against_cache_aside;
mod against_redis;
mod application;
mod behind;
mod chart;
mod distance;
mod gauges;
#[path = "../../proto-tests/harness/mod.rs"]
mod harness;
mod lab;
mod load;
mod mixes;
mod options;
mod report;
mod sample;
mod site;

use std::fs;
use std::process::ExitCode;

use clap::Parser;

use lab::Lab;
use mixes::MixResult;
use options::Options;
use report::{CONTEST_HEADER, Contest, FIGURE_HEADER, Figure};

enum Scenario {
    Mix(mixes::Mix),
    AgainstRedis(against_redis::Scenario),
    AgainstCacheAside(against_cache_aside::Scenario),
    Behind,
    Gauge(gauges::Gauge),
}

/// Each with its name and its title.
fn chosen_scenarios(filters: &[String]) -> Vec<(String, String, Scenario)> {
    let mut all: Vec<(String, String, _)> = Vec::new();
    let mut add =
        |name: &str, title: &str, scenario| all.push((name.into(), title.into(), scenario));
    for mix in mixes::mixes() {
        add(&mix.name, &mix.title, Scenario::Mix(mix.clone()));
    }
    for scenario in against_cache_aside::scenarios() {
        add(scenario.name, scenario.title, Scenario::AgainstCacheAside(scenario));
    }
    for scenario in against_redis::scenarios() {
        add(scenario.name, scenario.title, Scenario::AgainstRedis(scenario));
    }
    add(behind::NAME, behind::TITLE, Scenario::Behind);
    for (name, title, gauge) in gauges::GAUGES {
        add(name, title, Scenario::Gauge(gauge));
    }
    let names: Vec<_> = all.iter().map(|scenario| scenario.0.clone()).collect();
    let chooses = |filter: &String, name: &String| match names.contains(filter) {
        true => name == filter,
        // Whole words, so that `own-5` does not choose `own-50`.
        false => format!("-{name}-").contains(&format!("-{filter}-")),
    };
    all.retain(|(name, ..)| filters.is_empty() || filters.iter().any(|by| chooses(by, name)));
    all
}

/// The servers inherit the limit, and one scenario opens 5,000 connections.
fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        limit.rlim_cur = limit.rlim_max.min(65_536);
        libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
    }
}

#[tokio::main]
async fn main() -> std::io::Result<ExitCode> {
    let options = Options::parse();
    let scenarios = chosen_scenarios(&options.filters);
    if scenarios.is_empty() {
        eprintln!("no scenario has such a name: see `./dev bench --list`");
        return Ok(ExitCode::from(2));
    }
    if options.list {
        scenarios.iter().for_each(|(name, title, _)| println!("{name:24}{title}"));
        return Ok(ExitCode::SUCCESS);
    }
    allow_many_files();
    let lab = Lab::start(options).await;

    let (mut mixes, mut contests) = (Vec::new(), Vec::new());
    let (mut markdown, mut last_header) = (String::new(), "");
    for (_, _, scenario) in scenarios {
        let mut keep = |contest: Contest| (CONTEST_HEADER, contests.push_mut(contest).rows());
        let (header, mut rows) = match scenario {
            Scenario::Mix(mix) => (CONTEST_HEADER, mixes.push_mut(mix.run(&lab).await).rows()),
            Scenario::AgainstRedis(scenario) => keep(scenario.run(&lab).await),
            Scenario::AgainstCacheAside(scenario) => keep(scenario.run(&lab).await),
            Scenario::Behind => keep(behind::run(&lab).await),
            Scenario::Gauge(gauge) => {
                (FIGURE_HEADER, gauge.run(&lab).await.iter().map(Figure::row).collect())
            }
        };
        if std::mem::replace(&mut last_header, header) != header {
            rows = format!("\n{header}{rows}");
        }
        print!("{rows}");
        markdown += &rows;
    }

    let summary = mixes::summary(&mixes);
    print!("\n{summary}");
    let leads = mixes.iter().flat_map(MixResult::leads);
    let leads: Vec<_> = leads.chain(contests.iter().flat_map(Contest::leads)).collect();
    let out = &lab.options.out;
    fs::create_dir_all(out)?;
    fs::write(out.join("results.md"), (summary + &markdown).trim_start())?;
    fs::write(out.join("results.svg"), chart::svg(&leads))?;
    eprintln!("\nWrote results.md and results.svg in {}", out.display());
    let failed =
        mixes.iter().any(MixResult::has_errors) || contests.iter().any(Contest::has_errors);
    Ok(ExitCode::from(u8::from(failed)))
}
