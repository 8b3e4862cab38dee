//! What comes of running commands on mapped keys. The server encodes it for the client.

use smallvec::SmallVec;

use crate::failure::Failure;

/// One command's successful reply, as RESP, or why it failed.
pub type Reply = Result<Vec<u8>, Failure>;
/// Most groups have one command, which then costs no allocation here.
pub type Replies = SmallVec<[Reply; 1]>;

/// What became of an `AtomicGroup`.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// There is a reply for each command. As in Redis, one may fail while the others take effect.
    Ran(Replies),
    /// A watched key had changed, so nothing ran.
    WatchFailed,
    /// The group failed as a whole.
    Failed(Failure),
}

impl Outcome {
    /// For a group that is a single command outside a MULTI, and so watches nothing.
    pub fn into_only_reply(self) -> Reply {
        match self {
            Self::Ran(mut replies) => {
                replies.pop().unwrap_or_else(|| Err(Failure::new("no command ran")))
            }
            Self::WatchFailed => Err(Failure::new("a watched key has changed")),
            Self::Failed(failure) => Err(failure),
        }
    }
}
