//! A broken promise, and the operations that prove it.

use std::fmt;

use super::history::History;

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
    pub fn new(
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
