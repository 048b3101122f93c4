//! Exports a run's metrics through OpenTelemetry while it runs.
//!
//! The SDK takes a lock for each value, which the workers would contend for. So they aggregate
//! their calls, and the main thread replays them into the SDK.

use std::{collections::BTreeMap, iter, mem, sync::Arc, time::Duration};

use opentelemetry::{
    KeyValue,
    metrics::{Counter, Histogram, Meter, UpDownCounter},
};
use parking_lot::Mutex;
use raincheck_wire::trace::{CALL_DURATION_BOUNDS, CallSummary};

use crate::{
    load::{Nanos, to_seconds},
    report::Distribution,
    request::Workload,
};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

/// The status of a call that was never sent.
const UNSENT: &str = "UNSENT";

/// What has happened since the previous batch. Only `in_flight_change` includes the warm-up.
#[derive(Default)]
pub(super) struct MetricBatch {
    /// The key is the method's index, the name of the status, and whether the call counts as OK.
    latencies: BTreeMap<(usize, &'static str, bool), Distribution>,
    /// The key is the method's index.
    unsent_counts: BTreeMap<usize, u64>,
    pub(super) send_lag: Distribution,
    pub(super) in_flight_change: i64,
}

impl MetricBatch {
    pub(super) fn record_call(
        &mut self,
        method_index: usize,
        status: &'static str,
        is_ok: bool,
        latency: Nanos,
    ) {
        self.latencies.entry((method_index, status, is_ok)).or_default().record(latency);
    }

    pub(super) fn record_unsent(&mut self, method_index: usize) {
        *self.unsent_counts.entry(method_index).or_default() += 1;
    }
}

pub(crate) struct LiveMetrics {
    workload: Arc<Workload>,
    /// Identifies the run among those that export to one collector.
    run_attributes: Vec<KeyValue>,
    pending: Mutex<MetricBatch>,
    calls: Counter<u64>,
    in_flight: UpDownCounter<i64>,
    call_duration: Histogram<f64>,
    send_lag: Histogram<f64>,
}

impl LiveMetrics {
    pub(crate) fn new(
        meter: &Meter,
        workload: Arc<Workload>,
        seed: u64,
        name: Option<&str>,
    ) -> Self {
        let build_histogram = |name, description| {
            let histogram = meter.f64_histogram(name).with_unit("s").with_description(description);
            histogram.with_boundaries(CALL_DURATION_BOUNDS.into()).build()
        };
        let name = name.map(|name| KeyValue::new("run.name", name.to_owned()));
        Self {
            workload,
            run_attributes: iter::once(KeyValue::new("run.seed", seed.to_string()))
                .chain(name)
                .collect(),
            pending: Mutex::default(),
            calls: meter
                .u64_counter("raincheck.load.calls")
                .with_unit("{call}")
                .with_description("Planned calls that have ended or were never sent")
                .build(),
            in_flight: meter
                .i64_up_down_counter("raincheck.load.calls.in_flight")
                .with_unit("{call}")
                .with_description("Calls that have started and not ended")
                .build(),
            call_duration: build_histogram(
                "raincheck.load.call.duration",
                "Time from a call's scheduled time to its end",
            ),
            send_lag: build_histogram(
                "raincheck.load.send_lag",
                "Time from when a call could have started until it did",
            ),
        }
    }

    pub(super) fn submit_batch(&self, batch: MetricBatch) {
        let mut pending = self.pending.lock();
        for (key, latencies) in &batch.latencies {
            pending.latencies.entry(*key).or_default().add(latencies);
        }
        for (method_index, count) in batch.unsent_counts {
            *pending.unsent_counts.entry(method_index).or_default() += count;
        }
        pending.send_lag.add(&batch.send_lag);
        pending.in_flight_change += batch.in_flight_change;
    }

    /// Never returns.
    pub(super) async fn flush_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(FLUSH_INTERVAL).await;
            self.flush();
        }
    }

    /// Records the submitted batches in the SDK.
    pub(super) fn flush(&self) {
        let batch = mem::take(&mut *self.pending.lock());
        for ((method_index, status, is_ok), latencies) in batch.latencies {
            let outcome = if is_ok { "ok" } else { "failed" };
            let attributes = self.build_attributes(method_index, status, outcome);
            self.calls.add(latencies.count(), &attributes);
            replay_samples(&latencies, &self.call_duration, &attributes);
        }
        for (method_index, count) in batch.unsent_counts {
            self.calls.add(count, &self.build_attributes(method_index, UNSENT, "unsent"));
        }
        replay_samples(&batch.send_lag, &self.send_lag, &self.run_attributes);
        self.in_flight.add(batch.in_flight_change, &self.run_attributes);
    }

    fn build_attributes(
        &self,
        method_index: usize,
        status: &'static str,
        outcome: &'static str,
    ) -> Vec<KeyValue> {
        let method = &self.workload.methods()[method_index].name;
        let call_attributes = CallSummary { method, status, is_error: false }.to_attributes();
        let attributes = call_attributes.chain([KeyValue::new("outcome", outcome)]);
        attributes.chain(self.run_attributes.iter().cloned()).collect()
    }
}

fn replay_samples(samples: &Distribution, histogram: &Histogram<f64>, attributes: &[KeyValue]) {
    let histogram = histogram.bind(attributes);
    for (time, count) in samples.iter_counts() {
        (0..count).for_each(|_| histogram.record(to_seconds(time)));
    }
}
