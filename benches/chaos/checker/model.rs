//! What each step does to a row.

use std::collections::HashMap;

use super::history::{Action, Answer, STRIDE, Step, Value, is_unique};

/// Carries out `step` on the value of its row. Returns whether that gives the recorded answer.
pub fn fits(step: &Step, row: &mut Value) -> bool {
    let due = apply(step.action, row);
    step.answer == Answer::Silent || step.answer == due
}

pub fn apply(action: Action, row: &mut Value) -> Answer {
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

/// Whether the step leaves its row as it is, wherever it fits.
pub fn only_looks(step: &Step) -> bool {
    !step.is_write() || step.answer == Answer::Applied(false)
}

/// The value that the step must find in its row, if no other write could bring that value back.
pub fn unique_value_found(step: &Step) -> Option<Value> {
    let found = match (step.action, step.answer) {
        (Action::Read, Answer::Value(value)) => value,
        (Action::Increment, Answer::Value(sum)) => sum.map(|sum| sum - 1),
        (Action::Swap { from, .. }, Answer::Applied(true)) => from,
        _ => None,
    };
    is_unique(found).then_some(found)
}

/// Stands for every number that no step can tell from another. A row that holds it exists.
const UNSEEN: i64 = i64::MIN;

/// For each row and each SET, the highest count from that SET's value that any step names.
pub struct NamedValues(HashMap<(usize, i64), i64>);

impl NamedValues {
    pub fn new<'a>(steps: impl Iterator<Item = &'a Step>) -> Self {
        let mut highest = HashMap::new();
        for step in steps {
            if let (Action::Swap { from: Some(number), .. }, _) | (_, Answer::Value(Some(number))) =
                (step.action, step.answer)
            {
                let named = highest.entry((step.row, number.div_euclid(STRIDE))).or_insert(number);
                *named = number.max(*named);
            }
        }
        Self(highest)
    }

    /// Increments only raise a number, so one that is above all that are named stays above them.
    pub fn blur(&self, row: usize, number: i64) -> i64 {
        let highest = self.0.get(&(row, number.div_euclid(STRIDE)));
        if highest.is_some_and(|&highest| number <= highest) { number } else { UNSEEN }
    }

    /// Two actions with the same result here are interchangeable.
    pub fn blur_action(&self, step: &Step) -> Action {
        match step.action {
            Action::Set(to) => Action::Set(self.blur(step.row, to)),
            Action::Swap { from, to } => Action::Swap { from, to: self.blur(step.row, to) },
            other => other,
        }
    }
}
