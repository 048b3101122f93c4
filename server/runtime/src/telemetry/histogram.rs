//! Histograms that take a few nanoseconds to record into.
//!
//! The OpenTelemetry SDK can neither be read on demand nor accept aggregated counts. The admin port
//! therefore reads these histograms, and values are also recorded in the SDK only if the user
//! exports metrics.

use std::{mem, sync::Arc};

use opentelemetry::{
    KeyValue,
    metrics::{BoundHistogram, Meter},
};
use parking_lot::Mutex;

pub(super) type OtelHistogram = opentelemetry::metrics::Histogram<f64>;

/// Describes a histogram. See [`Control::histogram`](crate::Control::histogram).
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    /// In OpenTelemetry's style, such as `shop.order.duration`.
    pub name: &'static str,
    /// `s`, `By`, or a count such as `{order}`.
    pub unit: &'static str,
    /// One line on what it measures.
    pub help: &'static str,
    /// The upper bound of each bucket, in ascending order.
    pub bounds: &'static [f64],
}

impl Metric {
    /// Bounds for durations in seconds, from 25 µs to a minute.
    pub const SECONDS: &[f64] = raincheck_wire::trace::DURATION_BOUNDS;

    /// Must not be called under a server lock: it takes an SDK lock, which the SDK also holds while
    /// it runs the gauge callbacks.
    pub(super) fn build_otel_histogram(&self, meter: &Meter) -> OtelHistogram {
        let histogram = meter.f64_histogram(self.name).with_unit(self.unit);
        histogram.with_description(self.help).with_boundaries(self.bounds.into()).build()
    }
}

/// A user-defined histogram, served and exported with the server's own metrics.
#[derive(Clone, Debug)]
pub struct Histogram(pub(super) Arc<Mutex<Series>>);

impl Histogram {
    /// Records one value.
    pub fn record(&self, value: f64) {
        self.0.lock().record(value);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct HistogramBuckets {
    pub(crate) bounds: &'static [f64],
    /// One count for each bound, and one for values above the last bound.
    pub(crate) buckets: Vec<u64>,
    pub(crate) sum: f64,
}

/// One histogram under one set of labels.
#[derive(Debug)]
pub(super) struct Series {
    pub(super) counts: HistogramBuckets,
    pub(super) labels: Vec<KeyValue>,
    otel_histogram: Option<BoundHistogram<f64>>,
}

impl Series {
    pub(super) fn new(
        metric: &Metric,
        labels: Vec<KeyValue>,
        otel_histogram: Option<&OtelHistogram>,
    ) -> Self {
        let otel_histogram = otel_histogram.map(|otel_histogram| otel_histogram.bind(&labels));
        Self { counts: HistogramBuckets::new(metric.bounds), labels, otel_histogram }
    }

    pub(super) fn record(&mut self, value: f64) {
        let HistogramBuckets { bounds, buckets, sum } = &mut self.counts;
        let bucket = bounds.iter().take_while(|bound| value > **bound).count();
        buckets[bucket] += 1;
        *sum += value;
        self.otel_histogram.as_ref().inspect(|otel_histogram| otel_histogram.record(value));
    }
}

impl HistogramBuckets {
    fn new(bounds: &'static [f64]) -> Self {
        Self { bounds, buckets: vec![0; bounds.len() + 1], sum: 0.0 }
    }

    /// Moves the counts of `other` here.
    pub(super) fn absorb(&mut self, other: &mut Self) {
        for (count, added) in self.buckets.iter_mut().zip(&mut other.buckets) {
            *count += mem::take(added);
        }
        self.sum += mem::take(&mut other.sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn histogram_uses_inclusive_bounds() {
        let metric = Metric { name: "test", unit: "s", help: "", bounds: &[1.0, 3.0] };
        let mut series = Series::new(&metric, Vec::new(), None);
        [1.0, 2.0, 3.0, 9.0].into_iter().for_each(|value| series.record(value));
        assert_eq!((&series.counts.buckets[..], series.counts.sum), (&[1, 2, 1][..], 15.0));
    }
}
