//! Predicts whether a call can get through a queue before its deadline.
//!
//! CoDel distinguishes a burst from a standing queue by a fixed interval, so it drops calls of a
//! burst that a client with a long deadline would have waited for. Here the call's timeout sets the
//! scale: a burst may use all of it, and a standing queue only [`STANDING_QUEUE_FRACTION`].

use std::time::Duration;

use crate::thresholds::{
    MAX_SERVICE_FRACTION, MIN_OBSERVED_WAIT_FRACTION, MIN_SERVICE_FRACTION, STANDING_QUEUE_FRACTION,
};

/// The state of a queue, as it affects the next calls of one flow.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    /// From the flow's own dequeues. `None` unless it has waiting calls and a measured rate.
    pub(super) measured: Option<LinearWait>,
    /// From the dequeues of all flows, for an overload that is spread over so many that none has a
    /// measured rate. `None` for a low-usage flow, whose calls may be much cheaper than the mean.
    pub(super) extrapolated: Option<LinearWait>,
    /// The wait so far of the flow's oldest call.
    pub(super) oldest_wait: Duration,
    pub(super) service_time: Duration,
}

/// The wait of a flow's next call, and how much longer each further call waits.
#[derive(Clone, Copy, Debug)]
pub(super) struct LinearWait {
    pub(super) first_seconds: f64,
    pub(super) interval_seconds: f64,
}

impl Forecast {
    /// Returns the number of calls with `timeout` that the flow may add.
    pub(crate) fn compute_capacity(&self, timeout: Duration, is_standing: bool) -> usize {
        match is_standing {
            true => self.compute_standing_capacity(timeout),
            false => self.compute_burst_capacity(timeout),
        }
    }

    /// A burst may add any call that can meet its deadline.
    ///
    /// A prediction alone refuses no call, since the rate may come from other work. One of the
    /// flow's calls must also have actually waited for [`MIN_OBSERVED_WAIT_FRACTION`] of `timeout`.
    fn compute_burst_capacity(&self, timeout: Duration) -> usize {
        let wait = self.measured.filter(|_| is_wait_significant(self.oldest_wait, timeout));
        wait.map_or(usize::MAX, |wait| {
            wait.count_calls_within(compute_max_wait(timeout, self.service_time))
        })
    }

    fn compute_standing_capacity(&self, timeout: Duration) -> usize {
        let slack = timeout.saturating_sub(self.service_time);
        let max_wait = STANDING_QUEUE_FRACTION.of(timeout).min(slack / 2);
        let wait = self.measured.or(self.extrapolated);
        wait.map_or(usize::MAX, |wait| wait.count_calls_within(max_wait))
    }
}

impl LinearWait {
    fn count_calls_within(self, max_wait: Duration) -> usize {
        let spare_seconds = max_wait.as_secs_f64() - self.first_seconds;
        if spare_seconds < 0.0 {
            return 0;
        }
        (spare_seconds / self.interval_seconds.max(f64::MIN_POSITIVE) + 1.0) as usize
    }
}

pub(super) fn is_wait_significant(wait: Duration, timeout: Duration) -> bool {
    wait >= MIN_OBSERVED_WAIT_FRACTION.of(timeout)
}

/// The longest wait after which a call has enough of its `timeout` left to complete.
pub(super) fn compute_max_wait(timeout: Duration, service_time: Duration) -> Duration {
    timeout - service_time.clamp(MIN_SERVICE_FRACTION.of(timeout), MAX_SERVICE_FRACTION.of(timeout))
}
