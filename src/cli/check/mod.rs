//! `throughline check`: what `serve` would refuse or suffer from, found without changing anything.

mod postgres;
mod redis;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use super::{BAD_CONFIGURATION, ConfigFile};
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
    super::block_on(async {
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

/// Prints each finding as it is made, since a server that is down makes the next one wait.
#[derive(Default)]
struct Report {
    faults: usize,
    warnings: usize,
}

impl Report {
    fn ok(&self, finding: impl Display) {
        print_finding("ok", finding);
    }

    fn warn(&mut self, finding: impl Display) {
        self.warnings += 1;
        print_finding("warning", finding);
    }

    fn fault(&mut self, finding: impl Display) {
        self.faults += 1;
        print_finding("FAULT", finding);
    }

    /// Reports the faults, or if there are none, that `subject` is in order.
    fn expect(&mut self, subject: &str, faults: impl IntoIterator<Item: Display>) {
        let before = self.faults;
        faults.into_iter().for_each(|fault| self.fault(fault));
        if self.faults == before {
            self.ok(subject);
        }
    }
}

fn print_finding(verdict: &str, finding: impl Display) {
    for (nth, line) in finding.to_string().lines().enumerate() {
        print_line(format!("{:9}{line}", if nth == 0 { verdict } else { "" }));
    }
}

/// If the reader has gone, as `head` does, the exit status still gives the verdict.
fn print_line(line: String) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
