//! The store's clock, on which keys and idempotency records expire.
//!
//! A wall clock can step, and a forward step would expire every lease and record. A running store
//! therefore counts monotonic time. It uses the wall clock only at startup, to measure the time
//! since the last checkpoint.

use std::time::{Instant, SystemTime};

use parking_lot::RwLock;

/// The store's clock and the wall clock at one instant, in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    pub(crate) store_millis: u64,
    pub(crate) wall_millis: u64,
}

impl Checkpoint {
    /// Returns the store's time when the wall clock reads `wall_millis`, assuming no step since the
    /// checkpoint. The default checkpoint returns `wall_millis`.
    pub(crate) fn extrapolate(self, wall_millis: u64) -> u64 {
        self.store_millis.saturating_add(wall_millis.saturating_sub(self.wall_millis))
    }
}

/// A monotonic clock, in milliseconds since the Unix epoch.
pub(crate) struct StoreClock {
    /// A time on this clock, and the instant at which it was read.
    anchor: RwLock<(u64, Instant)>,
}

impl StoreClock {
    pub(crate) fn new(now_millis: u64) -> Self {
        Self { anchor: RwLock::new((now_millis, Instant::now())) }
    }

    pub(crate) fn now_millis(&self) -> u64 {
        let (anchor_millis, anchored_at) = *self.anchor.read();
        anchor_millis + anchored_at.elapsed().as_millis() as u64
    }

    /// Moves forward to `store_millis`, which another replica's clock has reached.
    pub(crate) fn advance_to(&self, store_millis: u64) {
        let mut anchor = self.anchor.write();
        if store_millis > anchor.0 + anchor.1.elapsed().as_millis() as u64 {
            *anchor = (store_millis, Instant::now());
        }
    }
}

pub(crate) fn read_wall_millis() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}

/// Returns the revision from which new or rewound storage continues: the time in microseconds. An
/// earlier store could have reached it only by averaging a million changes per second.
pub(crate) fn compute_revision_floor(wall_millis: u64) -> u64 {
    wall_millis * 1000
}

/// Returns when a key with `ttl_millis` expires, or 0 for never. The result fits in an `i64`, as
/// PostgreSQL requires.
pub(crate) fn compute_expiry_millis(now_millis: u64, ttl_millis: u64) -> u64 {
    match ttl_millis {
        0 => 0,
        _ => now_millis.saturating_add(ttl_millis).min(i64::MAX as u64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoint_counts_downtime_and_never_decreases() {
        let checkpoint = Checkpoint { store_millis: 1000, wall_millis: 5000 };
        assert_eq!(checkpoint.extrapolate(5300), 1300);
        assert_eq!(checkpoint.extrapolate(4000), 1000);
        assert_eq!(Checkpoint::default().extrapolate(4000), 4000);
    }

    #[test]
    fn clock_advances_only_to_a_later_time() {
        const DAY_MILLIS: u64 = 86_400_000;
        let clock = StoreClock::new(DAY_MILLIS);
        clock.advance_to(0);
        assert_eq!(clock.now_millis() / DAY_MILLIS, 1);
        clock.advance_to(2 * DAY_MILLIS);
        assert_eq!(clock.now_millis() / DAY_MILLIS, 2);
    }
}
