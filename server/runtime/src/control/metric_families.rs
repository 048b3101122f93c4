//! Every metric of a server, defined once for Prometheus and for OpenTelemetry.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use opentelemetry::{KeyValue, metrics::Meter};
use opentelemetry_semantic_conventions::attribute::RPC_METHOD;
use parking_lot::Mutex;

use super::state::ServerState;
use crate::{
    registry::InFlightCounts,
    telemetry::{MetricFamily, MetricKind, MetricValue, MetricsConsumer, OtelExport},
};

pub(crate) fn collect_metric_families(
    state: &ServerState,
    consumer: MetricsConsumer,
) -> Vec<MetricFamily> {
    use MetricKind::{Counter, Gauge};
    let now = Instant::now();
    let stats = state.collect_stats();
    let limits = state.admission().limits();
    let counts = InFlightCounts::collect_counts(state.connections(), now);
    let pool = state.handler_pool().collect_stats();
    let method_limits = state.admission().list_method_limits(now);
    let connection_limit = state.read_connection_limit();
    let mut metrics = state.metrics().collect_totals();
    let peak = metrics.take_queue_peak(consumer, stats.queued);
    let single_sample = |value: f64| vec![(Vec::new(), MetricValue::Number(value))];
    let count = |value: usize| single_sample(value as f64);
    let limit_values = [
        ("connections", connection_limit),
        ("queue", limits.queue),
        ("in-flight", limits.max_in_flight),
        ("long-lived", limits.max_long_lived),
        ("buffered-bytes", limits.max_buffered_bytes),
        ("handlers", pool.max_threads),
    ];
    let limit_samples =
        label_values("bound", limit_values.map(|(name, limit)| (name, limit as f64)));
    let refusals =
        label_values("reason", metrics.refusals().map(|(name, count)| (name, count as f64)));
    let io_events =
        label_values("event", metrics.io_events().map(|(name, count)| (name, count as f64)));

    #[rustfmt::skip]
    let numbers = [
        ("raincheck.server.serving", "", Gauge, count(state.is_serving().into()), "1 while health checks report SERVING"),
        ("raincheck.server.connections", "{connection}", Gauge, count(stats.connections), "Open connections"),
        ("raincheck.server.queue.depth", "{call}", Gauge, count(stats.queued), "Calls waiting for a handler"),
        ("raincheck.server.queue.peak", "{call}", Gauge, count(peak), "The greatest queue depth since the last scrape"),
        ("raincheck.server.calls.in_flight", "{call}", Gauge, count(stats.in_flight), "Calls with a permit, other than long-lived ones"),
        ("raincheck.server.calls.long_lived", "{call}", Gauge, count(stats.long_lived), "Open long polls and streams"),
        ("raincheck.server.calls.held", "{call}", Gauge, count(counts.held), "Calls waiting for a hold, other than long-lived ones"),
        ("raincheck.server.calls.outlived", "{call}", Gauge, count(counts.orphaned), "Calls whose hold or handler outlives their response or cancellation"),
        ("raincheck.server.hold.oldest_age", "s", Gauge, single_sample(counts.oldest_hold_seconds), "The age of the oldest open hold, other than on long-lived calls"),
        ("raincheck.server.buffered", "By", Gauge, count(stats.buffered_bytes), "Requests and unsent responses in memory"),
        ("raincheck.server.refusals", "{call}", Counter, refusals, "Calls refused before their handler ran"),
        ("raincheck.server.retries", "{call}", Counter, single_sample(metrics.retry_count() as f64), "Calls that arrived as a retry"),
        ("raincheck.server.io.inline_calls", "{call}", Counter, single_sample(metrics.inline_call_count() as f64), "Calls that were passed to an I/O thread instead of the queue"),
        ("raincheck.server.io.events", "{event}", Counter, io_events, "Actions of the I/O threads' scheduling rules"),
        ("raincheck.server.limit", "", Gauge, limit_samples, "The current limits"),
        ("raincheck.server.method.limit", "{call}", Gauge, label_values(RPC_METHOD, method_limits), "A method's adaptive limit on calls in flight, while it is engaged"),
        ("raincheck.server.handler.threads", "{thread}", Gauge, count(pool.threads), "Handler threads, idle ones included"),
        ("raincheck.server.handler.target", "{thread}", Gauge, count(pool.target), "Handler threads that may run concurrently"),
        ("raincheck.server.handler.cpu", "s", Counter, single_sample(pool.cpu_seconds), "Time that handler threads have computed"),
        ("raincheck.server.handler.blocked", "s", Counter, single_sample(pool.blocked_seconds), "Time that handler threads have been blocked in calls"),
    ];
    let numbers = numbers.map(|(name, unit, kind, samples, help)| MetricFamily {
        name,
        unit,
        help,
        kind,
        samples,
    });
    metrics.collect_histograms().chain(numbers).collect()
}

fn label_values(
    label: &'static str,
    values: impl IntoIterator<Item = (impl Into<opentelemetry::Value>, f64)>,
) -> Vec<(Vec<KeyValue>, MetricValue)> {
    values
        .into_iter()
        .map(|(name, value)| (vec![KeyValue::new(label, name)], MetricValue::Number(value)))
        .collect()
}

/// Registers every counter and gauge with `meter`. Histograms are exported as they are recorded.
pub(crate) fn register_instruments(meter: Meter, state: &Arc<ServerState>) {
    let cache = Arc::new(FamilyCache { state: Arc::downgrade(state), previous: Mutex::new(None) });
    for MetricFamily { name, unit, help, kind, .. } in
        collect_metric_families(state, MetricsConsumer::OpenTelemetry)
    {
        let cache = cache.clone();
        let observe = move |observer: &dyn opentelemetry::metrics::AsyncInstrument<f64>| {
            cache.visit_numbers(name, |value, labels| observer.observe(value, labels));
        };
        match kind {
            MetricKind::Counter => {
                _ = meter
                    .f64_observable_counter(name)
                    .with_unit(unit)
                    .with_description(help)
                    .with_callback(observe)
                    .build()
            }
            MetricKind::Gauge => {
                _ = meter
                    .f64_observable_gauge(name)
                    .with_unit(unit)
                    .with_description(help)
                    .with_callback(observe)
                    .build()
            }
            MetricKind::Histogram => {}
        }
    }
    let export = OtelExport::new(meter);
    state.metrics().set_export(export);
}

/// The SDK calls each instrument's callback in turn, so one collection is cached for all of them.
struct FamilyCache {
    state: Weak<ServerState>,
    previous: Mutex<Option<(Instant, Vec<MetricFamily>)>>,
}

impl FamilyCache {
    const SNAPSHOT_TTL: Duration = Duration::from_millis(50);

    fn visit_numbers(&self, name: &str, visit: impl Fn(f64, &[KeyValue])) {
        let Some(state) = self.state.upgrade() else { return };
        let mut previous = self.previous.lock();
        if previous
            .as_ref()
            .is_none_or(|(collected_at, _)| collected_at.elapsed() > Self::SNAPSHOT_TTL)
        {
            let families = collect_metric_families(&state, MetricsConsumer::OpenTelemetry);
            *previous = Some((Instant::now(), families));
        }
        let families = previous.iter().flat_map(|(_, families)| families);
        for (labels, value) in
            families.filter(|family| family.name == name).flat_map(|family| &family.samples)
        {
            if let MetricValue::Number(value) = value {
                visit(*value, labels);
            }
        }
    }
}
