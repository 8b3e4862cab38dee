//! The kinds of fault, and how often each is drawn.

use crate::node::Server::{self, Postgres, Redis};
use crate::topology::Shape;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillFollower,
    Terminate,
    Freeze,
    FreezeFollower,
    /// Closes a link's connections and refuses new ones.
    Cut(Server),
    /// Slows a whole link.
    Delay(Server),
    /// Holds single connections at steps of the protocol, so that others overtake them.
    Stall(Server),
    /// Holds steps of the protocol on all proxies at once.
    Reorder,
    /// The server does the work, and the connection closes before the reply.
    LoseReply(Server),
    Evict,
    OutOfMemory,
    FlushAll,
    ScriptFlush,
    RestoreRedis,
    FailOver,
    /// Moves the slots of a few keys in play to other shards.
    Reshard,
    CrashPostgres,
    /// Commits are in the WAL, but wait for a synchronous standby that does not exist.
    StallCommits,
    /// A proxy gets SIGTERM, and this checkout's binary takes its place. It is never drawn.
    Upgrade,
    /// The same, back to the earlier binary.
    Downgrade,
}

use Fault::*;

impl Fault {
    pub fn hits_one_node(self) -> bool {
        let process = matches!(self, Kill | KillFollower | Terminate | Freeze | FreezeFollower);
        process || matches!(self, Upgrade | Downgrade | Cut(_) | Delay(_) | Stall(_) | LoseReply(_))
    }

    pub fn makes_redis_forget(self) -> bool {
        matches!(self, Evict | FlushAll | RestoreRedis | FailOver)
    }
}

/// Faults that take long to recover from weigh less, so that the cache stays in use.
const WEIGHTS: [(Fault, usize); 23] = [
    (Kill, 3),
    (KillFollower, 1),
    (Terminate, 2),
    (Freeze, 4),
    (FreezeFollower, 2),
    (Cut(Redis), 4),
    (Cut(Postgres), 4),
    (Delay(Redis), 4),
    (Delay(Postgres), 4),
    (Stall(Redis), 8),
    (Stall(Postgres), 8),
    (Reorder, 8),
    (LoseReply(Redis), 5),
    (LoseReply(Postgres), 5),
    (Evict, 3),
    (OutOfMemory, 1),
    (FlushAll, 3),
    (ScriptFlush, 3),
    (RestoreRedis, 2),
    (FailOver, 8),
    (Reshard, 8),
    (CrashPostgres, 1),
    (StallCommits, 2),
];

/// Each fault that `shape` allows, as often as its weight.
pub fn mix(shape: Shape) -> Vec<Fault> {
    let allowed = |fault| match fault {
        Cut(Redis) | Delay(Redis) | Stall(Redis) | LoseReply(Redis) | Reorder | RestoreRedis => {
            shape == Shape::Single
        }
        FailOver => shape != Shape::Single,
        Reshard => shape == Shape::Cluster,
        _ => true,
    };
    let weights = WEIGHTS.into_iter().filter(|&(fault, _)| allowed(fault));
    weights.flat_map(|(fault, weight)| vec![fault; weight]).collect()
}
