//! Estimates the rate at which calls leave a queue, or one flow of it.
//!
//! Only intervals during which the queue was not empty count, so an idle server does not appear
//! slow. The intervals include everything that occupies the handler threads: other methods, resumed
//! calls and CPU contention.

use std::time::{Duration, Instant};

/// The smoothing window, which is clamped to between the next two numbers of calls.
const SMOOTHING_WINDOW_SECONDS: f64 = 0.2;
const MIN_SMOOTHING_WINDOW_CALLS: f64 = 8.0;
const MAX_SMOOTHING_WINDOW_CALLS: f64 = 4096.0;

/// After this long without a backlog, the estimate is discarded as stale.
const ESTIMATE_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ServiceRateEstimator {
    seconds: f64,
    calls: f64,
    last_dequeue_at: Option<Instant>,
    is_backlogged: bool,
}

impl ServiceRateEstimator {
    pub(super) fn record_dequeue(&mut self, leaves_backlog: bool, now: Instant) {
        if let Some(last) = self.last_dequeue_at {
            let interval = now.saturating_duration_since(last);
            if self.is_backlogged {
                let interval = interval.as_secs_f64();
                let decay = (interval / SMOOTHING_WINDOW_SECONDS)
                    .clamp(1.0 / MAX_SMOOTHING_WINDOW_CALLS, 1.0 / MIN_SMOOTHING_WINDOW_CALLS);
                self.seconds = self.seconds * (1.0 - decay) + interval;
                self.calls = self.calls * (1.0 - decay) + 1.0;
            } else if interval > ESTIMATE_TTL {
                *self = Self::default();
            }
        }
        if self.is_backlogged || leaves_backlog {
            self.last_dequeue_at = self.last_dequeue_at.max(Some(now));
        }
        self.is_backlogged = leaves_backlog;
    }

    /// Records that the queue was empty.
    pub(super) fn pause(&mut self) {
        self.is_backlogged = false;
    }

    /// Returns the mean time between two dequeues.
    pub(super) fn estimate_interval_seconds(&self) -> Option<f64> {
        (self.calls >= MIN_SMOOTHING_WINDOW_CALLS / 2.0).then(|| self.seconds / self.calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimator_counts_full_interval_between_slow_batches() {
        let mut estimator = ServiceRateEstimator::default();
        let mut now = Instant::now();
        for _ in 0..4 {
            (0..32).for_each(|_| estimator.record_dequeue(true, now));
            now += Duration::from_secs(2);
        }
        let service_seconds = 32.0 * estimator.estimate_interval_seconds().unwrap();
        assert!((1.3..2.5).contains(&service_seconds), "{service_seconds}");
    }
}
