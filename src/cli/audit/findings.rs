//! What an audit has found. Results go to standard output, and progress to standard error.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::mapping::map::Key;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

pub struct Findings {
    checked: usize,
    /// Write-behind keys that were left out.
    pending: usize,
    /// By key, since SCAN may return one twice.
    mismatches: BTreeMap<String, Mismatch>,
    notes: Vec<String>,
    progress_shown: Instant,
}

#[derive(Serialize)]
struct Mismatch {
    key: String,
    map: String,
    problem: &'static str,
    repaired: bool,
}

impl Default for Findings {
    fn default() -> Self {
        Self {
            checked: 0,
            pending: 0,
            mismatches: BTreeMap::new(),
            notes: Vec::new(),
            progress_shown: Instant::now(),
        }
    }
}

impl Findings {
    pub fn count(&mut self, checked: usize, pending: usize) {
        self.checked += checked;
        self.pending += pending;
    }

    pub fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    pub fn mismatch(&mut self, key: &Key, problem: &'static str, repaired: bool) {
        let name = String::from_utf8_lossy(&key.name).into_owned();
        let mismatch =
            Mismatch { key: name.clone(), map: key.map.config.key.clone(), problem, repaired };
        self.mismatches.insert(name, mismatch);
    }

    pub fn is_clean(&self) -> bool {
        self.mismatches.is_empty()
    }

    pub fn show_progress(&mut self, suspects: usize) {
        if self.progress_shown.elapsed() >= PROGRESS_INTERVAL {
            self.progress_shown = Instant::now();
            let (checked, mismatches) = (self.checked, self.mismatches.len());
            eprintln!("checked: {checked}, mismatches: {mismatches}, to look at again: {suspects}");
        }
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if as_json {
            let mismatches: Vec<_> = self.mismatches.values().collect();
            let result = serde_json::json!({ "checked": self.checked, "pending": self.pending, "mismatches": mismatches, "notes": self.notes });
            return writeln!(out, "{result}");
        }
        for note in &self.notes {
            writeln!(out, "note: {note}")?;
        }
        if self.pending > 0 {
            writeln!(out, "note: keys skipped until their queued writes land: {}", self.pending)?;
        }
        for Mismatch { key, problem, repaired, .. } in self.mismatches.values() {
            writeln!(
                out,
                "{} {problem}{}",
                key.escape_debug(),
                if *repaired { "; evicted" } else { "" }
            )?;
        }
        writeln!(out, "Keys checked: {}. Mismatches: {}.", self.checked, self.mismatches.len())
    }
}
