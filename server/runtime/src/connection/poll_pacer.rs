//! Lets an I/O thread sleep between rounds while calls wait for handlers anyway.
//!
//! If it woke for each call and response, its system calls and context switches would take the core
//! that the handlers need. After a sleep it reads, refuses and responds in batches.

use std::time::Duration;

/// The sleep is the queue's delay divided by this.
const QUEUE_DELAY_DIVISOR: u32 = 4;
const MIN_SLEEP: Duration = Duration::from_micros(250);
const MAX_SLEEP: Duration = Duration::from_millis(2);

/// A low-usage caller does not wait in the queue, so its latency would be mostly these sleeps.
const MAX_SLEEP_WITH_LOW_USAGE_CALLERS: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(super) struct PollPacer {
    sleep: Duration,
}

impl PollPacer {
    /// `delay` is how long the oldest queued call has waited.
    pub(super) fn record_queue_delay(&mut self, delay: Duration, has_low_usage_callers: bool) {
        let max_sleep =
            if has_low_usage_callers { MAX_SLEEP_WITH_LOW_USAGE_CALLERS } else { MAX_SLEEP };
        self.sleep = (delay / QUEUE_DELAY_DIVISOR).min(max_sleep);
    }

    /// Returns how long to sleep before the next round.
    pub(super) fn take_sleep(&mut self) -> Option<Duration> {
        Some(std::mem::take(&mut self.sleep)).filter(|sleep| *sleep >= MIN_SLEEP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pacer_sleeps_once_for_a_bounded_part_of_the_queue_delay() {
        let mut pacer = PollPacer::default();
        let sleeps = [(900, false), (4000, false), (90_000, false), (90_000, true)].map(
            |(micros, has_low_usage_callers)| {
                pacer.record_queue_delay(Duration::from_micros(micros), has_low_usage_callers);
                pacer.take_sleep().map(|sleep| sleep.as_micros())
            },
        );
        assert_eq!(sleeps, [None, Some(1000), Some(2000), Some(500)]);
        assert_eq!(pacer.take_sleep(), None);
    }
}
