//! The findings of `throughline check`.

use std::fmt::Display;
use std::io::Write;

/// Prints each finding as it is made, since a server that is down makes the next one wait.
#[derive(Default)]
pub struct Report {
    pub faults: usize,
    pub warnings: usize,
}

impl Report {
    pub fn ok(&self, finding: impl Display) {
        print_finding("ok", finding);
    }

    pub fn warn(&mut self, finding: impl Display) {
        self.warnings += 1;
        print_finding("warning", finding);
    }

    pub fn fault(&mut self, finding: impl Display) {
        self.faults += 1;
        print_finding("FAULT", finding);
    }

    /// Reports the faults, or if there are none, that `subject` is in order.
    pub fn expect(&mut self, subject: &str, faults: impl IntoIterator<Item: Display>) {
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
pub fn print_line(line: String) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
