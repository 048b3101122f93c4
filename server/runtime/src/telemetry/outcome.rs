//! The result of a call and the durations of its phases.

use std::time::{Duration, Instant};

use raincheck_wire::{status::code_name, trace::CallSummary};
use tonic::Code;

use crate::types::{HandlerUsage, MethodId, RefusalReason};

/// The result of a call, at the time when its response is sent or its client cancels.
pub(crate) struct CallOutcome {
    pub(crate) method: MethodId,
    pub(crate) code: Code,
    pub(crate) refusal: Option<RefusalReason>,
    pub(crate) is_retry: bool,
    pub(crate) is_long_lived: bool,
    /// It was passed to an I/O thread instead of the queue.
    pub(crate) is_inline: bool,
    /// It was admitted as a plain HTTP request, whose 404 does not show that its route exists.
    pub(crate) is_plain_http: bool,
    /// `None` for a call that was refused on arrival.
    pub(crate) phases: Option<PhaseDurations>,
}

impl CallOutcome {
    /// Whether this outcome shows that the method exists. Routers, interceptors and the server
    /// itself also respond to unknown method names.
    pub(crate) fn verifies_method(&self) -> bool {
        use Code::*;
        self.phases.is_some_and(|PhaseDurations([_, _, held, _])| {
            !held.is_zero()
                || self.code == Ok
                || !self.is_plain_http
                    && matches!(self.code, NotFound | AlreadyExists | FailedPrecondition | Aborted)
        })
    }
}

/// The time that a call spent in each phase. The sum is its total duration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PhaseDurations(pub(crate) [Duration; 4]);

impl PhaseDurations {
    /// `waiting` is the remainder: awaiting without a hold, receiving the request and sending the
    /// response.
    pub(crate) const NAMES: [&str; 4] = ["queued", "running", "held", "waiting"];

    pub(crate) fn new(usage: &HandlerUsage, arrival: Instant, now: Instant) -> Self {
        let queued = usage.started.unwrap_or(now).saturating_duration_since(arrival);
        let known = queued + usage.thread_time + usage.held;
        let waiting = now.saturating_duration_since(arrival).saturating_sub(known);
        Self([queued, usage.thread_time, usage.held, waiting])
    }

    pub(crate) fn total(&self) -> Duration {
        self.0.iter().sum()
    }
}

/// Only the codes that OpenTelemetry's conventions for gRPC attribute to the server are errors.
pub(super) fn summarize_call(method: &str, code: Code) -> CallSummary<'_> {
    use Code::*;
    let is_error = matches!(
        code,
        Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss
    );
    CallSummary { method, status: code_name(code), is_error }
}
