//! What the status page shows of a caller. No admission decision depends on it.

use std::cmp::Ordering;

use serde::Serialize;

use crate::types::{Caller, Priority, RecentCounts, RefusalReason};

#[derive(Default)]
pub(super) struct CallerActivity {
    /// Calls, refusals, and those of the refusals that were due to overload.
    counts: RecentCounts<3>,
    /// The decayed cost of the calls that were offered, from a handler's start until its last hold
    /// ends. Unlike the usage that fairness charges, it is the same whatever is saturated.
    pub(super) demand_micros: f64,
}

/// A caller as listed in `/status.json`. The field names are part of that format.
#[derive(Serialize)]
pub(crate) struct TopCaller {
    #[serde(serialize_with = "serialize_caller")]
    pub(crate) name: Caller,
    #[serde(rename = "level")]
    pub(super) priority: Priority,
    /// The caller's fraction of the recent demand of all callers.
    pub(super) share: f64,
    pub(super) in_flight: u32,
    /// Its calls that have been queued for over a second.
    pub(super) delayed: u32,
    #[serde(flatten)]
    pub(super) rates: CallerRates,
}

#[derive(Serialize)]
pub(super) struct CallerRates {
    calls_per_second: f64,
    refused_per_second: f64,
    #[serde(skip)]
    overload_refusals_per_second: f64,
}

impl CallerActivity {
    pub(super) fn record_calls(&mut self, second: u64, count: u32, demand_micros: f64) {
        self.counts.add(second, [count, 0, 0]);
        self.demand_micros += demand_micros;
    }

    pub(super) fn record_refusals(&mut self, second: u64, count: u32, reason: RefusalReason) {
        self.counts.add(second, [0, count, if reason.is_overload() { count } else { 0 }]);
    }

    pub(super) fn compute_rates(&self, second: u64) -> CallerRates {
        let [calls_per_second, refused_per_second, overload_refusals_per_second] =
            self.counts.compute_rates(second);
        CallerRates { calls_per_second, refused_per_second, overload_refusals_per_second }
    }
}

impl TopCaller {
    /// Orders the caller that causes an overload first. Fair queueing makes a caller wait behind its
    /// own calls, so that is the one whose calls are refused or delayed the most.
    pub(super) fn compare_impact(&self, other: &Self) -> Ordering {
        let build_key = |Self { rates, delayed, share, .. }: &Self| {
            (rates.overload_refusals_per_second, *delayed, rates.refused_per_second, *share)
        };
        build_key(other).partial_cmp(&build_key(self)).expect("rates and shares are never NaN")
    }
}

fn serialize_caller<S: serde::Serializer>(caller: &Caller, output: S) -> Result<S::Ok, S::Error> {
    output.serialize_str(caller.name())
}
