//! Which write each value came from, and by when each write had certainly committed.

use std::collections::HashMap;

use super::history::{
    Action, Answer, History, INITIAL, NEVER, Outcome, STRIDE, Time, Value, is_unique,
};

/// Where a value that was read came from.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// `None` for the initial value.
    pub writer: Option<usize>,
    pub committed: Time,
    /// No other write could have made the value.
    pub is_certain: bool,
}

pub struct Versions<'a> {
    pub history: &'a History,
    /// For each operation: its acknowledgement, or an earlier reply that showed its value.
    pub committed: Vec<Time>,
    /// For each operation, the one whose reply `committed` rests on.
    pub witness: Vec<usize>,
    writers: HashMap<(usize, Value), Vec<usize>>,
    /// By row: increments with no reply, any of which may have made an unexplained value.
    unanswered_increments: [Vec<usize>; 2],
    first_seen: HashMap<(usize, Value), Time>,
}

impl<'a> Versions<'a> {
    /// Takes only an acknowledgement as proof of a commit, which suits a cache that may show a
    /// value before the database has it.
    pub fn from_acknowledgements(history: &'a History) -> Self {
        let operations = &history.operations;
        let mut versions = Self {
            history,
            committed: operations.iter().map(|operation| operation.acknowledged()).collect(),
            witness: (0..operations.len()).collect(),
            writers: HashMap::new(),
            unanswered_increments: Default::default(),
            first_seen: HashMap::new(),
        };
        for (index, operation) in operations.iter().enumerate() {
            for step in operation.steps.iter().filter(|_| operation.may_have_written()) {
                if let Some(value) = step.value_written() {
                    versions.writers.entry((step.row, value)).or_default().push(index);
                } else if step.action == Action::Increment {
                    versions.unanswered_increments[step.row].push(index);
                }
            }
        }
        versions
    }

    /// Also takes any reply that shows a value as proof that its write had committed.
    pub fn from_all_replies(history: &'a History) -> Self {
        let mut versions = Self::from_acknowledgements(history);
        for (index, operation) in history.operations.iter().enumerate() {
            for step in operation.steps.iter().filter(|_| operation.outcome == Outcome::Answered) {
                if let Answer::Value(Some(value @ STRIDE..)) = step.answer {
                    versions.saw(step.row, Some(value), index);
                    versions.saw(step.row, Some(value - value % STRIDE), index);
                }
            }
        }
        versions
    }

    fn saw(&mut self, row: usize, value: Value, witness: usize) {
        let time = self.history.operations[witness].end;
        let first = self.first_seen.entry((row, value)).or_insert(NEVER);
        *first = time.min(*first);
        if let Some(&[writer]) = self.writers.get(&(row, value)).map(Vec::as_slice)
            && time < self.committed[writer]
        {
            self.committed[writer] = time;
            self.witness[writer] = witness;
        }
    }

    /// The newest write that a reply at `time` could have had `value` from, which is the reading
    /// kindest to the cache. `None` if no write explains the value.
    pub fn source(&self, row: usize, value: Value, time: Time) -> Option<Source> {
        if value == INITIAL {
            return Some(Source { writer: None, committed: -1, is_certain: true });
        }
        let begun = |&&writer: &&usize| self.history.operations[writer].call <= time;
        let known = (self.writers.get(&(row, value)).into_iter().flatten().filter(begun))
            .map(|&writer| Source {
                writer: Some(writer),
                committed: self.committed[writer],
                is_certain: is_unique(value),
            })
            .max_by_key(|source| source.committed);
        let could_be_a_sum = value.is_some_and(|value| value > 0 && value % STRIDE != 0);
        if !could_be_a_sum || (known.is_some() && is_unique(value)) {
            return known;
        }
        let committed = self.first_seen.get(&(row, value)).copied().unwrap_or(NEVER);
        let increment = self.unanswered_increments[row].iter().find(begun);
        increment
            .map(|&writer| Source { writer: Some(writer), committed, is_certain: false })
            .or(known)
    }

    /// Whether `write` must replace the value from `source`: it began after that had committed, or
    /// came later in its pipeline.
    pub fn precedes(&self, source: Source, write: usize) -> bool {
        let operations = &self.history.operations;
        let is_ahead_in_pipeline = |writer: usize| {
            writer < write
                && operations[writer].outcome == Outcome::Answered
                && operations[writer].shares_pipeline_with(&operations[write])
        };
        source.committed < operations[write].call
            || (source.is_certain && source.writer.is_some_and(is_ahead_in_pipeline))
    }

    /// An operation that tried to write `value`, whatever it was told.
    pub fn attempt(&self, row: usize, value: Value) -> Option<usize> {
        self.history.operations.iter().position(|operation| {
            operation.steps.iter().any(|step| {
                let (Action::Set(to) | Action::Swap { to, .. }) = step.action else { return false };
                step.row == row && Some(to) == value
            })
        })
    }
}
