//! The memory budget: the limit on buffered request and response bytes.
//!
//! One shared limit would let a single peer exhaust it, and fixed per-connection limits would waste
//! it. As with dynamic thresholds in a switch's packet buffer, a connection may use a multiple of
//! the free bytes. A single connection can use most of the budget, and any number of high-usage
//! connections still leave capacity for a low-usage one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Buffers up to this size are not counted, so that small calls do not contend on the counters. The
/// limits on calls cap their total.
pub(crate) const UNCOUNTED_BYTES: usize = 2048;

/// A connection may buffer new requests while it uses at most this multiple of the free bytes.
const REQUEST_FREE_MULTIPLE: usize = 4;

/// A connection's admitted calls may start, and so produce responses, up to this larger multiple.
const RESPONSE_FREE_MULTIPLE: usize = 16;

/// The budget of a whole server.
#[derive(Debug, Default)]
pub(crate) struct MemoryBudget {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// The part of `used` that is responses.
    response_bytes: AtomicUsize,
}

/// One connection's usage of the [`MemoryBudget`].
#[derive(Debug)]
pub(crate) struct ConnectionBudget {
    budget: Arc<MemoryBudget>,
    used: AtomicUsize,
    response_bytes: AtomicUsize,
}

/// Bytes that count against a [`ConnectionBudget`] until this is dropped.
#[derive(Debug, Default)]
pub(crate) struct MemoryReservation {
    connection: Option<Arc<ConnectionBudget>>,
    bytes: usize,
    is_response: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ReserveError {
    /// The bytes do not fit now, but may fit later.
    Exhausted,
    /// The bytes would not fit even on an idle server, which accepts at most `limit` bytes.
    TooLarge { bytes: usize, limit: usize },
}

impl MemoryBudget {
    pub(crate) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn new_connection_budget(self: &Arc<Self>) -> Arc<ConnectionBudget> {
        Arc::new(ConnectionBudget {
            budget: self.clone(),
            used: AtomicUsize::new(0),
            response_bytes: AtomicUsize::new(0),
        })
    }
}

impl ConnectionBudget {
    /// Reserves `bytes` for a response that is already allocated, even if that exceeds the limit.
    pub(crate) fn force_reserve_response(self: &Arc<Self>, bytes: usize) -> MemoryReservation {
        self.force_reserve(bytes, true)
    }

    fn force_reserve(self: &Arc<Self>, bytes: usize, is_response: bool) -> MemoryReservation {
        if bytes <= UNCOUNTED_BYTES {
            return MemoryReservation::default();
        }
        self.update_counters(is_response, |counter| counter.fetch_add(bytes, Relaxed));
        MemoryReservation { connection: Some(self.clone()), bytes, is_response }
    }

    fn update_counters(&self, is_response: bool, update: impl Fn(&AtomicUsize) -> usize) {
        update(&self.used);
        update(&self.budget.used);
        if is_response {
            update(&self.response_bytes);
            update(&self.budget.response_bytes);
        }
    }

    /// Resizes a request's `reservation` to `bytes`. Fails only if it grows and does not fit.
    pub(crate) fn resize_reservation(
        self: &Arc<Self>,
        reservation: &mut MemoryReservation,
        bytes: usize,
    ) -> Result<(), ReserveError> {
        let previous_bytes = reservation.bytes;
        if bytes > previous_bytes.max(UNCOUNTED_BYTES)
            && !self.has_capacity_for(bytes - previous_bytes, REQUEST_FREE_MULTIPLE)
        {
            let limit = self.budget.limit.load(Relaxed) / (REQUEST_FREE_MULTIPLE + 1)
                * REQUEST_FREE_MULTIPLE;
            return Err(if bytes > limit {
                ReserveError::TooLarge { bytes, limit }
            } else {
                ReserveError::Exhausted
            });
        }
        if bytes != previous_bytes {
            *reservation = self.force_reserve(bytes, false);
        }
        Ok(())
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn has_response_capacity(&self) -> bool {
        self.has_capacity_for(0, RESPONSE_FREE_MULTIPLE)
    }

    /// Whether a started call may buffer `bytes` of its response.
    ///
    /// Requests are freed only when their calls end, so they alone never block a response.
    pub(crate) fn can_buffer_response(&self, bytes: usize) -> bool {
        if self.budget.response_bytes.load(Relaxed) == 0 {
            return true;
        }
        let limit = self.budget.limit.load(Relaxed);
        let free = limit.saturating_sub(self.budget.used());
        // A response larger than the whole budget must be sendable too.
        let bytes = bytes.min(limit / 2);
        bytes + bytes / RESPONSE_FREE_MULTIPLE < free
            && self.response_bytes.load(Relaxed) <= free.saturating_mul(RESPONSE_FREE_MULTIPLE)
    }

    fn has_capacity_for(&self, additional_bytes: usize, free_multiple: usize) -> bool {
        let limit = self.budget.limit.load(Relaxed);
        let free = limit.saturating_sub(self.budget.used().saturating_add(additional_bytes));
        self.used.load(Relaxed).saturating_add(additional_bytes)
            <= free.saturating_mul(free_multiple)
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        if let Some(connection) = &self.connection {
            connection.update_counters(self.is_response, |counter| {
                counter.fetch_sub(self.bytes, Relaxed)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn new_budget() -> Arc<MemoryBudget> {
        let budget = Arc::new(MemoryBudget::default());
        budget.set_limit(100 * MIB);
        budget
    }

    fn try_reserve(
        connection: &Arc<ConnectionBudget>,
        bytes: usize,
    ) -> Result<MemoryReservation, ReserveError> {
        let mut reservation = MemoryReservation::default();
        connection.resize_reservation(&mut reservation, bytes).map(|()| reservation)
    }

    fn reserve_until_exhausted(budget: &Arc<MemoryBudget>) -> Vec<MemoryReservation> {
        let connection = budget.new_connection_budget();
        std::iter::from_fn(|| try_reserve(&connection, MIB).ok()).collect()
    }

    #[test]
    fn memory_budget_allows_single_connection_four_fifths() {
        let budget = new_budget();
        assert_eq!(reserve_until_exhausted(&budget).len(), 80);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn memory_budget_reserves_capacity_for_low_usage_connection() {
        let budget = new_budget();
        let _reservations: Vec<_> = (0..50).map(|_| reserve_until_exhausted(&budget)).collect();
        assert!(budget.used() < 100 * MIB);
        assert!(try_reserve(&budget.new_connection_budget(), MIB / 2).is_ok());
    }

    #[test]
    fn memory_budget_limits_responses_across_connections() {
        let budget = new_budget();
        let connections = (0..1000).map(|_| budget.new_connection_budget());
        let accepted = connections.filter(|connection| connection.can_buffer_response(MIB));
        let reservations: Vec<_> =
            accepted.map(|connection| connection.force_reserve_response(MIB)).collect();
        assert_eq!(reservations.len(), 99);
        assert!(try_reserve(&budget.new_connection_budget(), MIB / 2).is_ok());
    }

    #[test]
    fn memory_budget_allows_response_when_only_requests_are_buffered() {
        let budget = new_budget();
        let connection = budget.new_connection_budget();
        let _request = try_reserve(&connection, 70 * MIB).unwrap();
        budget.set_limit(MIB);
        assert!(connection.can_buffer_response(MIB));
        let _response = connection.force_reserve_response(MIB);
        assert!(!connection.can_buffer_response(0));
    }

    #[test]
    fn memory_budget_distinguishes_too_large_from_exhausted() {
        let budget = new_budget();
        let connection = budget.new_connection_budget();
        let _reserved = try_reserve(&connection, 70 * MIB).unwrap();
        assert_eq!(try_reserve(&connection, 20 * MIB).unwrap_err(), ReserveError::Exhausted);
        assert_eq!(
            try_reserve(&connection, 81 * MIB).unwrap_err(),
            ReserveError::TooLarge { bytes: 81 * MIB, limit: 80 * MIB }
        );
    }
}
