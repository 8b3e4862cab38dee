//! Results, and their Markdown tables.

use crate::sample::{Sample, quantile};

#[derive(Clone, Copy)]
pub enum Measure {
    Rate,
    MedianLatency,
}

#[derive(Clone, Copy)]
pub struct Target {
    pub against: &'static str,
    pub ratio: f64,
}

pub struct Contest {
    pub title: &'static str,
    pub measure: Measure,
    pub target: Option<Target>,
    /// Each contestant's sample from each round. Throughline is first.
    pub results: Vec<(String, Vec<Sample>)>,
}

pub const CONTEST_HEADER: &str = "\
| Work | Contestant | Requests/s | p50 µs | p99 µs | CPU µs a request: client, proxy, Redis, Postgres | Throughline's lead | Target |
|---|---|--:|--:|--:|---|--:|---|
";

fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile(&mut values.collect::<Vec<_>>(), 0.5)
}

impl Contest {
    /// How many times better Throughline is: the median of each round's ratio.
    pub fn lead_over(&self, theirs: &[Sample]) -> f64 {
        median(self.results[0].1.iter().zip(theirs).map(|(ours, theirs)| match self.measure {
            Measure::Rate => ours.rate / theirs.rate,
            Measure::MedianLatency => theirs.p50 / ours.p50,
        }))
    }

    pub fn target_against(&self, name: &str) -> Option<f64> {
        self.target.filter(|target| target.against == name).map(|target| target.ratio)
    }

    pub fn has_errors(&self) -> bool {
        self.results[0].1.iter().any(|sample| sample.errors > 0)
    }

    pub fn rows(&self) -> String {
        (0..self.results.len()).map(|index| self.row(index)).collect()
    }

    fn row(&self, index: usize) -> String {
        let (name, samples) = &self.results[index];
        let typical = |of: fn(&Sample) -> f64| number(median(samples.iter().map(of)));
        let cpu = [0, 1, 2, 3].map(|at| number(median(samples.iter().filter_map(|s| s.cpu[at]))));
        let lead = self.lead_over(samples);
        let (title, lead_text) = match (index, self.measure) {
            (0, _) => (self.title, String::new()),
            (_, Measure::Rate) => ("", format!("{}x", number(lead))),
            (_, Measure::MedianLatency) => ("", format!("{}x on p50", number(lead))),
        };
        let target = self.target_against(name).map(|to| format!("{to}x, {}", verdict(lead >= to)));
        let errors = samples.iter().find_map(|sample| sample.first_error.as_ref()).map(|first| {
            let count: usize = samples.iter().map(|sample| sample.errors).sum();
            format!(" ({count} errors, such as `{first}`)")
        });
        format!(
            "| {title} | {name}{} | {} | {} | {} | {} | {lead_text} | {} |\n",
            errors.unwrap_or_default(),
            typical(|sample| sample.rate),
            typical(|sample| sample.p50),
            typical(|sample| sample.p99),
            cpu.join(" / "),
            target.unwrap_or_default(),
        )
    }
}

pub struct Figure {
    title: String,
    value: f64,
    unit: &'static str,
    limit: Option<f64>,
}

pub const FIGURE_HEADER: &str = "| Figure | Measured | Target |\n|---|--:|---|\n";

impl Figure {
    pub fn new(title: &str, value: f64, unit: &'static str, limit: Option<f64>) -> Self {
        Self { title: title.into(), value, unit, limit }
    }

    pub fn row(&self) -> String {
        let Self { title, value, unit, limit } = self;
        let target = limit.map(|limit| format!("at most {limit}, {}", verdict(*value <= limit)));
        format!("| {title} | {} {unit} | {} |\n", number(*value), target.unwrap_or_default())
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => "-".into(),
        0.0 => "0".into(),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..10_000.0 => format!("{value:.0}"),
        _ => format!("{:.0}k", value / 1000.0),
    }
}
