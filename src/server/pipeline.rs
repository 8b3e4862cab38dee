//! Runs a client's pipeline in order, a run of like commands at a time. These are the hot paths;
//! any other command goes to `dispatch` by itself.

use std::sync::Arc;

use bytes::Bytes;

use super::client::{Client, Hangup, ReplyMode};
use super::mapped::Context;
use super::requests::Requests;
use super::run::{Leave, Run};
use crate::redis::{Link, RedisError};
use crate::resp::Limits;

/// The window aims at replies of this size, since a shared connection cannot leave them unread.
const WINDOW_BYTES: usize = 4 * 1024 * 1024;
const MAX_WINDOW: usize = 1024;
/// Output is sent between runs once there is this much.
const FLUSH_SIZE: usize = 256 * 1024;

impl Client {
    /// Runs the commands that have arrived whole.
    pub(super) async fn run_commands(&mut self) -> Result<(), Hangup> {
        let mut context = self.context().await;
        self.check_login(&context)?;
        let limits = Limits {
            max_bulk: self.shared.config.limits.max_bulk,
            authenticated: self.authenticated,
        };
        let (requests, fault) = Requests::scan(&mut self.wire.input, &mut self.scanner, limits);
        self.has_new_input |= requests.may_have_more;
        let mut next = 0;
        while next < requests.len() {
            // Access rules and maps may have changed during a wait that has no bound.
            if self.make_room().await? {
                context = self.context().await;
                self.check_login(&context)?;
            }
            let ran = self.run_alike(&context, &requests, next).await?;
            if ran == 0 {
                Box::pin(self.dispatch(&context, requests.args(next))).await?;
                context = self.context().await;
            }
            next += ran.max(1);
        }
        if let Some(fault) = fault {
            self.drain_own().await?;
            self.writer().error(&format!("ERR {fault}"));
            return Err(Hangup);
        }
        if self.shared.is_stopping() { self.drain_own().await.and(Err(Hangup)) } else { Ok(()) }
    }

    /// Waits for a slow reader or a blocking command, and returns whether there was one.
    async fn make_room(&mut self) -> Result<bool, Hangup> {
        let has_room = |client: &Self| {
            client.wire.unsent() < client.shared.config.limits.max_reply_buffer
                && client.own.as_ref().is_none_or(|own| !own.is_congested() && !own.may_block())
        };
        let must_wait = !has_room(self);
        if must_wait || self.wire.unsent() >= FLUSH_SIZE {
            self.wait_until(has_room).await?;
        }
        Ok(must_wait)
    }

    /// Runs the commands from `first` on that can go together, and returns how many those were.
    async fn run_alike(
        &mut self,
        context: &Context,
        requests: &Requests,
        first: usize,
    ) -> Result<usize, Hangup> {
        let subscribed = self.own.as_ref().is_some_and(|own| own.is_subscribed());
        let ordinary =
            self.authenticated && self.multi.is_none() && self.reply_mode == ReplyMode::On;
        if !ordinary || self.tracking || subscribed {
            return Ok(0);
        }
        let leave = Leave {
            commands: self.window,
            forwards: !self.pinned,
            transactions: self.watches.is_empty(),
        };
        let run = Run::gather(context, requests, first, leave);
        let count = run.len();
        if count == 0 {
            return Ok(0);
        }
        self.drain_own().await?;
        self.end_handshake();
        if !run.writes.is_empty() || !run.asides.is_empty() {
            let (cache, protocol) = (&self.shared.cache, self.login.protocol);
            let replies = match run.writes.is_empty() {
                true => Box::pin(cache.run_aside(&run.asides, protocol)).await,
                false => Box::pin(cache.write(context.schema.clone(), run.writes, protocol)).await,
            };
            self.fit_window(count, replies.len());
            self.wire.output.extend_from_slice(&replies);
            return Ok(count);
        }
        let mut forwarded = None;
        if run.forwards > 0 {
            forwarded = Some(match self.lane().await.map(|lane| lane.send(run.forwarded())) {
                Ok(replies) => Ok(replies),
                // The login no longer works, but a connection that has it already stays valid.
                Err(RedisError::Refused(_)) if self.own.is_some() => {
                    self.pinned = true;
                    return Ok(0);
                }
                Err(RedisError::Refused(_)) => return Err(Hangup),
                Err(error) => Err(error.unsent()),
            });
        }
        let mut found = Vec::new();
        if !run.wanted.is_empty() {
            found = self.shared.cache.read(&run.wanted, &run.groups).await;
        }
        let forwarded = match forwarded {
            Some(Ok(replies)) => replies.await.map_err(|error| error.lost()),
            Some(Err(error)) => Err(error),
            None => Ok(Bytes::new()),
        };
        let before = self.wire.output.len();
        let count = match forwarded.as_deref() {
            Ok(replies) if run.forwards == count => {
                self.wire.output.extend_from_slice(replies);
                count
            }
            // Reads that find no room are simply run again.
            replies => {
                self.wire.output.reserve(count * 128);
                let full = before + self.shared.config.limits.max_reply_buffer;
                run.answer(&found, replies.map_err(String::as_str), &mut self.writer(), full)
            }
        };
        self.fit_window(count, self.wire.output.len() - before);
        Ok(count)
    }

    fn fit_window(&mut self, commands: usize, reply_bytes: usize) {
        let widest = MAX_WINDOW.min(self.window.max(commands * 2));
        self.window = (WINDOW_BYTES / (reply_bytes / commands).max(1)).clamp(1, widest);
    }

    pub(super) async fn lane(&mut self) -> Result<&Arc<Link>, RedisError> {
        let lane = match self.lane.take().filter(|lane| !lane.is_closed()) {
            Some(lane) => lane,
            None => Box::pin(self.shared.lanes.get(&self.login)).await?,
        };
        Ok(self.lane.insert(lane))
    }
}
