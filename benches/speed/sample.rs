//! One timed run: its rate, its latencies and the CPU that each process spent.

use std::fs;
use std::time::{Duration, Instant};

/// What one client saw.
#[derive(Default)]
pub struct Tally {
    requests: usize,
    /// In microseconds, one for each round trip.
    latencies: Vec<f64>,
    errors: usize,
    first_error: Option<String>,
}

impl Tally {
    pub fn record(&mut self, requests: usize, latency: Duration) {
        self.requests += requests;
        self.latencies.push(latency.as_secs_f64() * 1e6);
    }

    pub fn fail(&mut self, error: &str) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| error.into());
    }
}

/// Whose CPU time to count, beside this process's own.
#[derive(Clone, Copy, Default)]
pub struct Processes {
    pub proxy: Option<u32>,
    pub redis: Option<u32>,
    pub postgres: Option<u32>,
}

impl Processes {
    fn cpu_seconds(self) -> [Option<f64>; 4] {
        let children = [self.proxy, self.redis, self.postgres].map(|pid| family_cpu_seconds(pid?));
        [cpu_seconds(std::process::id(), 2), children[0], children[1], children[2]]
    }
}

/// Sums the first `fields` of user time, system time, and the same of ended children.
fn cpu_seconds(pid: u32, fields: usize) -> Option<f64> {
    const TICKS_A_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(fields);
    Some(ticks.filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / TICKS_A_SECOND)
}

fn family_cpu_seconds(pid: u32) -> Option<f64> {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    let children = children.unwrap_or_default();
    let living = children.split_whitespace().filter_map(|pid| cpu_seconds(pid.parse().ok()?, 4));
    Some(cpu_seconds(pid, 4)? + living.sum::<f64>())
}

pub fn resident_kib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(f64::NAN)
}

pub struct Meter {
    processes: Processes,
    cpu: [Option<f64>; 4],
    started: Instant,
}

impl Meter {
    pub fn start(processes: Processes) -> Self {
        Self { processes, cpu: processes.cpu_seconds(), started: Instant::now() }
    }

    pub fn stop(self, tallies: Vec<Tally>) -> Sample {
        let (elapsed, cpu) = (self.started.elapsed(), self.processes.cpu_seconds());
        let requests = tallies.iter().map(|tally| tally.requests).sum::<usize>() as f64;
        let mut latencies: Vec<_> =
            tallies.iter().flat_map(|tally| &tally.latencies).copied().collect();
        Sample {
            rate: requests / elapsed.as_secs_f64(),
            p50: quantile(&mut latencies, 0.5),
            p99: quantile(&mut latencies, 0.99),
            slowest: quantile(&mut latencies, 1.0),
            cpu: std::array::from_fn(|at| Some((cpu[at]? - self.cpu[at]?) * 1e6 / requests)),
            errors: tallies.iter().map(|tally| tally.errors).sum(),
            first_error: tallies.into_iter().find_map(|tally| tally.first_error),
        }
    }
}

/// Times are in microseconds.
pub struct Sample {
    pub rate: f64,
    pub p50: f64,
    pub p99: f64,
    pub slowest: f64,
    /// For each request: the client, the proxy, Redis and Postgres.
    pub cpu: [Option<f64>; 4],
    pub errors: usize,
    pub first_error: Option<String>,
}

pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    *values.select_nth_unstable_by((last as f64 * share).round() as usize, f64::total_cmp).1
}
