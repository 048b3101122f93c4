//! [`HandlerPool`]: queues calls and wakes worker threads to run them.

use std::{
    mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Wake, Waker},
    thread::Thread,
    time::Instant,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::{
    sizing::{Handlers, PoolSizer},
    state::PoolState,
    stats::{PoolSampler, PoolStats},
};
use crate::{
    call::{AbortReason, SharedCall},
    queue::{Forecast, QueueEntry, QueueSnapshot, SharedQueue},
    types::{Flow, RefusalReason},
    wake,
};

pub(crate) struct HandlerPool {
    /// Threads are named `{name}-{index}`.
    pub(super) name: &'static str,
    pub(super) state: Mutex<PoolState>,
    pub(super) sampler: Mutex<PoolSampler>,
    pub(super) monitor: OnceLock<Thread>,
    /// Set if the pool has tasks instead of threads.
    pub(super) task_runtime: OnceLock<Handle>,
    /// False only while the queue is empty, which I/O threads can then learn without the lock.
    may_have_queued_calls: AtomicBool,
}

impl HandlerPool {
    pub(crate) fn new(name: &'static str) -> Arc<Self> {
        let state = PoolState::new();
        let sampler = Mutex::new(PoolSampler::new(PoolSizer::new(Handlers::Fixed(0), 0), 0));
        Arc::new(Self {
            name,
            state: Mutex::new(state),
            sampler,
            monitor: OnceLock::new(),
            task_runtime: OnceLock::new(),
            may_have_queued_calls: AtomicBool::new(false),
        })
    }

    /// Threads exit once the remaining work is done. This does not wait for them, since one may be
    /// stuck.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.is_stopped = true;
        let workers = state.workers.iter().filter_map(|(_, worker)| worker.thread.as_ref());
        workers.chain(self.monitor.get()).for_each(Thread::unpark);
    }

    pub(crate) fn queue_snapshot(&self) -> QueueSnapshot {
        if !self.may_have_queued_calls.load(Relaxed) {
            return QueueSnapshot::default();
        }
        let state = self.state.lock();
        self.may_have_queued_calls.store(state.queue.len() > 0, Relaxed);
        state.queue.snapshot()
    }

    pub(crate) fn queue_len(&self) -> usize {
        self.state.lock().queue.len()
    }

    /// Whether any call waits for a handler thread.
    pub(crate) fn has_waiting_calls(&self) -> bool {
        let state = self.state.lock();
        state.queue.len() + state.resumed.len() > 0
    }

    pub(crate) fn thread_count(&self) -> usize {
        self.state.lock().workers.len()
    }

    pub(crate) fn collect_stats(&self) -> PoolStats {
        self.sampler.lock().collect_stats(&self.state)
    }

    pub(super) fn log_resize(&self, cause: &str) {
        let state = self.state.lock();
        let threads = state.workers.len();
        let target = state.target;
        drop(state);
        tracing::debug!(pool = self.name, threads, target, cause, "handler pool resized");
    }

    /// Moves `batch` into the queue, whose capacity is `queue_limit`. Returns the new queue length.
    pub(crate) fn enqueue(
        self: &Arc<Self>,
        batch: &mut Vec<QueueEntry<Arc<SharedCall>>>,
        queue_limit: usize,
    ) -> usize {
        let mut state = self.state.lock();
        self.may_have_queued_calls.store(true, Relaxed);
        for entry in batch.drain(..) {
            state.queue.push(entry, queue_limit);
        }
        let shed = mem::take(&mut state.queue.shed);
        let queued = state.queue.len();
        drop(state);
        refuse_shed_calls(shed);
        wake::defer_wake(Waker::from(self.clone()));
        queued
    }

    /// Schedules a call that bypasses the queue. Such calls alternate with queued ones.
    pub(crate) fn schedule_call(self: &Arc<Self>, call: Arc<SharedCall>) {
        let mut state = self.state.lock();
        if state.is_stopped {
            drop(state);
            return call.drop_handler();
        }
        state.resumed.push_back(call);
        drop(state);
        wake::defer_wake(Waker::from(self.clone()));
    }

    /// Records that `count` queued calls finished without starting. They are removed once they are
    /// numerous enough to amortize a scan of the queue.
    pub(crate) fn record_abandoned(&self, count: usize) {
        let mut state = self.state.lock();
        state.abandoned_count += count;
        if state.abandoned_count * 4 > state.queue.len() {
            state.abandoned_count = 0;
            state.queue.retain(|call| !call.is_finished());
        }
    }

    /// Wakes one idle worker for each waiting call, up to the target.
    pub(super) fn wake_workers(&self, mut state: MutexGuard<'_, PoolState>) {
        let mut threads = Vec::new();
        while state.unassigned_count() > 0
            && state.active_count() < state.target
            && let Some(index) = state.idle.pop()
        {
            state.notified_count += 1;
            state.workers[index].notify();
            threads.extend(state.workers[index].thread.clone());
        }
        if state.unassigned_count() > 0
            && let Some(monitor) = self.monitor.get()
        {
            state.was_saturated = true;
            if !mem::replace(&mut state.is_monitored, true) {
                threads.push(monitor.clone());
            }
        }
        drop(state);
        threads.iter().for_each(Thread::unpark);
    }
}

impl SharedQueue for HandlerPool {
    fn forecast_wait(&self, flow: Flow, now: Instant) -> Forecast {
        self.state.lock().queue.forecast_wait(flow, now)
    }

    fn update_cost(&self, flow: Flow) {
        self.state.lock().queue.update_cost(flow);
    }
}

/// The pool is a waker, so that waking its workers can be batched like any other wake-up.
impl Wake for HandlerPool {
    fn wake(self: Arc<Self>) {
        match self.task_runtime.get() {
            None => self.wake_workers(self.state.lock()),
            Some(runtime) => self.spawn_tasks(runtime),
        }
    }
}

/// Refuses the calls that the queue has shed, and wakes their connections.
pub(super) fn refuse_shed_calls(shed: Vec<(Arc<SharedCall>, RefusalReason)>) {
    let wakers = shed
        .iter()
        .filter_map(|(call, reason)| call.abort_if_not_started(AbortReason::Refuse(*reason)));
    wakers.collect::<Vec<_>>().into_iter().for_each(Waker::wake);
}
