//! Who a client is, and the modes that it has switched on. No I/O.

use crate::engine::aside::OpenMisses;
use crate::redis::Login;
use crate::resp::{Args, Command, Protocol};

#[derive(Default)]
pub struct Session {
    pub login: Login,
    pub authenticated: bool,
    /// Whether CLIENT TRACKING is on.
    pub tracking: bool,
    /// The CLIENT CACHING that applies to the next command or transaction.
    pub caching: Option<Box<Command>>,
    /// The `aside` keys that the client has missed, and is expected to fill.
    pub misses: OpenMisses,
    reply_mode: ReplyMode,
    /// Whether the current command's reply is dropped.
    muted: bool,
}

/// As set by CLIENT REPLY.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ReplyMode {
    #[default]
    On,
    Off,
    SkipNext,
}

impl Session {
    pub fn protocol(&self) -> Protocol {
        self.login.protocol
    }

    /// Whether the client is logged in, gets every reply and has no keys tracked.
    pub fn is_ordinary(&self) -> bool {
        self.authenticated && self.reply_mode == ReplyMode::On && !self.tracking
    }

    pub fn is_muted(&self) -> bool {
        self.muted
    }

    pub fn begin_command(&mut self) {
        self.muted = self.reply_mode != ReplyMode::On;
        if self.reply_mode == ReplyMode::SkipNext {
            self.reply_mode = ReplyMode::On;
        }
    }

    pub fn end_command(&mut self) {
        self.muted = false;
    }

    /// Applies a RESET. The client may still fill the keys that it has missed.
    pub fn reset(&mut self) {
        *self = Self { misses: std::mem::take(&mut self.misses), ..Self::default() };
    }

    /// Applies a CLIENT REPLY that Redis has accepted.
    pub fn set_reply_mode(&mut self, args: Args) {
        if args.is(2, "on") {
            self.reply_mode = ReplyMode::On;
            self.muted = false;
        } else if args.is(2, "off") {
            self.reply_mode = ReplyMode::Off;
        } else if self.reply_mode == ReplyMode::On {
            self.reply_mode = ReplyMode::SkipNext;
        }
    }
}
