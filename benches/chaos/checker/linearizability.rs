//! Hands a history to porcupine, with a model of two rows.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model};
use smallvec::SmallVec;

use super::history::{
    Action, Answer, History, INITIAL, MAX_CLIENTS, Operation, Outcome, Step, Value, is_unique,
};
use super::versions::Versions;
use super::{Promise, Verdict, Violation};

const SEARCH_LIMIT: Duration = Duration::from_secs(30);
/// How many of the last operations that still fit an order are shown in a proof.
const PROOF_CONTEXT: usize = 4;

/// How many of the searched steps found each unique value in each row.
type Audiences = HashMap<(usize, Value), usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Row {
    value: Value,
    /// How many steps have found the value so far.
    audience: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    rows: [Row; 2],
    /// For each client, the place in the history just past its latest answered write so far.
    progress: [usize; MAX_CLIENTS],
}

#[derive(Clone, Debug)]
struct Request {
    steps: SmallVec<[Step; 2]>,
    client: usize,
    /// The client's progress that puts this between the writes around it in its pipeline.
    turn: RangeInclusive<usize>,
    /// The client's progress afterwards, at least.
    progress: usize,
    audiences: Arc<Audiences>,
}

/// A unique value never comes back, so the model refuses to replace one that a step has yet to
/// find. That loses no valid order, and ends a wrong one at once instead of many steps later.
#[derive(Clone)]
struct TwoRows;

impl Model for TwoRows {
    type State = State;
    type Op = Request;
    /// The operation's place in the history.
    type Metadata = usize;

    fn init() -> Self::State {
        State { rows: [Row { value: INITIAL, audience: 0 }; 2], progress: [0; MAX_CLIENTS] }
    }

    fn step(state: &Self::State, request: &Request) -> (bool, Self::State) {
        let Request { steps, client, turn, audiences, .. } = request;
        let State { mut rows, mut progress } = *state;
        let in_turn = turn.contains(&progress[*client]);
        progress[*client] = progress[*client].max(request.progress);
        let fits = steps.iter().all(|step| {
            let Row { value, audience } = &mut rows[step.row];
            let before = *value;
            let due = apply(step.action, value);
            *audience += usize::from(unique_value_found(step).is_some());
            (step.answer == Answer::Silent || step.answer == due)
                && (*value == before
                    || std::mem::take(audience)
                        == *audiences.get(&(step.row, before)).unwrap_or(&0))
        });
        (in_turn && fits, State { rows, progress })
    }
}

fn unique_value_found(step: &Step) -> Option<Value> {
    let found = match (step.action, step.answer) {
        (Action::Read, Answer::Value(value)) => value,
        (Action::Increment, Answer::Value(sum)) => sum.map(|sum| sum - 1),
        (Action::Swap { from, .. }, Answer::Applied(true)) => from,
        _ => None,
    };
    is_unique(found).then_some(found)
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
    let chosen: Vec<_> = writes.chain(telling_reads(operations, strict)).collect();
    let mut audiences = Audiences::new();
    for step in chosen.iter().flat_map(|&index| &operations[index].steps) {
        if let Some(value) = unique_value_found(step) {
            *audiences.entry((step.row, value)).or_default() += 1;
        }
    }
    let audiences = Arc::new(audiences);
    let turns = turns(versions.history);
    let searched: Vec<porcupine_rs::Operation<TwoRows>> = (chosen.into_iter())
        .map(|index| porcupine_rs::Operation {
            client_id: None,
            call_time: operations[index].call,
            // A reply that precedes the call is the staleness check's to report.
            return_time: versions.committed[index].max(operations[index].call + 1),
            op: Request {
                steps: operations[index].steps.clone(),
                client: operations[index].client,
                turn: turns[index].clone(),
                progress: if is_answered_write(&operations[index]) { index + 1 } else { 0 },
                audiences: audiences.clone(),
            },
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

fn is_answered_write(operation: &Operation) -> bool {
    operation.is_write() && operation.outcome == Outcome::Answered
}

/// Nothing passes a write in its pipeline, except that a write of unknown outcome may land late.
fn turns(history: &History) -> Vec<RangeInclusive<usize>> {
    let mut turns = Vec::with_capacity(history.operations.len());
    for pipeline in history.pipelines() {
        let writes =
            pipeline.clone().filter(|&index| is_answered_write(&history.operations[index]));
        let writes: Vec<_> = writes.collect();
        turns.extend(pipeline.map(|index| {
            let after = writes.iter().rfind(|&&write| write < index).map_or(0, |write| write + 1);
            let is_answered = history.operations[index].outcome == Outcome::Answered;
            let before = writes.iter().find(|&&write| is_answered && write > index);
            after..=before.copied().unwrap_or(usize::MAX)
        }));
    }
    turns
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
    let state = (longest.iter())
        .fold(TwoRows::init(), |state, &index| TwoRows::step(&state, &operations[index].op).1);
    let needs_state = |step: &Step| unique_value_found(step) == Some(state.rows[step.row].value);
    let candidates = left.into_iter().filter(|&index| {
        operations[index].call_time <= stuck_at
            || operations[index].op.steps.iter().any(needs_state)
    });
    let context = longest.iter().rev().take(PROOF_CONTEXT).copied();
    context.chain(candidates).filter_map(|index| operations[index].metadata).collect()
}
