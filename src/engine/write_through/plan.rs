//! Which rows a batch's commands use, and what the commands need to know of them. No I/O.

use super::job::Job;
use crate::engine::outcome::Outcome;
use crate::failure::Failure;
use crate::mapping::group::{AtomicGroup, MappedCommand};
use crate::mapping::map::Key;
use crate::mapping::row_set::RowSet;
use crate::trust::unix_millis;

/// How far one attempt got with a job.
#[derive(Default)]
pub struct Progress {
    /// One for each group that was run, from the first on.
    pub outcomes: Vec<Outcome>,
    /// The keys of the next group whose rows another transaction has locked.
    pub locked: Vec<Key>,
}

/// A group, and the rows of its watched keys and of each command's keys.
pub struct PlannedGroup<'a> {
    pub group: &'a AtomicGroup,
    pub watched: Vec<usize>,
    pub commands: Vec<Vec<usize>>,
}

impl PlannedGroup<'_> {
    /// In the order of the group's keys.
    pub fn indexes(&self) -> impl Iterator<Item = usize> + Clone {
        self.commands.iter().flatten().chain(&self.watched).copied()
    }
}

/// The current groups of each job.
pub fn plan<'a>(row_set: &mut RowSet, jobs: &'a [Job]) -> Vec<Vec<PlannedGroup<'a>>> {
    let mut plan = |group: &'a AtomicGroup| PlannedGroup {
        group,
        watched: group.watched.iter().map(|(key, _)| row_set.index_of(key)).collect(),
        commands: group.commands.iter().map(|command| row_set.register_command(command)).collect(),
    };
    jobs.iter().map(|job| job.current().map(&mut plan).collect()).collect()
}

/// The rows of one job that, if missing, must stay so until the commit. Otherwise a
/// command that finds one missing would take effect before the writes beside it or ahead of it.
pub fn must_stay_absent(plan: &[PlannedGroup]) -> impl Iterator<Item = usize> {
    let first = plan.first().and_then(|planned| planned.indexes().next());
    let mut follows_other_rows = false;
    let relies = move |planned: &&PlannedGroup| {
        let (group, own) = (planned.group, planned.indexes().next());
        let spans_rows = planned.indexes().any(|index| Some(index) != own);
        follows_other_rows |= planned.indexes().any(|index| Some(index) != first);
        // An insert holds the key in the unique index, and fails if another came first.
        let inserts = || group.commands.iter().all(MappedCommand::creates_missing_key);
        // A row that came and went after the marks were read would go unnoticed.
        let is_watching = !group.watched.is_empty();
        is_watching || !group.is_blind() && (spans_rows || follows_other_rows && !inserts())
    };
    plan.iter().filter(relies).flat_map(PlannedGroup::indexes)
}

/// `None` unless the batch only replaces values, each in a row of its own.
pub fn run_blind(
    row_set: &mut RowSet,
    jobs: &[Job],
    plans: &[Vec<PlannedGroup>],
) -> Option<Vec<Progress>> {
    let groups = || plans.iter().flatten();
    let mentions: usize = groups().map(|planned| planned.indexes().count()).sum();
    if mentions != row_set.states.len() || !groups().all(|planned| planned.group.is_blind()) {
        return None;
    }
    let mut progress = Vec::with_capacity(jobs.len());
    let run_commands = |row_set: &mut RowSet| {
        for (job, plan) in jobs.iter().zip(plans) {
            let mut outcomes = Vec::with_capacity(plan.len());
            for PlannedGroup { group, commands, .. } in plan {
                let replies = group.commands.iter().zip(commands).map(|(command, indexes)| {
                    row_set.run(command, indexes, job.protocol).map_err(Failure::coded)
                });
                outcomes.push(Outcome::Ran(replies.collect()));
            }
            progress.push(Progress { outcomes, locked: Vec::new() });
        }
    };
    row_set.now_ms = unix_millis();
    row_set.try_blind(run_commands).then_some(progress)
}
