//! Decides when to ping a silent peer, and when to give up on it.

use std::time::{Duration, Instant};

use crate::config::TransportConfig;

pub(super) struct Keepalive {
    interval: Option<Duration>,
    timeout: Duration,
    last_activity: Instant,
    last_ping: Instant,
    awaits_ack: bool,
}

pub(super) struct KeepaliveTimeout;

impl Keepalive {
    pub(super) fn new(transport: &TransportConfig, now: Instant) -> Self {
        Self {
            interval: transport.keepalive_interval,
            timeout: transport.keepalive_timeout,
            last_activity: now,
            last_ping: now,
            awaits_ack: false,
        }
    }

    pub(super) fn record_activity(&mut self, now: Instant) {
        self.last_activity = now;
    }

    pub(super) fn record_ping_ack(&mut self) {
        self.awaits_ack = false;
    }

    /// Call it after each iteration, and send a ping if it returns true.
    pub(super) fn should_ping(&mut self, now: Instant) -> Result<bool, KeepaliveTimeout> {
        let is_due = self.next_timer().is_some_and(|due_at| now >= due_at);
        if self.awaits_ack {
            return if is_due { Err(KeepaliveTimeout) } else { Ok(false) };
        }
        if is_due {
            self.awaits_ack = true;
            self.last_ping = now;
        }
        Ok(self.awaits_ack)
    }

    /// When to send a keepalive ping, or when it times out. Activity of the peer postpones both.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let ping_at = self.last_activity.checked_add(self.interval?)?;
        if self.awaits_ack {
            ping_at.max(self.last_ping).checked_add(self.timeout)
        } else {
            Some(ping_at)
        }
    }
}
