//! `./dev bench`: the release binary against Redis, twemproxy and hand-written cache-aside.

mod against_cache_aside;
mod against_redis;
mod behind;
mod cache_aside;
mod chart;
mod distance;
mod gauges;
#[path = "../../proto-tests/harness/mod.rs"]
mod harness;
mod lab;
mod load;
mod report;
mod sample;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use lab::Lab;
use report::{CONTEST_HEADER, Contest, FIGURE_HEADER, Figure};

/// Measures Throughline and its contestants in interleaved rounds, on private servers.
#[derive(Parser)]
#[command(name = "./dev bench", bin_name = "./dev bench")]
struct Options {
    /// Run the scenarios with these names, or else those whose names contain one of them
    filters: Vec<String>,
    /// List the scenarios
    #[arg(long)]
    list: bool,
    /// Fewer, shorter rounds on less data
    #[arg(long)]
    quick: bool,
    /// Another proxy, in front of a Redis of its own. Keys that start with `bench:` are overwritten
    #[arg(long, value_name = "NAME=ADDRESS", value_parser = parse_contestant)]
    also: Vec<(String, SocketAddr)>,
    /// Run only Throughline, as for a profiler
    #[arg(long)]
    alone: bool,
    /// Rounds for each scenario [default: 5, or 3 if quick]
    #[arg(long)]
    rounds: Option<std::num::NonZeroUsize>,
    /// The length of a contestant's turn [default: 800ms, or 300ms if quick]
    #[arg(long, value_parser = humantime::parse_duration)]
    turn: Option<Duration>,
    /// Where results.md and results.svg go
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_contestant(text: &str) -> Result<(String, SocketAddr), String> {
    let parsed = text.split_once('=').and_then(|(name, at)| Some((name.into(), at.parse().ok()?)));
    parsed.ok_or_else(|| "expected something like predixy=127.0.0.1:7617".into())
}

impl Options {
    fn rounds(&self) -> usize {
        self.rounds.map_or(if self.quick { 3 } else { 5 }, Into::into)
    }

    fn turn(&self) -> Duration {
        self.turn.unwrap_or(Duration::from_millis(if self.quick { 300 } else { 800 }))
    }
}

enum Scenario {
    AgainstRedis(against_redis::Scenario),
    AgainstCacheAside(against_cache_aside::Scenario),
    Behind,
    Gauge(gauges::Gauge),
}

fn chosen_scenarios(filters: &[String]) -> Vec<(&'static str, &'static str, Scenario)> {
    let mut all = Vec::new();
    for scenario in against_redis::scenarios() {
        all.push((scenario.name, scenario.title, Scenario::AgainstRedis(scenario)));
    }
    for scenario in against_cache_aside::scenarios() {
        all.push((scenario.name, scenario.title, Scenario::AgainstCacheAside(scenario)));
    }
    all.push((behind::NAME, behind::TITLE, Scenario::Behind));
    all.extend(gauges::GAUGES.map(|(name, title, gauge)| (name, title, Scenario::Gauge(gauge))));
    let names: Vec<_> = all.iter().map(|scenario| scenario.0).collect();
    let chooses = |filter: &str, name: &str| {
        if names.contains(&filter) { name == filter } else { name.contains(filter) }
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

    let (mut contests, mut markdown, mut last_header) = (Vec::new(), String::new(), "");
    for (_, _, scenario) in scenarios {
        let mut keep = |contest: Contest| (CONTEST_HEADER, contests.push_mut(contest).rows());
        let (header, mut rows) = match scenario {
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

    let out = &lab.options.out;
    fs::create_dir_all(out)?;
    fs::write(out.join("results.md"), markdown.trim_start())?;
    fs::write(out.join("results.svg"), chart::svg(&contests))?;
    eprintln!("\nWrote results.md and results.svg in {}", out.display());
    Ok(ExitCode::from(u8::from(contests.iter().any(Contest::has_errors))))
}
