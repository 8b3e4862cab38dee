//! Logs, metrics and the HTTP port that serves them.

mod help;
mod http;

use std::io::IsTerminal;
use std::time::Duration;

pub use http::serve_http;
use metrics_exporter_prometheus::PrometheusBuilder;
pub use metrics_exporter_prometheus::PrometheusHandle;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::config::{LogConfig, LogFormat};

/// Seconds, from a round trip on loopback to beyond the default timeouts.
const LATENCY_BUCKETS: [f64; 15] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0,
];

/// Histogram samples pile up between upkeeps, whether or not anyone scrapes.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub fn init_logs(config: &LogConfig) {
    // Libraries stay at `warn`: below it, tokio-postgres logs the values in each query.
    let filter = Targets::new()
        .with_default(config.level.min(Level::WARN))
        // The follower reports each of its errors, once.
        .with_target("pgwire_replication", LevelFilter::OFF)
        .with_target(env!("CARGO_CRATE_NAME"), config.level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = match config.format {
        LogFormat::Text => lines.with_ansi(colour).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}

/// Call once, before making any metric's handle.
pub fn install_metrics() -> PrometheusHandle {
    let handle = PrometheusBuilder::new()
        .set_buckets(&LATENCY_BUCKETS)
        .and_then(PrometheusBuilder::install_recorder)
        .expect("there are buckets, and no recorder yet");
    help::describe_metrics();
    let upkeep = handle.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(UPKEEP_INTERVAL);
            upkeep.run_upkeep();
        }
    });
    handle
}
