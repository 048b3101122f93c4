//! Decides when a connection gets GOAWAY, and when it is closed.

use std::time::{Duration, Instant};

use crate::{config::TransportConfig, types::ServerPhase};

/// Ages vary by this much either way, so that connections made together do not end together.
const AGE_JITTER: f64 = 0.1;

/// How long a draining server waits for a peer to finish opening or closing a connection.
pub(super) const DRAIN_PEER_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a peer may ignore GOAWAY on a connection that has no calls.
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(10);

/// Bytes in the kernel's send buffer are lost if the peer sends anything to a closed socket. A peer
/// that does not disconnect first gets time to receive them at 256 kbit/s.
const DELIVERY_TIME_PER_BYTE: Duration = Duration::from_micros(32);
const MAX_DELIVERY_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub(super) enum LifecycleAction {
    Continue,
    /// Send GOAWAY.
    SendGoaway,
    /// Send GOAWAY and end long-lived calls.
    Drain,
    /// Send GOAWAY with the last accepted stream, so that the peer can retry later ones, and close.
    SendFinalGoaway,
    /// Fail the calls that are left and close.
    Close,
}

pub(super) struct ConnectionLifecycle {
    goaway_at: Option<Instant>,
    grace_ends_at: Option<Instant>,
    has_sent_goaway: bool,
    is_draining: bool,
    /// Since when a connection that was sent GOAWAY has been idle.
    idle_since: Option<Instant>,
    /// When even a slow peer has received all written bytes.
    delivered_by: Instant,
    /// The protocol has no GOAWAY, so an idle peer disconnects only after the server has.
    closes_first: bool,
}

impl ConnectionLifecycle {
    /// `random` is between 0 and 1.
    pub(super) fn new(transport: &TransportConfig, random: f64, now: Instant) -> Self {
        let jitter = 1.0 + AGE_JITTER * (2.0 * random - 1.0);
        let jittered = |age: Duration| Duration::try_from_secs_f64(age.as_secs_f64() * jitter).ok();
        let goaway_at = transport.max_age.and_then(jittered).and_then(|age| now.checked_add(age));
        let grace_ends_at =
            goaway_at.zip(transport.max_age_grace).and_then(|(at, grace)| at.checked_add(grace));
        Self {
            goaway_at,
            grace_ends_at,
            has_sent_goaway: false,
            is_draining: false,
            idle_since: None,
            delivered_by: now,
            closes_first: false,
        }
    }

    pub(super) fn for_http1(self) -> Self {
        Self { closes_first: true, ..self }
    }

    pub(super) fn next_action(&mut self, phase: ServerPhase, now: Instant) -> LifecycleAction {
        let action = if phase == ServerPhase::Closing || self.close_at().is_some_and(|at| now >= at)
        {
            if self.idle_since.is_some() {
                LifecycleAction::SendFinalGoaway
            } else {
                LifecycleAction::Close
            }
        } else if phase == ServerPhase::Draining && !self.is_draining {
            self.is_draining = true;
            LifecycleAction::Drain
        } else if self.goaway_at.is_some_and(|at| now >= at) {
            LifecycleAction::SendGoaway
        } else {
            return LifecycleAction::Continue;
        };
        let has_timed_out = action == LifecycleAction::SendFinalGoaway && now >= self.delivered_by;
        self.goaway_at = None;
        self.has_sent_goaway = !has_timed_out;
        action
    }

    pub(super) fn record_write(&mut self, bytes: usize, now: Instant) {
        if bytes > 0 {
            let time = DELIVERY_TIME_PER_BYTE * bytes.try_into().unwrap_or(u32::MAX);
            self.delivered_by = (self.delivered_by.max(now) + time).min(now + MAX_DELIVERY_TIME);
        }
    }

    pub(super) fn record_iteration(&mut self, is_idle: bool, now: Instant) {
        self.idle_since = (is_idle && self.has_sent_goaway).then(|| self.idle_since.unwrap_or(now));
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        self.goaway_at.or(self.close_at())
    }

    /// Until when to wait for the peer to disconnect, if it was sent GOAWAY and has not timed out.
    pub(super) fn linger_deadline(&self, now: Instant) -> Option<Instant> {
        self.has_sent_goaway.then(|| self.compute_delivery_deadline(now))
    }

    pub(super) fn compute_delivery_deadline(&self, now: Instant) -> Instant {
        self.delivered_by.max(now) + DRAIN_PEER_TIMEOUT
    }

    fn close_at(&self) -> Option<Instant> {
        let timeout = if self.is_draining { DRAIN_PEER_TIMEOUT } else { GOAWAY_TIMEOUT };
        let delivered_by = (!self.closes_first).then_some(self.delivered_by);
        let timeout_at = self.idle_since.and_then(|since| delivered_by.max(Some(since)));
        let timeout_at = timeout_at.map(|since| since + timeout);
        timeout_at.into_iter().chain(self.grace_ends_at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn idle_http1_connection_is_shut_down_before_its_bytes_are_delivered() {
        let now = Instant::now();
        let mut lifecycle =
            ConnectionLifecycle::new(&TransportConfig::default(), 0.5, now).for_http1();
        lifecycle.record_write(1 << 20, now);
        assert_eq!(lifecycle.next_action(ServerPhase::Draining, now), LifecycleAction::Drain);
        lifecycle.record_iteration(true, now);
        let later = now + DRAIN_PEER_TIMEOUT;
        assert_eq!(
            lifecycle.next_action(ServerPhase::Draining, later),
            LifecycleAction::SendFinalGoaway
        );
        assert_eq!(lifecycle.linger_deadline(later), Some(later + MAX_DELIVERY_TIME));
    }

    #[test]
    fn age_is_jittered_and_followed_by_its_grace() {
        let now = Instant::now();
        let max_age = Some(100 * SECOND);
        let max_age_grace = Some(5 * SECOND);
        let transport = TransportConfig { max_age, max_age_grace, ..TransportConfig::default() };
        let age =
            |random| ConnectionLifecycle::new(&transport, random, now).next_timer().unwrap() - now;
        assert_eq!([0.0, 0.5, 1.0].map(|random| age(random).as_secs_f32()), [90.0, 100.0, 110.0]);

        let mut lifecycle = ConnectionLifecycle::new(&transport, 0.5, now);
        let actions = [99, 100, 104, 105]
            .map(|at| lifecycle.next_action(ServerPhase::Serving, now + at * SECOND));
        assert_eq!(
            actions,
            [
                LifecycleAction::Continue,
                LifecycleAction::SendGoaway,
                LifecycleAction::Continue,
                LifecycleAction::Close
            ]
        );
    }

    #[test]
    fn drain_waits_for_calls_but_not_for_unresponsive_peer() {
        let now = Instant::now();
        let mut lifecycle = ConnectionLifecycle::new(&TransportConfig::default(), 0.5, now);
        assert_eq!(lifecycle.next_action(ServerPhase::Draining, now), LifecycleAction::Drain);
        lifecycle.record_iteration(false, now);
        assert_eq!(
            lifecycle.next_action(ServerPhase::Draining, now + 5 * SECOND),
            LifecycleAction::Continue
        );
        lifecycle.record_iteration(true, now + 5 * SECOND);
        assert_eq!(
            lifecycle.next_action(ServerPhase::Draining, now + 5 * SECOND + DRAIN_PEER_TIMEOUT),
            LifecycleAction::SendFinalGoaway
        );
        assert_eq!(lifecycle.linger_deadline(now), None);
    }

    #[test]
    fn close_timeout_grows_with_written_bytes() {
        let now = Instant::now();
        let seconds_after = |bytes| {
            let mut lifecycle = ConnectionLifecycle::new(&TransportConfig::default(), 0.5, now);
            lifecycle.next_action(ServerPhase::Draining, now);
            lifecycle.record_write(bytes, now);
            lifecycle.record_iteration(true, now);
            assert_eq!(lifecycle.next_timer(), lifecycle.linger_deadline(now));
            (lifecycle.next_timer().unwrap() - now).as_secs()
        };
        assert_eq!([1000, 250_000, usize::MAX].map(seconds_after), [1, 9, 31]);
    }

    #[test]
    fn final_goaway_lingers_for_peer_that_may_be_reading() {
        let now = Instant::now();
        let mut lifecycle = ConnectionLifecycle::new(&TransportConfig::default(), 0.5, now);
        lifecycle.record_write(usize::MAX, now);
        lifecycle.next_action(ServerPhase::Draining, now);
        lifecycle.record_iteration(true, now);
        assert_eq!(
            lifecycle.next_action(ServerPhase::Closing, now + SECOND),
            LifecycleAction::SendFinalGoaway
        );
        for (asked, until) in
            [(SECOND, MAX_DELIVERY_TIME), (2 * MAX_DELIVERY_TIME, 2 * MAX_DELIVERY_TIME)]
        {
            assert_eq!(
                lifecycle.linger_deadline(now + asked),
                Some(now + until + DRAIN_PEER_TIMEOUT)
            );
        }
    }
}
