//! Moves bytes between a client and its dedicated connection, and keeps its replies in order.
//!
//! A reply comes either from Redis, some time after its command was sent, or from the proxy. One
//! of the proxy's waits behind those that Redis still owes.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;

use super::dedicated::{DedicatedConnection, Expect, Handling};
use super::error::{CommandResult, Hangup};
use super::redis::RedisConnections;
use super::session::Session;
use super::socket::ClientSocket;
use crate::net::Stream;
use crate::redis::RedisError;
use crate::resp::{Args, Writer};
use crate::server::shared::Shared;

/// Past this much unsent output, replies and messages are left with Redis, whose own limits on
/// slow readers then apply.
const RELAY_LIMIT: usize = 1024 * 1024;
const MAX_INPUT_BEFORE_AUTH: usize = 1024 * 1024;

pub struct Relay {
    pub socket: ClientSocket,
    pub redis: RedisConnections,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn new(shared: Arc<Shared>, stream: Stream) -> Self {
        let socket = ClientSocket::new(stream, &shared.shutdown);
        Self { socket, redis: RedisConnections::default(), shared }
    }

    /// Gives the current command a reply of the proxy's own, in its turn.
    pub fn reply(&mut self, session: &Session, write: impl FnOnce(&mut Writer)) {
        if session.is_muted() {
            return;
        }
        match self.redis.dedicated_mut().filter(|dedicated| dedicated.owes_replies()) {
            Some(dedicated) => {
                let mut reply = Vec::new();
                write(&mut Writer::new(&mut reply, session.protocol()));
                dedicated.queue_local_reply(reply);
            }
            None => write(&mut self.socket.writer(session.protocol())),
        }
    }

    /// Sends the current command on the dedicated connection. Its reply is relayed when it comes,
    /// and the client's next commands need not wait for that.
    pub async fn forward(
        &mut self,
        session: &Session,
        args: Args<'_>,
        blocking: bool,
    ) -> CommandResult {
        let handling = Handling { muted: session.is_muted(), blocking, ..Handling::default() };
        let dedicated = self.open_dedicated(session).await.map_err(|error| error.unsent())?;
        dedicated.send(args.bytes(), Expect::Reply(handling));
        Ok(())
    }

    /// Sends a command on the dedicated connection, and returns the reply instead of relaying it.
    pub async fn ask(
        &mut self,
        session: &Session,
        command: &[u8],
    ) -> Result<Result<Bytes, RedisError>, Hangup> {
        self.capture(session, command, Handling::default()).await
    }

    /// As `ask`, for a command that may block. A client that leaves meanwhile is not waited for.
    pub async fn ask_blocking(
        &mut self,
        session: &Session,
        command: &[u8],
    ) -> Result<Result<Bytes, RedisError>, Hangup> {
        self.capture(session, command, Handling { blocking: true, ..Handling::default() }).await
    }

    async fn capture(
        &mut self,
        session: &Session,
        command: &[u8],
        handling: Handling,
    ) -> Result<Result<Bytes, RedisError>, Hangup> {
        // Redis 8 does not answer a failed AUTH while it owes other replies, such as the greetings'.
        if self.redis.would_greet() {
            if let Err(error) = self.open_dedicated(session).await {
                return Ok(Err(error));
            }
            self.drain(session).await?;
        }
        let expect = Expect::Reply(Handling { captured: true, ..handling });
        match self.open_dedicated(session).await {
            Ok(dedicated) => dedicated.send(command, expect),
            Err(error) => return Ok(Err(error)),
        }
        self.drain(session).await?;
        let reply = self.redis.dedicated_mut().and_then(DedicatedConnection::take_captured);
        Ok(reply.ok_or_else(|| RedisError::unavailable("the connection was lost")))
    }

    /// Connects, unless the client has a dedicated connection already.
    pub async fn open_dedicated(
        &mut self,
        session: &Session,
    ) -> Result<&mut DedicatedConnection, RedisError> {
        self.redis.open_dedicated(&self.shared.engine.backends, &session.login).await
    }

    /// Answers what the dedicated connection still owed, if the client can go on without it.
    pub fn lose_dedicated(&mut self, session: &Session, error: &RedisError) -> Result<(), Hangup> {
        let out = &mut self.socket.writer(session.protocol());
        self.redis.lose_dedicated(&session.login, error, out)
    }

    /// Waits until every reply that the dedicated connection owes has been relayed.
    pub async fn drain(&mut self, session: &Session) -> Result<(), Hangup> {
        let drained =
            |relay: &Self| relay.redis.dedicated().is_none_or(DedicatedConnection::is_drained);
        if drained(self) { Ok(()) } else { self.wait_until(session, drained).await }
    }

    /// Keeps both sockets moving until `done`. Input is read even while no command can run, since a
    /// client may write a whole pipeline before it reads.
    pub fn wait_until(
        &mut self,
        session: &Session,
        done: impl Fn(&Self) -> bool,
    ) -> impl Future<Output = Result<(), Hangup>> {
        poll_fn(move |cx| {
            loop {
                if let Poll::Ready(Err(_)) = self.socket.poll_flush(cx) {
                    return Poll::Ready(Err(Hangup));
                }
                if done(self) {
                    return Poll::Ready(Ok(()));
                }
                if self.poll_dedicated(cx, session)?.is_ready() {
                    continue;
                }
                if done(self) {
                    return Poll::Ready(Ok(()));
                }
                if self.poll_client(cx, session)?.is_pending() {
                    return Poll::Pending;
                }
            }
        })
    }

    fn poll_client(&mut self, cx: &mut Context, session: &Session) -> Poll<Result<(), Hangup>> {
        if self.socket.input_has_ended() {
            // Other replies are worth waiting for, but a blocked command's may never come.
            let blocked = self.redis.dedicated().is_some_and(DedicatedConnection::is_blocked);
            return if blocked { Poll::Ready(Err(Hangup)) } else { Poll::Pending };
        }
        let limit = if session.authenticated {
            self.shared.config.limits.max_request_buffer
        } else {
            MAX_INPUT_BEFORE_AUTH
        };
        self.socket.poll_input(cx, limit, &self.shared.shutdown)
    }

    fn poll_dedicated(&mut self, cx: &mut Context, session: &Session) -> Poll<Result<(), Hangup>> {
        let Some(dedicated) = self.redis.dedicated_mut() else { return Poll::Pending };
        let has_room = self.socket.unsent() < RELAY_LIMIT;
        let out = has_room.then_some(self.socket.output());
        Poll::Ready(match ready!(dedicated.poll(cx, out, session.protocol())) {
            Ok(()) => Ok(()),
            Err(error) => self.lose_dedicated(session, &RedisError::unavailable(error)),
        })
    }
}
