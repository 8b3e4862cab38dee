//! Sends a run's plain commands to Redis, so that large replies cost only their own client.
//!
//! Nobody knows the size of a reply before it comes, and a shared connection cannot leave one
//! unread. So only a few commands at a time go over it, and replies are taken a part at a time.

use bytes::Bytes;

use crate::redis::{FirstPart, Link, Login, Part, RedisError, SharedConnections};

/// A longer pipeline gains little from sharing a connection, and borrows one.
pub const MAX_SHARED_PIPELINE: usize = 16;
const LARGEST_RUN: usize = 2 * 1024 * 1024;

/// How `limits.max_reply_buffer` is spent. Half is left for buffers as they grow, and for what the
/// allocator has yet to give back.
#[derive(Clone, Copy)]
pub struct ReplyBudget {
    /// No command starts while this much waits for the client.
    pub unread: usize,
    /// The number of commands in a run is chosen so that their replies come to about this.
    pub run: usize,
    /// Replies are taken from Redis in parts of this size. A part is in memory twice for a moment.
    pub part: usize,
}

impl ReplyBudget {
    pub fn new(max_reply_buffer: usize) -> Self {
        let run = LARGEST_RUN.min(max_reply_buffer / 16);
        Self { unread: max_reply_buffer.div_ceil(4), run, part: 2 * run }
    }
}

/// Commands that have been sent.
pub struct Forwarded {
    pub first: FirstPart,
    pub loan: Loan,
}

/// The borrowed connection, if there is one. Dropping it closes that connection, and Redis then
/// frees the replies that were not read.
pub struct Loan(pub Option<Link>);

impl Loan {
    /// Call once every reply has been read.
    pub fn give_back(self, connections: &SharedConnections, login: &Login) {
        if let Some(link) = self.0 {
            connections.give_back(login, link);
        }
    }
}

/// The replies to the first of some commands that only read.
#[derive(Default)]
pub struct ReadReplies {
    pub bytes: Bytes,
    /// Whether some were too large to keep, so that their commands must be run again.
    pub is_cut_short: bool,
}

impl Forwarded {
    pub async fn into_read_replies(
        self,
        connections: &SharedConnections,
        login: &Login,
    ) -> Result<ReadReplies, RedisError> {
        let Part { replies, rest, .. } = self.first.await?;
        if rest.is_none() {
            self.loan.give_back(connections, login);
        }
        Ok(ReadReplies { bytes: replies, is_cut_short: rest.is_some() })
    }
}
