//! The search agrees with porcupine, which takes none of its shortcuts, on small random histories.

use fastrand::Rng;
use porcupine_rs::{Model, Operation};

use crate::checker::history::{Action, Answer, INITIAL, Map, NEVER, STRIDE, Step, Time, Value};
use crate::checker::model::{apply, fits};
use crate::checker::search::{Request, find_order};

const REQUESTS: usize = 9;

#[derive(Clone)]
struct TwoRows;

impl Model for TwoRows {
    /// The rows, and which requests have taken effect.
    type State = ([Value; 2], [bool; REQUESTS]);
    type Op = (usize, Request);
    type Metadata = ();

    fn init() -> Self::State {
        ([INITIAL; 2], [false; REQUESTS])
    }

    fn step(
        &(mut rows, mut done): &Self::State,
        (index, request): &Self::Op,
    ) -> (bool, Self::State) {
        let allowed = request.after.iter().all(|&earlier| done[earlier])
            && request.steps.iter().all(|step| fits(step, &mut rows[step.row]));
        done[*index] = true;
        (allowed, (rows, done))
    }
}

fn porcupine_accepts(requests: &[Request]) -> bool {
    let operation = |(index, request): (usize, &Request)| Operation::<TwoRows> {
        client_id: None,
        call_time: request.call,
        return_time: request.due,
        op: (index, request.clone()),
        metadata: None,
    };
    porcupine_rs::check_operations(&requests.iter().enumerate().map(operation).collect::<Vec<_>>())
}

/// Carries out random requests one after another, and then misstates when some took place.
fn random_requests(rng: &mut Rng) -> Vec<Request> {
    let (mut rows, mut requests) = ([INITIAL; 2], Vec::<Request>::new());
    let mut past = vec![rows];
    for index in 0..REQUESTS {
        let (first, before, is_open) = (rng.usize(..2), rows, rng.u8(..3) == 0);
        let mut steps = smallvec::SmallVec::new();
        for row in [first, 1 - first].into_iter().take(1 + usize::from(rng.u8(..4) == 0)) {
            let to = (index as i64 + 2) * STRIDE;
            let swap = Action::Swap { from: past[rng.usize(..past.len())][row], to };
            let actions = [Action::Read, Action::Set(to), Action::Increment, Action::Delete, swap];
            let action = actions[rng.usize(..actions.len())];
            let answer = Some(apply(action, &mut rows[row])).filter(|_| !is_open);
            steps.push(Step {
                row,
                map: Map::String,
                action,
                answer: answer.unwrap_or(Answer::Silent),
            });
        }
        if is_open && rng.bool() {
            rows = before;
        }
        past.push(rows);
        let time = 10 * if rng.u8(..5) == 0 { rng.usize(..REQUESTS) } else { index } as Time;
        let earlier = rng.usize(..3 * REQUESTS);
        let follows = requests.get(earlier).is_some_and(|request| request.due < NEVER);
        requests.push(Request {
            steps,
            call: time - rng.i64(0..25),
            due: if is_open { NEVER } else { time + rng.i64(1..25) },
            after: follows.then_some(earlier).into_iter().collect(),
        });
    }
    requests
}

#[test]
fn the_search_agrees_with_porcupine() {
    const HISTORIES: u64 = 10_000;
    let mut accepted = 0;
    for seed in 0..HISTORIES {
        let requests = random_requests(&mut Rng::with_seed(seed));
        let expected = porcupine_accepts(&requests);
        assert_eq!(find_order(&requests).is_ok(), expected, "seed {seed}: {requests:#?}");
        accepted += u64::from(expected);
    }
    assert!((HISTORIES / 5..HISTORIES * 4 / 5).contains(&accepted), "{accepted} were accepted");
}
