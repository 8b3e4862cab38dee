//! Each bad history is rejected, and its nearest good neighbour is accepted.

#[allow(dead_code, reason = "the workload uses the rest")]
mod checker;
mod search_tests;

use checker::deadlines::{Conditions, Loss, Span};
use checker::history::Action::{Delete, Increment, Read, Set, Swap};
use checker::history::{
    Action, Answer, Form, History, INITIAL, Map, Operation, Outcome, Route, Rows, STRIDE, Step,
    Time, Value,
};
use checker::violation::Promise;
use checker::{count_stale_reads, judge};

const A: i64 = 2 * STRIDE;
const B: i64 = 3 * STRIDE;
const C: i64 = 4 * STRIDE;
const BOUND: Time = 1000;

fn operation(call: Time, end: Time, steps: &[(Action, Answer)]) -> Operation {
    let step = |(row, &(action, answer))| Step { row, map: Map::String, action, answer };
    Operation {
        client: 0,
        route: Route::Node(0),
        form: if steps.len() == 1 { Form::Single } else { Form::Transaction },
        steps: steps.iter().enumerate().map(step).collect(),
        call,
        end,
        outcome: Outcome::Answered,
    }
}

fn set(call: Time, end: Time, to: i64) -> Operation {
    operation(call, end, &[(Set(to), Answer::Silent)])
}

fn sql(call: Time, end: Time, to: i64) -> Operation {
    Operation { route: Route::Sql, ..set(call, end, to) }
}

fn get(call: Time, value: Value) -> Operation {
    operation(call, call + 1, &[(Read, Answer::Value(value))])
}

fn increment(call: Time, to: i64) -> Operation {
    operation(call, call + 5, &[(Increment, Answer::Value(Some(to)))])
}

fn unknown(call: Time, action: Action) -> Operation {
    Operation {
        outcome: Outcome::Unknown,
        ..operation(call, call + 1, &[(action, Answer::Silent)])
    }
}

fn set_both(call: Time, end: Time) -> Operation {
    operation(call, end, &[(Set(A), Answer::Silent), (Set(B), Answer::Silent)])
}

fn get_both(call: Time, values: [Value; 2]) -> Operation {
    operation(call, call + 10, &values.map(|value| (Read, Answer::Value(value))))
}

fn on_second_row(mut operation: Operation) -> Operation {
    operation.steps[0].row = 1;
    operation
}

/// An SQL write that never has to show, so that no read of the first row is linearizable.
fn pending_sql() -> Operation {
    Operation { client: 6, route: Route::Sql, ..unknown(0, Set(C)) }
}

fn calm() -> Conditions {
    Conditions { max_staleness: BOUND, redis_timeout: BOUND, ..Conditions::default() }
}

fn losing(start: Time, rolled_back_to: Option<Time>) -> Conditions {
    let during = Span { start, end: start + 2 };
    Conditions { losses: vec![Loss { during, rolled_back_to }], ..calm() }
}

fn broken(conditions: &Conditions, operations: &[Operation]) -> Option<Promise> {
    let history = History { rows: Rows::default(), operations: operations.to_vec() };
    match judge(&history, conditions) {
        Ok(_) => None,
        Err(violation) => {
            assert!((1..=8).contains(&violation.proof.len()), "{violation}");
            Some(violation.promise)
        }
    }
}

#[test]
fn an_old_value_after_an_acknowledgement_is_rejected() {
    assert_eq!(broken(&calm(), &[set(0, 10, A), get(5, INITIAL), get(11, Some(A))]), None);
    assert_eq!(broken(&calm(), &[set(0, 10, A), get(11, INITIAL)]), Some(Promise::Linearizable));
}

#[test]
fn a_value_once_seen_may_not_be_unseen() {
    let history = [set(0, 100, A), get(10, Some(A)), get(20, INITIAL)];
    assert_eq!(broken(&calm(), &history), Some(Promise::Linearizable));
}

#[test]
fn concurrent_writes_take_one_order_for_everyone() {
    let mut history = vec![set(0, 100, A), set(1, 100, B), get(10, Some(A)), get(15, Some(A))];
    history.push(get(20, Some(B)));
    assert_eq!(broken(&calm(), &history), None);
    history.push(get(30, Some(A)));
    assert_eq!(broken(&calm(), &history), Some(Promise::Linearizable));
}

#[test]
fn a_refused_write_may_never_show() {
    let refused = Operation { outcome: Outcome::Refused, ..set(0, 10, A) };
    assert_eq!(broken(&calm(), &[refused, get(20, Some(A))]), Some(Promise::Committed));
}

#[test]
fn an_unanswered_write_applies_late_or_never_but_only_once() {
    assert_eq!(broken(&calm(), &[unknown(0, Set(A)), get(50, INITIAL), get(60, Some(A))]), None);
    assert_eq!(broken(&calm(), &[unknown(0, Increment), get(50, Some(STRIDE + 1))]), None);
    assert!(broken(&calm(), &[unknown(0, Increment), get(50, Some(STRIDE + 2))]).is_some());
    let repeated = [unknown(0, Set(A)), get(10, Some(A)), set(20, 30, B), get(40, Some(A))];
    assert!(broken(&calm(), &repeated).is_some());
}

#[test]
fn increments_are_neither_lost_nor_doubled() {
    for (second, fits) in [(1, false), (2, true), (3, false)] {
        let history = [increment(0, STRIDE + 1), increment(2, STRIDE + second)];
        assert_eq!(broken(&calm(), &history).is_none(), fits);
    }
}

#[test]
fn only_one_of_two_swaps_wins() {
    let swap =
        |call, to, won| operation(call, 9, &[(Swap { from: INITIAL, to }, Answer::Applied(won))]);
    assert_eq!(broken(&calm(), &[swap(0, A, true), swap(1, B, false)]), None);
    assert!(broken(&calm(), &[swap(0, A, true), swap(1, B, true)]).is_some());
    assert!(broken(&calm(), &[swap(0, A, false), swap(1, B, false)]).is_some());
}

#[test]
fn nil_needs_a_delete_that_is_still_current() {
    let delete = operation(0, 5, &[(Delete, Answer::Applied(true))]);
    assert_eq!(broken(&calm(), &[delete.clone(), get(10, None), increment(20, 1)]), None);
    assert!(broken(&calm(), &[get(10, None)]).is_some());
    assert!(broken(&calm(), &[delete, set(10, 20, A), get(30, None)]).is_some());
}

#[test]
fn a_torn_read_is_rejected() {
    let seeing = |values| [set_both(0, 100), get_both(10, values)];
    assert_eq!(broken(&calm(), &seeing([Some(A), Some(B)])), None);
    assert_eq!(broken(&calm(), &seeing([Some(A), INITIAL])), Some(Promise::Order));
}

#[test]
fn a_torn_read_is_excused_only_by_the_loss_of_that_write() {
    let seeing = |values| [pending_sql(), set_both(10, 100), get_both(30, values)];
    assert_eq!(broken(&calm(), &seeing([Some(C), Some(B)])), None);
    assert_eq!(broken(&calm(), &seeing([INITIAL, Some(B)])), Some(Promise::Order));
    assert_eq!(broken(&losing(20, None), &seeing([INITIAL, Some(B)])), None);

    let lost = Operation { client: 1, ..set(0, 100, C) };
    let history = [lost, set_both(10, 100), get_both(30, [Some(A), INITIAL])];
    assert_eq!(broken(&losing(5, None), &history), Some(Promise::Order));
}

#[test]
fn nothing_passes_a_write_in_a_pipeline() {
    let read = |value| Operation { end: 10, ..get(0, value) };
    assert_eq!(broken(&calm(), &[read(INITIAL), set(0, 10, A), read(Some(A))]), None);
    assert_eq!(broken(&calm(), &[set(0, 10, A), read(INITIAL)]), Some(Promise::Order));
    assert_eq!(broken(&calm(), &[read(Some(A)), set(0, 10, A)]), Some(Promise::Order));
    let other = Operation { client: 1, ..set(0, 10, A) };
    assert_eq!(broken(&calm(), &[other, read(Some(A)), read(INITIAL)]), Some(Promise::Order));
}

#[test]
fn an_sql_write_excuses_no_disorder_among_other_writes() {
    let read = |value| Operation { end: 10, ..get(1, value) };
    let beside_sql = |pipeline: &[_]| broken(&calm(), &[&[pending_sql()], pipeline].concat());
    assert_eq!(beside_sql(&[set(1, 10, A), read(Some(C)), read(Some(A))]), None);
    assert_eq!(beside_sql(&[read(Some(C)), read(INITIAL)]), None);
    assert_eq!(beside_sql(&[set(1, 10, A), read(INITIAL)]), Some(Promise::Order));
    assert_eq!(beside_sql(&[read(Some(A)), set(1, 10, A)]), Some(Promise::Order));
    assert_eq!(beside_sql(&[set(1, 10, A), set(1, 10, B), read(Some(A))]), Some(Promise::Order));
    assert!(beside_sql(&[set(1, 10, A), set(1, 10, B), get(20, Some(A))]).is_some());
    let other = Operation { client: 1, ..set(1, 10, A) };
    assert_eq!(beside_sql(&[other, read(Some(A)), read(INITIAL)]), Some(Promise::Order));
}

#[test]
fn a_read_behind_a_write_is_excused_only_if_the_finish_may_be_lost() {
    let pipeline = [set(10, 100, A), Operation { end: 100, ..get(10, INITIAL) }];
    assert_eq!(broken(&losing(20, None), &pipeline), Some(Promise::Order));
    assert_eq!(broken(&losing(20, Some(0)), &pipeline), None);
    let outages = vec![(0, Span { start: 90, end: 95 })];
    assert_eq!(broken(&Conditions { outages, ..losing(20, None) }, &pipeline), None);
}

#[test]
fn the_writes_of_a_pipeline_land_in_order() {
    let ending_in = |value| [set(0, 10, A), set(0, 10, B), get(20, Some(value))];
    assert_eq!(broken(&calm(), &ending_in(B)), None);
    assert_eq!(broken(&calm(), &ending_in(A)), Some(Promise::Linearizable));
    assert_eq!(broken(&calm(), &[increment(0, STRIDE + 1), increment(0, STRIDE + 2)]), None);
    assert!(broken(&calm(), &[increment(0, STRIDE + 2), increment(0, STRIDE + 1)]).is_some());
    assert_eq!(broken(&calm(), &[unknown(0, Set(A)), set(0, 10, B), get(20, Some(A))]), None);
}

#[test]
fn a_pipeline_keeps_its_order_across_rows() {
    let (first, second) = (set(0, 100, A), on_second_row(set(0, 100, B)));
    let watcher = |values| Operation { client: 1, ..get_both(10, values) };
    let seeing = |values| [first.clone(), second.clone(), watcher(values)];
    assert_eq!(broken(&calm(), &seeing([Some(A), INITIAL])), None);
    assert_eq!(broken(&calm(), &seeing([INITIAL, Some(B)])), Some(Promise::Linearizable));

    // The watcher shows that the second row was written first.
    let other = Operation { client: 2, ..first };
    let read = |value| Operation { end: 100, ..get(0, value) };
    let reading = |value| [read(value), second.clone(), other.clone(), watcher([INITIAL, Some(B)])];
    assert_eq!(broken(&calm(), &reading(INITIAL)), None);
    assert_eq!(broken(&calm(), &reading(Some(A))), Some(Promise::Linearizable));
}

#[test]
fn a_new_proxy_shows_what_was_committed_before_its_start() {
    let history = [sql(0, 10, A), get(50, INITIAL)];
    let starting = |node, at, rest| Conditions { starts: vec![(node, at)], ..rest };
    assert_eq!(broken(&starting(0, 20, calm()), &history), Some(Promise::FreshStart));
    for (node, at) in [(1, 20), (0, 5), (0, 60)] {
        assert_eq!(broken(&starting(node, at, calm()), &history), None);
    }
    let restored = |at| starting(0, 20, losing(at, Some(0)));
    assert_eq!(broken(&restored(12), &history), Some(Promise::FreshStart));
    assert_eq!(broken(&restored(30), &history), None);
}

#[test]
fn an_sql_write_shows_within_the_bound_or_after_a_wait() {
    let flickering = [sql(0, 10, A), get(20, Some(A)), get(BOUND, INITIAL)];
    assert_eq!(broken(&calm(), &flickering), None);
    let late = [sql(0, 10, A), get(BOUND + 11, INITIAL)];
    assert_eq!(broken(&calm(), &late), Some(Promise::BoundedStaleness));
    let waiting = |start| Conditions { waits: vec![Span { start, end: 30 }], ..calm() };
    assert_eq!(broken(&waiting(11), &flickering), Some(Promise::BoundedStaleness));
    assert_eq!(broken(&waiting(9), &flickering), None);
}

#[test]
fn a_lost_guard_excuses_a_write_only_until_its_finish_lands() {
    let flickering = [set(10, 100, A), get(30, Some(A)), get(40, INITIAL)];
    assert_eq!(broken(&losing(20, None), &flickering), None);
    assert!(broken(&losing(0, None), &flickering).is_some());
    assert!(broken(&losing(50, None), &flickering).is_some());

    let lasting = [set(10, 100, A), get(110, INITIAL)];
    assert!(broken(&losing(20, None), &lasting).is_some());
    let outages = vec![(0, Span { start: 90, end: 95 })];
    assert_eq!(broken(&Conditions { outages, ..losing(20, None) }, &lasting), None);
}

#[test]
fn a_restore_excuses_only_what_it_forgot_and_only_within_the_bound() {
    let restore = losing(200, Some(50));
    assert_eq!(broken(&restore, &[set(60, 70, A), get(300, INITIAL)]), None);
    assert!(broken(&restore, &[set(60, 70, A), get(100, INITIAL)]).is_some());
    assert!(broken(&restore, &[set(30, 40, A), get(300, INITIAL)]).is_some());
    assert!(broken(&restore, &[set(60, 70, A), get(BOUND + 71, INITIAL)]).is_some());
}

#[test]
fn stale_reads_are_counted_from_acknowledgements_alone() {
    let early = [set(0, 100, A), get(10, Some(A)), get(20, INITIAL)];
    let operations = early.into_iter().chain([get(110, INITIAL), get(120, INITIAL)]).collect();
    assert_eq!(count_stale_reads(&History { rows: Rows::default(), operations }), 2);
}

/// Thirty writes that got no reply and that nobody saw, of every kind.
fn open_writes() -> Vec<Operation> {
    let write = |nth: i64| {
        let (call, to) = (100 + nth, (100 + nth) * STRIDE);
        match nth % 5 {
            0 => unknown(call, Set(to)),
            1 => on_second_row(unknown(call, Set(to))),
            2 => unknown(call, Increment),
            3 => on_second_row(unknown(call, Delete)),
            _ => Operation {
                outcome: Outcome::Unknown,
                ..operation(call, call + 1, &[(Set(to), Answer::Silent), (Set(to), Answer::Silent)])
            },
        }
    };
    (0..30).map(write).collect()
}

/// Writes of the first row that nobody reads, around each of which an open write could land.
fn unread_writes() -> Vec<Operation> {
    (0..50).map(|nth| set(200 + 10 * nth, 205 + 10 * nth, (200 + nth) * STRIDE)).collect()
}

fn failed_swap(call: Time, from: i64) -> Operation {
    operation(call, call + 5, &[(Swap { from: Some(from), to: C }, Answer::Applied(false))])
}

#[test]
fn an_open_write_may_land_long_after_its_call() {
    // Only an open write explains the end.
    let end = [set(1000, 1005, A), failed_swap(1010, A)];
    assert!(broken(&calm(), &[&unread_writes(), &end[..]].concat()).is_some());
    assert_eq!(broken(&calm(), &[&open_writes(), &unread_writes(), &end[..]].concat()), None);
}

#[test]
fn many_open_writes_leave_no_history_undecided() {
    let ending_in = |sum| {
        let end = [set(1000, 1005, A), increment(1010, A + 1), increment(1020, sum)];
        broken(&calm(), &[&open_writes(), &unread_writes(), &end[..]].concat())
    };
    assert_eq!(ending_in(A + 1), Some(Promise::Linearizable));
    // Six of the open writes are increments.
    assert_eq!(ending_in(A + 8), None);
    assert_eq!(ending_in(A + 9), Some(Promise::Linearizable));
}

#[test]
fn each_open_write_explains_one_reply_and_only_after_its_call() {
    let two_surprises = [
        set(10, 15, A),
        failed_swap(20, A),
        set(30, 35, B),
        failed_swap(40, B),
        set(50, 55, C + STRIDE),
    ];
    let beside = |calls: &[Time]| {
        let open = calls.iter().map(|&call| unknown(call, Set((100 + call) * STRIDE)));
        broken(&calm(), &open.chain(two_surprises.clone()).collect::<Vec<_>>())
    };
    assert_eq!(beside(&[0, 38]), None);
    assert_eq!(beside(&[0]), Some(Promise::Linearizable));
    assert_eq!(beside(&[37, 38]), Some(Promise::Linearizable));
}

#[test]
fn a_stall_of_every_client_leaves_no_history_undecided() {
    let stalled = |nth: usize| {
        let write = Operation { client: nth / 4, ..set(200, 900, (200 + nth as i64) * STRIDE) };
        if nth.is_multiple_of(3) { on_second_row(write) } else { write }
    };
    let pipelines: Vec<_> = (0..24).map(stalled).collect();
    let ending_in = |sum| {
        let end = [set(1000, 1005, A), increment(1010, A + 1), increment(1020, sum)];
        broken(&calm(), &[&open_writes(), &pipelines, &end[..]].concat())
    };
    assert_eq!(ending_in(A + 2), None);
    assert_eq!(ending_in(A + 1), Some(Promise::Linearizable));
}
