//! The state under the handler pool's lock: the waiting calls and the workers.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::Waker,
    thread::Thread,
    time::{Duration, Instant},
};

use slab::Slab;

use super::thread_clock::{ThreadClock, ThreadTimeTracker};
use crate::{call::SharedCall, queue::CallQueue};

/// The approximate wake-up latency of an idle core, which the kernel counts as neither running nor
/// waiting.
const WAKE_LATENCY: Duration = Duration::from_micros(20);

pub(super) struct PoolState {
    pub(super) queue: CallQueue<Arc<SharedCall>>,
    /// Started calls that have been woken. Each already has a permit, which limits their number.
    pub(super) resumed: VecDeque<Arc<SharedCall>>,
    pub(super) prefers_resumed: bool,
    /// An estimate of the queued calls that were cancelled or timed out before starting.
    pub(super) abandoned_count: usize,
    pub(super) workers: Slab<Worker>,
    /// A LIFO stack of worker indices, so that surplus threads stay idle and time out.
    pub(super) idle: Vec<usize>,
    /// Workers that have been notified, but have not yet checked the queue.
    pub(super) notified_count: usize,
    /// The maximum number of concurrently active workers.
    pub(super) target: usize,
    /// The number of threads that never time out.
    pub(super) min_threads: usize,
    /// Wakers of connections with responses to send, deferred in order to batch more responses.
    pub(super) deferred_wakers: Vec<Waker>,
    /// A call has waited for a worker since the monitor's last tick.
    pub(super) was_saturated: bool,
    pub(super) is_monitored: bool,
    pub(super) is_stopped: bool,
}

impl PoolState {
    pub(super) fn new() -> Self {
        Self {
            queue: CallQueue::new(),
            resumed: VecDeque::new(),
            prefers_resumed: false,
            abandoned_count: 0,
            workers: Slab::new(),
            idle: Vec::new(),
            notified_count: 0,
            target: 0,
            min_threads: 0,
            deferred_wakers: Vec::new(),
            was_saturated: false,
            is_monitored: false,
            is_stopped: false,
        }
    }

    pub(super) fn active_count(&self) -> usize {
        self.workers.len() - self.idle.len()
    }

    /// The number of waiting calls for which no worker has been notified.
    pub(super) fn unassigned_count(&self) -> usize {
        (self.queue.len() + self.resumed.len()).saturating_sub(self.notified_count)
    }

    /// Alternates between resumed and new calls, so that neither can starve the other.
    pub(super) fn pop_next_call(&mut self, now: Instant) -> Option<Arc<SharedCall>> {
        self.prefers_resumed = !self.prefers_resumed;
        if self.prefers_resumed && !self.resumed.is_empty() {
            return self.resumed.pop_front();
        }
        self.queue.pop(now).or_else(|| self.resumed.pop_front())
    }
}

/// The pool's record of one of its threads.
pub(super) struct Worker {
    /// `None` until the thread has started.
    pub(super) thread: Option<Thread>,
    pub(super) clock: Option<Arc<ThreadClock>>,
    pub(super) is_notified: bool,
    /// When the worker last started a call or became idle.
    pub(super) since: Instant,
    pub(super) is_idle: bool,
    /// When the worker was last unparked. The kernel's statistics include the time spent waking up
    /// and waking others, so the awake time must too.
    awake_since: Option<Instant>,
    /// The total awake time before `awake_since`.
    awake: Duration,
    /// The total awake time at the last sample.
    pub(super) sampled_awake_time: Duration,
    pub(super) time_tracker: ThreadTimeTracker,
}

impl Worker {
    /// A worker whose thread is about to start. It counts as notified.
    pub(super) fn new() -> Self {
        Self {
            thread: None,
            clock: None,
            is_notified: true,
            since: Instant::now(),
            is_idle: true,
            awake_since: Some(Instant::now()),
            awake: Duration::ZERO,
            sampled_awake_time: Duration::ZERO,
            time_tracker: ThreadTimeTracker::default(),
        }
    }

    pub(super) fn awake_until(&self, now: Instant) -> Duration {
        self.awake
            + self.awake_since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    pub(super) fn is_parked(&self) -> bool {
        self.awake_since.is_none()
    }

    pub(super) fn notify(&mut self) {
        self.is_notified = true;
        self.awake_since.get_or_insert_with(|| Instant::now() + WAKE_LATENCY);
    }

    pub(super) fn mark_parked(&mut self) {
        self.awake = self.awake_until(Instant::now());
        self.awake_since = None;
    }
}
