//! Results, and their Markdown tables.

use crate::sample::{Sample, quantile};

#[derive(Clone, Copy)]
pub enum Measure {
    Rate,
    MedianLatency,
}

pub const CONTEST_HEADER: &str = "\
| Work | Contestant | Requests/s | p50 µs | p99 µs | CPU µs a request: client, proxy, Redis, Postgres | Throughline's lead |
|---|---|--:|--:|--:|---|--:|
";

fn median(values: impl Iterator<Item = f64>) -> f64 {
    quantile(&mut values.collect::<Vec<_>>(), 0.5)
}

pub struct Contestant {
    pub name: String,
    /// One from each round.
    pub samples: Vec<Sample>,
}

impl Contestant {
    pub fn rate(&self) -> f64 {
        median(self.samples.iter().map(|sample| sample.rate))
    }

    /// How many times better this contestant is: the median of each round's ratio.
    pub fn lead_over(&self, other: &Self, measure: Measure) -> f64 {
        median(self.samples.iter().zip(&other.samples).map(|(ours, theirs)| match measure {
            Measure::Rate => ours.rate / theirs.rate,
            Measure::MedianLatency => theirs.p50 / ours.p50,
        }))
    }

    pub fn has_errors(&self) -> bool {
        self.samples.iter().any(|sample| sample.errors > 0)
    }

    pub fn row(&self, title: &str, lead: Option<f64>, measure: Measure) -> String {
        let Self { name, samples } = self;
        let typical = |of: fn(&Sample) -> f64| number(median(samples.iter().map(of)));
        let cpu = [0, 1, 2, 3].map(|at| number(median(samples.iter().filter_map(|s| s.cpu[at]))));
        let lead = lead.map(|lead| match measure {
            Measure::Rate => format!("{}x", number(lead)),
            Measure::MedianLatency => format!("{}x on p50", number(lead)),
        });
        let errors = samples.iter().find_map(|sample| sample.first_error.as_ref()).map(|first| {
            let count: usize = samples.iter().map(|sample| sample.errors).sum();
            format!(" ({count} errors, such as `{first}`)")
        });
        format!(
            "| {title} | {name}{} | {} | {} | {} | {} | {} |\n",
            errors.unwrap_or_default(),
            number(self.rate()),
            typical(|sample| sample.p50),
            typical(|sample| sample.p99),
            cpu.join(" / "),
            lead.unwrap_or_default(),
        )
    }
}

/// How many times better Throughline is in one comparison.
pub struct Lead {
    pub title: String,
    pub label: String,
    pub ratio: f64,
}

pub struct Contest {
    pub title: &'static str,
    pub measure: Measure,
    /// Throughline is first.
    pub contestants: Vec<Contestant>,
}

impl Contest {
    fn lead_over(&self, other: &Contestant) -> f64 {
        self.contestants[0].lead_over(other, self.measure)
    }

    pub fn leads(&self) -> Vec<Lead> {
        let lead = |other: &Contestant| Lead {
            title: self.title.into(),
            label: format!("over {}", other.name),
            ratio: self.lead_over(other),
        };
        self.contestants[1..].iter().map(lead).collect()
    }

    pub fn has_errors(&self) -> bool {
        self.contestants[0].has_errors()
    }

    pub fn rows(&self) -> String {
        let mut rows = self.contestants[0].row(self.title, None, self.measure);
        for other in &self.contestants[1..] {
            rows += &other.row("", Some(self.lead_over(other)), self.measure);
        }
        rows
    }
}

pub struct Figure {
    title: String,
    value: f64,
    unit: &'static str,
}

pub const FIGURE_HEADER: &str = "| Figure | Measured |\n|---|--:|\n";

impl Figure {
    pub fn new(title: &str, value: f64, unit: &'static str) -> Self {
        Self { title: title.into(), value, unit }
    }

    pub fn row(&self) -> String {
        format!("| {} | {} {} |\n", self.title, number(self.value), self.unit)
    }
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
