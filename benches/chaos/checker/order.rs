//! Order within a pipeline, and atomicity within one reply.
//!
//! Each finding rests on one write. Only an excuse for that write excuses it, whatever else
//! happens to the row meanwhile.

use super::deadlines::Deadline;
use super::history::{Operation, Outcome, Step, is_unique};
use super::versions::Versions;
use super::violation::{Promise, Violation};

/// Each read is compared with this many before it, since all pairs of a long pipeline cost too much.
const LOOK_BACK: usize = 16;

struct Order<'a> {
    versions: &'a Versions<'a>,
    operations: &'a [Operation],
    deadlines: &'a [Option<Deadline>],
}

/// `deadlines` has one for each operation that may have written.
pub fn check(versions: &Versions, deadlines: &[Option<Deadline>]) -> Result<(), Violation> {
    let operations = &versions.history.operations;
    let order = Order { versions, operations, deadlines };
    let violation = |summary: &str, proof: [Option<usize>; 3]| {
        let proof = proof.into_iter().flatten();
        Err(Violation::new(Promise::Order, summary.into(), versions.history, proof))
    };
    for pipeline in versions.history.pipelines() {
        let mut writes = Vec::new();
        for later in pipeline.clone() {
            if let Some((whole, older)) = order.torn(&operations[later]) {
                let proof = [Some(whole), older, Some(later)];
                return violation("a read saw half of an atomic write", proof);
            }
            let is_write = operations[later].is_write();
            let first = if is_write { 0 } else { later.saturating_sub(LOOK_BACK) };
            let mut rivals = (first.max(pipeline.start)..later).chain(writes.iter().copied());
            if let Some(earlier) = rivals.find(|&earlier| order.overtook(earlier, later)) {
                let proof = [Some(earlier), Some(later), None];
                return violation("a command passed an earlier one on its connection", proof);
            }
            writes.extend(is_write.then_some(later));
        }
    }
    Ok(())
}

impl Order<'_> {
    /// A write of both rows that `read` saw in one row, and the older write that it saw in the other.
    fn torn(&self, read: &Operation) -> Option<(usize, Option<usize>)> {
        let [first, second] = read.steps.as_slice() else { return None };
        [(first, second), (second, first)].into_iter().find_map(|(new, old)| {
            let writer = self.certain_writer(read, new)?;
            let older = self.versions.source(old.row, old.value_read()?, read.end)?;
            let steps = &self.operations[writer].steps;
            (steps.iter().any(|step| step.row == old.row && step.value_written().is_some())
                && self.versions.precedes(older, writer)
                && !self.may_flicker(writer, read))
            .then_some((writer, older.writer))
        })
    }

    fn overtook(&self, earlier: usize, later: usize) -> bool {
        let (first, second) = (&self.operations[earlier], &self.operations[later]);
        let pairs = first.steps.iter().flat_map(|a| second.steps.iter().map(move |b| (a, b)));
        pairs.filter(|(a, b)| a.row == b.row).any(|(a, b)| {
            let Some(value) = b.value_read() else {
                return (b.value_written())
                    .is_some_and(|to| is_unique(to) && a.value_read() == Some(to));
            };
            let floor = match a.value_written() {
                // A read that follows a write also follows its `finish`.
                Some(_) if first.outcome == Outcome::Answered => Some(earlier).filter(|&write| {
                    self.deadlines[write].is_some_and(|deadline| !deadline.like_sql)
                        || !self.may_flicker(write, second)
                }),
                None if a.map == b.map => {
                    self.certain_writer(first, a).filter(|&write| !self.may_flicker(write, second))
                }
                _ => None,
            };
            floor.is_some_and(|floor| {
                let source = self.versions.source(b.row, value, second.end);
                source.is_some_and(|source| self.versions.precedes(source, floor))
            })
        })
    }

    fn certain_writer(&self, read: &Operation, step: &Step) -> Option<usize> {
        let source = self.versions.source(step.row, step.value_read()?, read.end)?;
        source.writer.filter(|_| source.is_certain)
    }

    fn may_flicker(&self, write: usize, read: &Operation) -> bool {
        let excuse = self.deadlines[write].and_then(Deadline::excuse);
        excuse.is_some_and(|span| span.overlaps(read.call, read.end))
    }
}
