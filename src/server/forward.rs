//! Sends a run's plain commands to Redis, so that large replies cost only their own client.
//!
//! Nobody knows the size of a reply before it comes, and a shared connection cannot leave one
//! unread. So only a few commands at a time go over it, and replies are taken a part at a time.

use bytes::Bytes;

use super::connection::RedisConnections;
use super::run::Run;
use super::window::{MAX_SHARED_PIPELINE, Window};
use crate::redis::{FirstPart, Link, Login, Part, RedisError, SharedConnections};

/// Commands that have been sent.
pub struct Forwarded {
    pub first: FirstPart,
    pub borrowed: Borrowed,
}

impl Forwarded {
    pub async fn send(
        pool: &SharedConnections,
        redis: &mut RedisConnections,
        login: &Login,
        window: &Window,
        run: &Run<'_>,
    ) -> Result<Self, RedisError> {
        let shared = redis.shared_connection(pool, login).await?;
        let mut borrowed = None;
        if run.forwards > MAX_SHARED_PIPELINE || window.had_large_replies() {
            // If Redis takes no more connections, the shared one still works.
            borrowed = Box::pin(pool.borrow(login)).await.ok();
        }
        let link = borrowed.as_ref().unwrap_or(shared);
        let first = link.send_in_parts(run.forwarded(), window.part_bytes());
        Ok(Self { first, borrowed: Borrowed(borrowed) })
    }

    pub async fn into_read_replies(
        self,
        pool: &SharedConnections,
        login: &Login,
    ) -> Result<ReadReplies, RedisError> {
        let Part { replies, rest, .. } = self.first.await?;
        if rest.is_none() {
            self.borrowed.give_back(pool, login);
        }
        Ok(ReadReplies { bytes: replies, is_cut_short: rest.is_some() })
    }
}

/// The borrowed connection, if there is one. Dropping it closes that connection, and Redis then
/// frees the replies that were not read.
pub struct Borrowed(Option<Link>);

impl Borrowed {
    /// Call once every reply has been read.
    pub fn give_back(self, pool: &SharedConnections, login: &Login) {
        if let Some(link) = self.0 {
            pool.give_back(login, link);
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
