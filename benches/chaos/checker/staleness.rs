//! Finds reads of a value that nobody wrote, or that a newer write should have replaced by then.

use super::deadlines::{Conditions, Loss};
use super::history::{NEVER, Time, milliseconds};
use super::versions::Versions;
use super::{Promise, Violation};

/// A deadline, and the latest-begun write among all that are due by then.
struct Due {
    by: Time,
    write: usize,
    write_due: Time,
    excused: bool,
}

/// One violation for each read that is wrong, built only when asked for.
pub fn wrong_reads<'a>(
    versions: &'a Versions,
    conditions: &'a Conditions,
) -> impl Iterator<Item = Violation> + 'a {
    // A loss excuses only reads that end after it begins, so each has its own schedule.
    let schedules: Vec<[Vec<Due>; 2]> = (0..=conditions.losses.len())
        .map(|count| {
            [0, 1].map(|row| schedule(versions, conditions, &conditions.losses[..count], row))
        })
        .collect();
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
            let schedule = &schedules[losses][step.row];
            let due = schedule[..schedule.partition_point(|due| due.by < read.call)].last()?;
            (source.committed < operations[due.write].call).then(|| {
                let older = source.writer.into_iter().flat_map(|at| [at, versions.witness[at]]);
                Violation::new(
                    if due.excused { Promise::BoundedStaleness } else { Promise::Linearizable },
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

fn schedule(versions: &Versions, conditions: &Conditions, losses: &[Loss], row: usize) -> Vec<Due> {
    let operations = &versions.history.operations;
    let mut schedule = Vec::new();
    for (write, operation) in operations.iter().enumerate() {
        let committed = versions.committed[write];
        if committed < NEVER
            && operation.steps.iter().any(|step| step.row == row && step.value_written().is_some())
        {
            let deadline = conditions.deadline(operation, committed, losses);
            let (by, excused) = (deadline.shows_by, deadline.excused_from.is_some());
            schedule.push(Due { by, write, write_due: by, excused });
        }
    }
    schedule.sort_by_key(|due| due.by);
    for at in 1..schedule.len() {
        if operations[schedule[at].write].call < operations[schedule[at - 1].write].call {
            schedule[at] = Due { by: schedule[at].by, ..schedule[at - 1] };
        }
    }
    schedule
}
