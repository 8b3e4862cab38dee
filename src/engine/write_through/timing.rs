//! When the next batch of writes starts. A transaction costs as much as twenty rows, so under load
//! a batch waits to grow. A lone client never waits. No I/O.

use std::time::Duration;

use tokio::time::Instant;

/// A batch that takes longer than this no longer holds up the next.
pub const MAX_TURN: Duration = Duration::from_millis(3);
/// Clients that are answered together tend to come back together, within this time.
const CLIENT_RETURN_TIME: Duration = Duration::from_millis(1);
const LARGE_BATCH: usize = 16;
/// With no more jobs than this, the round trips cost more than the transactions, so none waits.
const FEW_JOBS: usize = 8;

#[derive(Default)]
pub struct BatchTiming {
    last_start: Option<Instant>,
    /// Whether the last batch has yet to send its COMMIT.
    has_turn: bool,
    /// How many jobs the batches in flight have.
    jobs_in_flight: usize,
    /// The size of a large batch that has ended since the last start, and when it ended.
    answered: Option<(usize, Instant)>,
}

impl BatchTiming {
    /// When the next batch may start, with this many jobs waiting. `None` means now.
    pub fn held_until(&self, waiting: usize, now: Instant) -> Option<Instant> {
        let is_crowded = waiting + self.jobs_in_flight > FEW_JOBS;
        let behind = self
            .last_start
            .filter(|_| is_crowded && (self.has_turn || waiting < self.jobs_in_flight));
        // After a large batch, wait for half of its clients to write again. Otherwise the first
        // of them gets a commit to itself, and the rest wait for that to end.
        let ahead = self.answered.filter(|(answered, _)| waiting < answered / 2);
        let until = behind
            .map(|start| start + MAX_TURN)
            .max(ahead.map(|(_, end)| end + CLIENT_RETURN_TIME));
        until.filter(|&until| until > now)
    }

    /// How many jobs the next batch takes, beside those for the same rows. Many waiting jobs are
    /// split in two, so that one half commits while the other is being prepared.
    pub fn max_jobs(&self, waiting: usize) -> usize {
        if self.jobs_in_flight == 0 && waiting >= 2 * LARGE_BATCH {
            waiting / 2
        } else {
            usize::MAX
        }
    }

    pub fn start(&mut self, jobs: usize, now: Instant) {
        self.last_start = Some(now);
        self.has_turn = true;
        self.answered = None;
        self.jobs_in_flight += jobs;
    }

    /// Returns whether the batch that began at `start` had the turn.
    pub fn pass_turn(&mut self, start: Instant) -> bool {
        self.last_start == Some(start) && std::mem::take(&mut self.has_turn)
    }

    pub fn end(&mut self, jobs: usize, now: Instant) {
        self.jobs_in_flight -= jobs;
        if jobs >= LARGE_BATCH {
            self.answered = Some((jobs, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_client_never_waits() {
        let (mut timing, now) = (BatchTiming::default(), Instant::now());
        for _ in 0..3 {
            assert_eq!(timing.held_until(1, now), None);
            timing.start(1, now);
            timing.pass_turn(now);
            timing.end(1, now);
        }
    }

    #[test]
    fn a_few_clients_do_not_wait_for_each_other() {
        let (mut timing, now) = (BatchTiming::default(), Instant::now());
        timing.start(FEW_JOBS - 1, now);
        assert_eq!(timing.held_until(1, now), None);
        assert_eq!(timing.held_until(2, now), Some(now + MAX_TURN));
    }

    #[test]
    fn a_few_jobs_wait_for_a_crowd_but_not_for_long() {
        let (mut timing, now) = (BatchTiming::default(), Instant::now());
        timing.start(40, now);
        assert_eq!(timing.held_until(40, now), Some(now + MAX_TURN));
        timing.pass_turn(now);
        assert_eq!(timing.held_until(40, now), None);
        assert_eq!(timing.held_until(39, now), Some(now + MAX_TURN));
        assert_eq!(timing.held_until(1, now + MAX_TURN), None);
        timing.end(40, now);
        assert_eq!(timing.held_until(20, now), None);
        assert_eq!(timing.held_until(19, now), Some(now + CLIENT_RETURN_TIME));
        assert_eq!(timing.held_until(1, now + CLIENT_RETURN_TIME), None);
    }
}
