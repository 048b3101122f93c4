//! The time unit of schedules and measurements.

use std::time::Duration;

/// Nanoseconds since the start of a run, warm-up included.
pub type Nanos = u64;

pub(crate) fn to_nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(Nanos::MAX)
}

pub(crate) fn to_seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}
