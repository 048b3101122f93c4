//! Lowers the stream limit of some connections to zero while refusals take most of their thread's time.
//!
//! A refusal costs part of what a very cheap call does, so at several times its capacity a thread
//! that refuses the excess serves nothing. Calls that wait in their client cost nothing. They are
//! served oldest first, and so too late, which is why the limit applies to just enough connections
//! that the others are served in time.

use std::{
    mem,
    time::{Duration, Instant},
};

/// Calls are counted in windows of whole rounds that last at least this long.
const MIN_WINDOW: Duration = Duration::from_millis(50);

/// Refusals alone handle an overload with one of them for this many admitted calls.
const ADMITTED_PER_TOLERATED_REFUSAL: u64 = 4;

/// A thread is unsaturated while it has no excess and its calls wait for less than this.
const MAX_UNSATURATED_DELAY: Duration = Duration::from_millis(5);

/// A limit lasts for between a half and one and a half times this many windows, so that connections
/// take turns.
const MEAN_LIMIT_WINDOWS: f64 = 2.0;
const MAX_LIMIT_DURATION: Duration = Duration::from_secs(2);

/// While the thread is saturated or the socket still has a backlog, a limit is renewed for up
/// to this long. Lifting one costs the refusal of every call that has been waiting in the client.
const MAX_TOTAL_LIMIT_DURATION: Duration = Duration::from_secs(10);

/// The calls of one iteration.
#[derive(Clone, Copy, Default)]
pub(super) struct CallCounts {
    pub(super) admitted: u64,
    /// Those of low-priority callers that were refused because they had waited in the socket.
    pub(super) refused: u64,
    /// How long calls wait in the socket.
    pub(super) socket_delay: Duration,
}

/// The load on the connections of one thread that have no lowered limit.
#[derive(Default)]
pub(super) struct ThreadLoad {
    window_index: u64,
    window_start: Option<Instant>,
    /// The duration of the previous window.
    window: Duration,
    is_round_start: bool,
    counts: CallCounts,
    previous_socket_delay: Duration,
    /// How many calls per window may still be moved to the clients in this window.
    excess_calls: u64,
    /// The consecutive windows in which the thread was unsaturated.
    unsaturated_window_count: u32,
    /// How many limits may still be lifted in this window.
    restore_allowance: u32,
    /// A limited connection has read from its backlog in this round.
    has_read_backlog: bool,
}

impl ThreadLoad {
    pub(super) fn start_round(&mut self) {
        self.is_round_start = true;
        self.has_read_backlog = false;
    }

    fn record(&mut self, counts: CallCounts, now: Instant) {
        let window_start = *self.window_start.get_or_insert(now);
        if mem::take(&mut self.is_round_start) && now >= window_start + MIN_WINDOW {
            let CallCounts { admitted, refused, socket_delay } = mem::take(&mut self.counts);
            // Half, since the time that the refusals took will serve more calls.
            self.excess_calls =
                refused.saturating_sub(admitted / ADMITTED_PER_TOLERATED_REFUSAL) / 2;
            let is_unsaturated = self.excess_calls == 0 && socket_delay < MAX_UNSATURATED_DELAY;
            self.unsaturated_window_count =
                if is_unsaturated { self.unsaturated_window_count.saturating_add(1) } else { 0 };
            self.restore_allowance = 2_u32.saturating_pow(self.unsaturated_window_count) / 2;
            // A backlog that is shrinking is all refused, whatever the load is by now.
            if socket_delay < mem::replace(&mut self.previous_socket_delay, socket_delay) {
                self.excess_calls = 0;
            }
            self.window_index += 1;
            self.window = now - window_start;
            self.window_start = Some(now);
        }
        self.counts.admitted += counts.admitted;
        self.counts.refused += counts.refused;
        self.counts.socket_delay = self.counts.socket_delay.max(counts.socket_delay);
    }

    fn compute_limit_duration(&self, random: f64) -> Duration {
        self.window.mul_f64(MEAN_LIMIT_WINDOWS).min(MAX_LIMIT_DURATION).mul_f64(0.5 + random)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum LimitAction {
    Keep,
    Lower,
    Restore,
}

/// Decides on the stream limit of one connection.
#[derive(Default)]
pub(super) struct StreamLimiter {
    window_index: u64,
    /// The connection's calls in its latest window and the one before.
    call_counts: [u64; 2],
    lowered_until: Option<Instant>,
    renewable_until: Option<Instant>,
    /// The limit is lowered, and the latest read still had calls that were sent before.
    has_backlog: bool,
    is_read_deferred: bool,
}

impl StreamLimiter {
    /// Whether the connection may read in this iteration. Only one backlog is read in a round, so the
    /// first connection's limit can be restored long before the last backlog has been refused.
    pub(super) fn try_start_read(&mut self, thread: &mut ThreadLoad) -> bool {
        self.is_read_deferred =
            self.has_backlog && mem::replace(&mut thread.has_read_backlog, true);
        !self.is_read_deferred
    }

    /// Call it after each iteration. `random` returns a number between 0 and 1.
    pub(super) fn record_iteration(
        &mut self,
        counts: CallCounts,
        thread: &mut ThreadLoad,
        random: impl FnOnce() -> f64,
        now: Instant,
    ) -> LimitAction {
        if let Some(until) = self.lowered_until {
            thread.record(CallCounts::default(), now);
            self.has_backlog = self.is_read_deferred || counts.refused > 0;
            if now < until {
                return LimitAction::Keep;
            } else if (thread.restore_allowance == 0 || self.has_backlog)
                && self.renewable_until > Some(now)
            {
                self.lowered_until = Some(now + thread.compute_limit_duration(random()));
                return LimitAction::Keep;
            }
            thread.restore_allowance = thread.restore_allowance.saturating_sub(1);
            *self = Self { call_counts: self.call_counts, ..Self::default() };
            return LimitAction::Restore;
        }
        thread.record(counts, now);
        if mem::replace(&mut self.window_index, thread.window_index) != thread.window_index {
            self.call_counts = [0, self.call_counts[0]];
        }
        self.call_counts[0] += counts.admitted + counts.refused;
        // A connection that carries most of the load always exceeds the excess, so it is never
        // limited: the thread would be left idle.
        let call_count = self.call_counts[0].max(self.call_counts[1]);
        if counts.refused == 0 || call_count > thread.excess_calls {
            return LimitAction::Keep;
        }
        thread.excess_calls -= call_count;
        self.has_backlog = true;
        self.renewable_until = Some(now + MAX_TOTAL_LIMIT_DURATION);
        self.lowered_until = Some(now + thread.compute_limit_duration(random()));
        LimitAction::Lower
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.lowered_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls per millisecond that the simulated thread can serve.
    const CAPACITY: f64 = 600.0;

    /// The cost of a refusal, relative to that of a served call.
    const REFUSAL_COST: f64 = 0.5;

    /// Returns the goodput of the last 8 of 10 seconds as a fraction of the capacity, and how many
    /// of the connections were ever limited.
    fn simulate(connection_count: usize, load: f64) -> (f64, usize) {
        let mut thread = ThreadLoad::default();
        let mut limiters: Vec<_> =
            (0..connection_count).map(|_| (StreamLimiter::default(), false)).collect();
        let mut random = fastrand::Rng::with_seed(1);
        let start = Instant::now();
        let mut goodput = 0.0;
        for millis in 0..10_000 {
            let open_count =
                limiters.iter().filter(|(limiter, _)| limiter.lowered_until.is_none()).count()
                    as f64;
            let offered = (load * open_count / connection_count as f64).min(1.0 / REFUSAL_COST);
            let served = offered.min((1.0 - offered * REFUSAL_COST) / (1.0 - REFUSAL_COST));
            let to_count = |fraction: f64| (fraction * CAPACITY / open_count).round() as u64;
            let open_counts = CallCounts {
                admitted: to_count(served),
                refused: to_count(offered - served),
                // As in any queue, the delay grows sharply as the thread runs out of idle time.
                socket_delay: Duration::from_micros(500).div_f64((1.0 - offered).max(0.01)),
            };
            let now = start + Duration::from_millis(millis);
            thread.start_round();
            for (limiter, was_limited) in &mut limiters {
                let is_open = limiter.lowered_until.is_none();
                let counts = if is_open { open_counts } else { CallCounts::default() };
                *was_limited |= limiter.record_iteration(counts, &mut thread, || random.f64(), now)
                    == LimitAction::Lower;
            }
            goodput += if millis >= 2000 { served / 8000.0 } else { 0.0 };
        }
        (goodput, limiters.iter().filter(|(_, was_limited)| *was_limited).count())
    }

    #[test]
    fn limits_keep_goodput_at_many_times_the_capacity() {
        for (connection_count, load, min_goodput) in
            [(4, 2.0, 0.7), (50, 2.0, 0.85), (50, 10.0, 0.7)]
        {
            let (goodput, _) = simulate(connection_count, load);
            assert!(goodput > min_goodput, "{connection_count} connections at {load}: {goodput}");
        }
    }

    #[test]
    fn limited_connections_read_one_backlog_after_another() {
        let now = Instant::now();
        let mut thread = ThreadLoad::default();
        let new_limiter = || StreamLimiter {
            lowered_until: Some(now + MIN_WINDOW),
            has_backlog: true,
            ..StreamLimiter::default()
        };
        let mut connections = [(new_limiter(), 2_u64), (new_limiter(), 2)];
        let reads = [(); 5].map(|()| {
            thread.start_round();
            connections.each_mut().map(|(limiter, backlog)| {
                let may_read = limiter.try_start_read(&mut thread);
                let refused = u64::from(may_read && *backlog > 0);
                *backlog -= refused;
                let counts = CallCounts { refused, ..CallCounts::default() };
                limiter.record_iteration(counts, &mut thread, || 0.5, now);
                may_read
            })
        });
        assert_eq!(
            reads,
            [[true, false], [true, false], [true, false], [true, true], [true, true]]
        );
    }

    #[test]
    fn mild_overload_and_a_single_connection_get_no_limit() {
        assert_eq!(
            [(50, 1.1), (1, 2.0), (1, 10.0)].map(|(count, load)| simulate(count, load).1),
            [0; 3]
        );
    }
}
