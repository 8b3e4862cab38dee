//! Order within a pipeline, and atomicity within one reply.

use super::history::{Operation, Step, is_unique};
use super::versions::Versions;
use super::{Promise, Violation};

/// Each command is compared with this many before it, since all pairs of a long pipeline cost too much.
const LOOK_BACK: usize = 16;

/// `strict` marks the operations that no fault excuses.
pub fn check(versions: &Versions, strict: &[bool]) -> Result<(), Violation> {
    let operations = &versions.history.operations;
    let violation = |summary: &str, proof: [Option<usize>; 3]| {
        let proof = proof.into_iter().flatten();
        Err(Violation::new(Promise::Order, summary.into(), versions.history, proof))
    };
    for (later, operation) in operations.iter().enumerate() {
        if strict[later]
            && let Some((whole, older)) = torn(versions, operation)
        {
            let proof = [Some(whole), older, Some(later)];
            return violation("a read saw half of an atomic write", proof);
        }
        let same_pipeline = |&earlier: &usize| {
            (operations[earlier].client, operations[earlier].call)
                == (operation.client, operation.call)
        };
        for earlier in (0..later).rev().take(LOOK_BACK).take_while(same_pipeline) {
            if strict[earlier] && strict[later] && overtook(versions, earlier, later) {
                let proof = [Some(earlier), Some(later), None];
                return violation("a command passed an earlier one on its connection", proof);
            }
        }
    }
    Ok(())
}

/// A write of both rows that `read` saw in one row, and the older write that it saw in the other.
fn torn(versions: &Versions, read: &Operation) -> Option<(usize, Option<usize>)> {
    let [first, second] = read.steps.as_slice() else { return None };
    [(first, second), (second, first)].into_iter().find_map(|(new, old)| {
        let writer = certain_writer(versions, read, new)?;
        let write = &versions.history.operations[writer];
        let older = versions.source(old.row, old.value_read()?, read.end)?;
        (write.steps.iter().all(|step| step.value_written().is_some())
            && write.steps.len() == 2
            && older.committed < write.call)
            .then_some((writer, older.writer))
    })
}

fn certain_writer(versions: &Versions, read: &Operation, step: &Step) -> Option<usize> {
    let value = step.value_read().filter(|&value| is_unique(value))?;
    versions.source(step.row, value, read.end)?.writer
}

fn overtook(versions: &Versions, earlier: usize, later: usize) -> bool {
    let operations = &versions.history.operations;
    let (first, second) = (&operations[earlier], &operations[later]);
    let pairs = first.steps.iter().flat_map(|a| second.steps.iter().map(move |b| (a, b)));
    pairs.filter(|(a, b)| a.row == b.row).any(|(a, b)| {
        let Some(value) = b.value_read() else {
            return b.value_written().is_some_and(|to| is_unique(to) && a.value_read() == Some(to));
        };
        let floor = match a.value_written() {
            Some(_) if first.acknowledged() == first.end => Some(earlier),
            None if a.map == b.map => certain_writer(versions, first, a),
            _ => None,
        };
        let source = versions.source(b.row, value, second.end);
        floor.zip(source).is_some_and(|(floor, source)| source.committed < operations[floor].call)
    })
}
