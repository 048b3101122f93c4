//! [`Diagnosis`]: why the server is refusing or delaying calls now.

use super::snapshot::ServerSnapshot;
use crate::{
    telemetry::HistoryBucket,
    types::{Caller, RefusalReason},
};

/// Calls are accumulating once their number has grown by `MIN_GROWTH` in each of this many seconds.
const GROWTH_SECONDS: usize = 4;
const MIN_GROWTH: usize = 2;

/// A rising latency is a sign of overload from this value on.
const MIN_RISING_SECONDS: f64 = 1.0;

pub(crate) struct Diagnosis<'a> {
    pub(crate) symptom: Symptom,
    /// The most frequent reason for refusals, or the one that has the same cause as the symptom.
    pub(crate) reason: RefusalReason,
    /// The method that is most affected.
    pub(crate) method: &'a str,
    /// The caller that is most affected. `None` if it has become idle.
    pub(crate) caller: Option<&'a Caller>,
}

/// The serialized names are part of `/status.json`.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Symptom {
    Refused,
    /// With long timeouts, calls are queued for many seconds before any is refused.
    Delayed,
    /// Until a method has a concurrency limit, its excess calls wait in its backend.
    Accumulating,
}

type Finding<'a> = Option<(Symptom, RefusalReason, &'a str)>;

impl<'a> Diagnosis<'a> {
    /// An overload takes precedence over other refusals.
    pub(crate) fn from_snapshot(snapshot: &'a ServerSnapshot) -> Option<Self> {
        let (symptom, reason, method) = find_main_refusal(snapshot, RefusalReason::is_overload)
            .or_else(|| find_main_delay(snapshot))
            .or_else(|| find_accumulation(snapshot))
            .or_else(|| find_main_refusal(snapshot, |_| true))?;
        let caller = snapshot.admission.top_callers.first().map(|caller| &caller.name);
        Some(Self { symptom, reason, method, caller })
    }
}

fn find_main_refusal(
    snapshot: &ServerSnapshot,
    is_candidate: fn(RefusalReason) -> bool,
) -> Finding<'_> {
    let get_rate = |reason: &RefusalReason| snapshot.compute_refusal_rate(*reason);
    let reason = RefusalReason::ALL
        .into_iter()
        .filter(|reason| is_candidate(*reason) && get_rate(reason) > 0.0)
        .max_by(|left, right| get_rate(left).total_cmp(&get_rate(right)))?;
    let method = snapshot.methods.iter().max_by(|left, right| {
        left.refusal_rates[reason as usize].total_cmp(&right.refusal_rates[reason as usize])
    })?;
    Some((Symptom::Refused, reason, &method.name))
}

fn find_main_delay(snapshot: &ServerSnapshot) -> Finding<'_> {
    let (method, has_backlog) = snapshot.most_delayed_method.as_ref()?;
    let reason = if *has_backlog { RefusalReason::Backlog } else { RefusalReason::QueueDelay };
    Some((Symptom::Delayed, reason, method))
}

fn find_accumulation(snapshot: &ServerSnapshot) -> Finding<'_> {
    let method = snapshot.most_waiting_method.as_ref()?;
    let current_second = snapshot.uptime.as_secs();
    is_accumulating(&snapshot.history, current_second, snapshot.in_flight_counts.orphaned)
        .then_some((Symptom::Accumulating, RefusalReason::Backlog, method))
}

/// A ramp of slow, independent calls also grows, but neither gets slower nor outlives its timeouts.
fn is_accumulating(history: &[HistoryBucket], current_second: u64, orphaned_count: usize) -> bool {
    let complete = &history[..history.partition_point(|bucket| bucket.second < current_second)];
    let Some(seconds @ [first, .., previous, last]) =
        complete.last_chunk::<{ GROWTH_SECONDS + 1 }>()
    else {
        return false;
    };
    let mut steps = seconds.array_windows();
    let is_growing = first.second + seconds.len() as u64 == current_second
        && (steps.clone()).all(|[from, to]| to.peak_in_flight >= from.peak_in_flight + MIN_GROWTH);
    let is_slowing = last.max_seconds >= MIN_RISING_SECONDS
        && steps.all(|[from, to]| to.max_seconds > from.max_seconds);
    let growth = last.peak_in_flight.saturating_sub(previous.peak_in_flight);
    let is_timing_out = 2 * orphaned_count.min(last.failed as usize) >= growth;
    is_growing && (is_slowing || is_timing_out)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds seconds 0 to 5, in each of which the calls in flight and the slowest call grow.
    fn build_history(growth: usize, slowdown_seconds: f64, failed: u64) -> Vec<HistoryBucket> {
        let build_bucket = |second| {
            let mut bucket = HistoryBucket::default();
            bucket.second = second;
            bucket.peak_in_flight = 100 + growth * second as usize;
            bucket.max_seconds = 2.0 + slowdown_seconds * second as f64;
            bucket.failed = failed;
            bucket
        };
        (0..=5).map(build_bucket).collect()
    }

    #[test]
    fn accumulation_requires_growth_with_slowdown_or_timeouts() {
        assert!(is_accumulating(&build_history(50, 0.5, 0), 5, 0));
        assert!(is_accumulating(&build_history(50, 0.0, 100), 5, 200));
        assert!(!is_accumulating(&build_history(50, 0.0, 0), 5, 0));
        assert!(!is_accumulating(&build_history(50, 0.0, 100), 5, 1));
        assert!(!is_accumulating(&build_history(0, 0.5, 100), 5, 200));
        assert!(!is_accumulating(&build_history(50, 0.5, 0), 60, 0));
    }
}
