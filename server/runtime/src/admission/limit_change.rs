//! Detects changes in a method's adaptive concurrency limit, for the debug log.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// An engaged limit moves with every latency sample, so it is checked at most this often.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A change that was detected under the admission lock, to be logged after unlocking.
pub(super) struct LimitChange {
    pub(super) method: Arc<str>,
    /// `None` while the limit is not engaged.
    pub(super) previous_limit: Option<f64>,
    pub(super) limit: Option<f64>,
}

impl LimitChange {
    pub(super) fn log(&self) {
        let Self { method, previous_limit, limit } = self;
        let event = match (previous_limit, limit) {
            (None, _) => "engaged",
            (_, None) => "released",
            _ => "changed",
        };
        tracing::debug!(
            method = &**method,
            previous_limit,
            limit,
            "adaptive concurrency limit {event}"
        );
    }
}

/// The last limit that was read and the time of that read, while the limit is engaged.
#[derive(Default)]
pub(super) struct LimitChangeTracker(Option<(f64, Instant)>);

impl LimitChangeTracker {
    /// Returns the previous and the current limit if they differ.
    pub(super) fn check_change(
        &mut self,
        read_limit: impl FnOnce() -> Option<f64>,
        now: Instant,
    ) -> Option<(Option<f64>, Option<f64>)> {
        if self.0.is_some_and(|(_, checked_at)| now < checked_at + MIN_CHECK_INTERVAL) {
            return None;
        }
        let previous_limit = self.0.map(|(limit, _)| limit);
        let limit = read_limit();
        self.0 = limit.map(|limit| (limit, now));
        (limit != previous_limit).then_some((previous_limit, limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tracker_reports_at_most_one_change_per_interval() {
        let start = Instant::now();
        let mut tracker = LimitChangeTracker::default();
        let mut check =
            |limit, millis| tracker.check_change(|| limit, start + Duration::from_millis(millis));
        assert_eq!(check(None, 0), None);
        assert_eq!(check(Some(40.0), 1), Some((None, Some(40.0))));
        assert_eq!(check(Some(30.0), 500), None);
        assert_eq!(check(Some(30.0), 1001), Some((Some(40.0), Some(30.0))));
        assert_eq!(check(Some(30.0), 2001), None);
        assert_eq!(check(None, 3001), Some((Some(30.0), None)));
    }
}
