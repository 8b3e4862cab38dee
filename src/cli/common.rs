//! What the subcommands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;

use crate::config::{Config, ConfigError};

/// The exit status for a fault in the set-up, as clap's is for one on the command line.
pub const BAD_CONFIGURATION: u8 = 2;

const PATIENCE: Duration = Duration::from_secs(10);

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
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Nobody is waiting on a subcommand's calls, so they get longer than a client's would.
pub fn be_patient(config: &mut Config) {
    config.redis.timeout = config.redis.timeout.max(PATIENCE);
    config.postgres.timeout = config.postgres.timeout.max(PATIENCE);
}
