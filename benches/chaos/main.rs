//! `./dev chaos`, `compare` and `upgrade`: real proxies under faults, judged by a checker.
//!
//! A `campaign` `play`s rounds in a `world`. In each, `traffic` records what the `workload`'s
//! clients see while `trouble` strikes, and the `checker` judges the record.

mod campaign;
mod checker;
mod clock;
mod compare;
mod connection;
mod counters;
mod faults;
#[path = "../../proto-tests/harness/mod.rs"]
mod harness;
mod multiplexed;
mod node;
mod play;
mod reorder;
mod round;
mod sabotage;
mod score;
mod session;
mod strategies;
mod strike;
mod topology;
mod traffic;
mod trouble;
mod upgrade;
mod workload;
mod world;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser};

use campaign::Campaign;
use sabotage::RULES;
use topology::Shape;
use trouble::Course;
use upgrade::Part;
use world::Setup;

#[derive(Parser)]
#[command(name = "./dev", bin_name = "./dev")]
enum Command {
    /// Runs three proxies under faults, and checks every reply against the promises
    Chaos(Chaos),
    /// Counts stale reads for hand-written caching strategies and for Throughline
    Compare {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// Rounds for each strategy, without faults and again with them
        #[arg(long, default_value_t = 10)]
        rounds: u64,
    },
    /// Moves three proxies from an earlier binary to this one and back, and checks every reply
    #[command(override_usage = "./dev upgrade [--debug] [EARLIER] [OPTIONS]")]
    Upgrade(Upgrade),
}

#[derive(Args)]
struct Upgrade {
    /// The earlier binary, or a commit for `./dev upgrade` to build [default: the last release]
    #[arg(value_parser = |path: &str| std::fs::canonicalize(path))]
    earlier: PathBuf,
    /// Draws the workload and the faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The proxies' `max_staleness`
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    max_staleness: Duration,
    /// Strike with nothing but the moves themselves
    #[arg(long)]
    no_faults: bool,
    /// Run only these parts
    #[arg(long, value_name = "PART", value_enum, value_delimiter = ',', default_values_t = Part::ALL)]
    only: Vec<Part>,
}

impl Upgrade {
    async fn run(self) -> bool {
        let seed = announce_seed(self.seed);
        let setup = Setup {
            max_staleness: self.max_staleness,
            earlier_build: Some(self.earlier),
            ..Setup::default()
        };
        let course = Course::UpgradeAndBack { with_faults: !self.no_faults };
        let mut passed = true;
        for part in self.only {
            passed &= part.run(&setup, seed, course).await;
        }
        passed
    }
}

fn announce_seed(chosen: Option<u64>) -> u64 {
    let seed = chosen.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("seed {seed}");
    seed
}

#[derive(Args)]
struct Chaos {
    /// Draws the workload and the faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// How long to run; with --sabotage, at most for each rule
    #[arg(long, default_value = "1", value_parser = parse_minutes)]
    minutes: Duration,
    /// The proxies' `max_staleness`. A starved machine needs more to keep the cache in use
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    max_staleness: Duration,
    /// The proxies' `read_lease`, in place of their default
    #[arg(long, value_parser = humantime::parse_duration)]
    read_lease: Option<Duration>,
    /// Turn the proxies' local caches off
    #[arg(long)]
    no_local_cache: bool,
    /// How Redis is deployed
    #[arg(long, value_enum, default_value_t)]
    redis: Shape,
    /// Run only the write-behind counters, which otherwise follow for a quarter of the time
    #[arg(long, conflicts_with = "sabotage")]
    write_behind: bool,
    /// Disable these rules of the protocol in turn, or all of them, and expect a violation each time
    #[arg(long, num_args = 0.., value_name = "RULE", value_parser = PossibleValuesParser::new(RULES.map(|rule| rule.name)))]
    sabotage: Option<Vec<String>>,
    /// Run the campaigns of --sabotage with every rule on, and expect no violation
    #[arg(long, requires = "sabotage")]
    control: bool,
}

fn parse_minutes(text: &str) -> Result<Duration, String> {
    let minutes = text.parse::<f64>().map_err(|error| error.to_string())?;
    Duration::try_from_secs_f64(minutes * 60.0).map_err(|error| error.to_string())
}

impl Chaos {
    async fn run(self) -> bool {
        let seed = announce_seed(self.seed);
        let setup = Setup {
            maps: world::all_maps(),
            shape: self.redis,
            max_staleness: self.max_staleness,
            read_lease: self.read_lease,
            no_local_cache: self.no_local_cache,
            ..Setup::default()
        };
        let campaign = Campaign {
            setup,
            seed,
            course: Course::Lasting(self.minutes),
            faults: faults::mix(self.redis),
            aim: |_| (),
            varies_clients: true,
            shows_progress: true,
        };
        if let Some(names) = self.sabotage {
            let chosen = |name| names.is_empty() || names.iter().any(|chosen| chosen == name);
            let rules: Vec<_> = RULES.iter().filter(|rule| chosen(rule.name)).collect();
            return sabotage::sweep(&campaign, &rules, self.control).await;
        }
        if self.write_behind {
            return counters::run(&campaign.setup, seed, campaign.course).await;
        }
        // A Cluster takes no write-behind maps.
        campaign.run_and_report().await
            && (self.redis == Shape::Cluster
                || counters::run(&campaign.setup, seed, Course::Lasting(self.minutes / 4)).await)
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    // Cargo adds --bench.
    let passed = match Command::parse_from(std::env::args().filter(|word| word != "--bench")) {
        Command::Chaos(chaos) => chaos.run().await,
        Command::Upgrade(upgrade) => upgrade.run().await,
        Command::Compare { seed, rounds } => compare::run(seed, rounds).await,
    };
    ExitCode::from(u8::from(!passed))
}
