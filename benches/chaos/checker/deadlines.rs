//! By when each write must show. This is the only place where a fault excuses anything.
//!
//! A write through a proxy must show as soon as anyone has seen it. The exceptions are the limits
//! of the consistency promises: SQL writes, a write whose guard Redis loses, and whatever Redis
//! forgets in a restore or a failover. Kills, freezes and broken links excuse nothing.

use super::history::{NEVER, Operation, Route, Time};

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: Time,
    pub end: Time,
}

impl Span {
    pub fn overlaps(self, start: Time, end: Time) -> bool {
        self.start <= end && start <= self.end
    }
}

/// A time during which Redis may have lost guards.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub during: Span,
    /// Redis came back as it had been at this time, or later.
    pub rolled_back_to: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub struct Conditions {
    pub max_staleness: Time,
    pub read_lease: Time,
    /// After this long a proxy may give up on a `finish`, and acknowledge without it.
    pub redis_timeout: Time,
    /// Each TL.WAIT that returned OK.
    pub waits: Vec<Span>,
    /// In order of their start.
    pub losses: Vec<Loss>,
    /// When a proxy's connections to Redis were broken, so that a `finish` may not have landed.
    pub outages: Vec<(usize, Span)>,
    /// When a new process took a proxy's place.
    pub starts: Vec<(usize, Time)>,
}

#[derive(Clone, Copy)]
pub struct Deadline {
    /// Reads that begin after this must show the write, or a newer one.
    pub shows_by: Time,
    /// From this time until `shows_by`, reads may show the write and then not show it.
    pub excused_from: Option<Time>,
    /// Only the follower makes it show, not a `finish`.
    pub like_sql: bool,
    /// A proxy that starts after this shows the write at once.
    settled: Time,
}

impl Deadline {
    pub fn excuse(self) -> Option<Span> {
        let start = self.excused_from.filter(|&start| start <= self.shows_by)?;
        Some(Span { start, end: self.shows_by })
    }
}

impl Conditions {
    /// The deadline of a write that had committed by `committed`, if only `losses` happened.
    pub fn deadline(&self, write: &Operation, committed: Time, losses: &[Loss]) -> Deadline {
        let mut deadline = match write.route {
            Route::Node(_) => Deadline {
                shows_by: committed,
                excused_from: None,
                like_sql: false,
                settled: committed,
            },
            Route::Sql => Deadline {
                shows_by: self.bound_for_sql(committed, committed),
                excused_from: Some(write.call),
                like_sql: true,
                settled: committed,
            },
        };
        for loss in losses.iter().filter(|loss| write.call <= loss.during.end) {
            let guarded_until = match write.acknowledged() {
                NEVER => committed + self.read_lease,
                acknowledged => acknowledged,
            };
            let like_sql = match (loss.rolled_back_to, write.route) {
                (Some(snapshot), _) if deadline.shows_by.max(guarded_until) >= snapshot => true,
                (None, Route::Node(node)) if guarded_until >= loss.during.start => {
                    !self.finish_landed(write, node)
                }
                _ => continue,
            };
            let settled = committed.max(loss.during.end);
            let shows_by =
                if like_sql { self.bound_for_sql(committed, settled) } else { write.end };
            deadline.shows_by = deadline.shows_by.max(shows_by);
            deadline.like_sql |= like_sql;
            deadline.settled = deadline.settled.max(settled);
            deadline.excused_from.get_or_insert(write.call.max(loss.during.start));
        }
        deadline
    }

    /// Reads through `node` that begin after this must show the write.
    pub fn shows_through(&self, node: usize, deadline: Deadline) -> Time {
        let starts =
            self.starts.iter().filter(|start| start.0 == node && start.1 > deadline.settled);
        starts.map(|start| start.1).fold(deadline.shows_by, Time::min)
    }

    fn bound_for_sql(&self, committed: Time, waits_after: Time) -> Time {
        let waits = self.waits.iter().filter(|wait| wait.start > waits_after);
        waits.map(|wait| wait.end).fold((committed + self.max_staleness).min(NEVER), Time::min)
    }

    fn finish_landed(&self, write: &Operation, node: usize) -> bool {
        let cut_off =
            |&(cut, span): &(usize, Span)| cut == node && span.overlaps(write.call, write.end);
        write.acknowledged() - write.call < self.redis_timeout && !self.outages.iter().any(cut_off)
    }
}
