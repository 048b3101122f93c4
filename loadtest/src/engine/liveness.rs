//! Detects a server that stops responding before the load ends.

use raincheck_wire::status::Code;

use super::outcome::AttemptOutcome;
use crate::load::Nanos;

/// While a connection is open, a server counts as unresponsive only after this long without a
/// response, and after this many calls without one. A few timeouts can end any run.
const MIN_UNRESPONSIVE_TIME: Nanos = 1_000_000_000;
const MIN_UNANSWERED_CALLS: usize = 5;

/// Tracks the calls of one thread that have ended without a response since the last response.
#[derive(Default)]
pub(super) struct LivenessTracker {
    last_response_at: Nanos,
    unanswered_count: usize,
    /// Whether one of those calls started after the last response. If none was, they were only slow.
    has_later_call: bool,
}

impl LivenessTracker {
    /// A proxy in front of a dead server also sends UNAVAILABLE, so only a refusal counts as a
    /// response with that status.
    #[inline]
    pub(super) fn record_outcome(&mut self, outcome: &AttemptOutcome, sent_at: Nanos, now: Nanos) {
        let is_outage_status = matches!(outcome.code, Code::Unavailable | Code::DeadlineExceeded)
            && !outcome.is_success()
            && outcome.refusal().is_none();
        if is_outage_status || outcome.is_unanswered_stream {
            self.record_unanswered(sent_at)
        } else {
            self.record_response(now)
        }
    }

    fn record_response(&mut self, now: Nanos) {
        *self = Self { last_response_at: now, ..Self::default() };
    }

    pub(super) fn record_unanswered(&mut self, started_at: Nanos) {
        self.unanswered_count += 1;
        self.has_later_call |= started_at >= self.last_response_at;
    }

    /// Returns the time of the last response, if the server was unresponsive from then until
    /// `load_end`. At most `concurrency` calls are in flight to a server that hangs.
    pub(super) fn find_outage_start(
        &self,
        load_end: Nanos,
        concurrency: Option<usize>,
        is_unreachable: bool,
    ) -> Option<Nanos> {
        let min_count = concurrency.unwrap_or(usize::MAX).min(MIN_UNANSWERED_CALLS);
        let is_unresponsive = self.unanswered_count >= min_count
            && load_end >= self.last_response_at + MIN_UNRESPONSIVE_TIME;
        (self.has_later_call && (is_unreachable || is_unresponsive))
            .then_some(self.last_response_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = 1_000_000_000;

    /// The last response arrives at 5 s, and then `count` calls that were due at `due_at` time out.
    fn build_tracker(count: usize, due_at: Nanos) -> LivenessTracker {
        let mut tracker = LivenessTracker::default();
        tracker.record_response(5 * SECOND);
        let timeout = AttemptOutcome::timed_out();
        (0..count).for_each(|_| tracker.record_outcome(&timeout, due_at, 30 * SECOND));
        tracker
    }

    #[test]
    fn outage_requires_lost_connection_or_sustained_timeouts() {
        for (count, due_second, end_second, concurrency, is_unreachable, expected) in [
            (5, 6, 7, None, false, true),
            (1, 5, 7, Some(1), false, true),
            (1, 5, 5, None, true, true),
            (4, 6, 7, None, false, false),
            (50, 5, 5, None, false, false),
            (50, 4, 7, None, false, false),
            (0, 6, 7, None, true, false),
        ] {
            let tracker = build_tracker(count, due_second * SECOND);
            let start = tracker.find_outage_start(end_second * SECOND, concurrency, is_unreachable);
            assert_eq!(start, expected.then_some(5 * SECOND), "{count} due at {due_second} s");
        }
    }

    #[test]
    fn error_from_server_ends_outage() {
        let mut tracker = build_tracker(50, 6 * SECOND);
        tracker.record_outcome(&AttemptOutcome::new(Code::NotFound, ""), 6 * SECOND, 7 * SECOND);
        assert_eq!(tracker.find_outage_start(10 * SECOND, None, false), None);
    }
}
