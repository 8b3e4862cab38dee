//! A client's own connection to Redis, for what a shared one cannot carry. Replies are matched to
//! commands, so that the proxy's own replies keep their place among them.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::hidden::Veil;
use super::wire::Wire;
use crate::redis::Connection;
use crate::resp::{Frame, ReplyScanner, elements};

/// Past these, the client's further commands wait.
const MAX_EXPECTED: usize = 64 * 1024;
const MAX_UNSENT: usize = 4 * 1024 * 1024;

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
}

#[derive(Default)]
pub struct Subscriptions {
    pub channels: usize,
    pub patterns: usize,
    pub shards: usize,
}

pub struct Own {
    pub wire: Wire,
    moved: Pin<Box<WaitForCancellationFutureOwned>>,
    scanner: ReplyScanner,
    pub expected: VecDeque<Expect>,
    pub captured: Option<Bytes>,
    /// Set while what came after the captured reply waits for the client to get that first.
    held_back: bool,
    pub queue_failed: bool,
    /// Whether it has carried more than a handshake.
    pub in_use: bool,
    pub subscriptions: Subscriptions,
    pub monitoring: bool,
    pub veil: Option<Veil>,
}

impl Own {
    pub fn new(connection: Connection, veil: Option<Veil>) -> Self {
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
            veil,
        }
    }

    pub fn send(&mut self, command: &[u8], expect: Expect) {
        self.wire.output.extend_from_slice(command);
        self.expected.push_back(expect);
        self.in_use = true;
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
        resp2: bool,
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
            self.relay(frame, out, resp2);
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

    fn relay(&mut self, frame: Bytes, out: &mut Vec<u8>, resp2: bool) {
        let confirming = matches!(self.expected.front(), Some(Expect::Confirmations(_)));
        let may_be_push = resp2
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
                return match &self.veil {
                    Some(veil) => veil.relay_push(&frame, out),
                    None => out.extend_from_slice(&frame),
                };
            }
        }
        if self.monitoring && frame[0] == b'+' && frame[1].is_ascii_digit() {
            if !self.veil.as_mut().is_some_and(|veil| veil.hides_monitor_line(&frame)) {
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
