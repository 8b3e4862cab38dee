//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

/// Measures Throughline and its contestants on private servers.
#[derive(Parser)]
#[command(name = "./dev bench", bin_name = "./dev bench")]
pub struct Options {
    /// Run the scenarios with these names, or else with these words in their names: `mix`, `far-own-5`
    pub filters: Vec<String>,
    /// List the scenarios
    #[arg(long)]
    pub list: bool,
    /// Fewer, shorter rounds on less data
    #[arg(long)]
    pub quick: bool,
    /// The modes that the application mixes run
    #[arg(long = "mode", value_name = "MODE", value_enum, value_delimiter = ',', default_values_t = Mode::ALL)]
    pub modes: Vec<Mode>,
    /// Measure this build of Throughline in place of the checkout's
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    pub proxy: Option<PathBuf>,
    /// Another proxy, in front of a Redis of its own. Keys that start with `bench:` are overwritten
    #[arg(long, value_name = "NAME=ADDRESS", value_parser = parse_contestant)]
    pub also: Vec<(String, SocketAddr)>,
    /// Run only Throughline, as for a profiler
    #[arg(long)]
    pub alone: bool,
    /// Rounds for each scenario [default: 5, or 3 if quick]
    #[arg(long)]
    rounds: Option<std::num::NonZeroUsize>,
    /// The length of a contestant's turn [default: 500ms, or 300ms if quick]
    #[arg(long, value_parser = humantime::parse_duration)]
    turn: Option<Duration>,
    /// Where results.md and results.svg go
    #[arg(long, default_value = "target/bench")]
    pub out: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn parse_contestant(text: &str) -> Result<(String, SocketAddr), String> {
    let parsed = text.split_once('=').and_then(|(name, at)| Some((name.into(), at.parse().ok()?)));
    parsed.ok_or_else(|| "expected something like predixy=127.0.0.1:7617".into())
}

impl Options {
    pub fn rounds(&self) -> usize {
        self.rounds.map_or(if self.quick { 3 } else { 5 }, Into::into)
    }

    pub fn turn(&self) -> Duration {
        self.turn.unwrap_or(Duration::from_millis(if self.quick { 300 } else { 500 }))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    WriteThrough,
    ReadThrough,
    Aside,
}

impl Mode {
    const ALL: [Self; 3] = [Self::WriteThrough, Self::ReadThrough, Self::Aside];

    pub fn name(self) -> &'static str {
        match self {
            Self::WriteThrough => "write-through",
            Self::ReadThrough => "read-through",
            Self::Aside => "aside",
        }
    }
}
