//! Which rows a batch's commands use, and whether they can run before those are read. No I/O.

use super::Job;
use crate::cache::unix_millis;
use crate::mapping::draft::Draft;
use crate::mapping::map::Key;
use crate::mapping::unit::Unit;
use crate::resp::Writer;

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
