//! Records every call of one thread, in memory that does not grow with the call count.

use std::{collections::VecDeque, mem};

use raincheck_wire::status::Code;

use super::{
    call::AttemptKind, config::RunConfig, control::ProgressUpdate, live_metrics::MetricBatch,
    liveness::LivenessTracker, outcome::AttemptOutcome, traces::Traces,
};
use crate::{
    load::{Nanos, ScheduledCall, to_nanos, to_seconds},
    report::{BlockReason, CheckCounts, Measurements, Stats, StreamStats, Timeline, TracedCall},
};

const PEAK_WINDOW: Nanos = 10_000_000;

pub(super) struct Recorder<'a> {
    config: &'a RunConfig,
    /// When measuring starts. With skipped calls, that is unknown until a measured one is due.
    warmup: Nanos,
    methods: Vec<Stats>,
    measurements: Measurements,
    /// The batches of attempts within the peak window, and their sum.
    recent: (VecDeque<(Nanos, u64)>, u64),
    last_ok_at: Nanos,
    last_streamed_at: Nanos,
    progress: ProgressUpdate,
    /// Set if metrics are exported.
    metric_batch: Option<MetricBatch>,
    liveness: LivenessTracker,
    pub(super) traces: Traces,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(config: &'a RunConfig) -> Self {
        let methods = config.workload.methods().iter().map(|method| Stats {
            stream: (method.client_streams || method.server_streams).then(StreamStats::default),
            checks: (method.expectations.checks.iter())
                .map(|check| CheckCounts { check: check.source.clone(), passed: 0, failed: 0 })
                .collect(),
            ..Stats::default()
        });
        let timeline = Timeline::new(config.interval);
        Self {
            config,
            warmup: match config.load.skipped_count {
                0 => to_nanos(config.load.warmup),
                _ => Nanos::MAX,
            },
            methods: methods.collect(),
            measurements: Measurements { timeline, ..Measurements::default() },
            recent: Default::default(),
            last_ok_at: 0,
            last_streamed_at: 0,
            progress: ProgressUpdate::default(),
            metric_batch: config.metrics.is_some().then(MetricBatch::default),
            liveness: LivenessTracker::default(),
            traces: Traces::new(config.trace_sample_ratio, config.connector.target()),
        }
    }

    pub(super) fn get_measured_stats(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
    ) -> Option<&mut Stats> {
        due.is_measured.then(|| &mut self.methods[method_index])
    }

    /// Records that a call started, `lag` later than it could have.
    pub(super) fn record_call_start(&mut self, due: ScheduledCall, lag: Nanos) {
        self.progress.in_flight_change += 1;
        self.progress.max_lag = self.progress.max_lag.max(lag);
        if due.is_measured {
            self.warmup = self.warmup.min(due.at);
            self.measurements.generator.send_lag_ms.record(lag);
            if let Some(batch) = &mut self.metric_batch {
                batch.send_lag.record(lag);
            }
        }
    }

    /// Records that a step after the first is due.
    pub(super) fn record_step_start(&mut self) {
        self.progress.in_flight_change += 1;
    }

    /// Records that an attempt was sent.
    pub(super) fn record_attempt_start(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        kind: AttemptKind,
        now: Nanos,
    ) {
        if !due.is_measured {
            return;
        }
        let stats = &mut self.methods[method_index];
        stats.attempts.sent += 1;
        stats.attempts.retries += u64::from(kind == AttemptKind::Retry);
        stats.attempts.resent += u64::from(kind == AttemptKind::TransparentRetry);
        if let Some(stream) = &mut stats.stream {
            stream.messages_sent +=
                u64::from(!self.config.workload.methods()[method_index].client_streams);
        }
        let (batches, sum) = &mut self.recent;
        match batches.back_mut() {
            Some((at, count)) if *at == now => *count += 1,
            _ => batches.push_back((now, 1)),
        }
        *sum += 1;
        while let Some((_, count)) = batches.pop_front_if(|(at, _)| *at + PEAK_WINDOW <= now) {
            *sum -= count;
        }
        self.measurements.peak_sent_in_10ms = self.measurements.peak_sent_in_10ms.max(*sum);
    }

    /// Records the end of an attempt, which last sent or received a message at `streamed_at`.
    pub(super) fn record_attempt_end(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        streamed_at: Nanos,
        outcome: &AttemptOutcome,
    ) {
        if due.is_measured {
            self.methods[method_index].attempts.refused += u64::from(outcome.refusal().is_some());
            self.last_streamed_at = self.last_streamed_at.max(streamed_at);
        }
    }

    /// Records the end of a call whose first attempt was sent at `sent_at`.
    pub(super) fn record_call_end(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        sent_at: Nanos,
        now: Nanos,
        outcome: &AttemptOutcome,
    ) {
        let latency = now - due.at;
        let is_ok = outcome.is_success();
        self.progress.in_flight_change -= 1;
        self.progress.calls.record(is_ok);
        if is_ok {
            self.progress.latency.record(latency);
        }
        self.liveness.record_outcome(outcome, sent_at, now);
        let metadata = &self.config.workload.methods()[method_index].metadata;
        if !is_ok && self.progress.sample_error.is_none() {
            let message = metadata.redact(&outcome.message());
            self.progress.sample_error = Some(format!("{}: {message}", outcome.status_name()));
        }
        if !due.is_measured {
            self.measurements.generator.warmup_overhang_s +=
                to_seconds(now.saturating_sub(self.warmup.max(due.at)));
            return;
        }
        let name = &self.config.workload.methods()[method_index].name;
        if let Some(trace_id) = self.traces.end_trace(due, name, outcome.code) {
            let method = name.clone();
            let status = outcome.status_name().into();
            let call =
                TracedCall { trace_id, method, status, latency_ms: to_seconds(latency) * 1e3 };
            call.insert_into_slowest(&mut self.measurements.slowest_traced);
        }
        if let Some(batch) = &mut self.metric_batch {
            batch.record_call(method_index, outcome.status_name(), is_ok, latency);
        }
        let stats = &mut self.methods[method_index];
        let timeline = &mut self.measurements.timeline;
        let interval = timeline.get_interval_at(due.at.saturating_sub(self.warmup));
        stats.calls.record(is_ok);
        stats.service_time_ms.record(now - sent_at);
        interval.calls.record(is_ok);
        interval.latency_ms.record(latency);
        if is_ok {
            stats.ok_latency_ms.record(latency);
            timeline.get_interval_at(now.saturating_sub(self.warmup)).ended_ok += 1;
            self.last_ok_at = now;
            if outcome.code != Code::Ok {
                stats.record_expected_status(outcome.status_name(), 1);
            }
        } else {
            stats.failed_latency_ms.record(latency);
            interval.failed_latency_ms.record(latency);
            // Only a check fails a call whose status is OK.
            interval.failed_checks += u64::from(outcome.code == Code::Ok);
            stats.record_error(outcome.status_name(), &outcome.message(), 1);
            if let Some(reason) = outcome.refusal() {
                stats.refused.record(&reason, 1);
                interval.refused += 1;
            }
        }
    }

    pub(super) fn record_unsent(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        block_reason: BlockReason,
    ) {
        self.progress.calls.record_unsent();
        if !matches!(
            block_reason,
            BlockReason::Generator | BlockReason::Request | BlockReason::Concurrency
        ) {
            self.liveness.record_unanswered(due.at);
        }
        self.traces.end_trace(
            due,
            &self.config.workload.methods()[method_index].name,
            Code::Cancelled,
        );
        if due.is_measured {
            self.warmup = self.warmup.min(due.at);
            self.methods[method_index].calls.record_unsent();
            self.measurements
                .timeline
                .get_interval_at(due.at.saturating_sub(self.warmup))
                .calls
                .record_unsent();
            *self.measurements.generator.unsent.entry(block_reason).or_default() += 1;
            if let Some(batch) = &mut self.metric_batch {
                batch.record_unsent(method_index);
            }
        }
    }

    /// Records a started call as unsent, because one of its messages could not be encoded.
    pub(super) fn record_encode_failure(
        &mut self,
        due: ScheduledCall,
        method_index: usize,
        error: &str,
    ) {
        self.progress.in_flight_change -= 1;
        self.record_unsent(due, method_index, BlockReason::Request);
        let name = &self.config.workload.methods()[method_index].name;
        let first = &mut self.measurements.generator.request_error;
        first.get_or_insert_with(|| format!("{name}: {error}"));
    }

    /// Records that due calls were blocked between `from` and `until`.
    pub(super) fn record_blocked_time(
        &mut self,
        block_reason: BlockReason,
        from: Nanos,
        until: Nanos,
    ) {
        if until > self.warmup {
            let blocked_s =
                self.measurements.generator.held_back_s.entry(block_reason).or_default();
            *blocked_s += to_seconds(until - from.max(self.warmup));
        }
    }

    /// Records that the thread did not run between `from` and `until`.
    pub(super) fn record_stall(&mut self, from: Nanos, until: Nanos) {
        let longest = &mut self.measurements.generator.longest_stall_s;
        *longest = longest.max(to_seconds(until.saturating_sub(from.max(self.warmup))));
    }

    /// Also submits the live metrics of the same period.
    pub(super) fn take_progress(&mut self) -> ProgressUpdate {
        if let Some((metrics, batch)) = self.config.metrics.as_ref().zip(self.metric_batch.as_mut())
        {
            batch.in_flight_change = self.progress.in_flight_change;
            metrics.submit_batch(mem::take(batch));
        }
        mem::take(&mut self.progress)
    }

    /// Records whether the server was unresponsive when the load ended.
    pub(super) fn check_liveness(
        &mut self,
        load_end: Nanos,
        concurrency: Option<usize>,
        is_unreachable: bool,
    ) {
        let outage_start = self.liveness.find_outage_start(load_end, concurrency, is_unreachable);
        self.measurements.unresponsive_from_s =
            outage_start.map(|start| to_seconds(start.saturating_sub(self.warmup)));
    }

    pub(super) fn finish(self, load_end: Nanos, lost_connections: u64) -> Measurements {
        let mut measurements = self.measurements;
        for (method, mut stats) in self.config.workload.methods().iter().zip(self.methods) {
            stats.rewrite_server_text(|text| method.metadata.redact(text));
            measurements.methods.insert(method.name.clone(), stats);
        }
        for steps in self.config.workload.methods().split_inclusive(|step| !step.has_next_step) {
            if let [first, .., last] = steps
                && measurements.methods[&first.name].calls.planned > 0
            {
                measurements.last_steps.insert(last.name.clone());
            }
        }
        let until = |last: Nanos| to_seconds(load_end.max(last).saturating_sub(self.warmup));
        measurements.load_s = until(0);
        measurements.duration_s = until(self.last_ok_at);
        measurements.streaming_s = until(self.last_streamed_at);
        measurements.generator.threads = 1;
        measurements.generator.lost_connections = lost_connections;
        measurements
    }
}
