//! Hands a history to porcupine, with a model of two rows.

use std::collections::HashMap;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model};
use smallvec::SmallVec;

use super::history::{Action, Answer, INITIAL, Operation, Step, Value, is_unique};
use super::versions::Versions;
use super::{Promise, Verdict, Violation};

const SEARCH_LIMIT: Duration = Duration::from_secs(10);
/// How many of the last operations that still fit an order are shown in a proof.
const PROOF_CONTEXT: usize = 4;

#[derive(Clone)]
struct TwoRows;

impl Model for TwoRows {
    type State = [Value; 2];
    type Op = SmallVec<[Step; 2]>;
    /// The operation's place in the history.
    type Metadata = usize;

    fn init() -> Self::State {
        [INITIAL; 2]
    }

    fn step(state: &Self::State, steps: &Self::Op) -> (bool, Self::State) {
        let mut rows = *state;
        let fits = steps.iter().all(|step| {
            let due = apply(step.action, &mut rows[step.row]);
            step.answer == Answer::Silent || step.answer == due
        });
        (fits, rows)
    }
}

fn apply(action: Action, row: &mut Value) -> Answer {
    match action {
        Action::Read => Answer::Value(*row),
        Action::Evict => Answer::Silent,
        Action::Set(to) => {
            *row = Some(to);
            Answer::Silent
        }
        Action::Increment => {
            *row = Some(row.unwrap_or(0) + 1);
            Answer::Value(*row)
        }
        Action::Swap { from, to } => {
            let matches = *row == from;
            if matches {
                *row = Some(to);
            }
            Answer::Applied(matches)
        }
        Action::Delete => Answer::Applied(row.take().is_some()),
    }
}

/// Judges every write, and the reads that `strict` marks.
pub fn check(versions: &Versions, strict: &[bool]) -> Result<Verdict, Violation> {
    let operations = &versions.history.operations;
    let writes = (0..operations.len()).filter(|&index| operations[index].may_have_written());
    let searched: Vec<porcupine_rs::Operation<TwoRows>> = (writes
        .chain(telling_reads(operations, strict)))
    .map(|index| porcupine_rs::Operation {
        client_id: None,
        call_time: operations[index].call,
        // A reply that precedes the call is the staleness check's to report.
        return_time: versions.committed[index].max(operations[index].call + 1),
        op: operations[index].steps.clone(),
        metadata: Some(index),
    })
    .collect();
    match porcupine_rs::check_operations_timeout(&searched, SEARCH_LIMIT) {
        CheckResult::Ok => Ok(Verdict::Holds),
        CheckResult::Unknown => Ok(Verdict::Undecided),
        CheckResult::Illegal => Err(Violation::new(
            Promise::Linearizable,
            "no order of these operations explains their replies".into(),
            versions.history,
            dead_end(&searched),
        )),
    }
}

/// Leaves out reads that the others imply, since the search is exponential in concurrency.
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

/// The end of the longest order that porcupine found, and the operations that cannot follow it.
fn dead_end(searched: &[porcupine_rs::Operation<TwoRows>]) -> Vec<usize> {
    let (_, info) = porcupine_rs::check_operations_info_timeout(searched, SEARCH_LIMIT);
    let operations = info.partition_ops.concat();
    let orders = info.partial_linearizations.into_iter().flatten();
    let longest = orders.max_by_key(Vec::len).unwrap_or_default();
    let left: Vec<_> = (0..operations.len()).filter(|index| !longest.contains(index)).collect();
    let stuck_at = left.iter().map(|&index| operations[index].return_time).min().unwrap_or(0);
    let candidates = left.into_iter().filter(|&index| operations[index].call_time <= stuck_at);
    let context = longest.iter().rev().take(PROOF_CONTEXT).copied();
    context.chain(candidates).filter_map(|index| operations[index].metadata).collect()
}
