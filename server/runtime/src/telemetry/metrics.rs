//! The server's call metrics. Each call is counted once, with the status that its client received.
//!
//! Each I/O thread records under a lock of its own. Its counts are added to the totals when those are
//! read, and when any thread records the first call of a new second.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    histogram::{Histogram, Metric},
    history::HistoryBucket,
    io_event::IoEvent,
    method_metrics::OtelExport,
    outcome::CallOutcome,
    recent::RecentMetrics,
    totals::MetricTotals,
};
use crate::types::MethodId;

pub(crate) struct ServerMetrics {
    started: Instant,
    /// Set if the user exports metrics.
    export: OnceLock<OtelExport>,
    /// Lock order: this, then `totals`, then the lock of a thread.
    threads: Mutex<Vec<Arc<ThreadMetrics>>>,
    totals: Mutex<MetricTotals>,
}

/// Aligned, so that no two threads write to one cache line.
#[repr(align(128))]
pub(crate) struct ThreadMetrics {
    recent: Mutex<RecentMetrics>,
    server: Weak<ServerMetrics>,
}

impl ServerMetrics {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            started: now,
            export: OnceLock::new(),
            threads: Mutex::default(),
            totals: Mutex::default(),
        }
    }

    /// Must be called before any thread is added.
    pub(crate) fn set_export(&self, export: OtelExport) {
        self.export.get_or_init(|| export);
    }

    pub(crate) fn add_thread(self: &Arc<Self>) -> Arc<ThreadMetrics> {
        let recent =
            RecentMetrics { export: self.export.get().cloned(), ..RecentMetrics::default() };
        let thread =
            Arc::new(ThreadMetrics { recent: Mutex::new(recent), server: Arc::downgrade(self) });
        self.threads.lock().push(thread.clone());
        thread
    }

    pub(crate) fn compute_uptime(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.started)
    }

    /// Returns the totals, including all that the threads have recorded.
    pub(crate) fn collect_totals(&self) -> MutexGuard<'_, MetricTotals> {
        let threads = self.threads.lock();
        let mut totals = self.totals.lock();
        threads.iter().for_each(|thread| totals.absorb(&mut thread.recent.lock()));
        totals
    }

    pub(crate) fn register_histogram(&self, metric: Metric) -> Histogram {
        let otel_histogram =
            self.export.get().map(|export| metric.build_otel_histogram(&export.meter));
        self.totals.lock().register_histogram(metric, otel_histogram.as_ref())
    }
}

impl ThreadMetrics {
    /// `resolve_label` returns the id and name under which an outcome is counted. It is called only
    /// for a method that the thread has not counted under its own name before.
    pub(crate) fn record_outcomes(
        &self,
        outcomes: &[CallOutcome],
        now: Instant,
        resolve_label: impl Fn(&CallOutcome) -> (MethodId, Arc<str>),
    ) {
        let mut recent = self.lock_for_second(now);
        outcomes.iter().for_each(|outcome| recent.record(outcome, &resolve_label));
    }

    pub(crate) fn record_depths(&self, queued: usize, in_flight: usize, now: Instant) {
        self.lock_for_second(now).bucket.record_depths(queued, in_flight);
    }

    pub(crate) fn record_event(&self, event: IoEvent) {
        self.recent.lock().counters.io_events[event as usize] += 1;
    }

    fn lock_for_second(&self, now: Instant) -> MutexGuard<'_, RecentMetrics> {
        let recent = self.recent.lock();
        if recent.bucket_end.is_some_and(|end| now < end) {
            return recent;
        }
        let Some(server) = self.server.upgrade() else { return recent };
        // A thread whose counts another has just taken must not take that one's in turn.
        let must_collect = recent.bucket_end.is_some()
            || now >= server.started + Duration::from_secs(recent.bucket.second + 2);
        drop(recent);
        if must_collect {
            drop(server.collect_totals());
        }
        let second = server.compute_uptime(now).as_secs();
        let mut recent = self.recent.lock();
        recent.bucket = HistoryBucket::new(second);
        recent.bucket_end = Some(server.started + Duration::from_secs(second + 1));
        recent
    }
}
