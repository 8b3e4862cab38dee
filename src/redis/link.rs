//! One pipelined connection to Redis, shared by any number of tasks.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::AsyncWrite;
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::io::poll_read_buf;
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::error::RedisError;
use crate::net::Stream;
use crate::resp::{self, Frame, ReplyScanner};

const READ_SIZE: usize = 64 * 1024;
const READ_PER_TURN: usize = 1024 * 1024;
/// A buffer that one large value has stretched past this is let go.
const KEPT_CAPACITY: usize = 1024 * 1024;
/// Redis's silence is counted in timer ticks and not in elapsed time, so that it is not blamed when
/// this process was the one that stood still.
const TICKS_PER_TIMEOUT: u32 = 4;

/// For a link whose commands may block for as long as they like.
pub const NO_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub type PushHandler = Box<dyn FnMut(Frame) + Send>;
/// Answers encoded commands with their replies, in parts of about the given size.
pub type Router = Box<dyn Fn(BytesMut, usize) -> BoxFuture<'static, Part> + Send + Sync>;

/// A link never reconnects. So while it answers, it is the same server that answers, and no
/// message from it has been missed.
pub struct Link {
    queue: Arc<Mutex<Queue>>,
    closed: CancellationToken,
    router: Option<Router>,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    requests: Vec<Request>,
    waker: Option<Waker>,
    failure: Option<RedisError>,
}

struct Request {
    /// How many replies are still to come.
    owed: usize,
    /// The replies so far are handed over once they are this large.
    part_size: usize,
    sender: oneshot::Sender<Result<Part, RedisError>>,
}

/// The whole replies to some of a request's commands, end to end.
pub struct Part {
    pub replies: Bytes,
    pub count: usize,
    /// The next part, if any replies are left. Dropping it discards them, and their commands may
    /// or may not run.
    pub rest: Option<BoxFuture<'static, Result<Part, RedisError>>>,
}

pub struct FirstPart(oneshot::Receiver<Result<Part, RedisError>>);

impl Future for FirstPart {
    type Output = Result<Part, RedisError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        let received = ready!(Pin::new(&mut self.0).poll(cx));
        Poll::Ready(received.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down"))))
    }
}

/// All of a request's replies, end to end.
pub struct Replies(FirstPart);

impl Future for Replies {
    type Output = Result<Bytes, RedisError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_ok(|part| part.replies)
    }
}

impl Link {
    /// The link fails if Redis owes a reply and sends nothing for `timeout`.
    pub fn spawn(connection: Connection, timeout: Duration, on_push: Option<PushHandler>) -> Self {
        Self::start(Driver::new(connection.stream, on_push), &connection.moved, timeout)
    }

    /// For one user at a time. Replies are left with Redis until their part is asked for.
    pub fn spawn_unshared(connection: Connection, timeout: Duration) -> Self {
        let driver = Driver { is_shared: false, ..Driver::new(connection.stream, None) };
        Self::start(driver, &connection.moved, timeout)
    }

    fn start(driver: Driver, moved: &CancellationToken, timeout: Duration) -> Self {
        let (queue, closed) = (driver.queue.clone(), moved.child_token());
        tokio::spawn(driver.run(timeout, closed.clone()));
        Self { queue, closed, router: None }
    }

    /// Stands in for the connections to a Cluster. Separate requests keep no order.
    pub fn routed(router: Router) -> Self {
        Self { queue: Arc::default(), closed: CancellationToken::new(), router: Some(router) }
    }

    /// Stands in for a connection that could not be made.
    pub fn failed(failure: RedisError) -> Self {
        let queue = Queue { failure: Some(failure), ..Queue::default() };
        let queue = Arc::new(Mutex::new(queue));
        let link = Self { queue, closed: CancellationToken::new(), router: None };
        link.close();
        link
    }

    /// Queues encoded commands at once, and gives their replies as they came, end to end.
    pub fn send<'a>(&self, commands: impl IntoIterator<Item = &'a [u8]>) -> Replies {
        Replies(self.send_in_parts(commands, usize::MAX))
    }

    /// As `send`, but a part ends with the reply that brings it to `part_size`.
    pub fn send_in_parts<'a>(
        &self,
        commands: impl IntoIterator<Item = &'a [u8]>,
        part_size: usize,
    ) -> FirstPart {
        let (sender, receiver) = oneshot::channel();
        if let Some(router) = &self.router {
            let mut bytes = BytesMut::new();
            commands.into_iter().for_each(|command| bytes.extend_from_slice(command));
            let replies = router(bytes, part_size);
            tokio::spawn(async move { sender.send(Ok(replies.await)) });
            return FirstPart(receiver);
        }
        let mut queue = self.queue.lock();
        if let Some(failure) = &queue.failure {
            let _ = sender.send(Err(failure.clone()));
        } else {
            let owed =
                commands.into_iter().map(|bytes| queue.bytes.extend_from_slice(bytes)).count();
            queue.requests.push(Request { owed, part_size, sender });
            if let Some(waker) = queue.waker.take() {
                waker.wake();
            }
        }
        FirstPart(receiver)
    }

    /// Sends one encoded command and decodes its reply.
    pub async fn exchange(&self, command: &[u8]) -> Result<Frame, RedisError> {
        match Frame::parse(&self.send([command]).await?).map_err(RedisError::unavailable)? {
            Frame::Error(line) => Err(RedisError::Refused(line)),
            frame => Ok(frame),
        }
    }

    pub async fn call<A: AsRef<[u8]>>(&self, args: &[A]) -> Result<Frame, RedisError> {
        self.exchange(&resp::command(args)).await
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub fn close(&self) {
        self.closed.cancel();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

struct Driver {
    stream: Stream,
    queue: Arc<Mutex<Queue>>,
    on_push: Option<PushHandler>,
    outgoing: Vec<u8>,
    written: usize,
    waiting: VecDeque<Request>,
    incoming: BytesMut,
    scanner: ReplyScanner,
    /// How much of `incoming` is whole replies to the first waiting request.
    scanned: usize,
    scanned_replies: usize,
    silent_ticks: u32,
    /// A shared connection is always read, since others' replies may be behind the large ones.
    is_shared: bool,
    /// While this is set, nothing is read. It resolves when the next part is asked for.
    pause: Option<oneshot::Receiver<()>>,
}

impl Driver {
    fn new(stream: Stream, on_push: Option<PushHandler>) -> Self {
        Self {
            stream,
            queue: Arc::default(),
            on_push,
            outgoing: Vec::new(),
            written: 0,
            waiting: VecDeque::new(),
            incoming: BytesMut::new(),
            scanner: ReplyScanner::default(),
            scanned: 0,
            scanned_replies: 0,
            silent_ticks: 0,
            is_shared: true,
            pause: None,
        }
    }

    async fn run(mut self, timeout: Duration, closed: CancellationToken) {
        let mut ticks = interval(timeout / TICKS_PER_TIMEOUT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut cancelled = pin!(closed.cancelled());
        let failure = poll_fn(|cx| {
            if let Poll::Ready(Err(failure)) = self.poll_write(cx) {
                return Poll::Ready(failure);
            }
            if let Poll::Ready(failure) = self.poll_read(cx) {
                return Poll::Ready(failure);
            }
            while ticks.poll_tick(cx).is_ready() {
                let owed = !self.waiting.is_empty() && self.pause.is_none();
                self.silent_ticks = if owed { self.silent_ticks + 1 } else { 0 };
                if self.silent_ticks > TICKS_PER_TIMEOUT {
                    return Poll::Ready(RedisError::unavailable(format!(
                        "no answer in {timeout:?}"
                    )));
                }
            }
            cancelled
                .as_mut()
                .poll(cx)
                .map(|()| RedisError::unavailable("the connection was closed"))
        })
        .await;
        closed.cancel();
        let mut queue = self.queue.lock();
        queue.failure = Some(failure.clone());
        queue.bytes = Vec::new();
        for request in self.waiting.drain(..).chain(queue.requests.drain(..)) {
            let _ = request.sender.send(Err(failure.clone()));
        }
    }

    fn poll_write(&mut self, cx: &mut Context) -> Poll<Result<(), RedisError>> {
        loop {
            while self.written < self.outgoing.len() {
                let write =
                    Pin::new(&mut self.stream).poll_write(cx, &self.outgoing[self.written..]);
                let written = ready!(write).map_err(RedisError::unavailable)?;
                self.written += written;
                // A large write shows that Redis is reading. A small one would succeed even if it
                // were frozen, because the kernel buffers it.
                if written >= READ_SIZE {
                    self.silent_ticks = 0;
                }
            }
            self.written = 0;
            self.outgoing.clear();
            self.outgoing.shrink_to(KEPT_CAPACITY);
            let mut queue = self.queue.lock();
            if queue.bytes.is_empty() {
                queue.waker = Some(cx.waker().clone());
                drop(queue);
                return Pin::new(&mut self.stream).poll_flush(cx).map_err(RedisError::unavailable);
            }
            std::mem::swap(&mut self.outgoing, &mut queue.bytes);
            self.waiting.extend(queue.requests.drain(..));
        }
    }

    fn poll_read(&mut self, cx: &mut Context) -> Poll<RedisError> {
        let mut read_this_turn = 0;
        loop {
            // Large replies must be passed on, or given up, before more of them pile up.
            if read_this_turn >= READ_PER_TURN {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if let Some(pause) = &mut self.pause {
                let _ = ready!(Pin::new(pause).poll(cx));
                self.pause = None;
            }
            if self.incoming.capacity() - self.incoming.len() < READ_SIZE / 8 {
                self.incoming.reserve(READ_SIZE);
            }
            let delivered =
                match ready!(poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.incoming)) {
                    Ok(0) => Err(RedisError::unavailable("Redis closed the connection")),
                    Ok(read) => {
                        read_this_turn += read;
                        self.deliver()
                    }
                    Err(error) => Err(RedisError::unavailable(error)),
                };
            if let Err(failure) = delivered {
                return Poll::Ready(failure);
            }
            self.silent_ticks = 0;
        }
    }

    fn deliver(&mut self) -> Result<(), RedisError> {
        let stretched = self.incoming.len() > KEPT_CAPACITY;
        while let Some(len) =
            self.scanner.scan(&self.incoming[self.scanned..]).map_err(RedisError::unavailable)?
        {
            if let Some(on_push) =
                self.on_push.as_mut().filter(|_| self.incoming[self.scanned] == b'>')
            {
                let mut rest = self.incoming.split_off(self.scanned);
                let push = rest.split_to(len).freeze();
                self.incoming.unsplit(rest);
                on_push(Frame::parse(&push).map_err(RedisError::unavailable)?);
                continue;
            }
            let Some(first) = self.waiting.front_mut() else {
                let reply = String::from_utf8_lossy(&self.incoming[..len.min(80)]);
                return Err(RedisError::unavailable(format!("Redis said {}", reply.trim())));
            };
            self.scanned += len;
            self.scanned_replies += 1;
            first.owed -= 1;
            if first.owed == 0 || self.scanned >= first.part_size {
                self.hand_over_part();
            }
        }
        if stretched && self.incoming.is_empty() {
            self.incoming = BytesMut::new();
        }
        Ok(())
    }

    /// Gives the first waiting request the replies that have been scanned.
    fn hand_over_part(&mut self) {
        let Some(request) = self.waiting.pop_front() else { return };
        let replies = self.incoming.split_to(std::mem::take(&mut self.scanned)).freeze();
        let mut part =
            Part { replies, count: std::mem::take(&mut self.scanned_replies), rest: None };
        self.pause = None;
        if request.owed > 0 {
            let (sender, next) = oneshot::channel();
            let (resume, pause) = oneshot::channel();
            self.waiting.push_front(Request { sender, ..request });
            self.pause = (!self.is_shared).then_some(pause);
            part.rest = Some(Box::pin(async move {
                let _ = resume.send(());
                FirstPart(next).await
            }));
        }
        let _ = request.sender.send(Ok(part));
    }
}
