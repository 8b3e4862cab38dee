//! Which rows a batch's commands use, and what the commands need to know of them. No I/O.

use super::job::Job;
use crate::mapping::draft::Draft;
use crate::mapping::map::Key;
use crate::mapping::unit::{Step, Unit};
use crate::resp::Writer;
use crate::trust::unix_millis;

/// How many of a job's units committed.
#[derive(Default)]
pub struct Progress {
    pub units: usize,
    pub replies: Vec<u8>,
    /// The keys of the next unit whose rows another transaction has locked.
    pub locked: Vec<Key>,
}

/// A unit, and the slots of its watched keys and of each step's keys.
pub struct Planned<'a> {
    pub unit: &'a Unit,
    pub watched: Vec<usize>,
    pub steps: Vec<Vec<usize>>,
}

impl Planned<'_> {
    /// In the order of the unit's keys.
    pub fn slots(&self) -> impl Iterator<Item = usize> + Clone {
        self.steps.iter().flatten().chain(&self.watched).copied()
    }
}

/// The current units of each job.
pub fn plan<'a>(draft: &mut Draft, jobs: &'a [Job]) -> Vec<Vec<Planned<'a>>> {
    let mut plan = |unit: &'a Unit| Planned {
        unit,
        watched: unit.watched.iter().map(|(key, _)| draft.slot_of(key)).collect(),
        steps: unit.steps.iter().map(|step| draft.expect(step)).collect(),
    };
    jobs.iter().map(|job| job.current().map(&mut plan).collect()).collect()
}

/// The slots of one job that, if their rows are missing, must stay so until the commit. Otherwise a
/// command that finds one missing would take effect before the writes beside it or ahead of it.
pub fn must_stay_absent(plan: &[Planned]) -> impl Iterator<Item = usize> {
    let first = plan.first().and_then(|planned| planned.slots().next());
    let mut follows_other_rows = false;
    let relies = move |planned: &&Planned| {
        let (unit, own) = (planned.unit, planned.slots().next());
        let spans_rows = planned.slots().any(|slot| Some(slot) != own);
        follows_other_rows |= planned.slots().any(|slot| Some(slot) != first);
        // An insert holds the key in the unique index, and fails if another came first.
        let inserts = || unit.steps.iter().all(Step::creates_missing_key);
        // A row that came and went after the marks were read would go unnoticed.
        let is_watching = !unit.watched.is_empty();
        is_watching || !unit.is_blind() && (spans_rows || follows_other_rows && !inserts())
    };
    plan.iter().filter(relies).flat_map(Planned::slots)
}

/// `None` unless the batch only replaces values, each in a row of its own.
pub fn run_blind(draft: &mut Draft, jobs: &[Job], plans: &[Vec<Planned>]) -> Option<Vec<Progress>> {
    let units = || plans.iter().flatten();
    let mentions: usize = units().map(|planned| planned.slots().count()).sum();
    if mentions != draft.slots.len() || !units().all(|planned| planned.unit.is_blind()) {
        return None;
    }
    let mut progress = Vec::with_capacity(jobs.len());
    let run_commands = |draft: &mut Draft| {
        for (job, plan) in jobs.iter().zip(plans) {
            let done = progress.push_mut(Progress { units: plan.len(), ..Progress::default() });
            for Planned { unit, steps, .. } in plan {
                unit.open_reply(&mut Writer::new(&mut done.replies, job.protocol));
                for (step, slots) in unit.steps.iter().zip(steps) {
                    draft.run(step, slots, &mut done.replies, job.protocol);
                }
            }
        }
    };
    draft.now_ms = unix_millis();
    draft.try_blind(run_commands).then_some(progress)
}
