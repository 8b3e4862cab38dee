//! `throughline check`: what `serve` would refuse or suffer from, found without changing anything.

mod postgres;
mod redis;
mod report;

use std::process::ExitCode;

use self::report::{Report, print_line};
use super::common::{BAD_CONFIGURATION, ConfigFile};
use crate::backends::Backends;
use crate::net::tls;

#[derive(clap::Args)]
#[command(after_help = "It changes nothing, and exits with 2 if it finds a fault.

Example:
  throughline check --config throughline.toml")]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let mut report = Report::default();
    report.ok(format!("{} is well formed", args.config.path.display()));
    if let Some(listener) = &config.tls {
        let faults = tls::server_config(listener).err();
        report.expect("the listener's certificate and key", faults);
    }
    super::common::block_on(async {
        let backends = Backends::new(config, false)?;
        if let Err(error) = postgres::check(&backends, &mut report).await {
            report.fault(format!(
                "Postgres: {error}\nCheck `postgres.url`, and that the server is up."
            ));
        }
        if let Err(error) = redis::check(&backends, &mut report).await {
            report.fault(format!("Redis: {error}\n{}", redis::advice(&error)));
        }
        Ok(())
    })?;
    print_line(format!("\nFaults: {}. Warnings: {}.", report.faults, report.warnings));
    Ok(if report.faults == 0 { ExitCode::SUCCESS } else { BAD_CONFIGURATION.into() })
}
