//! The configuration of a run, and its division among threads.

use std::{sync::Arc, time::Duration};

use raincheck_wire::connect::Connector;

use super::{live_metrics::LiveMetrics, outcome::RetryPolicy};
use crate::{load::Load, request::Workload};

/// The configuration of one run, or of one probe of a capacity search.
#[derive(Clone)]
pub(crate) struct RunConfig {
    pub(crate) connector: Connector,
    pub(crate) workload: Arc<Workload>,
    pub(crate) load: Load,
    /// At least one for each thread. `None` connects each thread to each replica.
    pub(crate) connections: Option<usize>,
    pub(crate) threads: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) max_in_flight: usize,
    pub(crate) retry: RetryPolicy,
    pub(crate) seed: u64,
    /// The fraction of calls to trace.
    pub(crate) trace_sample_ratio: f64,
    /// Set if metrics are exported.
    pub(crate) metrics: Option<Arc<LiveMetrics>>,
    /// Added to every call index, so that a probe does not repeat an earlier probe's template
    /// values.
    pub(crate) first_index: u64,
    /// The width of the timeline's intervals, if the user set `--interval`.
    pub(crate) interval: Option<Duration>,
}

impl RunConfig {
    pub(super) fn count_connections(&self, replica_count: usize) -> usize {
        self.connections.unwrap_or(self.threads * replica_count)
    }
}

/// Identifies one worker thread's shard of the load.
#[derive(Clone, Copy)]
pub(super) struct ThreadShard {
    pub(super) thread_index: usize,
    pub(super) thread_count: usize,
}

impl ThreadShard {
    /// This thread's part of `total`. The parts of all threads sum to exactly `total`.
    pub(super) fn portion_of(self, total: u64) -> u64 {
        let thread_count = self.thread_count as u64;
        total / thread_count + u64::from((self.thread_index as u64) < total % thread_count)
    }
}
