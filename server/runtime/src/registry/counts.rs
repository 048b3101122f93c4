//! Counts the calls in flight by phase.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::connection_registry::ConnectionRegistry;

/// A call that has been queued for this long is delayed, which shows an overload.
const DELAY_THRESHOLD: Duration = Duration::from_secs(1);

/// Counts of the calls in flight, excluding long-lived ones. The serialized names are part of
/// `/status.json`.
#[derive(Default, serde::Serialize)]
pub(crate) struct InFlightCounts {
    /// Calls that wait for a handler thread or in a backlog.
    queued: usize,
    oldest_queued_seconds: f64,
    pub(crate) running: usize,
    pub(crate) waiting: usize,
    pub(crate) held: usize,
    /// Calls that were responded to or cancelled, but whose handler or hold has not ended.
    #[serde(rename = "outlived")]
    pub(crate) orphaned: usize,
    pub(crate) oldest_hold_seconds: f64,
    /// The number of delayed calls, by `CallerId` and by `MethodId`.
    #[serde(skip)]
    pub(crate) delayed_by_caller: HashMap<u32, u32>,
    #[serde(skip)]
    pub(crate) delayed_by_method: HashMap<u32, u32>,
    /// The number of calls that are held or waiting, by `MethodId`.
    #[serde(skip)]
    pub(crate) waiting_by_method: HashMap<u32, u32>,
}

impl InFlightCounts {
    pub(crate) fn collect_counts(connections: &ConnectionRegistry, now: Instant) -> Self {
        let mut counts = Self::default();
        let mut oldest_hold = Duration::ZERO;
        connections.visit_calls(|entry, call| {
            if call.is_long_lived {
                return;
            }
            if call.phase == "queued" {
                let age = now.saturating_duration_since(entry.call.arrival);
                counts.queued += 1;
                counts.oldest_queued_seconds = counts.oldest_queued_seconds.max(age.as_secs_f64());
                if age >= DELAY_THRESHOLD {
                    *counts.delayed_by_caller.entry(entry.caller.0).or_default() += 1;
                    *counts.delayed_by_method.entry(entry.method.0).or_default() += 1;
                }
            } else if call.phase != "running" {
                *counts.waiting_by_method.entry(entry.method.0).or_default() += 1;
            }
            counts.running += usize::from(call.phase == "running");
            counts.waiting += usize::from(call.phase == "waiting");
            counts.held += usize::from(call.phase == "held");
            counts.orphaned += usize::from(call.is_cancelled);
            let ages = call.holds.iter().map(|(.., since)| now.saturating_duration_since(*since));
            oldest_hold = ages.fold(oldest_hold, Duration::max);
        });
        Self { oldest_hold_seconds: oldest_hold.as_secs_f64(), ..counts }
    }
}
