//! The spans of one call: one from arrival to response, with children for the queued and running
//! phases and for each hold.

use std::{net::SocketAddr, panic::Location};

use http::Uri;
use opentelemetry::{
    Context, TraceId,
    trace::{SpanKind, TraceContextExt},
};
use opentelemetry_semantic_conventions::attribute::CLIENT_ADDRESS;
use parking_lot::Mutex;
use raincheck_wire::{
    status::code_name,
    trace::{self, MAX_ATTRIBUTE_BYTES, OTHER_METHOD, RPC_SYSTEM, Sampling, ShouldSample},
};
use tonic::Code;
use tracing::{Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::outcome::summarize_call;
use crate::types::{Caller, RefusalReason};

pub(crate) struct Trace {
    /// The context that logs reference and outgoing calls propagate, even if this call is not
    /// sampled.
    context: Context,
    spans: Option<Box<Spans>>,
}

struct Spans {
    call: Span,
    /// `queued`, then `running`, then none.
    phase: Mutex<Span>,
    path: String,
}

impl Trace {
    /// Without a sampler no span is recorded, and only the client's trace context is retained.
    pub(crate) fn begin(
        sampler: Option<&dyn ShouldSample>,
        parent: Option<Context>,
        uri: &Uri,
        address: &Caller,
        peer_address: Option<SocketAddr>,
    ) -> Option<Self> {
        let method = uri.path().trim_start_matches('/');
        let sampling = match sampler {
            Some(sampler) => trace::sample(sampler, parent, &SpanKind::Server, method),
            None => Sampling::Skip(parent?),
        };
        let open = || info_span!(parent: None, RPC_SYSTEM, otel.kind = "server", { CLIENT_ADDRESS } = address.name());
        let (call, context) = sampling.open(open);
        let spans = (!call.is_none()).then(|| {
            if let Some(authority) = uri.authority() {
                let host = authority.host().trim_matches(['[', ']']);
                trace::set_attributes(
                    &call,
                    trace::build_server_attributes(host, authority.port_u16()),
                );
            }
            if let Some(peer) = peer_address {
                let ip = peer.ip().to_canonical().to_string();
                trace::set_attributes(&call, trace::build_peer_attributes(&ip, Some(peer.port())));
            }
            let path = method[..method.floor_char_boundary(MAX_ATTRIBUTE_BYTES)].to_owned();
            Box::new(Spans { call, phase: Mutex::new(Span::none()), path })
        });
        Some(Self { context, spans })
    }

    pub(crate) fn id(&self) -> Option<TraceId> {
        trace::trace_id(&self.context)
    }

    pub(crate) fn span(&self) -> Span {
        self.spans.as_ref().map_or_else(Span::none, |spans| spans.call.clone())
    }

    pub(crate) fn record_queued(&self) {
        self.set_phase(|call| info_span!(parent: call, "queued"));
    }

    pub(crate) fn record_started(&self) {
        self.set_phase(|call| info_span!(parent: call, "running"));
    }

    pub(crate) fn record_returned(&self) {
        self.set_phase(|_| Span::none());
    }

    fn set_phase(&self, next: impl FnOnce(&Span) -> Span) {
        if let Some(spans) = &self.spans {
            let next = next(&spans.call);
            let _ended = std::mem::replace(&mut *spans.phase.lock(), next);
        }
    }

    /// Runs `work` inside `span` or the call's current phase, so that its spans and events nest.
    pub(crate) fn in_scope<T>(&self, span: Option<&Span>, work: impl FnOnce() -> T) -> T {
        let _attached = self.context.clone().attach();
        match (span, &self.spans) {
            (Some(span), _) => span.in_scope(work),
            (None, Some(spans)) => {
                let phase = spans.phase.lock().clone();
                phase.in_scope(work)
            }
            (None, None) => work(),
        }
    }

    pub(crate) fn open_hold_span(&self, location: &'static Location<'static>) -> Option<Box<Span>> {
        let call = &self.spans.as_ref()?.call;
        let file = location.file();
        let line = location.line();
        Some(Box::new(
            info_span!(parent: call, "hold", raincheck.source = format!("{file}:{line}")),
        ))
    }

    pub(crate) fn name_hold(span: &Span, name: &str) {
        span.context().span().update_name(format!("hold {name}"));
    }

    /// Ends the span explicitly. A span that was entered would otherwise end at its last exit.
    pub(crate) fn end_hold(span: &Span, failure: Option<Code>) {
        failure
            .inspect(|code| span.set_status(opentelemetry::trace::Status::error(code_name(*code))));
        span.context().span().end();
    }

    /// `resolve_names` returns the method's metric label and the caller.
    pub(crate) fn end(
        &self,
        code: Code,
        refusal: Option<RefusalReason>,
        resolve_names: impl FnOnce() -> (std::sync::Arc<str>, Caller),
    ) {
        let Some(Spans { call, path, .. }) = self.spans.as_deref() else { return };
        let (method, caller) = resolve_names();
        self.record_returned();
        call.set_attribute("raincheck.caller", caller.name().to_owned());
        refusal.inspect(|reason| call.set_attribute("raincheck.refused", reason.name()));
        if &*method != OTHER_METHOD {
            self.context.span().update_name(method.to_string());
        }
        summarize_call(&method, code).end_span(call, path);
    }
}
