//! The command line: one file a subcommand.

mod audit;
mod check;
mod common;
mod completions;
mod init;
mod panics;
mod serve;
mod uninstall;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::common::BAD_CONFIGURATION;
use crate::config::ConfigError;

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

/// `arguments` start with the program's name.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    panics::exit_on_panic();
    let outcome = match Cli::parse_from(arguments).command {
        Command::Init(args) => init::run(args),
        Command::Check(args) => check::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Uninstall(args) => uninstall::run(args),
        Command::Completions(args) => {
            completions::run(args, <Cli as clap::CommandFactory>::command())
        }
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
