//! Counts the outcomes of calls.

use std::ops::Range;

/// The calls that were scheduled within `seconds` after the start of a run.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(super) seconds: Range<f64>,
    pub(crate) scheduled_count: u64,
    pub(crate) sent_count: u64,
    /// Those that succeeded before their deadline, which runs from the scheduled time.
    pub(crate) ok_count: u64,
}

impl Tally {
    pub(crate) fn compute_goodput(&self) -> f64 {
        self.ok_count as f64 / (self.seconds.end - self.seconds.start)
    }

    /// 1 if a call that was scheduled at `scheduled_at` is counted, or else 0.
    pub(super) fn get_weight(&self, scheduled_at: f64) -> u64 {
        self.seconds.contains(&scheduled_at).into()
    }
}
