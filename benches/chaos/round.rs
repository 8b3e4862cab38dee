//! What the clients and the faults of one round share.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::checker::deadlines::{Conditions, Span};
use crate::clock::{Clock, nanoseconds};
use crate::faults::Fault;
use crate::workload::Plan;
use crate::world::{REDIS_TIMEOUT, World};

pub struct Round {
    pub seed: u64,
    pub clock: Clock,
    /// The keys in play, for faults to aim at.
    pub keys: Vec<String>,
    pub conditions: Mutex<Conditions>,
    /// Each with the node that it was aimed at.
    pub faults: Mutex<Vec<(Fault, usize, Span)>>,
    strikes: AtomicUsize,
    over: AtomicBool,
}

impl Round {
    pub fn new(world: &World, seed: u64, plans: &[Plan]) -> Self {
        let keys = |plan: &Plan| -> Vec<_> {
            plan.maps().iter().flat_map(|&map| [0, 1].map(|row| plan.rows.key(row, map))).collect()
        };
        Self {
            seed,
            clock: Clock::start(),
            keys: plans.iter().flat_map(keys).collect(),
            conditions: Mutex::new(Conditions {
                max_staleness: nanoseconds(world.setup.max_staleness),
                read_lease: nanoseconds(
                    world.setup.read_lease.unwrap_or(world.setup.max_staleness / 10),
                ),
                redis_timeout: nanoseconds(REDIS_TIMEOUT),
                ..Conditions::default()
            }),
            faults: Mutex::default(),
            strikes: AtomicUsize::new(0),
            over: AtomicBool::new(false),
        }
    }

    pub fn end(&self) {
        self.over.store(true, Ordering::Relaxed);
    }

    /// Marks the moment at which a fault does its damage.
    pub fn strike(&self) {
        self.strikes.fetch_add(1, Ordering::Relaxed);
    }

    pub fn strikes(&self) -> usize {
        self.strikes.load(Ordering::Relaxed)
    }

    pub fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }
}
