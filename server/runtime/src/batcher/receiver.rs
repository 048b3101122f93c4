//! [`Receiver`]: the side that workers take batches from.

use std::{sync::Arc, time::Instant};

use tonic::Status;

use super::{
    batch::Batch,
    completion::Completion,
    queue::{PushError, Readiness},
    shared::Shared,
};
use crate::{telemetry::Histogram, wake};

/// The queue of a worker that has its own loop. See
/// [`Builder::start_thread`](super::Builder::start_thread).
pub struct Receiver<T, C: Completion> {
    pub(super) shared: Arc<Shared<T, C>>,
    pub(super) skips_cancelled: bool,
    pub(super) size_histogram: Option<Histogram>,
}

/// Why [`Receiver::wait`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitOutcome {
    /// A batch is ready.
    Ready,
    /// The deadline has passed.
    TimedOut,
    /// The batcher was dropped or shut down, and its queue is empty.
    Closed,
}

impl<T, C: Completion> Receiver<T, C> {
    /// Blocks until a batch is ready, or at most until `deadline`.
    pub fn wait(&self, deadline: Option<Instant>) -> WaitOutcome {
        let mut queue = self.shared.queue.lock();
        loop {
            let now = Instant::now();
            let flush_at = match queue.get_readiness(now) {
                Readiness::Ready => return WaitOutcome::Ready,
                Readiness::Closed => return WaitOutcome::Closed,
                Readiness::Pending(flush_at) => flush_at,
            };
            match flush_at.into_iter().chain(deadline).min() {
                Some(wake_at) if wake_at <= now => return WaitOutcome::TimedOut,
                Some(wake_at) => _ = self.shared.idle_threads.wait_until(&mut queue, wake_at),
                None => self.shared.idle_threads.wait(&mut queue),
            }
        }
    }

    pub(super) async fn wait_async(&self) -> WaitOutcome {
        loop {
            let notified = self.shared.idle_tasks.notified();
            let readiness = self.shared.queue.lock().get_readiness((self.shared.read_clock)());
            match readiness {
                Readiness::Ready => return WaitOutcome::Ready,
                Readiness::Closed => return WaitOutcome::Closed,
                Readiness::Pending(Some(flush_at)) => {
                    _ = tokio::time::timeout_at(flush_at.into(), notified).await;
                }
                Readiness::Pending(None) => notified.await,
            }
        }
    }

    /// Takes the next batch without waiting. It is empty if none is ready, or if every queued call
    /// was cancelled.
    pub fn take_batch(&self) -> Batch<T, C> {
        let mut queue = self.shared.queue.lock();
        if queue.get_readiness((self.shared.read_clock)()) != Readiness::Ready {
            return Batch::with_capacity(0);
        }
        let mut batch = Batch::with_capacity(queue.estimate_batch_items());
        let mut cancelled = Vec::new();
        queue.take_batch(|(item, completion)| {
            let is_skipped = self.skips_cancelled && completion.call().has_caller_left();
            if is_skipped {
                cancelled.push((item, completion));
            } else {
                batch.items.push(item);
                batch.completions.push(completion);
            }
            !is_skipped
        });
        let has_more = queue.estimate_batch_items() > 0;
        drop(queue);
        if has_more {
            self.shared.wake_worker();
        }
        fail_all(cancelled, || Status::cancelled("the call ended before its batch began"));
        if let Some(histogram) = self.size_histogram.as_ref().filter(|_| !batch.items.is_empty()) {
            histogram.record(batch.items.len() as f64);
        }
        batch
    }
}

/// The last worker has exited, perhaps by a panic or with its runtime, so no call may stay queued.
impl<T, C: Completion> Drop for Receiver<T, C> {
    fn drop(&mut self) {
        let entries = self.shared.queue.lock().abort();
        fail_all(entries, || self.shared.to_status(PushError::Closed));
        *self.shared.has_exited.lock() = true;
        self.shared.exit_watchers.notify_all();
    }
}

fn fail_all<T, C: Completion>(
    entries: impl IntoIterator<Item = (T, C)>,
    create_status: impl Fn() -> Status,
) {
    wake::batch(|| {
        entries.into_iter().for_each(|(_, completion)| completion.complete(Err(create_status())));
    });
}
