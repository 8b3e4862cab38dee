//! Runs a client's pipeline in order, a run of like commands at a time. These are the hot paths;
//! any other command goes to `dispatch` by itself.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::client::{Client, Hangup, ReplyMode};
use super::mapped::{Context, Fast};
use super::requests::Requests;
use crate::cache::scripts::MAX_KEYS;
use crate::cache::{Read, Wanted, unix_millis};
use crate::mapping::ops::{Keys, Op, Value};
use crate::mapping::unit::Unit;
use crate::redis::{Link, RedisError};
use crate::resp::{Limits, Protocol, ReplyScanner, Writer};

/// The window aims at replies of this size, since a shared connection cannot leave them unread.
const WINDOW_BYTES: usize = 4 * 1024 * 1024;
/// Replies can turn large without warning, so this bounds what one client's reads can hold at once.
const MAX_READ_WINDOW: usize = 128;
const MAX_WINDOW: usize = 1024;
/// Output is sent between runs once there is this much.
const FLUSH_SIZE: usize = 256 * 1024;

/// Consecutive commands that may run together. Reads may pass each other, so mapped and plain ones
/// mix; nothing passes a write.
#[derive(Default)]
struct Run<'a> {
    /// For each command, its op and keys if it is a mapped read.
    reads: Vec<Option<(&'static Op, Range<usize>)>>,
    wanted: Vec<Wanted<'a>>,
    forwards: usize,
    forwards_a_write: bool,
    writes: Vec<Unit>,
}

impl Run<'_> {
    fn len(&self) -> usize {
        self.reads.len() + self.writes.len()
    }
}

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
        let run = self.gather(context, requests, first);
        let count = run.len();
        if count == 0 {
            return Ok(0);
        }
        self.drain_own().await?;
        self.end_handshake();
        if !run.writes.is_empty() {
            let write =
                self.shared.cache.write(context.schema.clone(), run.writes, self.login.protocol);
            let replies = Box::pin(write).await;
            self.window = MAX_WINDOW.min(self.window.max(count * 2));
            self.wire.output.extend_from_slice(&replies);
            return Ok(count);
        }
        let mut forwarded = None;
        if run.forwards > 0 {
            let commands = || {
                (first..)
                    .zip(&run.reads)
                    .filter(|(_, read)| read.is_none())
                    .map(|(nth, _)| requests.args(nth).bytes())
            };
            forwarded = Some(match self.lane().await.map(|lane| lane.send(commands())) {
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
            let keys = run.reads.iter().flatten().map(|(_, keys)| keys.clone());
            let groups: Vec<_> = keys.filter(|keys| keys.len() > 1).collect();
            found = self.shared.cache.read(&run.wanted, &groups).await;
        }
        let forwarded = match forwarded {
            Some(Ok(replies)) => replies.await.map_err(|error| error.lost()),
            Some(Err(error)) => Err(error),
            None => Ok(Bytes::new()),
        };
        let before = self.wire.output.len();
        let count = self.answer(&run, requests, first, &found, forwarded);
        let average = (self.wire.output.len() - before) / count;
        self.window =
            (WINDOW_BYTES / average.max(1)).clamp(1, MAX_WINDOW.min(self.window.max(count * 2)));
        Ok(count)
    }

    fn gather<'a>(&self, context: &'a Context, requests: &'a Requests, first: usize) -> Run<'a> {
        let mut run = Run::default();
        let last = requests.len().min(first + self.window);
        run.reads.reserve(last - first);
        run.wanted.reserve(last - first);
        let mut read_only = 0;
        for nth in first..last {
            if read_only == MAX_READ_WINDOW {
                break;
            }
            let (args, known) = (requests.args(nth), run.wanted.len());
            match context.classify(args, &mut run.wanted) {
                Fast::Forward { writes }
                    if !self.pinned && run.writes.is_empty() && (!writes || known == 0) =>
                {
                    run.forwards += 1;
                    read_only += usize::from(!writes);
                    run.forwards_a_write |= writes;
                    run.reads.push(None);
                }
                Fast::Read(op)
                    if !run.forwards_a_write
                        && run.writes.is_empty()
                        && (known == 0 || run.wanted.len() <= MAX_KEYS) =>
                {
                    read_only += 1;
                    run.reads.push(Some((op, known..run.wanted.len())));
                }
                Fast::Write(op) if run.reads.is_empty() => {
                    let keys = run.wanted.drain(..).map(|key| key.to_key()).collect();
                    run.writes.push(Unit::single(crate::mapping::unit::Step {
                        op,
                        command: args.to_command(),
                        keys,
                    }));
                }
                _ => {
                    run.wanted.truncate(known);
                    break;
                }
            }
        }
        run
    }

    /// Returns how many commands it answered. Reads that found no room are simply run again.
    fn answer(
        &mut self,
        run: &Run,
        requests: &Requests,
        first: usize,
        found: &[Read],
        forwarded: Result<Bytes, String>,
    ) -> usize {
        if let (Ok(replies), true) = (&forwarded, run.wanted.is_empty()) {
            self.wire.output.extend_from_slice(replies);
            return run.len();
        }
        self.wire.output.reserve(run.len() * 128);
        let full = self.wire.output.len() + self.shared.config.limits.max_reply_buffer;
        let mut forwarded = forwarded.as_deref();
        for (nth, read) in (first..).zip(&run.reads) {
            if self.wire.output.len() > full {
                return nth - first;
            }
            let mut out = self.writer();
            match (read, &mut forwarded) {
                (Some((op, keys)), _) => {
                    answer_read(op, requests.args(nth), &found[keys.clone()], &mut out)
                }
                (None, Ok(replies)) => {
                    let len = ReplyScanner::default().scan(replies).ok().flatten().unwrap_or(0);
                    out.raw(replies.split_off(..len).unwrap_or_default());
                }
                (None, Err(error)) => out.error(error),
            }
        }
        run.len()
    }

    pub(super) async fn lane(&mut self) -> Result<&Arc<Link>, RedisError> {
        let lane = match self.lane.take().filter(|lane| !lane.is_closed()) {
            Some(lane) => lane,
            None => Box::pin(self.shared.lanes.get(&self.login)).await?,
        };
        Ok(self.lane.insert(lane))
    }

    pub(super) fn speaks_resp2(&self) -> bool {
        self.login.protocol == Protocol::Resp2
    }
}

#[inline]
fn answer_read(op: &Op, args: crate::resp::Args, found: &[Read], out: &mut Writer) {
    match found.iter().find_map(|read| read.as_ref().err()) {
        Some(failure) => out.error(&failure.0),
        None => _ = op.run(args, &Found(found), out).inspect_err(|error| out.error(error)),
    }
}

/// The keys of one read, none of which failed.
struct Found<'a>(&'a [Read]);

impl Keys for Found<'_> {
    fn now_ms(&self) -> i64 {
        unix_millis()
    }

    fn value(&self, nth: usize) -> Option<&Value> {
        self.0[nth].as_ref().ok()?.value.as_ref()
    }

    fn expires_at(&self, nth: usize) -> Option<i64> {
        Some(self.0[nth].as_ref().ok()?.expires_at(self.now_ms()))
    }

    fn identity(&self, nth: usize) -> usize {
        self.0[nth].as_ref().map_or(nth, |entry| Arc::as_ptr(entry) as usize)
    }
}
