//! Judges a recorded history against the consistency promises. No I/O.

pub mod deadlines;
pub mod history;
mod linearizability;
pub mod model;
mod order;
pub mod search;
mod staleness;
mod versions;
pub mod violation;

use deadlines::{Conditions, Deadline, Span};
use history::{History, Operation, Outcome, Route};
use versions::Versions;
use violation::Violation;

#[derive(Debug)]
pub struct Judgement {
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
    linearizability::check(&versions, &strict)?;
    Ok(Judgement { strict: strict.iter().filter(|&&strict| strict).count() })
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
