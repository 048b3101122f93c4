//! The state that a batcher's handle and its workers share.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use raincheck_wire::refusal::PUSHBACK;
use tokio::sync::Notify;
use tonic::Status;

use super::queue::{BatchQueue, PushError, QueueLimits};

pub(super) struct Shared<T, C> {
    pub(super) name: &'static str,
    /// The clock of the workers' timers. Only that of tasks can be paused.
    pub(super) read_clock: fn() -> Instant,
    pub(super) queue: Mutex<BatchQueue<(T, C)>>,
    /// Idle threads wait on this, and idle tasks on `idle_tasks`.
    pub(super) idle_threads: Condvar,
    pub(super) idle_tasks: Notify,
    pub(super) has_exited: Mutex<bool>,
    pub(super) exit_watchers: Condvar,
}

impl<T, C> Shared<T, C> {
    pub(super) fn new(
        name: &'static str,
        limits: QueueLimits,
        read_clock: fn() -> Instant,
    ) -> Self {
        Self {
            name,
            read_clock,
            queue: Mutex::new(BatchQueue::new(limits)),
            idle_threads: Condvar::new(),
            idle_tasks: Notify::new(),
            has_exited: Mutex::new(false),
            exit_watchers: Condvar::new(),
        }
    }

    pub(super) fn wake_worker(&self) {
        self.idle_threads.notify_one();
        self.idle_tasks.notify_one();
    }

    pub(super) fn close(&self) {
        self.queue.lock().close();
        self.idle_threads.notify_all();
        self.idle_tasks.notify_waiters();
    }

    /// The status of a call whose item was never given to a worker.
    pub(super) fn to_status(&self, error: PushError) -> Status {
        let name = self.name;
        match error {
            PushError::Closed => Status::unavailable(format!("the batcher {name:?} has stopped")),
            PushError::Full => {
                let mut status = Status::unavailable(format!(
                    "overloaded: the queue of the batcher {name:?} is full"
                ));
                status.metadata_mut().as_mut().insert(PUSHBACK, fastrand::u32(100..500).into());
                status
            }
        }
    }
}
