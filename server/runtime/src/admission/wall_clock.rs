//! Times on which all methods and all servers agree without communicating.

use std::time::{Duration, Instant, SystemTime};

/// Maps an `Instant` to the wall clock, which it reads only once.
#[derive(Clone, Copy)]
pub(crate) struct WallClock {
    pub(super) start: Instant,
    pub(super) start_unix_time: Duration,
}

impl WallClock {
    pub(crate) fn new(now: Instant) -> Self {
        Self { start: now, start_unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
    }

    /// Returns the next multiple of `period`, after rounding that up to a power of two seconds.
    pub(super) fn find_next_boundary(self, period: Duration, now: Instant) -> Instant {
        let period_seconds = period.as_secs().next_power_of_two();
        let unix_time = self.start_unix_time + now.saturating_duration_since(self.start);
        let boundary_seconds = (unix_time.as_secs() + 1).next_multiple_of(period_seconds);
        now + (Duration::from_secs(boundary_seconds) - unix_time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_with_different_starts_agree_on_boundary() {
        let start = Instant::now();
        let millis = Duration::from_millis;
        for (offset, period) in [(0, 5000), (1250, 7900)] {
            let clock = WallClock {
                start: start + millis(offset),
                start_unix_time: millis(800_500 + offset),
            };
            let boundary = clock.find_next_boundary(millis(period), start + millis(2000));
            assert_eq!(boundary, start + millis(7500));
        }
    }
}
