//! Chooses the operations that one order must explain, and says which must come before which.

use std::collections::HashMap;

use super::history::{Operation, Outcome, Value, is_unique};
use super::search::{self, Request};
use super::versions::Versions;
use super::violation::{Promise, Violation};

/// Judges every write, and the reads that `strict` marks.
pub fn check(versions: &Versions, strict: &[bool]) -> Result<(), Violation> {
    let operations = &versions.history.operations;
    let writes = (0..operations.len()).filter(|&index| operations[index].may_have_written());
    let mut chosen: Vec<_> = writes.chain(telling_reads(operations, strict)).collect();
    chosen.sort_unstable();
    let request = |(place, &index): (usize, &usize)| Request {
        steps: operations[index].steps.clone(),
        call: operations[index].call,
        // A reply that precedes the call is the staleness check's to report.
        due: versions.committed[index].max(operations[index].call + 1),
        after: predecessors(operations, &chosen, place),
    };
    let requests: Vec<_> = chosen.iter().enumerate().map(request).collect();
    search::find_order(&requests).map_err(|dead_end| {
        Violation::new(
            Promise::Linearizable,
            "no order of these operations explains their replies".into(),
            versions.history,
            dead_end.into_iter().map(|place| chosen[place]),
        )
    })
}

fn is_answered_write(operation: &Operation) -> bool {
    operation.is_write() && operation.outcome == Outcome::Answered
}

/// The places in `chosen` of the operations that the one at `place` must directly follow.
///
/// Nothing passes a write in its pipeline, except that a write of unknown outcome may land late.
fn predecessors(operations: &[Operation], chosen: &[usize], place: usize) -> Vec<usize> {
    let later = &operations[chosen[place]];
    let mut found = Vec::new();
    for before in (0..place).rev() {
        let earlier = &operations[chosen[before]];
        if !earlier.shares_pipeline_with(later) {
            break;
        }
        if is_answered_write(earlier) {
            found.push(before);
            break;
        }
        if is_answered_write(later) && !earlier.is_write() {
            found.push(before);
        }
    }
    found
}

/// Leaves out reads that the others imply, which is nearly all of them.
///
/// Unique values never come back. So of the reads that saw the same ones, the first to end and
/// the last to begin pin down a time that every other one overlaps. For any other reply, a read
/// is implied by a like read that lies within it.
fn telling_reads(operations: &[Operation], strict: &[bool]) -> Vec<usize> {
    let mut by_reply: HashMap<[Option<Value>; 2], Vec<usize>> = HashMap::new();
    for (index, operation) in operations.iter().enumerate() {
        let mut seen = [None; 2];
        operation.steps.iter().for_each(|step| seen[step.row] = step.value_read());
        if strict[index] && !operation.is_write() && seen != [None; 2] {
            by_reply.entry(seen).or_default().push(index);
        }
    }
    let mut telling = Vec::new();
    for (seen, mut reads) in by_reply {
        reads.sort_by_key(|&index| (operations[index].end, -operations[index].call));
        reads.dedup_by(|&mut next, &mut kept| operations[next].call <= operations[kept].call);
        if reads.len() > 2 && seen.into_iter().flatten().all(is_unique) {
            reads.drain(1..reads.len() - 1);
        }
        telling.extend(reads);
    }
    telling.sort_unstable();
    telling
}
