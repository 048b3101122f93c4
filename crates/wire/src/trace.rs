//! W3C trace context in a call's metadata, and the spans that the client and the server open for a
//! call.
//!
//! A `tracing` span costs microseconds even if OpenTelemetry then drops it. So the sampling
//! decision is made here first, and an unsampled call gets only a context to propagate.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::{
    Context, KeyValue, SpanId, TraceFlags, TraceId,
    baggage::BaggageExt,
    propagation::{Extractor, Injector, TextMapPropagator},
    trace::{SpanContext, SpanKind, Status, TraceContextExt, TraceState},
};
pub use opentelemetry_sdk::trace::{Sampler, ShouldSample};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{IdGenerator, RandomIdGenerator, SamplingDecision},
};
use opentelemetry_semantic_conventions::attribute::{
    ERROR_TYPE, NETWORK_PEER_ADDRESS, NETWORK_PEER_PORT, RPC_METHOD, RPC_METHOD_ORIGINAL,
    RPC_SYSTEM_NAME, SERVER_ADDRESS, SERVER_PORT,
};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::baggage;

/// The header that carries the trace ID and the parent span ID.
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// Replaces the name of an unknown method, so that clients cannot create arbitrary label values.
pub const OTHER_METHOD: &str = "_OTHER";

/// The value of `rpc.system.name`, and the name of a span whose method is [`OTHER_METHOD`].
pub const RPC_SYSTEM: &str = "grpc";

/// `opentelemetry-semantic-conventions` 0.33 has only the former name, `rpc.response.status_code`.
const RPC_STATUS_CODE: &str = "rpc.status_code";

/// Clients choose `:path` and `:authority`, so attribute values are truncated to this length.
pub const MAX_ATTRIBUTE_BYTES: usize = 256;

/// Bucket bounds in seconds that the semantic conventions specify for the duration of gRPC calls.
pub const CALL_DURATION_BOUNDS: &[f64] = &[
    0.0, 0.00001, 0.00005, 0.0001, 0.0003, 0.0006, 0.0008, 0.001, 0.002, 0.003, 0.004, 0.005,
    0.006, 0.008, 0.01, 0.013, 0.016, 0.02, 0.025, 0.03, 0.04, 0.05, 0.065, 0.08, 0.1, 0.13, 0.16,
    0.2, 0.25, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0,
];

/// Bucket bounds in seconds for other durations, from 25 µs to a minute.
pub const DURATION_BOUNDS: &[f64] = &[
    25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,
    0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 30.0, 60.0,
];

/// Returns the trace context and the baggage in `headers`, if either is valid.
pub fn extract(headers: &HeaderMap) -> Option<Context> {
    match (extract_span_context(headers), baggage::read(headers)) {
        (context, baggage) if baggage.is_empty() => context,
        (context, baggage) => Some(context.unwrap_or_default().with_baggage(baggage)),
    }
}

/// Returns the trace context in `headers`, if it is valid.
pub fn extract_span_context(headers: &HeaderMap) -> Option<Context> {
    let context =
        TraceContextPropagator::new().extract_with_context(&Context::new(), &Carrier(headers));
    context.has_active_span().then_some(context)
}

/// Writes `context` into `headers`, replacing any existing trace context.
pub fn inject(context: &Context, headers: &mut HeaderMap) {
    TraceContextPropagator::new().inject_context(context, &mut Carrier(headers));
}

/// The id of the trace that `context` belongs to.
pub fn trace_id(context: &Context) -> Option<TraceId> {
    Some(context.span().span_context().trace_id()).filter(|id| *id != TraceId::INVALID)
}

/// Whether a call is recorded, and under which context.
#[derive(Debug)]
pub enum Sampling {
    /// Record the call, with this context as the parent of its span.
    Record(Context),
    /// Open no span, and make this context current so that no descendant of the call is recorded.
    Skip(Context),
}

impl Sampling {
    /// Returns the call's span, which `open` creates if the call is recorded, and the context to
    /// propagate.
    pub fn open(self, open: impl FnOnce() -> Span) -> (Span, Context) {
        let parent = match self {
            Self::Record(parent) => parent,
            Self::Skip(context) => return (Span::none(), context),
        };
        let span = open();
        let _context_guard = parent.get::<SampledTraceId>().map(|_| parent.clone().attach());
        match span.set_parent(parent.clone()) {
            Ok(()) => (span.clone(), span.context()),
            // The subscriber has no OpenTelemetry layer, or filters out Raincheck's spans.
            Err(_) => (Span::none(), parent),
        }
    }
}

/// Gives a new trace the ID that its sampler evaluated, so that a later hop that samples by ID
/// makes the same decision.
#[derive(Debug, Default)]
pub struct RootIdGenerator(RandomIdGenerator);

struct SampledTraceId(TraceId);

impl IdGenerator for RootIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        let sampled_id =
            Context::map_current(|current| current.get().map(|SampledTraceId(id)| *id));
        sampled_id.unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        self.0.new_span_id()
    }
}

/// Starts a trace that only the servers will record.
pub fn new_root(is_sampled: bool) -> Context {
    build_root_context(&Context::new(), fastrand::u128(1..).into(), is_sampled)
}

fn build_root_context(base: &Context, id: TraceId, is_sampled: bool) -> Context {
    let span = SpanId::from(fastrand::u64(1..));
    let flags = TraceFlags::default().with_sampled(is_sampled);
    base.with_remote_span_context(SpanContext::new(id, span, flags, false, TraceState::NONE))
}

/// Applies `sampler` to a call to `method` under `parent`, which may hold only baggage.
///
/// The decision is final: the tracer provider must follow the parent's decision and sample every
/// root, as `Sampler::ParentBased(AlwaysOn)` does.
pub fn sample(
    sampler: &dyn ShouldSample,
    parent: Option<Context>,
    kind: &SpanKind,
    method: &str,
) -> Sampling {
    let (parent, base) = match parent {
        Some(parent) if parent.has_active_span() => (Some(parent), Context::new()),
        baggage => (None, baggage.unwrap_or_default()),
    };
    let id = parent.as_ref().and_then(trace_id).unwrap_or_else(|| fastrand::u128(1..).into());
    let decision = sampler.should_sample(parent.as_ref(), id, method, kind, &[], &[]).decision;
    let is_sampled = decision == SamplingDecision::RecordAndSample;
    let flags = TraceFlags::default().with_sampled(is_sampled);
    let context = match parent {
        None if is_sampled => base.with_value(SampledTraceId(id)),
        None => build_root_context(&base, id, false),
        Some(parent) if parent.span().span_context().is_sampled() == is_sampled => parent,
        Some(parent) => {
            let parent_context = parent.span().span_context().clone();
            let state = parent_context.trace_state().clone();
            parent.with_remote_span_context(SpanContext::new(
                id,
                parent_context.span_id(),
                flags,
                parent_context.is_remote(),
                state,
            ))
        }
    };
    if is_sampled { Sampling::Record(context) } else { Sampling::Skip(context) }
}

/// A call's method and result, as the RPC semantic conventions describe them.
#[derive(Clone, Copy, Debug)]
pub struct CallSummary<'a> {
    /// `package.Service/Method`, or [`OTHER_METHOD`].
    pub method: &'a str,
    /// The name of the status code. Never the status message, which may quote the client's data.
    pub status: &'static str,
    /// Whether `status` is an error for the side that records it.
    pub is_error: bool,
}

impl CallSummary<'_> {
    /// The attributes that spans and metrics share.
    pub fn to_attributes(self) -> impl Iterator<Item = KeyValue> + use<> {
        let required = [
            KeyValue::new(RPC_SYSTEM_NAME, RPC_SYSTEM),
            KeyValue::new(RPC_METHOD, self.method.to_owned()),
            KeyValue::new(RPC_STATUS_CODE, self.status),
        ];
        required.into_iter().chain(self.is_error.then(|| KeyValue::new(ERROR_TYPE, self.status)))
    }

    /// Ends the span of a call or an attempt now, even if its child spans are still open.
    /// `original_method` is the method as the client sent it.
    pub fn end_span(self, span: &Span, original_method: &str) {
        let context = span.context();
        let span = context.span();
        span.set_attributes(self.to_attributes());
        if self.method != original_method {
            span.set_attribute(KeyValue::new(RPC_METHOD_ORIGINAL, truncate(original_method)));
        }
        if self.is_error {
            span.set_status(Status::error(""));
        }
        span.end();
    }
}

/// `server.address` and `server.port`: the server as the client names it, before name resolution.
pub fn build_server_attributes(host: &str, port: Option<u16>) -> Vec<KeyValue> {
    build_address_attributes([SERVER_ADDRESS, SERVER_PORT], host, port)
}

/// `network.peer.address` and `network.peer.port`: the remote end of the connection.
pub fn build_peer_attributes(address: &str, port: Option<u16>) -> Vec<KeyValue> {
    build_address_attributes([NETWORK_PEER_ADDRESS, NETWORK_PEER_PORT], address, port)
}

fn build_address_attributes(
    [address_key, port_key]: [&'static str; 2],
    address: &str,
    port: Option<u16>,
) -> Vec<KeyValue> {
    let port = port.map(|port| KeyValue::new(port_key, i64::from(port)));
    [KeyValue::new(address_key, truncate(address))].into_iter().chain(port).collect()
}

/// Adds `attributes` to an open span.
pub fn set_attributes(span: &Span, attributes: impl IntoIterator<Item = KeyValue>) {
    span.context().span().set_attributes(attributes);
}

/// The result is reference-counted, so cloning an attribute does not allocate.
fn truncate(value: &str) -> Arc<str> {
    value[..value.floor_char_boundary(MAX_ATTRIBUTE_BYTES)].into()
}

struct Carrier<H>(H);

impl Extractor for Carrier<&HeaderMap> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(HeaderName::as_str).collect()
    }
}

impl Injector for Carrier<&mut HeaderMap> {
    fn set(&mut self, key: &str, value: String) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(key), HeaderValue::try_from(value)) {
            if value.is_empty() {
                self.0.remove(name)
            } else {
                self.0.insert(name, value)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TracerProvider;
    use opentelemetry_sdk::trace::SdkTracerProvider;
    use tracing_subscriber::prelude::*;

    use super::*;

    const UNSAMPLED: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00";

    fn extract_traceparent(traceparent: &'static str) -> Option<Context> {
        extract(&HeaderMap::from_iter([(TRACEPARENT, HeaderValue::from_static(traceparent))]))
    }

    fn inject_traceparent(context: &Context) -> HeaderValue {
        let mut headers = HeaderMap::new();
        inject(context, &mut headers);
        assert_eq!(headers.len(), 1);
        headers[TRACEPARENT].clone()
    }

    #[test]
    fn invalid_traceparent_is_ignored() {
        for traceparent in
            ["", "00-0-0-0", "00-00000000000000000000000000000000-b7ad6b7169203331-01"]
        {
            assert!(extract_traceparent(traceparent).is_none(), "{traceparent}");
        }
    }

    #[test]
    fn sampling_decision_sets_trace_flags() {
        let decide =
            |sampler| sample(&sampler, extract_traceparent(UNSAMPLED), &SpanKind::Server, "a.B/C");
        let Sampling::Skip(skipped) = decide(Sampler::ParentBased(Box::new(Sampler::AlwaysOn)))
        else {
            panic!()
        };
        assert_eq!(inject_traceparent(&skipped), UNSAMPLED);
        let Sampling::Record(recorded) = decide(Sampler::AlwaysOn) else { panic!() };
        assert_eq!(inject_traceparent(&recorded), UNSAMPLED.replace("331-00", "331-01"));
    }

    #[test]
    fn ratio_sampler_agrees_across_hops() {
        let provider =
            SdkTracerProvider::builder().with_id_generator(RootIdGenerator::default()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let _subscriber = tracing_subscriber::registry().with(layer).set_default();
        let sample_hop =
            |parent| sample(&Sampler::TraceIdRatioBased(0.5), parent, &SpanKind::Server, "");
        let is_sampled = |sampling: &Sampling| matches!(sampling, Sampling::Record(_));
        for root in std::iter::repeat_with(|| sample_hop(None)).filter(is_sampled).take(50) {
            let (_span, context) = root.open(|| tracing::info_span!("call"));
            assert!(trace_id(&context).is_some() && is_sampled(&sample_hop(Some(context))));
        }
    }

    #[test]
    fn unsampled_root_propagates_context() {
        let Sampling::Skip(root) = sample(&Sampler::AlwaysOff, None, &SpanKind::Server, "") else {
            panic!()
        };
        assert!(inject_traceparent(&root).to_str().unwrap().ends_with("-00"));
    }
}
