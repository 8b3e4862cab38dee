//! Judges a recorded history against the consistency promises. No I/O.

pub mod deadlines;
pub mod history;
mod linearizability;
mod order;
mod staleness;
mod versions;

use std::fmt;

use deadlines::{Conditions, Deadline, Span};
use history::{History, Operation, Outcome, Route};
use versions::Versions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    Committed,
    Linearizable,
    BoundedStaleness,
    FreshStart,
    Order,
}

#[derive(Debug)]
pub struct Violation {
    pub promise: Promise,
    pub summary: String,
    pub proof: Vec<String>,
}

impl Violation {
    fn new(
        promise: Promise,
        summary: String,
        history: &History,
        proof: impl IntoIterator<Item = usize>,
    ) -> Self {
        let mut proof: Vec<_> = proof.into_iter().collect();
        proof.sort_by_key(|&index| (history.operations[index].call, index));
        proof.dedup();
        Self { promise, summary, proof: proof.into_iter().map(|at| history.describe(at)).collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Holds,
    /// The search for an order ran out of time.
    Undecided,
}

#[derive(Debug)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Answered operations held to linearizability. The rest are held to the staleness bound.
    pub strict: usize,
}

pub fn judge(history: &History, conditions: &Conditions) -> Result<Judgement, Violation> {
    let versions = Versions::from_all_replies(history);
    if let Some(violation) = staleness::wrong_reads(&versions, conditions).next() {
        return Err(violation);
    }
    let deadline = |(write, &committed): (&Operation, _)| {
        write.may_have_written().then(|| conditions.deadline(write, committed, &conditions.losses))
    };
    let deadlines: Vec<_> =
        history.operations.iter().zip(&versions.committed).map(deadline).collect();
    order::check(&versions, &deadlines)?;
    let strict = strict_operations(&history.operations, &deadlines);
    let verdict = linearizability::check(&versions, &strict)?;
    Ok(Judgement { verdict, strict: strict.iter().filter(|&&strict| strict).count() })
}

/// How many reads returned an older value than a write acknowledged before they began.
pub fn count_stale_reads(history: &History) -> usize {
    let versions = Versions::from_acknowledgements(history);
    staleness::wrong_reads(&versions, &Conditions::default()).count()
}

/// Marks the answered operations, but for cached reads that overlap an excused write of their row.
fn strict_operations(operations: &[Operation], deadlines: &[Option<Deadline>]) -> Vec<bool> {
    let mut excuses: [Vec<Span>; 2] = Default::default();
    for (write, deadline) in operations.iter().zip(deadlines) {
        if let Some(excuse) = deadline.and_then(Deadline::excuse) {
            for step in write.steps.iter().filter(|step| step.is_write()) {
                excuses[step.row].push(excuse);
            }
        }
    }
    for spans in &mut excuses {
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            kept.end = if joins { kept.end.max(next.end) } else { kept.end };
            joins
        });
    }
    let strict = operations.iter().map(|operation| {
        let mut spans = operation.steps.iter().flat_map(|step| &excuses[step.row]);
        let decided_by_postgres = operation.is_write() || operation.route == Route::Sql;
        operation.outcome == Outcome::Answered
            && (decided_by_postgres
                || !spans.any(|span| span.overlaps(operation.call, operation.end)))
    });
    strict.collect()
}

impl fmt::Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Committed => "OK means committed, once",
            Self::Linearizable => "writes through a proxy are linearizable",
            Self::BoundedStaleness => "SQL writes show within max_staleness",
            Self::FreshStart => "a proxy shows every write committed before its start",
            Self::Order => "order holds",
        })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\" is broken: {}", self.promise, self.summary)?;
        self.proof.iter().try_for_each(|line| write!(f, "\n  {line}"))
    }
}
