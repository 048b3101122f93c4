//! The fractions of a call's timeout at which admission and queueing act.
//!
//! Each threshold scales with the client's own timeout, so none needs tuning for a service.

use std::time::Duration;

/// A fraction `1 / n`. It is applied by integer division, which is exact and cheap.
#[derive(Clone, Copy)]
pub(crate) struct UnitFraction(u32);

impl UnitFraction {
    #[inline]
    pub(crate) fn of(self, timeout: Duration) -> Duration {
        timeout / self.0
    }
}

/// With a standing queue, a call is refused if its predicted wait exceeds this.
pub(crate) const STANDING_QUEUE_FRACTION: UnitFraction = UnitFraction(4);

/// A predicted deadline miss counts only after some queued call has actually waited this long.
pub(crate) const MIN_OBSERVED_WAIT_FRACTION: UnitFraction = UnitFraction(4);

/// The time between two scans of a flow for calls to shed, which bounds the work for each call.
pub(crate) const SHED_INTERVAL_FRACTION: UnitFraction = UnitFraction(32);

/// The lower clamp on the estimated service time. It is a safety margin for fast handlers.
pub(crate) const MIN_SERVICE_FRACTION: UnitFraction = UnitFraction(20);

/// The upper clamp on the estimated service time, since a call may be faster than the mean.
pub(crate) const MAX_SERVICE_FRACTION: UnitFraction = UnitFraction(2);

/// With a standing socket backlog, a call below high priority is refused past this read delay.
pub(crate) const SOCKET_DELAY_FRACTION: UnitFraction = UnitFraction(4);

/// The latency in a backend at which its method's concurrency limit may engage, and which the limit
/// then aims for.
pub(crate) const TARGET_LATENCY_FRACTION: UnitFraction = UnitFraction(4);

/// The bounds on that latency. The upper one keeps calls with a long timeout, or none, from filling
/// the backend ahead of other callers.
pub(crate) const MIN_TARGET_LATENCY: Duration = Duration::from_millis(5);
pub(crate) const MAX_TARGET_LATENCY: Duration = Duration::from_millis(50);

/// A failed call is a latency sample for the adaptive limit only if it ran at least this long.
pub(crate) const MIN_FAILED_SAMPLE_FRACTION: UnitFraction = UnitFraction(2);

/// If lower concurrency does not reduce a latency below this, the target rises at most to this.
/// Servers that share a backend would otherwise raise each other's targets indefinitely.
pub(crate) const RAISED_TARGET_FRACTION: f64 = 0.5;

/// The latency above which a concurrency limit is always reduced.
pub(crate) const MAX_LATENCY_FRACTION: f64 = 0.9;

/// For the concurrency limit, a call without a timeout has one of at least this many times its
/// latency.
pub(crate) const ASSUMED_TIMEOUT_MULTIPLE: u32 = 4;

/// The fraction of `drain_grace` during which a draining server still admits calls.
pub(crate) const DRAIN_ADMISSION_FRACTION: UnitFraction = UnitFraction(2);
