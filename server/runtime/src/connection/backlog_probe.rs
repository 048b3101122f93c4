//! Measures how long the calls of one connection wait in socket buffers.
//!
//! With very cheap handlers the I/O thread is the bottleneck, and calls queue in the kernel, where
//! admission cannot see them. A ping's acknowledgement arrives behind those calls, so its round trip
//! measures their wait. It also includes the network's, so it counts only while most reads are large.

use std::time::{Duration, Instant};

use crate::admission::SocketBacklog;

const PROBE_INTERVAL: Duration = Duration::from_millis(5);

/// A backlog needs this many large reads among the last eight. TCP's window makes some reads small
/// even while the sender has more.
const MIN_LARGE_READS: u32 = 4;

/// A connection that has had no iteration for this long had nothing to read, or else its thread has a
/// backlog that the `RoundTimer` reports.
const MAX_ITERATION_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct BacklogProbe {
    /// One bit for each of the last reads, set if it was large.
    large_reads: u8,
    last_active_at: Instant,
    /// The start of the backlog, and the latest round trip since then.
    backlog: Option<(Instant, Duration)>,
    last_ping_at: Instant,
    awaits_ack: bool,
}

impl BacklogProbe {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            large_reads: 0,
            last_active_at: now,
            backlog: None,
            last_ping_at: now,
            awaits_ack: false,
        }
    }

    pub(super) fn record_read(&mut self, is_large: bool, now: Instant) {
        if self.large_reads != 0 && now > self.last_active_at + MAX_ITERATION_INTERVAL {
            self.large_reads = 0;
        }
        self.large_reads = self.large_reads << 1 | u8::from(is_large);
        let has_backlog = self.large_reads.count_ones() >= MIN_LARGE_READS;
        self.backlog = has_backlog.then(|| self.backlog.unwrap_or((now, Duration::ZERO)));
    }

    /// Bytes that precede an acknowledgement were sent before the peer saw the ping, so they are at
    /// least as old as it.
    pub(super) fn get_backlog(&self, now: Instant) -> SocketBacklog {
        let Some((since, round_trip)) = self.backlog else { return SocketBacklog::default() };
        let delay =
            if self.awaits_ack { round_trip.max(now - self.last_ping_at) } else { round_trip };
        SocketBacklog { delay, age: now - since }
    }

    /// Call it after each iteration, and send a ping if it returns true.
    pub(super) fn should_ping(&mut self, now: Instant) -> bool {
        self.last_active_at = now;
        let is_due =
            self.backlog.is_some() && !self.awaits_ack && now >= self.last_ping_at + PROBE_INTERVAL;
        if is_due {
            self.awaits_ack = true;
            self.last_ping_at = now;
        }
        is_due
    }

    pub(super) fn record_ping_ack(&mut self, now: Instant) {
        if std::mem::take(&mut self.awaits_ack) {
            self.backlog = self.backlog.map(|(since, _)| (since, now - self.last_ping_at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads once per millisecond for 200 ms, with a ping's round trip of 30 ms.
    fn simulate(is_large: impl Fn(u64) -> bool) -> (BacklogProbe, Instant) {
        let mut now = Instant::now();
        let mut probe = BacklogProbe::new(now);
        let mut ack_at = None;
        for millis in 0..200 {
            now += Duration::from_millis(1);
            probe.record_read(is_large(millis), now);
            if ack_at == Some(millis) {
                probe.record_ping_ack(now);
            }
            if probe.should_ping(now) {
                ack_at = Some(millis + 30);
            }
        }
        (probe, now)
    }

    #[test]
    fn backlog_survives_small_reads_and_ends_with_a_pause() {
        let (mut probe, now) = simulate(|millis| millis % 4 != 3);
        let SocketBacklog { delay, age } = probe.get_backlog(now);
        assert_eq!([delay, age].map(|duration| duration.as_millis()), [30, 195]);
        let later = now + 2 * MAX_ITERATION_INTERVAL;
        probe.record_read(true, later);
        assert_eq!(probe.get_backlog(later).delay, Duration::ZERO);
    }

    #[test]
    fn round_trip_of_a_distant_peer_is_no_backlog() {
        let (probe, now) = simulate(|millis| millis % 4 == 0);
        assert_eq!(probe.get_backlog(now).delay, Duration::ZERO);
    }
}
