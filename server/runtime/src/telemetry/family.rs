//! Metric values in a form that both Prometheus and OpenTelemetry can export.

use opentelemetry::KeyValue;

use super::histogram::{HistogramBuckets, Metric, Series};

/// Each consumer gets the peak queue depth since its own last read.
#[derive(Clone, Copy)]
pub(crate) enum MetricsConsumer {
    Prometheus,
    OpenTelemetry,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MetricKind {
    Counter,
    Gauge,
    Histogram,
}

pub(crate) enum MetricValue {
    Number(f64),
    Histogram(HistogramBuckets),
}

/// All the samples of one metric, each with its labels.
pub(crate) struct MetricFamily {
    pub(crate) name: &'static str,
    pub(crate) unit: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: MetricKind,
    pub(crate) samples: Vec<(Vec<KeyValue>, MetricValue)>,
}

impl MetricFamily {
    pub(super) fn from_series<'a>(
        metric: &Metric,
        series: impl IntoIterator<Item = &'a Series>,
    ) -> Self {
        let Metric { name, unit, help, .. } = *metric;
        let to_sample = |series: &Series| {
            (series.labels.clone(), MetricValue::Histogram(series.counts.clone()))
        };
        Self {
            name,
            unit,
            help,
            kind: MetricKind::Histogram,
            samples: series.into_iter().map(to_sample).collect(),
        }
    }
}
