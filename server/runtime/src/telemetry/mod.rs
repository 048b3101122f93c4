//! Records completed calls: metrics, spans and the slow-call log.
//!
//! A connection reports each call once, as a [`CallOutcome`]. `control` exports the results.

mod family;
mod histogram;
mod history;
mod io_event;
mod method_metrics;
mod method_window;
mod metrics;
mod outcome;
mod recent;
mod sketch;
mod slow_log;
mod totals;
mod trace;

pub use self::histogram::{Histogram, Metric};
pub(crate) use self::{
    family::{MetricFamily, MetricKind, MetricValue, MetricsConsumer},
    history::HistoryBucket,
    io_event::IoEvent,
    method_metrics::OtelExport,
    method_window::MethodRates,
    metrics::{ServerMetrics, ThreadMetrics},
    outcome::{CallOutcome, PhaseDurations},
    slow_log::SlowLog,
    trace::Trace,
};
