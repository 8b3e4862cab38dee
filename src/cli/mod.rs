//! The command line: one file a subcommand.

mod audit;
mod check;
mod completions;
mod init;
mod panics;
mod serve;
mod uninstall;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueHint};

use crate::config::{Config, ConfigError};

/// The exit status for a fault in the set-up, as clap's is for one on the command line.
const BAD_CONFIGURATION: u8 = 2;

const PATIENCE: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "\
Examples:
  throughline init --postgres postgres://app@127.0.0.1/shop users > throughline.toml
  throughline check --config throughline.toml
  throughline serve --config throughline.toml
  redis-cli -p 6380 HGETALL users:1

An environment variable overrides each setting: THROUGHLINE_POSTGRES_URL is `url` under [postgres].";

#[derive(Parser)]
#[command(name = "throughline", version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a read-through configuration for a database's tables
    Init(init::Args),
    /// Test a configuration against its servers, and print the fix for each fault
    Check(check::Args),
    /// Run the proxy
    Serve(serve::Args),
    /// Compare cached keys with Postgres, under live traffic
    Audit(audit::Args),
    /// Remove the publication from Postgres, and the proxy's keys from Redis
    Uninstall(uninstall::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

/// The `--config` option, to flatten into a subcommand's arguments.
#[derive(clap::Args)]
pub struct ConfigFile {
    /// The configuration file
    #[arg(
        short = 'c',
        long = "config",
        env = "THROUGHLINE_CONFIG",
        value_name = "FILE",
        value_hint = ValueHint::FilePath
    )]
    pub path: PathBuf,
}

impl ConfigFile {
    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(&self.path)
    }
}

/// Runs a subcommand that needs only one thread.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Nobody is waiting on a subcommand's calls, so they get longer than a client's would.
fn be_patient(config: &mut Config) {
    config.redis.timeout = config.redis.timeout.max(PATIENCE);
    config.postgres.timeout = config.postgres.timeout.max(PATIENCE);
}

/// `arguments` start with the program's name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    panics::exit_on_panic();
    let outcome = match Cli::parse_from(arguments).command {
        Command::Init(args) => init::run(args),
        Command::Check(args) => check::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Uninstall(args) => uninstall::run(args),
        Command::Completions(args) => completions::run(args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        // Downcasting finds one attached as context, which the chain hides.
        if error.is::<ConfigError>() || error.chain().any(|cause| cause.is::<ConfigError>()) {
            ExitCode::from(BAD_CONFIGURATION)
        } else {
            ExitCode::FAILURE
        }
    })
}
