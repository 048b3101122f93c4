//! The state that the workers share with the CLI: stop requests and progress.

use std::{
    mem,
    sync::atomic::{AtomicU32, Ordering},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::report::{Calls, Distribution};

/// The changes since the previous update, including the warm-up.
#[derive(Default)]
pub(crate) struct ProgressUpdate {
    pub(crate) calls: Calls,
    /// The change in the number of calls in flight.
    pub(crate) in_flight_change: i64,
    /// The latency of the OK calls.
    pub(crate) latency: Distribution,
    pub(crate) max_lag: u64,
    pub(crate) sample_error: Option<String>,
}

impl ProgressUpdate {
    pub(crate) fn add(&mut self, other: Self) {
        self.calls.add(&other.calls);
        self.in_flight_change += other.in_flight_change;
        self.latency.add(&other.latency);
        self.max_lag = self.max_lag.max(other.max_lag);
        self.sample_error = other.sample_error.or(self.sample_error.take());
    }
}

#[derive(Default)]
pub(crate) struct RunControl {
    stop_count: AtomicU32,
    stopping: Notify,
    start: Mutex<Option<Instant>>,
    progress: Mutex<ProgressUpdate>,
}

impl RunControl {
    /// The first request ends the load, and the second cancels the calls in flight.
    pub(crate) fn stop(&self) {
        self.stop_count.fetch_add(1, Ordering::Relaxed);
        self.stopping.notify_waiters();
    }

    /// Waits for the first request to stop.
    pub(crate) async fn stopped(&self) {
        let notified = self.stopping.notified();
        if !self.is_stopping() {
            notified.await;
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop_count.load(Ordering::Relaxed) > 0
    }

    pub(super) fn is_cancelling(&self) -> bool {
        self.stop_count.load(Ordering::Relaxed) > 1
    }

    pub(super) fn set_start_time(&self, start: Instant) {
        *self.start.lock() = Some(start);
    }

    /// When the load started, or `None` while connecting.
    pub(crate) fn start_time(&self) -> Option<Instant> {
        *self.start.lock()
    }

    pub(super) fn publish(&self, progress: ProgressUpdate) {
        self.progress.lock().add(progress);
    }

    pub(crate) fn take_progress(&self) -> ProgressUpdate {
        mem::take(&mut self.progress.lock())
    }

    /// Clears the state of the previous run, but retains stop requests.
    pub(crate) fn reset(&self) {
        *self.start.lock() = None;
        self.take_progress();
    }
}
