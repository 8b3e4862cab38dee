//! Batching without timers: whatever arrives during one round trip forms the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

/// A batch that takes longer than this no longer holds up the next.
const SLOW: Duration = Duration::from_millis(2);

pub trait Work: Send + Sync + 'static {
    type Job: Send;
    type Output: Send;

    /// A batch stops growing at this total weight.
    const MAX_WEIGHT: usize;
    /// How many slow batches may run beside the current one.
    const MAX_SLOW: usize;

    /// Returns one output for each job, in order.
    fn run(&self, jobs: Vec<Self::Job>) -> impl Future<Output = Vec<Self::Output>> + Send;
}

/// A job only ever joins a batch that has not started, so its work is all done after it arrived.
/// The queue is bounded by its callers, each of which waits for its own job.
pub struct Batcher<W: Work>(Arc<Shared<W>>);

struct Shared<W: Work> {
    work: W,
    queue: Mutex<Queue<W>>,
    slow_batches: Arc<Semaphore>,
}

struct Queue<W: Work> {
    waiting: VecDeque<(W::Job, usize, oneshot::Sender<W::Output>)>,
    running: bool,
}

impl<W: Work> Batcher<W> {
    pub fn new(work: W) -> Self {
        let queue = Mutex::new(Queue { waiting: VecDeque::new(), running: false });
        Self(Arc::new(Shared { work, queue, slow_batches: Arc::new(Semaphore::new(W::MAX_SLOW)) }))
    }

    /// Queues the job at once. Dropping the receiver before its batch starts withdraws it.
    pub fn submit(&self, job: W::Job, weight: usize) -> oneshot::Receiver<W::Output> {
        let (sender, receiver) = oneshot::channel();
        let mut queue = self.0.queue.lock();
        queue.waiting.push_back((job, weight, sender));
        if !std::mem::replace(&mut queue.running, true) {
            tokio::spawn(self.0.clone().drain());
        }
        receiver
    }
}

impl<W: Work> Shared<W> {
    async fn drain(self: Arc<Self>) {
        loop {
            // Lets the clients that are ready to run join this batch.
            tokio::task::yield_now().await;
            let (jobs, senders) = self.take();
            if jobs.is_empty() {
                return;
            }
            let shared = self.clone();
            let mut batch = Box::pin(async move {
                for (output, sender) in shared.work.run(jobs).await.into_iter().zip(senders) {
                    let _ = sender.send(output);
                }
            });
            let slow = async {
                tokio::time::sleep(SLOW).await;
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

    fn take(&self) -> (Vec<W::Job>, Vec<oneshot::Sender<W::Output>>) {
        let mut queue = self.queue.lock();
        let (mut jobs, mut senders, mut total) = (Vec::new(), Vec::new(), 0);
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
        (jobs, senders)
    }
}
