//! Tells the calls that wait for a backend from those that bypass it, such as cache hits.
//!
//! The latter are fast however long the backend's queue is, so their latency would hide it.

/// A call has bypassed the backend if the weighted latency is this many times its own. With 16,
/// random independent waits lose so many fast samples that they sometimes look like a queue.
const BYPASS_LATENCY_FACTOR: f64 = 32.0;
const DECAY_PER_SAMPLE: f64 = 31.0 / 32.0;

/// Has the mean latency with each call weighted by its duration. That is the latency of the calls
/// that make up the concurrency, however many faster ones there are.
#[derive(Default)]
pub(super) struct BypassFilter {
    sum_seconds: f64,
    sum_of_squares: f64,
}

impl BypassFilter {
    /// Returns whether the call has bypassed the backend.
    pub(super) fn record_latency(&mut self, seconds: f64) -> bool {
        self.sum_seconds = self.sum_seconds * DECAY_PER_SAMPLE + seconds;
        self.sum_of_squares = self.sum_of_squares * DECAY_PER_SAMPLE + seconds * seconds;
        seconds * BYPASS_LATENCY_FACTOR * self.sum_seconds < self.sum_of_squares
    }
}
