//! Measures how long calls wait for an I/O thread that has many busy connections.
//!
//! In one **round**, a thread runs an iteration of every connection that is ready. A call that
//! arrives just after its connection's iteration waits for a whole round.

use std::time::{Duration, Instant};

use crate::admission::SocketBacklog;

/// A shorter round is no sign of a backlog.
const MIN_BACKLOG_ROUND: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct RoundTimer {
    /// The time of the round's first iteration and of its latest.
    round: Option<(Instant, Instant)>,
    backlog: SocketBacklog,
}

impl RoundTimer {
    pub(super) fn start_round(&mut self) {
        let duration = self.round.take().map_or(Duration::ZERO, |(first, last)| last - first);
        self.backlog = match duration < MIN_BACKLOG_ROUND {
            true => SocketBacklog::default(),
            // One long round may be a stall of the process, so a round counts only once it has
            // been followed by another.
            false => SocketBacklog {
                delay: duration,
                age: self.backlog.age + self.backlog.delay.min(duration),
            },
        };
    }

    /// Returns the backlog that the previous rounds have shown.
    pub(super) fn record_iteration(&mut self, now: Instant) -> SocketBacklog {
        self.round.get_or_insert((now, now)).1 = now;
        self.backlog
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backlog_ages_only_over_consecutive_long_rounds() {
        let mut timer = RoundTimer::default();
        let mut now = Instant::now();
        let backlogs = [40, 40, 40, 0, 900, 2].map(|millis| {
            timer.record_iteration(now);
            now += Duration::from_millis(millis);
            timer.record_iteration(now);
            timer.start_round();
            [timer.backlog.delay, timer.backlog.age].map(|duration| duration.as_millis())
        });
        assert_eq!(backlogs, [[40, 0], [40, 40], [40, 80], [0, 0], [900, 0], [2, 2]]);
    }
}
