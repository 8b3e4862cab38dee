//! Finds reads of a value that nobody wrote, or that a newer write should have replaced by then.

use std::collections::BTreeMap;

use super::deadlines::{Conditions, Loss};
use super::history::{NEVER, Route, Time, milliseconds};
use super::versions::Versions;
use super::violation::{Promise, Violation};

/// A deadline, and the latest-begun write among all that are due by then.
struct Due {
    by: Time,
    write: usize,
    write_due: Time,
    promise: Promise,
}

/// One violation for each read that is wrong, built only when asked for.
pub fn wrong_reads<'a>(
    versions: &'a Versions,
    conditions: &'a Conditions,
) -> impl Iterator<Item = Violation> + 'a {
    // A loss excuses only reads that end after it begins, and a start binds only its own proxy. So
    // there is a schedule for each number of losses and each route.
    let mut schedules = BTreeMap::new();
    let operations = &versions.history.operations;
    operations.iter().enumerate().filter_map(move |(index, read)| {
        let losses = conditions.losses.partition_point(|loss| loss.during.start <= read.end);
        read.steps.iter().find_map(|step| {
            let value = step.value_read()?;
            let Some(source) = versions.source(step.row, value, read.end) else {
                return Some(Violation::new(
                    Promise::Committed,
                    "a read returned a value that no write had committed".into(),
                    versions.history,
                    versions.attempt(step.row, value).into_iter().chain([index]),
                ));
            };
            let schedule = schedules.entry((losses, read.route, step.row)).or_insert_with(|| {
                schedule(versions, conditions, &conditions.losses[..losses], read.route, step.row)
            });
            let due = schedule[..schedule.partition_point(|due| due.by < read.call)].last()?;
            versions.precedes(source, due.write).then(|| {
                let older = source.writer.into_iter().flat_map(|at| [at, versions.witness[at]]);
                Violation::new(
                    due.promise,
                    format!(
                        "a read returned an old value {:.3} ms after a newer one had to show",
                        milliseconds(read.call - due.write_due)
                    ),
                    versions.history,
                    older.chain([due.write, versions.witness[due.write], index]),
                )
            })
        })
    })
}

fn schedule(
    versions: &Versions,
    conditions: &Conditions,
    losses: &[Loss],
    route: Route,
    row: usize,
) -> Vec<Due> {
    let operations = &versions.history.operations;
    let mut schedule = Vec::new();
    for (write, operation) in operations.iter().enumerate() {
        let committed = versions.committed[write];
        if committed < NEVER
            && operation.steps.iter().any(|step| step.row == row && step.value_written().is_some())
        {
            let deadline = conditions.deadline(operation, committed, losses);
            let by = match route {
                Route::Node(node) => conditions.shows_through(node, deadline),
                Route::Sql => deadline.shows_by,
            };
            let promise = match deadline.excused_from {
                _ if by < deadline.shows_by => Promise::FreshStart,
                Some(_) => Promise::BoundedStaleness,
                None => Promise::Linearizable,
            };
            schedule.push(Due { by, write, write_due: by, promise });
        }
    }
    schedule.sort_by_key(|due| due.by);
    let begun = |due: &Due| (operations[due.write].call, due.write);
    for at in 1..schedule.len() {
        if begun(&schedule[at]) < begun(&schedule[at - 1]) {
            schedule[at] = Due { by: schedule[at].by, ..schedule[at - 1] };
        }
    }
    schedule
}
