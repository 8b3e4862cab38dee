//! Batching without timers: whatever arrives during one round trip forms the next. Across a
//! network, a few round trips run side by side.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

/// A batch that takes longer than this no longer holds up the next.
const SLOW: Duration = Duration::from_millis(2);
/// If no batch was ever quicker than this, the time goes to the network. Waiting for the batch
/// ahead would then double a job's time, to save little work.
const FAR: Duration = Duration::from_micros(400);

pub trait Work: Send + Sync + 'static {
    type Job: Send;
    type Output: Send;

    /// A batch stops growing at this total weight.
    const MAX_WEIGHT: usize;
    /// How many slow batches may run beside the current one.
    const MAX_SLOW: usize;
    /// Whether the tasks that are ready to run go first, so that their jobs join the batch.
    const GATHERS: bool = true;

    /// Returns one output for each job, in order.
    fn run(&self, jobs: Vec<Self::Job>) -> impl Future<Output = Vec<Self::Output>> + Send;
}

/// Work that answers each job in its own time. The next batch starts once `start` returns.
pub trait StagedWork: Send + Sync + 'static {
    type Job: Send;
    type Output: Send;

    const MAX_WEIGHT: usize;
    const MAX_SLOW: usize;
    const GATHERS: bool;

    fn start(
        &self,
        jobs: Vec<Self::Job>,
        answers: Vec<oneshot::Sender<Self::Output>>,
    ) -> impl Future<Output = ()> + Send;
}

impl<W: Work> StagedWork for W {
    type Job = W::Job;
    type Output = W::Output;

    const MAX_WEIGHT: usize = W::MAX_WEIGHT;
    const MAX_SLOW: usize = W::MAX_SLOW;
    const GATHERS: bool = W::GATHERS;

    async fn start(&self, jobs: Vec<W::Job>, answers: Vec<oneshot::Sender<W::Output>>) {
        for (output, answer) in self.run(jobs).await.into_iter().zip(answers) {
            let _ = answer.send(output);
        }
    }
}

/// A job only ever joins a batch that has not started, so its work is all done after it arrived.
/// The queue is bounded by its callers, each of which waits for its own job.
pub struct Batcher<W: StagedWork>(Arc<Shared<W>>);

struct Shared<W: StagedWork> {
    work: W,
    queue: Mutex<Queue<W>>,
    slow_batches: Arc<Semaphore>,
    /// Whether some batch has been quicker than `FAR`.
    is_near: AtomicBool,
}

struct Queue<W: StagedWork> {
    waiting: VecDeque<(W::Job, usize, oneshot::Sender<W::Output>)>,
    running: bool,
    on_arrival: Option<Waker>,
}

impl<W: StagedWork> Batcher<W> {
    pub fn new(work: W) -> Self {
        let queue = Queue { waiting: VecDeque::new(), running: false, on_arrival: None };
        let slow_batches = Arc::new(Semaphore::new(W::MAX_SLOW));
        Self(Arc::new(Shared {
            work,
            queue: Mutex::new(queue),
            slow_batches,
            is_near: false.into(),
        }))
    }

    /// Queues the job at once. Dropping the receiver before its batch starts withdraws it.
    pub fn submit(&self, job: W::Job, weight: usize) -> oneshot::Receiver<W::Output> {
        let (sender, receiver) = oneshot::channel();
        let mut queue = self.0.queue.lock();
        queue.waiting.push_back((job, weight, sender));
        if !std::mem::replace(&mut queue.running, true) {
            tokio::spawn(self.0.clone().drain());
        } else if let Some(waker) = queue.on_arrival.take() {
            waker.wake();
        }
        receiver
    }
}

impl<W: StagedWork> Shared<W> {
    async fn drain(self: Arc<Self>) {
        // Setting a timer costs a system call, and moving it later does not, so one is reused.
        let mut timer = pin!(tokio::time::sleep(SLOW));
        loop {
            if W::GATHERS {
                tokio::task::yield_now().await;
            }
            let (jobs, answers) = self.take();
            if jobs.is_empty() {
                return;
            }
            let (shared, started) = (self.clone(), Instant::now());
            let mut batch = Box::pin(async move {
                shared.work.start(jobs, answers).await;
                shared.is_near.fetch_or(started.elapsed() < FAR, Relaxed);
            });
            let slow = async {
                self.arrival().await;
                if self.is_near.load(Relaxed) {
                    timer.as_mut().reset(started + SLOW);
                    timer.as_mut().await;
                }
                self.slow_batches.clone().acquire_owned().await
            };
            tokio::select! {
                biased;
                () = &mut batch => {}
                permit = slow => drop(tokio::spawn(async move {
                    batch.await;
                    drop(permit);
                })),
            }
        }
    }

    /// Resolves once a job is waiting.
    async fn arrival(&self) {
        poll_fn(|cx| {
            let mut queue = self.queue.lock();
            queue.on_arrival = queue.waiting.is_empty().then(|| cx.waker().clone());
            if queue.waiting.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    fn take(&self) -> (Vec<W::Job>, Vec<oneshot::Sender<W::Output>>) {
        let mut queue = self.queue.lock();
        let expected = queue.waiting.len().min(W::MAX_WEIGHT);
        let (mut jobs, mut senders) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
        let mut total = 0;
        while let Some((job, weight, sender)) =
            queue.waiting.pop_front_if(|next| total == 0 || total + next.1 <= W::MAX_WEIGHT)
        {
            if !sender.is_closed() {
                total += weight;
                jobs.push(job);
                senders.push(sender);
            }
        }
        queue.running = !jobs.is_empty();
        queue.on_arrival = None;
        (jobs, senders)
    }
}
