//! One client's connection: when to read, run and write.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::Shared;
use super::multi::{Multi, Watches};
use super::own::{Expect, Handling, Own};
use super::wire::Wire;
use crate::engine::aside::OpenMisses;
use crate::net::Stream;
use crate::redis::rules::Rules;
use crate::redis::{Link, Login, RedisError};
use crate::resp::{Command, Protocol, RequestScanner, Writer};

/// Past this much unsent output, replies and messages are left with Redis, whose own limits on
/// slow readers then apply.
const RELAY_LIMIT: usize = 1024 * 1024;

/// The connection is to be closed.
pub struct Hangup;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyMode {
    On,
    Off,
    SkipNext,
}

pub struct Client {
    pub shared: Arc<Shared>,
    pub wire: Wire,
    pub scanner: RequestScanner,
    pub login: Login,
    pub authenticated: bool,
    pub lane: Option<Arc<Link>>,
    /// How many commands go to the lane at once. It shrinks when replies are large.
    pub window: usize,
    pub own: Option<Box<Own>>,
    /// Whether `own` holds state, so that every command must use it and its loss ends the client.
    pub pinned: bool,
    /// The client's CLIENT SETINFO and the like, which each new `own` is told again.
    pub greetings: Vec<Command>,
    /// Set while the login has no connection that Redis could close: the rules that last accepted it.
    pub login_in_doubt: Option<Weak<Rules>>,
    pub multi: Option<Box<Multi>>,
    pub watches: Watches,
    pub reply_mode: ReplyMode,
    /// Whether the current command's reply is dropped.
    pub muted: bool,
    pub tracking: bool,
    pub misses: Arc<OpenMisses>,
    /// The CLIENT CACHING that applies to the next command or transaction.
    pub caching: Option<Box<Command>>,
    stop: Pin<Box<WaitForCancellationFutureOwned>>,
    awaits_stop: bool,
    /// Set once no more commands will be read.
    ending: bool,
    pub has_new_input: bool,
}

impl Client {
    pub fn new(shared: Arc<Shared>, stream: Stream) -> Self {
        Self {
            wire: Wire::new(stream),
            scanner: RequestScanner::default(),
            login: Login::default(),
            authenticated: false,
            lane: None,
            window: 32,
            own: None,
            pinned: false,
            greetings: Vec::new(),
            login_in_doubt: None,
            multi: None,
            watches: Watches::default(),
            reply_mode: ReplyMode::On,
            muted: false,
            tracking: false,
            misses: Arc::default(),
            caching: None,
            // A token of its own, so that clients do not contend for one list of waiters.
            stop: Box::pin(shared.stop.child_token().cancelled_owned()),
            awaits_stop: false,
            ending: false,
            has_new_input: false,
            shared,
        }
    }

    pub async fn run(&mut self) {
        while self.wait_until(|client| client.has_new_input || client.ending).await.is_ok() {
            if !std::mem::take(&mut self.has_new_input) {
                let _ = self.drain_own().await;
                break;
            }
            // Boxed, so that an idle connection does not carry the state of a busy one.
            if Box::pin(self.run_commands()).await.is_err() {
                break;
            }
        }
        self.own = None;
        let flush = poll_fn(|cx| self.wire.poll_flush(cx));
        let _ = Box::pin(tokio::time::timeout(self.shared.config.shutdown_timeout, flush)).await;
    }

    pub fn in_mapped_database(&self) -> bool {
        self.login.database == self.shared.engine.backends.endpoint.own_login.database
    }

    /// Keeps both sockets moving until `done`. Input is read even while no command can run, since a
    /// client may write a whole pipeline before it reads.
    pub async fn wait_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<(), Hangup> {
        poll_fn(|cx| {
            loop {
                if let Poll::Ready(Err(_)) = self.wire.poll_flush(cx) {
                    return Poll::Ready(Err(Hangup));
                }
                if done(self) {
                    return Poll::Ready(Ok(()));
                }
                if self.poll_own(cx)?.is_ready() {
                    continue;
                }
                if done(self) {
                    return Poll::Ready(Ok(()));
                }
                if self.poll_input(cx)?.is_pending() {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    fn poll_input(&mut self, cx: &mut Context) -> Poll<Result<(), Hangup>> {
        if self.ending {
            let blocked = self.own.as_ref().is_some_and(|own| own.is_blocked());
            return if blocked { Poll::Ready(Err(Hangup)) } else { Poll::Pending };
        }
        match self.wire.poll_read(cx) {
            // Polling takes a lock, and once is enough to be woken.
            Poll::Pending
                if std::mem::replace(&mut self.awaits_stop, true) && !self.shared.is_stopping() =>
            {
                Poll::Pending
            }
            Poll::Pending => self.stop.as_mut().poll(cx).map(|()| {
                self.ending = true;
                Ok(())
            }),
            Poll::Ready(Ok(0)) => {
                self.ending = true;
                Poll::Ready(Ok(()))
            }
            Poll::Ready(Ok(_)) if self.wire.input.len() <= self.input_limit() => {
                self.has_new_input = true;
                Poll::Ready(Ok(()))
            }
            Poll::Ready(_) => Poll::Ready(Err(Hangup)),
        }
    }

    fn input_limit(&self) -> usize {
        if self.authenticated { self.shared.config.limits.max_request_buffer } else { 1024 * 1024 }
    }

    fn poll_own(&mut self, cx: &mut Context) -> Poll<Result<(), Hangup>> {
        let Some(own) = &mut self.own else { return Poll::Pending };
        let out = (self.wire.unsent() < RELAY_LIMIT).then_some(&mut self.wire.output);
        own.poll(cx, out, self.login.protocol == Protocol::Resp2).map(|relayed| match relayed {
            Ok(()) => Ok(()),
            Err(error) => self.lose_own(&RedisError::unavailable(error)),
        })
    }

    /// Answers what the connection still owed, if the client can go on without it.
    pub fn lose_own(&mut self, error: &RedisError) -> Result<(), Hangup> {
        let own = self.own.take();
        if self.pinned || self.multi.as_ref().is_some_and(|multi| multi.on_redis) {
            return Err(Hangup);
        }
        self.login_in_doubt = self.login.password.as_ref().map(|_| Weak::new());
        for expect in own.into_iter().flat_map(|own| own.expected) {
            match expect {
                Expect::Local(reply) => self.wire.output.extend(reply),
                Expect::Reply(handling) if handling.muted || handling.captured => {}
                Expect::MultiStart => {}
                _ => self.writer().error(&error.lost()),
            }
        }
        Ok(())
    }

    /// Waits until every reply from the client's own connection has been relayed.
    pub async fn drain_own(&mut self) -> Result<(), Hangup> {
        let drained = |client: &Self| client.own.as_ref().is_none_or(|own| own.is_drained());
        if drained(self) { Ok(()) } else { self.wait_until(drained).await }
    }

    pub async fn open_own(&mut self) -> Result<&mut Own, RedisError> {
        let own = match self.own.take() {
            Some(own) => own,
            None => {
                let connection = self.shared.engine.backends.endpoint.connect(&self.login).await?;
                let mut own = Box::new(Own::new(connection, self.veil()));
                for greeting in &self.greetings {
                    own.send(greeting.args().bytes(), Expect::MUTED);
                }
                self.login_in_doubt = None;
                own
            }
        };
        Ok(self.own.insert(own))
    }

    /// Closes a connection that has carried only a handshake, so that Redis does not hold one for
    /// every client. A login other than the proxy's keeps its own, which outlives a new password.
    pub fn end_handshake(&mut self) {
        let shares_login = || {
            let own = &self.shared.engine.backends.endpoint.own_login;
            (&self.login.username, &self.login.password) == (&own.username, &own.password)
        };
        if self.own.as_ref().is_some_and(|own| !own.in_use)
            && !self.pinned
            && (self.login.password.is_none() || shares_login())
        {
            self.own = None;
        }
    }

    /// Sends a command on the client's own connection, and returns the reply instead of relaying it.
    pub async fn ask_own(&mut self, command: &[u8]) -> Result<Result<Bytes, RedisError>, Hangup> {
        let captured = Expect::Reply(Handling { captured: true, ..Handling::default() });
        self.ask_own_as(command, captured).await
    }

    pub async fn ask_own_as(
        &mut self,
        command: &[u8],
        expect: Expect,
    ) -> Result<Result<Bytes, RedisError>, Hangup> {
        // Redis 8 does not answer a failed AUTH while it owes other replies, such as the greetings'.
        if self.own.is_none() && !self.greetings.is_empty() {
            if let Err(error) = self.open_own().await {
                return Ok(Err(error));
            }
            self.drain_own().await?;
        }
        match self.open_own().await {
            Ok(own) => own.send(command, expect),
            Err(error) => return Ok(Err(error)),
        }
        self.drain_own().await?;
        let reply = self.own.as_mut().and_then(|own| own.captured.take());
        Ok(reply.ok_or_else(|| RedisError::unavailable("the connection was lost")))
    }

    /// Writes straight to the client. Nothing may be owed to it from Redis.
    pub fn writer(&mut self) -> Writer<'_> {
        Writer::new(&mut self.wire.output, self.login.protocol)
    }

    /// Gives the current command a reply of the proxy's own, in its turn.
    pub fn reply(&mut self, write: impl FnOnce(&mut Writer)) {
        if self.muted {
            return;
        }
        match self.own.as_mut().filter(|own| !own.expected.is_empty()) {
            Some(own) => {
                let mut reply = Vec::new();
                write(&mut Writer::new(&mut reply, self.login.protocol));
                own.expected.push_back(Expect::Local(reply));
            }
            None => write(&mut self.writer()),
        }
    }

    /// Rejects the current command before it runs, which also aborts a MULTI.
    pub fn refuse(&mut self, error: &str) {
        if let Some(multi) = &mut self.multi {
            multi.aborted = true;
        }
        self.reply(|writer| writer.error(error));
    }
}
