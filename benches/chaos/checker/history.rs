//! What clients asked of one pair of rows, what they were told, and when.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

/// Nanoseconds since the round began, all from one clock.
pub type Time = i64;
/// Later than everything, with room left to add a duration.
pub const NEVER: Time = Time::MAX / 2;

/// A history's clients are numbered below this.
pub const MAX_CLIENTS: usize = 10;

/// A row's value; `None` when the row does not exist.
pub type Value = Option<i64>;

/// Each SET writes a multiple of this that no other SET writes, and increments never add up to
/// it. So a value names the write that made it, unless it was counted up from a missing row.
pub const STRIDE: i64 = 1_000_000;
/// What both rows hold when a round begins.
pub const INITIAL: Value = Some(STRIDE);

pub fn is_unique(value: Value) -> bool {
    value.is_some_and(|value| value >= STRIDE)
}

/// The maps through which a row can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Map {
    String,
    Hash,
    /// Keyed by a second unique column.
    Json,
}

/// The rows `first_id` and the one after it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    pub table: &'static str,
    pub first_id: i64,
}

impl Rows {
    pub fn id(self, row: usize) -> i64 {
        self.first_id + row as i64
    }

    pub fn key(self, row: usize, map: Map) -> String {
        let infix = match map {
            Map::String => "string:",
            Map::Hash => "hash:",
            Map::Json => "json:alias",
        };
        format!("{}:{infix}{}", self.table, self.id(row))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Read,
    Set(i64),
    Increment,
    Swap { from: Value, to: i64 },
    Delete,
    Evict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Answer {
    /// There was no reply, or it tells nothing about the row.
    Silent,
    Value(Value),
    Applied(bool),
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// 0 or 1.
    pub row: usize,
    pub map: Map,
    pub action: Action,
    pub answer: Answer,
}

impl Step {
    pub fn new(row: usize, map: Map, action: Action) -> Self {
        Self { row, map, action, answer: Answer::Silent }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.action, Action::Read | Action::Evict)
    }

    pub fn value_read(&self) -> Option<Value> {
        match (self.action, self.answer) {
            (Action::Read, Answer::Value(value)) => Some(value),
            _ => None,
        }
    }

    /// What the row holds if this step took effect, where that can be told.
    pub fn value_written(&self) -> Option<Value> {
        match (self.action, self.answer) {
            (_, Answer::Applied(false)) => None,
            (Action::Set(to) | Action::Swap { to, .. }, _) => Some(Some(to)),
            (Action::Delete, _) => Some(None),
            (Action::Increment, Answer::Value(value)) => Some(value),
            _ => None,
        }
    }

    fn command(&self, rows: Rows) -> Vec<String> {
        let key = rows.key(self.row, self.map);
        let (name, rest) = match (self.action, self.map) {
            (Action::Read, Map::Hash) => ("HGET", "v".into()),
            (Action::Read, _) => ("GET", String::new()),
            (Action::Set(to), Map::Hash) => ("HSET", format!("v {to}")),
            (Action::Set(to), _) => ("SET", to.to_string()),
            (Action::Increment, Map::Hash) => ("HINCRBY", "v 1".into()),
            (Action::Increment, _) => ("INCR", String::new()),
            (Action::Swap { from: Some(from), to }, _) => ("SET", format!("{to} IFEQ {from}")),
            (Action::Swap { from: None, to }, _) => ("SET", format!("{to} NX")),
            (Action::Evict, Map::String) => ("TL.EVICT", String::new()),
            (Action::Delete | Action::Evict, _) => ("DEL", String::new()),
        };
        [name.into(), key].into_iter().chain(rest.split_whitespace().map(Into::into)).collect()
    }
}

/// How an operation's steps are put to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Single,
    /// MGET or MSET.
    Batch,
    Transaction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Node(usize),
    Sql,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered,
    /// An error which says that nothing changed.
    Refused,
    /// It may take effect at any later time, or never.
    Unknown,
}

/// One atomic request, with at most one step for each row.
#[derive(Clone, Debug)]
pub struct Operation {
    /// The operations of one pipeline are adjacent, and share `client` and `call`.
    pub client: usize,
    pub route: Route,
    pub form: Form,
    pub steps: SmallVec<[Step; 2]>,
    pub call: Time,
    pub end: Time,
    pub outcome: Outcome,
}

impl Operation {
    pub fn is_write(&self) -> bool {
        self.steps.iter().any(Step::is_write)
    }

    pub fn may_have_written(&self) -> bool {
        self.is_write() && self.outcome != Outcome::Refused
    }

    pub fn shares_pipeline_with(&self, other: &Self) -> bool {
        (self.client, self.call) == (other.client, other.call)
    }

    pub fn acknowledged(&self) -> Time {
        if self.outcome == Outcome::Answered { self.end } else { NEVER }
    }

    pub fn commands(&self, rows: Rows) -> Vec<Vec<String>> {
        let each = self.steps.iter().map(|step| step.command(rows));
        let word = |word: &str| vec![word.to_owned()];
        match self.form {
            Form::Single => each.collect(),
            Form::Batch => {
                let mut command = word(if self.is_write() { "MSET" } else { "MGET" });
                command.extend(each.flat_map(|words| words.into_iter().skip(1)));
                vec![command]
            }
            Form::Transaction => {
                [word("MULTI")].into_iter().chain(each).chain([word("EXEC")]).collect()
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct History {
    pub rows: Rows,
    pub operations: Vec<Operation>,
}

impl History {
    /// The places of each pipeline's operations.
    pub fn pipelines(&self) -> impl Iterator<Item = Range<usize>> {
        self.operations.chunk_by(Operation::shares_pipeline_with).scan(0, |end, pipeline| {
            *end += pipeline.len();
            Some(*end - pipeline.len()..*end)
        })
    }

    pub fn describe(&self, index: usize) -> String {
        let operation = &self.operations[index];
        let commands: Vec<_> =
            operation.commands(self.rows).iter().map(|words| words.join(" ")).collect();
        let answers: Vec<_> = operation.steps.iter().map(|step| step.answer.to_string()).collect();
        let reply = match operation.outcome {
            Outcome::Answered => answers.join(", "),
            Outcome::Refused => "refused".into(),
            Outcome::Unknown => "outcome unknown".into(),
        };
        let route = match operation.route {
            Route::Node(node) => format!("proxy {node}"),
            Route::Sql => "SQL    ".into(),
        };
        format!(
            "{:9.3} ..{:9.3} ms  client {}  {route}  {} -> {reply}",
            milliseconds(operation.call),
            milliseconds(operation.end),
            operation.client,
            commands.join("; ")
        )
    }
}

pub fn milliseconds(time: Time) -> f64 {
    time as f64 / 1e6
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent => f.write_str("OK"),
            Self::Value(None) => f.write_str("nil"),
            Self::Value(Some(value)) => write!(f, "{value}"),
            Self::Applied(true) => f.write_str("applied"),
            Self::Applied(false) => f.write_str("not applied"),
        }
    }
}
