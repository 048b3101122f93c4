//! Decides whether an I/O thread runs a handler itself, from how long that handler usually takes.

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use foldhash::fast::RandomState;

use crate::types::RunTimeSlot;

/// Running a handler this short costs about as much as queueing it, so it runs inline at any load.
const NEGLIGIBLE_NANOS: u32 = 20_000;

/// Shorter run times are not told apart.
const MIN_ESTIMATE_NANOS: u32 = NEGLIGIBLE_NANOS / 2;

/// The estimated run time of all other handlers that a thread runs inline in one round.
const ROUND_BUDGET_NANOS: u32 = 500_000;

/// An estimate rises fast and falls slowly. A handler that blocks for 10 ms must then be short about
/// a hundred times before it runs inline again, whereas one preemption is soon forgotten.
const RISE_DIVISOR: u32 = 4;
const FALL_DIVISOR: u32 = 64;

/// Clients can send any path, so paths are hashed to a fixed number of slots, two for each.
const SLOT_COUNT: usize = 8192;

/// How long one poll of each method's handler takes, on whichever thread it runs.
pub(crate) struct RunTimes {
    estimates: Box<[AtomicU32]>,
    hasher: RandomState,
}

impl Default for RunTimes {
    fn default() -> Self {
        // A new method runs inline, but only one call at a time.
        let estimates = (0..SLOT_COUNT).map(|_| AtomicU32::new(ROUND_BUDGET_NANOS)).collect();
        Self { estimates, hasher: RandomState::default() }
    }
}

impl RunTimes {
    pub(super) fn find_slot(&self, path: &str) -> RunTimeSlot {
        RunTimeSlot(2 * (self.hasher.hash_one(path) as usize % (SLOT_COUNT / 2)) as u16)
    }

    pub(super) fn get_nanos(&self, slot: RunTimeSlot) -> u32 {
        self.estimates[usize::from(slot.0)].load(Relaxed)
    }

    /// An estimate that stays at the minimum is not written, so cores do not contend for it. A
    /// concurrent update may be lost.
    pub(super) fn record(&self, slot: RunTimeSlot, run_time: Duration) {
        let sample = run_time.as_nanos().clamp(MIN_ESTIMATE_NANOS.into(), u32::MAX.into()) as u32;
        let previous = self.get_nanos(slot);
        let estimate = match sample.checked_sub(previous) {
            Some(0) => return,
            Some(excess) => previous + excess / RISE_DIVISOR,
            None => previous - (previous - sample).div_ceil(FALL_DIVISOR),
        };
        self.estimates[usize::from(slot.0)].store(estimate, Relaxed);
    }
}

/// The run time that a thread may still spend on inline handlers in this round. Without this limit,
/// an overload would build up in the sockets, where no fairness applies, and not in the queue.
#[derive(Clone, Copy, Default)]
pub(super) struct InlineBudget {
    /// `None` if no handler runs inline without a mark.
    remaining_nanos: Option<u32>,
}

impl InlineBudget {
    pub(super) fn new(is_enabled: bool) -> Self {
        Self { remaining_nanos: is_enabled.then_some(ROUND_BUDGET_NANOS) }
    }

    /// Whether a handler with the estimate `nanos` runs inline. It may not overtake calls that wait
    /// for a handler thread, unless it is negligible.
    pub(super) fn try_reserve(
        &mut self,
        nanos: u32,
        has_waiting_calls: impl FnOnce() -> bool,
    ) -> bool {
        let Some(remaining_nanos) = &mut self.remaining_nanos else { return false };
        if nanos <= NEGLIGIBLE_NANOS {
            return true;
        }
        if nanos > *remaining_nanos || has_waiting_calls() {
            return false;
        }
        *remaining_nanos -= nanos;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT: Duration = Duration::from_micros(2);

    /// Returns how many of 100 calls that arrive in one round run inline.
    fn count_inline_calls(run_times: &RunTimes, has_waiting_calls: bool) -> usize {
        let mut budget = InlineBudget::new(true);
        let nanos = run_times.get_nanos(RunTimeSlot::default());
        (0..100).filter(|_| budget.try_reserve(nanos, || has_waiting_calls)).count()
    }

    fn record_calls(run_times: &RunTimes, count: usize, run_time: Duration) {
        (0..count).for_each(|_| run_times.record(RunTimeSlot::default(), run_time));
    }

    #[test]
    fn new_method_runs_inline_one_call_at_a_time() {
        let run_times = RunTimes::default();
        assert_eq!([false, true].map(|is_busy| count_inline_calls(&run_times, is_busy)), [1, 0]);
    }

    #[test]
    fn only_negligible_handlers_overtake_waiting_calls() {
        let run_times = RunTimes::default();
        record_calls(&run_times, 1000, Duration::from_micros(100));
        assert_eq!([false, true].map(|is_busy| count_inline_calls(&run_times, is_busy)), [5, 0]);
        record_calls(&run_times, 1000, SHORT);
        assert_eq!(count_inline_calls(&run_times, true), 100);
        assert!(!InlineBudget::new(false).try_reserve(0, || false));
    }

    #[test]
    fn method_that_has_blocked_is_queued_until_it_has_been_short_many_times() {
        let run_times = RunTimes::default();
        record_calls(&run_times, 1000, SHORT);
        record_calls(&run_times, 1, Duration::from_millis(10));
        record_calls(&run_times, 100, SHORT);
        assert_eq!(count_inline_calls(&run_times, false), 0);
        record_calls(&run_times, 300, SHORT);
        assert_eq!(count_inline_calls(&run_times, false), 100);
    }
}
