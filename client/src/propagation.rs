//! Controls what a handler's outgoing calls inherit: its deadline, trace context and baggage.

use std::{future::poll_fn, pin::pin, time::Instant};

use opentelemetry::{Context, context::FutureExt, trace::TraceContextExt};
use raincheck_wire::{baggage, deadline, timeout, trace};
use tonic::{Request, Status};

/// An interceptor that makes any tonic channel propagate as a [`Channel`](crate::Channel) does.
///
/// Inside a Raincheck handler, it sends the call's remaining time as `grpc-timeout`, unless the
/// request has a shorter one. It adds the current trace context and baggage, unless the request has
/// its own. If no time remains, the request fails with `DEADLINE_EXCEEDED` and is not sent.
pub fn propagate_context(mut request: Request<()>) -> Result<Request<()>, Status> {
    let headers = request.metadata_mut().as_mut();
    if let Some(deadline) = deadline::get_current() {
        let remaining_time =
            deadline.saturating_duration_since(tokio::time::Instant::now().into_std());
        if remaining_time.is_zero() {
            return Err(Status::deadline_exceeded(
                "deadline exceeded before the call could be sent",
            ));
        }
        let own_timeout =
            headers.get(timeout::HEADER).map(|value| timeout::parse(value.as_bytes()));
        if !matches!(own_timeout, Some(Ok(own_timeout)) if own_timeout <= remaining_time) {
            headers.insert(timeout::HEADER, timeout::encode(remaining_time));
        }
    }
    let context = Context::current();
    if context.has_active_span() && !headers.contains_key(trace::TRACEPARENT) {
        trace::inject(&context, headers);
    }
    baggage::inject_current(headers);
    Ok(request)
}

/// Runs `work` without the deadline of the current handler's call, for work that outlives that call.
/// Its calls keep the trace context and baggage, even if it is spawned.
pub fn without_deadline<F: Future>(work: F) -> impl Future<Output = F::Output> {
    run_with_deadline(None, work).with_current_context()
}

/// Makes `work` inherit the deadline, trace context and baggage of the current handler's call, for a
/// task that the handler spawns and waits for. Otherwise a spawned task inherits none of them.
pub fn in_current_call<F: Future>(work: F) -> impl Future<Output = F::Output> {
    run_with_deadline(deadline::get_current(), work).with_current_context()
}

async fn run_with_deadline<F: Future>(deadline: Option<Instant>, work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|cx| deadline::in_scope(deadline, || work.as_mut().poll(cx))).await
}
