//! Searches for an order of requests that explains their replies. It has no time limit.
//!
//! A write of unknown outcome that nobody saw may land at any later time, or never. A plain search
//! tries every subset of such *open* writes at every point. Here, open writes that no reply can tell
//! apart are counted together, and a position is dropped if it was reached before with no more of
//! them spent. The other requests overlap only as far as the clients' pipelines do.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::history::{INITIAL, NEVER, Step, Time, Value};
use super::model::{NamedValues, fits, only_looks, unique_value_found};

/// How many of the last requests that still fit an order are shown in a proof.
const PROOF_CONTEXT: usize = 4;

#[derive(Clone, Debug)]
pub struct Request {
    pub steps: SmallVec<[Step; 2]>,
    pub call: Time,
    /// It takes effect by this time. `NEVER` makes it an open write, which has no answers.
    pub due: Time,
    /// The requests that it must follow, none of which is open.
    pub after: Vec<usize>,
}

/// The error is the end of the longest order that was found, and the requests that cannot follow it.
pub fn find_order(requests: &[Request]) -> Result<(), Vec<usize>> {
    let search = Search::new(requests);
    let start = Position {
        progress: Progress::default(),
        rows: [INITIAL; 2],
        spent: vec![0; search.open.len()],
        latest: SmallVec::new(),
    };
    let (mut furthest, mut pending) = (start.clone(), vec![start]);
    let mut reached: HashMap<_, Vec<Vec<usize>>> = HashMap::new();
    while let Some(position) = pending.pop() {
        if position.progress.first_left == search.required.len() {
            return Ok(());
        }
        let ways = reached.entry((position.progress.clone(), position.rows)).or_default();
        if ways.iter().any(|spent| spent.iter().zip(&position.spent).all(|(old, new)| old <= new)) {
            continue;
        }
        ways.push(position.spent.clone());
        pending.extend(search.moves(&position).into_iter().rev());
        if position.progress.count() > furthest.progress.count() {
            furthest = position;
        }
    }
    Err(search.dead_end(&furthest))
}

/// Which of the required requests are in the order so far, by their ranks.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Progress {
    first_left: usize,
    /// In rising order, and all above `first_left`.
    ahead: Vec<usize>,
}

impl Progress {
    fn has(&self, rank: usize) -> bool {
        rank < self.first_left || self.ahead.contains(&rank)
    }

    fn add(&mut self, rank: usize) {
        self.ahead.insert(self.ahead.partition_point(|&other| other < rank), rank);
        while self.ahead.first() == Some(&self.first_left) {
            self.ahead.remove(0);
            self.first_left += 1;
        }
    }

    fn count(&self) -> usize {
        self.first_left + self.ahead.len()
    }
}

#[derive(Clone)]
struct Position {
    progress: Progress,
    rows: [Value; 2],
    /// How many open writes of each kind have landed.
    spent: Vec<usize>,
    /// The end of the order, for a proof.
    latest: SmallVec<[usize; PROOF_CONTEXT]>,
}

struct Search<'a> {
    requests: &'a [Request],
    /// The requests that are not open, by when they are due. A place in this list is a rank.
    required: Vec<usize>,
    /// For each request, its rank, unless it is open.
    ranks: Vec<Option<usize>>,
    /// For each rank, it and the later ranks that were called by the time it is due.
    overlapping: Vec<Vec<usize>>,
    /// The open writes, by kind.
    open: Vec<Vec<usize>>,
    /// The requests that must find each unique value in each row.
    finders: HashMap<(usize, Value), Vec<usize>>,
    named: NamedValues,
}

impl<'a> Search<'a> {
    fn new(requests: &'a [Request]) -> Self {
        let (mut required, open): (Vec<_>, Vec<_>) =
            (0..requests.len()).partition(|&index| requests[index].due < NEVER);
        required.sort_by_key(|&index| requests[index].due);
        let mut ranks = vec![None; requests.len()];
        let mut overlapping = vec![Vec::new(); required.len()];
        let mut finders: HashMap<_, Vec<_>> = HashMap::new();
        for (rank, &index) in required.iter().enumerate() {
            let Request { steps, call, .. } = &requests[index];
            ranks[index] = Some(rank);
            let first = required.partition_point(|&other| requests[other].due < *call);
            overlapping[first..=rank].iter_mut().for_each(|ranks| ranks.push(rank));
            for step in steps {
                if let Some(value) = unique_value_found(step) {
                    finders.entry((step.row, value)).or_default().push(index);
                }
            }
        }
        let named = NamedValues::new(requests.iter().flat_map(|request| &request.steps));
        let open = by_kind(requests, open, &named);
        Self { requests, required, ranks, overlapping, open, finders, named }
    }

    /// Where one more request leads, likeliest first.
    fn moves(&self, from: &Position) -> Vec<Position> {
        let mut moves = Vec::new();
        for index in self.candidates(from).filter(|&index| self.is_ready(index, from)) {
            let Some(next) = self.perform(index, from) else { continue };
            // Nothing is gained by putting off a request that changes nothing.
            if self.requests[index].steps.iter().all(only_looks) {
                return vec![next];
            }
            moves.push(next);
        }
        for (kind, writes) in self.open.iter().enumerate() {
            // A write that is ready stays ready, so it does not matter which of them were spent.
            let mut ready = writes.iter().filter(|&&index| self.is_ready(index, from));
            if let Some(&index) = ready.nth(from.spent[kind])
                && let Some(mut next) = self.perform(index, from)
            {
                next.spent[kind] += 1;
                moves.push(next);
            }
        }
        moves
    }

    /// The required requests that are left, and that real time allows to come next.
    fn candidates(&self, at: &Position) -> impl Iterator<Item = usize> {
        let ranks = self.overlapping[at.progress.first_left].iter();
        ranks.filter(|&&rank| !at.progress.has(rank)).map(|&rank| self.required[rank])
    }

    fn is_done(&self, index: usize, at: &Position) -> bool {
        self.ranks[index].is_some_and(|rank| at.progress.has(rank))
    }

    fn is_ready(&self, index: usize, at: &Position) -> bool {
        let Request { call, after, .. } = &self.requests[index];
        *call <= self.requests[self.required[at.progress.first_left]].due
            && after.iter().all(|&earlier| self.is_done(earlier, at))
    }

    /// The requests that have yet to find the value that `row` holds.
    fn waiting_for(&self, row: usize, at: &Position) -> impl Iterator<Item = usize> {
        let finders = self.finders.get(&(row, at.rows[row])).into_iter().flatten();
        finders.copied().filter(|&index| !self.is_done(index, at))
    }

    /// `None` if the request does not fit here.
    fn perform(&self, index: usize, from: &Position) -> Option<Position> {
        let mut rows = from.rows;
        for step in &self.requests[index].steps {
            let value = &mut rows[step.row];
            fits(step, value).then_some(())?;
            *value = value.map(|number| self.named.blur(step.row, number));
            // A unique value never comes back, so replacing one too soon is a certain dead end.
            if *value != from.rows[step.row]
                && self.waiting_for(step.row, from).any(|other| other != index)
            {
                return None;
            }
        }
        let mut next = Position { rows, ..from.clone() };
        if let Some(rank) = self.ranks[index] {
            next.progress.add(rank);
        }
        next.latest.truncate(PROOF_CONTEXT - 1);
        next.latest.insert(0, index);
        Some(next)
    }

    fn dead_end(&self, at: &Position) -> Vec<usize> {
        let waiting = (0..2).flat_map(|row| self.waiting_for(row, at));
        at.latest.iter().copied().chain(self.candidates(at)).chain(waiting).collect()
    }
}

/// Groups the writes that no reply can tell apart.
fn by_kind(requests: &[Request], writes: Vec<usize>, named: &NamedValues) -> Vec<Vec<usize>> {
    let effect = |index: usize| {
        let writing = requests[index].steps.iter().filter(|step| step.is_write());
        let mut effect = [None; 2];
        writing.for_each(|step| effect[step.row] = Some(named.blur_action(step)));
        effect
    };
    let mut kinds: Vec<Vec<usize>> = Vec::new();
    for write in writes {
        match kinds.iter_mut().find(|kind| effect(kind[0]) == effect(write)) {
            Some(kind) => kind.push(write),
            None => kinds.push(vec![write]),
        }
    }
    kinds
}
