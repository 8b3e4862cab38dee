//! Runs a client's pipeline in order, a run of like commands at a time. These are the hot paths;
//! any other command goes to `dispatch` by itself.

use std::sync::Arc;

use super::client::{Client, Hangup, ReplyMode};
use super::forward::{Forwarded, Loan, MAX_SHARED_PIPELINE, ReadReplies, ReplyBudget};
use super::mapped::Context;
use super::requests::Requests;
use super::run::{Leave, Run};
use crate::redis::{Link, Part, RedisError};
use crate::resp::Limits;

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
            // A run with large replies may have waited likewise, between its parts.
            if self.window < MAX_SHARED_PIPELINE {
                context = self.context().await;
                self.check_login(&context)?;
            }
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
            client.wire.unsent() < client.reply_budget().unread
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
        if !run.asides.is_empty() {
            let replies = Box::pin(self.run_aside(context, &run.asides)).await;
            replies.iter().for_each(|reply| self.wire.output.extend_from_slice(reply));
            self.fit_window(replies.len(), replies.iter().map(|reply| reply.len()).sum());
            return Ok(replies.len());
        }
        if !run.writes.is_empty() {
            let (engine, protocol) = (&self.shared.engine, self.login.protocol);
            let replies =
                Box::pin(engine.write(context.schema.clone(), run.writes, protocol)).await;
            self.fit_window(count, replies.len());
            self.wire.output.extend_from_slice(&replies);
            return Ok(count);
        }
        let mut forwarded = None;
        if run.forwards > 0 {
            forwarded = Some(match self.forward(&run).await {
                Ok(sent) => Ok(sent),
                // The login no longer works, but a connection that has it already stays valid.
                Err(RedisError::Refused(_)) if self.own.is_some() => {
                    self.pinned = true;
                    return Ok(0);
                }
                Err(RedisError::Refused(_)) => return Err(Hangup),
                Err(error) => Err(error.unsent()),
            });
        }
        let forwarded = match forwarded {
            Some(Ok(sent)) if run.forwards == count => {
                let writes =
                    |nth| context.find(requests.args(first + nth)).is_none_or(|info| info.writes);
                return self.relay(sent, count, writes).await;
            }
            beside_mapped_reads => beside_mapped_reads,
        };
        let (shared, login) = (&self.shared, &self.login);
        let read_mapped = async {
            if run.wanted.is_empty() {
                return Vec::new();
            }
            shared.engine.read(&run.wanted, &run.groups, &self.misses).await
        };
        let read_plain = async {
            let Some(sent) = forwarded else { return Ok(ReadReplies::default()) };
            sent?.into_read_replies(&shared.connections, login).await.map_err(|error| error.lost())
        };
        let (found, plain) = tokio::join!(read_mapped, read_plain);
        // Reads that find no room are simply run again, so the answer must end with the last
        // reply that was kept.
        let room = match &plain {
            Ok(plain) if plain.is_cut_short => plain.bytes.len() - 1,
            _ => self.reply_budget().part,
        };
        let plain = plain.as_ref().map(|plain| &plain.bytes[..]).map_err(String::as_str);
        let before = self.wire.output.len();
        self.wire.output.reserve(count * 128);
        let count = run.answer(&found, plain, &mut self.writer(), before + room);
        self.fit_window(count, self.wire.output.len() - before);
        Ok(count)
    }

    async fn forward(&mut self, run: &Run<'_>) -> Result<Forwarded, RedisError> {
        let had_large_replies = self.window < MAX_SHARED_PIPELINE;
        let part_size = self.reply_budget().part;
        let shared = self.lane().await?;
        if run.forwards <= MAX_SHARED_PIPELINE && !had_large_replies {
            let first = shared.send_in_parts(run.forwarded(), part_size);
            return Ok(Forwarded { first, loan: Loan(None) });
        }
        // If Redis takes no more connections, the shared one still works.
        let shared = shared.clone();
        let borrowed = Box::pin(self.shared.connections.borrow(&self.login)).await.ok();
        let first = borrowed.as_ref().unwrap_or(&shared).send_in_parts(run.forwarded(), part_size);
        Ok(Forwarded { first, loan: Loan(borrowed) })
    }

    /// Passes on the replies to `count` commands as fast as the client reads them, and returns how
    /// many it has answered. Once the replies fill a part, trailing reads are left to be run again,
    /// so that Redis need not hold their replies either.
    async fn relay(
        &mut self,
        Forwarded { first, loan }: Forwarded,
        count: usize,
        writes: impl Fn(usize) -> bool,
    ) -> Result<usize, Hangup> {
        let (mut next, mut answered) = (first.await, 0);
        loop {
            let Part { replies, count: in_part, rest } = match next {
                Ok(part) => part,
                Err(error) => {
                    (answered..count).for_each(|_| self.writer().error(&error.lost()));
                    return Ok(count);
                }
            };
            answered += in_part;
            self.fit_window(in_part, replies.len());
            self.wire.output.extend_from_slice(&replies);
            drop(replies);
            let Some(rest) = rest else {
                loan.give_back(&self.shared.connections, &self.login);
                return Ok(count);
            };
            if !(answered..count).any(&writes) {
                return Ok(answered);
            }
            self.make_room().await?;
            next = rest.await;
        }
    }

    fn reply_budget(&self) -> ReplyBudget {
        ReplyBudget::new(self.shared.config.limits.max_reply_buffer)
    }

    fn fit_window(&mut self, commands: usize, reply_bytes: usize) {
        let widest = self.window.max(commands * 2).clamp(MAX_SHARED_PIPELINE, MAX_WINDOW);
        self.window = (self.reply_budget().run / (reply_bytes / commands).max(1)).clamp(1, widest);
    }

    pub(super) async fn lane(&mut self) -> Result<&Arc<Link>, RedisError> {
        let lane = match self.lane.take().filter(|lane| !lane.is_closed()) {
            Some(lane) => lane,
            None => Box::pin(self.shared.connections.get(&self.login)).await?,
        };
        Ok(self.lane.insert(lane))
    }
}
