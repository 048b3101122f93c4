//! The metrics of all threads together.

use std::{mem, ops::Range, sync::Arc};

use parking_lot::Mutex;

use super::{
    family::{MetricFamily, MetricsConsumer},
    histogram::{Histogram, Metric, OtelHistogram, Series},
    history::{History, HistoryBucket},
    io_event::IoEvent,
    method_metrics::{CALL_DURATION, MethodMetrics, PHASE_DURATION},
    method_window::{MethodRates, MethodWindow},
    recent::{Counters, RecentMetrics},
};
use crate::types::RefusalReason;

#[derive(Default)]
pub(crate) struct MetricTotals {
    /// Indexed by `MethodId`.
    methods: Vec<Option<(MethodMetrics, MethodWindow)>>,
    counters: Counters,
    /// The peak queue depth since each [`MetricsConsumer`] last read it.
    queue_peaks: [usize; 2],
    custom: Vec<(Metric, Histogram)>,
    history: History,
}

impl MetricTotals {
    /// Moves the counts of `recent` here.
    pub(super) fn absorb(&mut self, recent: &mut RecentMetrics) {
        self.counters.add(&mem::take(&mut recent.counters));
        if recent.bucket_end.take().is_none() {
            return;
        }
        self.queue_peaks = self.queue_peaks.map(|peak| peak.max(recent.bucket.peak_queued));
        self.history.get_bucket(recent.bucket.second).add(&recent.bucket);
        self.methods.resize_with(self.methods.len().max(recent.methods.len()), || None);
        for (own, entry) in self.methods.iter_mut().zip(&mut recent.methods) {
            if let Some((method, sample)) = entry
                && !sample.is_empty()
            {
                let (own, window) = own.get_or_insert_with(|| {
                    (MethodMetrics::new(method.name.clone(), None), MethodWindow::default())
                });
                own.absorb(method);
                window.absorb(sample, recent.bucket.second);
            }
        }
    }

    /// Records in the history that this many calls were queued and in flight in each of `seconds`.
    pub(crate) fn record_depths(&mut self, seconds: Range<u64>, [queued, in_flight]: [usize; 2]) {
        self.history.record_depths(seconds, queued, in_flight);
    }

    pub(crate) fn take_queue_peak(&mut self, consumer: MetricsConsumer, queued: usize) -> usize {
        std::mem::replace(&mut self.queue_peaks[consumer as usize], queued).max(queued)
    }

    pub(super) fn register_histogram(
        &mut self,
        metric: Metric,
        otel_histogram: Option<&OtelHistogram>,
    ) -> Histogram {
        if let Some((_, histogram)) =
            self.custom.iter().find(|(known, _)| known.name == metric.name)
        {
            return histogram.clone();
        }
        let histogram =
            Histogram(Arc::new(Mutex::new(Series::new(&metric, Vec::new(), otel_histogram))));
        self.custom.push((metric, histogram.clone()));
        histogram
    }

    pub(crate) fn retry_count(&self) -> u64 {
        self.counters.retries
    }

    pub(crate) fn inline_call_count(&self) -> u64 {
        self.counters.inline_calls
    }

    pub(crate) fn io_events(&self) -> impl Iterator<Item = (&'static str, u64)> {
        IoEvent::NAMES.into_iter().zip(self.counters.io_events)
    }

    /// Returns the call duration, the phase durations and the user's histograms.
    pub(crate) fn collect_histograms(&self) -> impl Iterator<Item = MetricFamily> {
        let methods = || self.methods.iter().flatten().map(|(method, _)| method);
        let calls = methods().flat_map(|method| &method.by_code).map(|(_, series)| series);
        let phases = methods().flat_map(|method| &method.by_phase);
        let built_in = [
            MetricFamily::from_series(&CALL_DURATION, calls),
            MetricFamily::from_series(&PHASE_DURATION, phases),
        ];
        let custom = self
            .custom
            .iter()
            .map(|(metric, histogram)| MetricFamily::from_series(metric, [&*histogram.0.lock()]));
        built_in.into_iter().chain(custom)
    }

    pub(crate) fn list_history(&mut self, second: u64) -> Vec<HistoryBucket> {
        self.history.list_buckets(second)
    }

    pub(crate) fn refusals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        RefusalReason::ALL.into_iter().map(RefusalReason::name).zip(self.counters.refusals)
    }

    /// Returns the rates of the methods that have had a call recently.
    pub(crate) fn compute_rates(&self, second: u64) -> Vec<MethodRates> {
        let methods = self.methods.iter().flatten();
        methods.filter_map(|(method, window)| window.compute_rates(&method.name, second)).collect()
    }
}
