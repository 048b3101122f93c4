//! Traces a sample of the calls, so that the slowest can be looked up afterwards.

use std::collections::HashMap;

use opentelemetry::{Context, KeyValue};
use raincheck_wire::{
    connect::Target,
    status::{Code, code_name},
    trace::{self, CallSummary, RPC_SYSTEM, Sampling},
};
use tracing::{Span, info_span};

use crate::load::ScheduledCall;

pub(super) struct Traces {
    sample_ratio: f64,
    /// Grows by `sample_ratio` per call. Each traced call consumes 1.
    sample_credit: f64,
    /// The traces of in-flight calls, by call index.
    open: HashMap<u64, (Span, Context)>,
    /// `server.address` and `server.port`.
    server_attributes: Vec<KeyValue>,
}

impl Traces {
    pub(super) fn new(sample_ratio: f64, target: &Target) -> Self {
        let (host, port) = target.host_and_port();
        let server_attributes = trace::build_server_attributes(&host, port);
        Self { sample_ratio, sample_credit: 0.0, open: HashMap::new(), server_attributes }
    }

    /// Returns the trace context to send with an attempt, if its call is traced.
    pub(super) fn get_context(
        &mut self,
        due: ScheduledCall,
        method: &str,
        is_retry: bool,
    ) -> Option<Context> {
        if self.sample_ratio == 0.0 || !due.is_measured {
            return None;
        }
        if !is_retry && !self.open.contains_key(&due.index) {
            self.sample_credit += self.sample_ratio;
            if self.sample_credit >= 1.0 {
                self.sample_credit -= 1.0;
                let open = || info_span!(parent: None, RPC_SYSTEM, otel.kind = "client", otel.name = method);
                let (span, context) = Sampling::Record(Context::new()).open(open);
                let context = if span.is_none() { trace::new_root(true) } else { context };
                self.open.insert(due.index, (span, context));
            }
        }
        self.open.get(&due.index).map(|(_, context)| context.clone())
    }

    /// Ends the call's trace and returns its ID, if the call is traced.
    pub(super) fn end_trace(
        &mut self,
        due: ScheduledCall,
        method: &str,
        code: Code,
    ) -> Option<String> {
        if self.open.is_empty() {
            return None;
        }
        let (span, context) = self.open.remove(&due.index)?;
        if !span.is_none() {
            trace::set_attributes(&span, self.server_attributes.iter().cloned());
            CallSummary { method, status: code_name(code), is_error: code != Code::Ok }
                .end_span(&span, method);
        }
        trace::trace_id(&context).map(|id| id.to_string())
    }
}
