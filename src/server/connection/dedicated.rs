//! A client's dedicated connection to Redis, for what a shared one cannot carry. Replies are matched to
//! commands, so that the proxy's own replies keep their place among them.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::internal_keys::InternalKeyFilter;
use super::wire::Wire;
use crate::net::Stream;
use crate::redis::commands::SubscriptionKind;
use crate::redis::{Connection, RedisError};
use crate::resp::{Frame, Protocol, ReplyScanner, Writer, elements};

/// Past these, the client's further commands wait.
const MAX_EXPECTED: usize = 64 * 1024;
const MAX_UNSENT: usize = 4 * 1024 * 1024;

/// What to do with a reply when it comes.
#[derive(Clone, Copy, Default)]
pub struct Handling {
    /// The client does not get the reply.
    pub muted: bool,
    /// The proxy needs the reply.
    pub captured: bool,
    pub blocking: bool,
    /// The command is being queued in a MULTI, which an error aborts.
    pub queued: bool,
}

/// What the client is owed for one command.
pub enum Expect {
    Reply(Handling),
    /// The reply to a MULTI that the client has been answered already.
    MultiStart,
    /// So many confirmations, or an error.
    Confirmations(usize),
    /// Not from Redis: the proxy's own reply, waiting its turn.
    Local(Vec<u8>),
}

impl Expect {
    pub const MUTED: Self =
        Self::Reply(Handling { muted: true, captured: false, blocking: false, queued: false });
    pub const MUTED_IN_MULTI: Self =
        Self::Reply(Handling { muted: true, captured: false, blocking: false, queued: true });
}

#[derive(Default)]
struct Subscriptions {
    channels: usize,
    patterns: usize,
    shards: usize,
}

pub struct DedicatedConnection {
    wire: Wire,
    /// Resolves when Redis has a new primary.
    moved: Pin<Box<WaitForCancellationFutureOwned>>,
    scanner: ReplyScanner,
    expected: VecDeque<Expect>,
    captured: Option<Bytes>,
    /// Set while what came after the captured reply waits for the client to get that first.
    held_back: bool,
    queue_failed: bool,
    /// Whether it has carried more than a handshake.
    pub in_use: bool,
    subscriptions: Subscriptions,
    monitoring: bool,
    filter: Option<InternalKeyFilter>,
}

impl DedicatedConnection {
    pub fn new(connection: Connection, filter: Option<InternalKeyFilter>) -> Self {
        Self {
            wire: Wire::new(connection.stream),
            moved: Box::pin(connection.moved.cancelled_owned()),
            scanner: ReplyScanner::default(),
            expected: VecDeque::new(),
            captured: None,
            held_back: false,
            queue_failed: false,
            in_use: false,
            subscriptions: Subscriptions::default(),
            monitoring: false,
            filter,
        }
    }

    pub fn send(&mut self, command: &[u8], expect: Expect) {
        self.wire.output.extend_from_slice(command);
        self.expected.push_back(expect);
        self.in_use = true;
    }

    pub(super) fn owes_replies(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Has a reply of the proxy's follow those that Redis owes.
    pub(super) fn queue_local_reply(&mut self, reply: Vec<u8>) {
        self.expected.push_back(Expect::Local(reply));
    }

    pub(super) fn take_captured(&mut self) -> Option<Bytes> {
        self.captured.take()
    }

    /// Writes an error for each reply that the client will now never get from Redis.
    pub(super) fn fail_expected(self, error: &RedisError, out: &mut Writer) {
        for expect in self.expected {
            match expect {
                Expect::Local(reply) => out.raw(&reply),
                Expect::Reply(handling) if handling.muted || handling.captured => {}
                Expect::MultiStart => {}
                _ => out.error(&error.lost()),
            }
        }
    }

    /// Whether Redis has refused a command of the latest MULTI.
    pub fn queue_failed(&self) -> bool {
        self.queue_failed
    }

    pub fn note_monitoring(&mut self) {
        self.monitoring = true;
    }

    pub fn note_reset(&mut self) {
        self.subscriptions = Subscriptions::default();
        self.monitoring = false;
    }

    pub fn subscriptions(&self, kind: SubscriptionKind) -> usize {
        match kind {
            SubscriptionKind::Channel => self.subscriptions.channels,
            SubscriptionKind::Pattern => self.subscriptions.patterns,
            SubscriptionKind::Shard => self.subscriptions.shards,
        }
    }

    /// The socket without its buffers, for a connection that no longer speaks RESP.
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.wire.stream
    }

    pub fn is_congested(&self) -> bool {
        self.expected.len() >= MAX_EXPECTED || self.wire.unsent() >= MAX_UNSENT
    }

    pub fn is_drained(&self) -> bool {
        self.expected.is_empty() && (self.captured.is_some() || !self.held_back)
    }

    /// Whether the last command sent may block.
    pub fn may_block(&self) -> bool {
        matches!(self.expected.back(), Some(Expect::Reply(Handling { blocking: true, .. })))
    }

    /// Whether the next reply is that of a command that may block.
    pub fn is_blocked(&self) -> bool {
        matches!(self.expected.front(), Some(Expect::Reply(Handling { blocking: true, .. })))
    }

    pub fn is_subscribed(&self) -> bool {
        let Subscriptions { channels, patterns, shards } = self.subscriptions;
        channels + patterns + shards > 0
    }

    /// Sends what is queued, and with `out`, relays what has come. Ready when anything has.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        out: Option<&mut Vec<u8>>,
        protocol: Protocol,
    ) -> Poll<io::Result<()>> {
        if self.moved.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Err(io::Error::other("Redis has a new primary")));
        }
        // If the write fails, Redis's parting words are still to be read.
        let _ = self.wire.poll_flush(cx);
        let Some(out) = out else { return Poll::Pending };
        if !std::mem::take(&mut self.held_back) && ready!(self.wire.poll_read(cx))? == 0 {
            return Poll::Ready(Err(io::Error::other("Redis closed the connection")));
        }
        while let Some(len) = self.scanner.scan(&self.wire.input).map_err(io::Error::other)? {
            let frame = self.wire.input.split_to(len).freeze();
            self.relay(frame, out, protocol);
            while let Some(Expect::Local(reply)) =
                self.expected.pop_front_if(|e| matches!(e, Expect::Local(_)))
            {
                out.extend_from_slice(&reply);
            }
            if self.captured.is_some() {
                self.held_back = !self.wire.input.is_empty();
                break;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn relay(&mut self, frame: Bytes, out: &mut Vec<u8>, protocol: Protocol) {
        let confirming = matches!(self.expected.front(), Some(Expect::Confirmations(_)));
        // In RESP2, a push looks like any other array.
        let may_be_push = protocol == Protocol::Resp2
            && frame[0] == b'*'
            && (confirming || self.is_subscribed() || self.expected.is_empty());
        if frame[0] == b'>' || may_be_push {
            if self.note_confirmation(&frame) {
                if let Some(Expect::Confirmations(left)) = self.expected.front_mut() {
                    *left -= 1;
                }
                self.expected.pop_front_if(|expect| matches!(expect, Expect::Confirmations(0)));
                return out.extend_from_slice(&frame);
            }
            if frame[0] == b'>' || kind(&frame).ends_with(b"message") {
                return match &self.filter {
                    Some(filter) => filter.relay_push(&frame, out),
                    None => out.extend_from_slice(&frame),
                };
            }
        }
        if self.monitoring && frame[0] == b'+' && frame[1].is_ascii_digit() {
            if !self.filter.as_mut().is_some_and(|filter| filter.hides_monitor_line(&frame)) {
                out.extend_from_slice(&frame);
            }
            return;
        }
        let handling = match self.expected.pop_front() {
            Some(Expect::Reply(handling)) => handling,
            Some(Expect::MultiStart) => {
                self.queue_failed = false;
                Handling { muted: true, queued: true, ..Handling::default() }
            }
            _ => Handling::default(),
        };
        self.queue_failed |= handling.queued && frame[0] == b'-';
        if handling.captured {
            self.captured = Some(frame);
        } else if !handling.muted {
            out.extend_from_slice(&frame);
        }
    }

    /// Whether the frame confirms a subscription or its end. Channels and patterns share one count.
    pub fn note_confirmation(&mut self, frame: &[u8]) -> bool {
        let kind = kind(frame);
        if !kind.ends_with(b"subscribe") {
            return false;
        }
        let count = elements(frame)
            .and_then(|parts| Frame::parse(&Bytes::copy_from_slice(parts.get(2)?)).ok());
        let count = count.and_then(|count| count.integer()).unwrap_or(0) as usize;
        let all = &mut self.subscriptions;
        match kind {
            b"subscribe" | b"unsubscribe" => all.channels = count.saturating_sub(all.patterns),
            b"psubscribe" | b"punsubscribe" => all.patterns = count.saturating_sub(all.channels),
            _ => all.shards = count,
        }
        true
    }
}

/// The first element of a push: `message`, `subscribe` and so on.
fn kind(frame: &[u8]) -> &[u8] {
    let line = frame.split(|&byte| byte == b'\n').nth(2);
    line.unwrap_or_default().trim_ascii_end()
}
