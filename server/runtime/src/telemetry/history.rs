//! Per-second counts for the last five minutes.

use std::{collections::VecDeque, ops::Range};

use serde::Serialize;
use tonic::Code;

use super::outcome::CallOutcome;

const RETENTION_SECONDS: u64 = 300;

/// One second of history. The field names are part of `/status.json`.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct HistoryBucket {
    /// Seconds since the server started.
    pub(crate) second: u64,
    ok: u64,
    pub(crate) failed: u64,
    refused: u64,
    /// `mean_seconds` and `max_seconds` exclude refused and long-lived calls.
    mean_seconds: f64,
    pub(crate) max_seconds: f64,
    #[serde(skip)]
    timed_count: u64,
    #[serde(skip)]
    total_seconds: f64,
    pub(super) peak_queued: usize,
    pub(crate) peak_in_flight: usize,
}

#[derive(Default)]
pub(super) struct History {
    /// Only the seconds that had activity.
    buckets: VecDeque<HistoryBucket>,
}

impl History {
    /// Returns the bucket of `second`. Buckets more than five minutes older are removed.
    pub(super) fn get_bucket(&mut self, second: u64) -> &mut HistoryBucket {
        self.buckets.retain(|old| old.second + RETENTION_SECONDS >= second);
        let index = self
            .buckets
            .binary_search_by_key(&second, |bucket| bucket.second)
            .unwrap_or_else(|index| {
                self.buckets.insert(index, HistoryBucket::new(second));
                index
            });
        &mut self.buckets[index]
    }

    pub(super) fn record_depths(&mut self, seconds: Range<u64>, queued: usize, in_flight: usize) {
        for second in seconds.rev().take(RETENTION_SECONDS as usize) {
            self.get_bucket(second).record_depths(queued, in_flight);
        }
    }

    pub(super) fn list_buckets(&mut self, current_second: u64) -> Vec<HistoryBucket> {
        self.get_bucket(current_second);
        self.buckets.iter().copied().collect()
    }
}

impl HistoryBucket {
    pub(super) fn new(second: u64) -> Self {
        Self { second, ..Self::default() }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.ok += other.ok;
        self.failed += other.failed;
        self.refused += other.refused;
        self.timed_count += other.timed_count;
        self.total_seconds += other.total_seconds;
        self.mean_seconds = self.total_seconds / self.timed_count.max(1) as f64;
        self.max_seconds = self.max_seconds.max(other.max_seconds);
        self.record_depths(other.peak_queued, other.peak_in_flight);
    }

    pub(super) fn record_outcome(&mut self, outcome: &CallOutcome) {
        match (outcome.refusal, outcome.code) {
            (Some(_), _) => return self.refused += 1,
            (_, Code::Ok) => self.ok += 1,
            _ => self.failed += 1,
        }
        if let Some(phases) = outcome.phases.filter(|_| !outcome.is_long_lived) {
            let seconds = phases.total().as_secs_f64();
            self.timed_count += 1;
            self.total_seconds += seconds;
            self.max_seconds = self.max_seconds.max(seconds);
        }
    }

    pub(super) fn record_depths(&mut self, queued: usize, in_flight: usize) {
        self.peak_queued = self.peak_queued.max(queued);
        self.peak_in_flight = self.peak_in_flight.max(in_flight);
    }
}
