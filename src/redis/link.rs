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

use super::{Connection, RedisError};
use crate::net::Stream;
use crate::resp::{self, Frame, ReplyScanner};

const READ_SIZE: usize = 64 * 1024;
/// A buffer that one large value has stretched past this is let go.
const KEPT_CAPACITY: usize = 1024 * 1024;
/// Silence is counted in ticks, so that a pause of this process is not mistaken for Redis's.
const TICKS_PER_TIMEOUT: u32 = 4;

pub type PushHandler = Box<dyn FnMut(Frame) + Send>;
/// Answers encoded commands with their replies.
pub type Router = Box<dyn Fn(BytesMut) -> BoxFuture<'static, Bytes> + Send + Sync>;

/// A link never reconnects. What was learned over it holds for as long as it answers.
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
    replies: usize,
    sender: oneshot::Sender<Result<Bytes, RedisError>>,
}

pub struct Replies(oneshot::Receiver<Result<Bytes, RedisError>>);

impl Future for Replies {
    type Output = Result<Bytes, RedisError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Self::Output> {
        let received = ready!(Pin::new(&mut self.0).poll(cx));
        Poll::Ready(received.unwrap_or_else(|_| Err(RedisError::unavailable("shutting down"))))
    }
}

impl Link {
    /// The link fails if Redis owes a reply and sends nothing for `timeout`.
    pub fn spawn(connection: Connection, timeout: Duration, on_push: Option<PushHandler>) -> Self {
        let (queue, closed) = (Arc::<Mutex<Queue>>::default(), connection.moved.child_token());
        let driver = Driver {
            stream: connection.stream,
            queue: queue.clone(),
            on_push,
            outgoing: Vec::new(),
            written: 0,
            waiting: VecDeque::new(),
            incoming: BytesMut::new(),
            scanner: ReplyScanner::default(),
            scanned: 0,
            silent_ticks: 0,
        };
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
        let (sender, receiver) = oneshot::channel();
        if let Some(router) = &self.router {
            let mut bytes = BytesMut::new();
            commands.into_iter().for_each(|command| bytes.extend_from_slice(command));
            let replies = router(bytes);
            tokio::spawn(async move { sender.send(Ok(replies.await)) });
            return Replies(receiver);
        }
        let mut queue = self.queue.lock();
        if let Some(failure) = &queue.failure {
            let _ = sender.send(Err(failure.clone()));
        } else {
            let replies =
                commands.into_iter().map(|bytes| queue.bytes.extend_from_slice(bytes)).count();
            queue.requests.push(Request { replies, sender });
            if let Some(waker) = queue.waker.take() {
                waker.wake();
            }
        }
        Replies(receiver)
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
    silent_ticks: u32,
}

impl Driver {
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
                let owed = !self.waiting.is_empty();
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
                // Redis is taking in a large value. Small writes prove nothing: the kernel takes them.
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
        loop {
            if self.incoming.capacity() - self.incoming.len() < READ_SIZE / 8 {
                self.incoming.reserve(READ_SIZE);
            }
            let delivered =
                match ready!(poll_read_buf(Pin::new(&mut self.stream), cx, &mut self.incoming)) {
                    Ok(0) => Err(RedisError::unavailable("Redis closed the connection")),
                    Ok(_) => self.deliver(),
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
            first.replies -= 1;
            if let Some(request) = self.waiting.pop_front_if(|first| first.replies == 0) {
                let replies = self.incoming.split_to(std::mem::take(&mut self.scanned));
                let _ = request.sender.send(Ok(replies.freeze()));
            }
        }
        if stretched && self.incoming.is_empty() {
            self.incoming = BytesMut::new();
        }
        Ok(())
    }
}
