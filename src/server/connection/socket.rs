//! A client's socket: the commands that come in, and the bytes that go out.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};

use super::error::Hangup;
use super::requests::Requests;
use super::wire::Wire;
use crate::net::Stream;
use crate::resp::{Limits, Protocol, ProtocolError, RequestScanner, Writer};
use crate::server::shutdown::{Shutdown, ShutdownWatch};

pub struct ClientSocket {
    wire: Wire,
    scanner: RequestScanner,
    shutdown: ShutdownWatch,
    has_new_input: bool,
    /// Set once the client has closed its side, or the proxy is stopping.
    input_has_ended: bool,
}

impl ClientSocket {
    pub fn new(stream: Stream, shutdown: &Shutdown) -> Self {
        Self {
            wire: Wire::new(stream),
            scanner: RequestScanner::default(),
            shutdown: ShutdownWatch::new(shutdown),
            has_new_input: false,
            input_has_ended: false,
        }
    }

    /// Whether more input has come, or none ever will.
    pub fn has_news(&self) -> bool {
        self.has_new_input || self.input_has_ended
    }

    pub fn input_has_ended(&self) -> bool {
        self.input_has_ended
    }

    /// Whether input has come since the last call.
    pub fn take_new_input(&mut self) -> bool {
        std::mem::take(&mut self.has_new_input)
    }

    /// Takes the commands that have arrived whole. A fault comes after those that are returned.
    #[inline]
    pub fn take_requests(&mut self, limits: Limits) -> (Requests, Option<ProtocolError>) {
        let (requests, fault) = Requests::scan(&mut self.wire.input, &mut self.scanner, limits);
        self.has_new_input |= requests.may_have_more;
        (requests, fault)
    }

    /// Ready when input has come or has ended. More than `limit` unread bytes are an error.
    pub fn poll_input(
        &mut self,
        cx: &mut Context,
        limit: usize,
        shutdown: &Shutdown,
    ) -> Poll<Result<(), Hangup>> {
        match self.wire.poll_read(cx) {
            Poll::Pending => {
                ready!(self.shutdown.poll(cx, shutdown));
                self.input_has_ended = true;
            }
            Poll::Ready(Ok(0)) => self.input_has_ended = true,
            Poll::Ready(Ok(_)) if self.wire.input.len() <= limit => self.has_new_input = true,
            Poll::Ready(_) => return Poll::Ready(Err(Hangup)),
        }
        Poll::Ready(Ok(()))
    }

    /// What is written here goes straight to the client, so Redis must owe it no earlier reply.
    pub fn output(&mut self) -> &mut Vec<u8> {
        &mut self.wire.output
    }

    /// Encodes into `output`.
    pub fn writer(&mut self, protocol: Protocol) -> Writer<'_> {
        Writer::new(self.output(), protocol)
    }

    /// Appends encoded replies to `output`.
    pub fn write(&mut self, replies: &[u8]) {
        self.output().extend_from_slice(replies);
    }

    pub fn unsent(&self) -> usize {
        self.wire.unsent()
    }

    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.wire.poll_flush(cx)
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.wire.poll_flush(cx)).await
    }

    /// The socket without its buffers, for a client that no longer speaks RESP.
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.wire.stream
    }
}
