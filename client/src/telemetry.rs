//! A call's span, a span for each of its attempts, and its metrics.

use std::{sync::Arc, time::Instant};

use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    metrics::{Counter, Histogram, Meter},
    trace::{SpanKind, TraceContextExt},
};
use opentelemetry_semantic_conventions::metric::RPC_CLIENT_CALL_DURATION;
use raincheck_wire::{
    connect::{Address, Connector},
    refusal::REFUSED,
    status,
    trace::{self, CallSummary, OTHER_METHOD, RPC_SYSTEM, Sampling, ShouldSample},
};
use smallvec::SmallVec;
use tonic::Code;
use tracing::{Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::failure::Failure;

/// A channel's tracing and metrics settings.
#[derive(Default)]
pub(crate) struct Telemetry {
    pub(crate) sampler: Option<Box<dyn ShouldSample>>,
    pub(crate) instruments: Option<Arc<Instruments>>,
    /// `server.address` and `server.port`.
    server_attributes: Vec<KeyValue>,
}

#[derive(Clone)]
pub(crate) struct Instruments {
    duration: Histogram<f64>,
    retries: Counter<u64>,
    server_attributes: Vec<KeyValue>,
}

/// Records a call's span and metrics on drop. The status is `CANCELLED` unless `call_span.code` was
/// set.
pub(crate) struct CallRecorder {
    pub(crate) call_span: SpanGuard,
    /// The attempt that committed the call.
    pub(crate) committed_attempt: Option<Box<SpanGuard>>,
    context: Option<Context>,
    instruments: Option<Arc<Instruments>>,
    /// For the spans of attempts. Empty unless the call is sampled.
    server_attributes: Vec<KeyValue>,
    /// The address that a sampled call contacted last.
    peer_attributes: Vec<KeyValue>,
    started_at: Instant,
    attempt_count: u64,
}

/// Ends its span when it is dropped.
pub(crate) struct SpanGuard {
    span: Span,
    method: String,
    pub(crate) code: Code,
}

impl Telemetry {
    /// Several targets have no common host, so their `server.address` is the whole list.
    pub(crate) fn with_targets(mut self, connectors: &[Connector]) -> Self {
        self.server_attributes = if let [connector] = connectors {
            let (host, port) = connector.target().host_and_port();
            trace::build_server_attributes(&host, port)
        } else {
            let targets = connectors.iter().map(|connector| connector.target().to_string());
            trace::build_server_attributes(&Vec::from_iter(targets).join(","), None)
        };
        if let Some(instruments) = &mut self.instruments {
            Arc::make_mut(instruments).server_attributes.clone_from(&self.server_attributes);
        }
        self
    }
}

impl Instruments {
    pub(crate) fn new(meter: &Meter) -> Arc<Self> {
        let duration = meter.f64_histogram(RPC_CLIENT_CALL_DURATION).with_unit("s");
        let duration = duration.with_description("Time that a call took, over all its attempts");
        let retries = meter.u64_counter("raincheck.client.retries").with_unit("{attempt}");
        Arc::new(Self {
            duration: duration.with_boundaries(trace::CALL_DURATION_BOUNDS.into()).build(),
            retries: retries
                .with_description("Attempts after a call's first, hedges included")
                .build(),
            server_attributes: Vec::new(),
        })
    }
}

impl CallRecorder {
    /// Returns `None` if there is nothing to record and no trace context to propagate.
    pub(crate) fn start(
        telemetry: &Telemetry,
        path: &str,
        headers: &HeaderMap,
    ) -> Option<Box<Self>> {
        let current =
            Context::map_current(|context| context.has_active_span().then(|| context.clone()));
        if current.is_none() && telemetry.sampler.is_none() && telemetry.instruments.is_none() {
            return None;
        }
        let method = path.trim_start_matches('/');
        let sampling = match (trace::extract_span_context(headers).or(current), &telemetry.sampler)
        {
            (Some(parent), _) if parent.span().span_context().is_sampled() => {
                Some(Sampling::Record(parent))
            }
            (Some(parent), _) => Some(Sampling::Skip(parent)),
            (None, sampler) => sampler
                .as_deref()
                .map(|sampler| trace::sample(sampler, None, &SpanKind::Client, method)),
        };
        let open_span =
            || info_span!(parent: None, RPC_SYSTEM, otel.kind = "client", otel.name = method);
        let (span, context) = sampling.map(|sampling| sampling.open(open_span)).unzip();
        let span = span.unwrap_or_else(Span::none);
        let server_attributes =
            if span.is_none() { Vec::new() } else { telemetry.server_attributes.clone() };
        Some(Box::new(Self {
            call_span: SpanGuard::new(span, method),
            committed_attempt: None,
            context,
            instruments: telemetry.instruments.clone(),
            server_attributes,
            peer_attributes: Vec::new(),
            started_at: Instant::now(),
            attempt_count: 0,
        }))
    }

    /// Counts an attempt, and writes its trace context into `headers`. Returns its span if the call
    /// is sampled.
    pub(crate) fn start_attempt(&mut self, headers: &mut HeaderMap) -> Option<Box<SpanGuard>> {
        self.attempt_count += 1;
        if self.call_span.span.is_none() {
            trace::inject(self.context.as_ref()?, headers);
            return None;
        }
        let span = info_span!(
            parent: &self.call_span.span,
            "attempt",
            otel.kind = "client",
            raincheck.attempt = self.attempt_count as i64
        );
        trace::inject(&span.context(), headers);
        trace::set_attributes(&span, self.server_attributes.iter().cloned());
        Some(Box::new(SpanGuard::new(span, &self.call_span.method)))
    }

    /// Records that `attempt` was sent to `peer`.
    pub(crate) fn record_peer(&mut self, attempt: &SpanGuard, peer: &Address) {
        self.peer_attributes = match peer {
            Address::Tcp(peer) => {
                trace::build_peer_attributes(&peer.ip().to_string(), Some(peer.port()))
            }
            Address::Unix(path) => trace::build_peer_attributes(&path.to_string_lossy(), None),
        };
        trace::set_attributes(&attempt.span, self.peer_attributes.iter().cloned());
    }
}

impl Drop for CallRecorder {
    fn drop(&mut self) {
        if let Some(mut committed_attempt) = self.committed_attempt.take() {
            committed_attempt.code = self.call_span.code;
        }
        let span = &self.call_span.span;
        let summary = self.call_span.summarize();
        if !span.is_none() {
            let attributes = self.server_attributes.iter().chain(&self.peer_attributes);
            trace::set_attributes(span, attributes.cloned());
            if summary.method == OTHER_METHOD {
                span.context().span().update_name(RPC_SYSTEM);
            }
        }
        let Some(Instruments { duration, retries, server_attributes }) =
            self.instruments.as_deref()
        else {
            return;
        };
        let attributes: SmallVec<_, 6> =
            summary.to_attributes().chain(server_attributes.iter().cloned()).collect();
        duration.record(self.started_at.elapsed().as_secs_f64(), &attributes);
        if self.attempt_count > 1 {
            retries.add(self.attempt_count - 1, &attributes);
        }
    }
}

impl SpanGuard {
    fn new(span: Span, method: &str) -> Self {
        Self { span, method: method.into(), code: Code::Cancelled }
    }

    pub(crate) fn record_failure(&mut self, failure: &Failure) {
        self.code = failure.status.code();
        let reason =
            failure.status.metadata().as_ref().get(REFUSED).and_then(|reason| reason.to_str().ok());
        reason.inspect(|reason| self.span.set_attribute("raincheck.refused", reason.to_string()));
    }

    fn summarize(&self) -> CallSummary<'_> {
        CallSummary {
            // A proxy forwards arbitrary method names, which would make the attribute's cardinality
            // unbounded.
            method: if self.code == Code::Unimplemented { OTHER_METHOD } else { &self.method },
            status: status::code_name(self.code),
            is_error: self.code != Code::Ok,
        }
    }
}

impl Drop for SpanGuard {
    fn drop(&mut self) {
        if !self.span.is_none() {
            self.summarize().end_span(&self.span, &self.method);
        }
    }
}
