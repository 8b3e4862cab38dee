//! What the clients of one pair of rows do in one round.

use fastrand::Rng;
use smallvec::{SmallVec, smallvec};

use crate::checker::history::{Action, Form, INITIAL, MAX_CLIENTS, Map, Rows, STRIDE, Step, Value};

/// Mapped by its id alone. Its rows may be deleted and inserted again.
pub const PLAIN: &str = "plain";
/// Also mapped by a second unique column.
pub const ALIASED: &str = "aliased";

#[derive(Clone, Copy, Debug)]
pub enum Write {
    Set,
    Increment,
    Swap,
    Delete,
    Evict,
    /// By the table's CHECK.
    Rejected,
    SetBoth,
    Transaction,
}

const ALL_WRITES: &[Write] = {
    use Write::*;
    &[
        Set,
        Set,
        Set,
        Increment,
        Increment,
        Swap,
        Delete,
        Evict,
        Rejected,
        SetBoth,
        SetBoth,
        Transaction,
    ]
};

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub rows: Rows,
    /// Only GET and SET of one map: what a hand-written cache can do too.
    pub basic: bool,
    pub writes: &'static [Write],
    pub write_percent: u8,
    /// At most. Copies live only between writes, so few writes make many hits.
    pub writes_a_second: u64,
    pub longest_pipeline: usize,
    /// Few, since a dead proxy leaves the outcome of them all unknown.
    pub writes_a_pipeline: usize,
    pub deletes: bool,
    /// The share of reads that are a MULTI.
    pub transaction_percent: u8,
    pub sql_writer: Option<SqlWriter>,
    /// Writes stop once this many faults have struck, so that none covers up the damage.
    pub silent_after_strikes: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct SqlWriter {
    pub waits: bool,
}

impl Plan {
    pub fn basic(first_id: i64) -> Self {
        Self {
            rows: Rows { table: PLAIN, first_id },
            basic: true,
            writes: &[Write::Set],
            write_percent: 10,
            writes_a_second: u32::MAX.into(),
            longest_pipeline: 1,
            writes_a_pipeline: 1,
            deletes: false,
            transaction_percent: 0,
            sql_writer: None,
            silent_after_strikes: None,
        }
    }

    pub fn draw(rng: &mut Rng, first_id: i64, sql_writer: Option<SqlWriter>) -> Self {
        let table = if rng.bool() { PLAIN } else { ALIASED };
        let (write_percent, writes_a_second) =
            pick(rng, &[(1, 20), (5, 100), (20, 300), (50, 600)]);
        let sql_alone = sql_writer.is_some() && rng.bool();
        Self {
            rows: Rows { table, first_id },
            basic: false,
            writes: ALL_WRITES,
            write_percent: if sql_alone { 0 } else { write_percent },
            writes_a_second,
            longest_pipeline: pick(rng, &[1, 8, 64, 256]),
            writes_a_pipeline: pick(rng, &[1, 2, 4]),
            deletes: table == PLAIN && rng.bool(),
            transaction_percent: pick(rng, &[0, 0, 0, 15, 15, 90]),
            sql_writer,
            silent_after_strikes: (rng.u8(..3) == 0).then(|| rng.usize(1..=4)),
        }
    }

    /// Short pipelines, so that reads leave the proxies time for as many writes as they can commit.
    pub fn fill_with_writes(&mut self, rng: &mut Rng) {
        self.write_percent = pick(rng, &[5, 20, 50, 50]);
        self.writes_a_second = u32::MAX.into();
        self.longest_pipeline = pick(rng, &[1, 4, 8, 16]);
        self.writes_a_pipeline = 4;
    }

    pub fn maps(&self) -> &'static [Map] {
        match self.rows.table {
            _ if self.basic => &[Map::String],
            PLAIN => &[Map::String, Map::Hash],
            _ => &[Map::String, Map::Hash, Map::Json],
        }
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub type Request = (Form, SmallVec<[Step; 2]>);

/// One client's stream of requests.
pub struct Generator {
    plan: Plan,
    pub rng: Rng,
    next_value: i64,
    /// What a compare-and-set expects.
    pub last_seen: [Value; 2],
}

impl Generator {
    pub fn new(plan: Plan, client: usize, seed: u64) -> Self {
        // Clients take their values from separate series.
        assert!(client < MAX_CLIENTS);
        let next_value = client as i64 * STRIDE;
        Self { plan, rng: Rng::with_seed(seed), next_value, last_seen: [INITIAL; 2] }
    }

    /// Reads, and among them the writes that `may_write` allows.
    pub fn pipeline(&mut self, mut may_write: impl FnMut() -> bool) -> Vec<Request> {
        let mut writes_left = self.plan.writes_a_pipeline;
        let length = self.rng.usize(1..=self.plan.longest_pipeline);
        let request = |_| {
            let writes =
                writes_left > 0 && self.rng.u8(..100) < self.plan.write_percent && may_write();
            writes_left -= usize::from(writes);
            if writes { self.write() } else { self.read() }
        };
        (0..length).map(request).collect()
    }

    pub fn sql_write(&mut self) -> Step {
        let deletes = self.plan.deletes && self.rng.u8(..4) == 0;
        let action = if deletes { Action::Delete } else { self.set() };
        Step::new(self.rng.usize(..2), Map::String, action)
    }

    fn fresh_value(&mut self) -> i64 {
        self.next_value += MAX_CLIENTS as i64 * STRIDE;
        self.next_value
    }

    fn set(&mut self) -> Action {
        Action::Set(self.fresh_value())
    }

    fn read_of(&mut self, row: usize, maps: &[Map]) -> Step {
        Step::new(row, pick(&mut self.rng, maps), Action::Read)
    }

    fn read(&mut self) -> Request {
        let (row, maps) = (self.rng.usize(..2), self.plan.maps());
        if self.rng.u8(..100) < self.plan.transaction_percent {
            (Form::Transaction, [row, 1 - row].map(|row| self.read_of(row, maps)).into())
        } else if !self.plan.basic && self.rng.u8(..5) == 0 {
            let strings: Vec<_> = maps.iter().copied().filter(|&map| map != Map::Hash).collect();
            (Form::Batch, [row, 1 - row].map(|row| self.read_of(row, &strings)).into())
        } else {
            (Form::Single, smallvec![self.read_of(row, maps)])
        }
    }

    fn write(&mut self) -> Request {
        let row = self.rng.usize(..2);
        let map = pick(&mut self.rng, &self.plan.maps()[..if self.plan.basic { 1 } else { 2 }]);
        let single = |map, action| (Form::Single, smallvec![Step::new(row, map, action)]);
        match pick(&mut self.rng, self.plan.writes) {
            Write::Set => single(map, self.set()),
            Write::Increment => single(map, Action::Increment),
            Write::Swap => single(
                Map::String,
                Action::Swap { from: self.last_seen[row], to: self.fresh_value() },
            ),
            Write::Delete if self.plan.deletes => single(Map::String, Action::Delete),
            Write::Delete | Write::Evict => single(map, Action::Evict),
            Write::Rejected => single(map, Action::Set(-self.fresh_value())),
            Write::SetBoth => {
                let steps = [row, 1 - row].map(|row| Step::new(row, Map::String, self.set()));
                (Form::Batch, steps.into())
            }
            Write::Transaction => {
                let other = pick(&mut self.rng, &[Action::Read, Action::Increment]);
                let steps = [Step::new(row, map, other), Step::new(1 - row, map, self.set())];
                (Form::Transaction, steps.into())
            }
        }
    }
}
