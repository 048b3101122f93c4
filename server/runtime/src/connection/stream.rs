//! One admitted call, as its connection sees it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tonic::{Code, Status};

use super::{
    context::ConnectionContext,
    expiry,
    request_reader::{Delivery, RequestReader},
    response_sink::ResponseSink,
    response_writer::{Progress, ResponseWriter},
    stall_timer::{ClientWait, StallTimer},
    stream_limit::CallCounts,
};
use crate::{
    call::{AbortReason, CallEvent, ResponseEnd, SharedCall},
    memory::{ConnectionBudget, MemoryReservation, ReserveError},
    telemetry::{CallOutcome, PhaseDurations, ThreadMetrics},
    types::{AdmissionPermit, CallCompletion, Caller, LimitClass, RefusalReason},
};

/// A request that is still open after this long, with no message in progress, is a stream.
const STREAM_DETECTION_DELAY: Duration = Duration::from_secs(1);

/// How long an aborted call may take to finish the message that it was sending.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a connection's streams share.
pub(super) struct StreamContext {
    pub(super) server: Arc<ConnectionContext>,
    pub(super) memory_budget: Arc<ConnectionBudget>,
    pub(super) builtin_memory_budget: Arc<ConnectionBudget>,
    pub(super) metrics: Arc<ThreadMetrics>,
    pub(super) now: Instant,
    pub(super) sink: ResponseSink,
    pub(super) read_stats: ReadStats,
}

impl StreamContext {
    fn select_memory_budget(&self, permit: &AdmissionPermit) -> &Arc<ConnectionBudget> {
        if permit.is_builtin { &self.builtin_memory_budget } else { &self.memory_budget }
    }
}

/// What an iteration has read.
#[derive(Default)]
pub(super) struct ReadStats {
    /// The body bytes of admitted requests.
    pub(super) body_bytes: usize,
    pub(super) calls: CallCounts,
}

pub(super) struct Stream {
    pub(super) call: Arc<SharedCall>,
    pub(super) permit: AdmissionPermit,
    reader: Option<Box<RequestReader>>,
    pub(super) writer: ResponseWriter,
    /// When the stream must next be polled.
    pub(super) timer: Option<Instant>,
    /// The value of `timer` that the connection's timers have.
    pub(super) scheduled_timer: Option<Instant>,
    pub(super) is_awaiting_socket: bool,
    /// The handler is inline, and must be polled.
    pub(super) is_runnable: bool,
    /// The method is marked long-lived. A call that turns out to be a stream does not have this.
    ends_on_drain: bool,
    has_response_started: bool,
    stall_timer: StallTimer,
    /// The path and the caller, if the server has an `on_call_end` hook.
    pub(super) names: Option<Box<(Box<str>, Caller)>>,
    request_bytes: MemoryReservation,
    /// Set once the call has outlasted the first poll of its stream.
    pub(super) registry_key: Option<usize>,
    /// The status that replaces the handler's, and the reason if it is a refusal.
    aborted: Option<(Code, Option<RefusalReason>)>,
}

impl Stream {
    pub(super) fn new(
        call: Arc<SharedCall>,
        permit: AdmissionPermit,
        reader: Option<Box<RequestReader>>,
        writer: ResponseWriter,
    ) -> Self {
        let is_long_lived = permit.class == LimitClass::LongLived;
        if is_long_lived {
            call.set_long_lived();
        }
        let check_at = expiry::find_first_check(&call, &permit);
        let detection_at =
            (reader.is_some() && !is_long_lived).then(|| call.arrival + STREAM_DETECTION_DELAY);
        Self {
            call,
            permit,
            reader,
            writer,
            timer: check_at.into_iter().chain(detection_at).min(),
            scheduled_timer: None,
            is_awaiting_socket: false,
            is_runnable: false,
            ends_on_drain: is_long_lived,
            has_response_started: false,
            stall_timer: StallTimer::default(),
            names: None,
            request_bytes: MemoryReservation::default(),
            registry_key: None,
            aborted: None,
        }
    }

    /// Counts the headers, and a body that arrived complete, against the memory budget.
    pub(super) fn reserve_request_bytes(
        &mut self,
        bytes: usize,
        context: &StreamContext,
    ) -> Result<(), ReserveError> {
        context
            .select_memory_budget(&self.permit)
            .resize_reservation(&mut self.request_bytes, bytes)
    }

    /// The request's reader, unless the body is complete or no longer needed.
    pub(super) fn get_reader(&mut self) -> Option<&mut RequestReader> {
        self.reader.as_deref_mut().filter(|_| self.aborted.is_none())
    }

    /// Passes the request to the handler and sends the response, as far as possible.
    pub(super) fn transfer_request_and_response(
        &mut self,
        context: &mut StreamContext,
    ) -> Progress {
        // First, so that no response is sent after its deadline.
        if self.timer.is_some_and(|due_at| due_at <= context.now) {
            self.apply_timer(context);
        }
        self.deliver_request(context);
        let mut progress = self.writer.resume(&mut context.sink);
        while self.aborted.is_none() && !matches!(progress, Progress::Ended(_)) {
            progress = match self.call.take_response_event(progress == Progress::Sent) {
                CallEvent::Nothing => break,
                CallEvent::Run => {
                    self.is_runnable = true;
                    break;
                }
                CallEvent::Send(part) => {
                    self.has_response_started = true;
                    if part.end.is_none() {
                        self.reclassify_as_long_lived(context);
                    }
                    match self.aborted {
                        None => self.writer.send(part, &mut context.sink),
                        Some(_) => self.writer.resume(&mut context.sink),
                    }
                }
                CallEvent::Abort(reason) => {
                    self.abort(reason, context);
                    self.writer.resume(&mut context.sink)
                }
            };
        }
        progress
    }

    fn deliver_request(&mut self, context: &mut StreamContext) {
        let Some(reader) = self.reader.as_mut().filter(|_| self.aborted.is_none()) else {
            return;
        };
        let budget = context.select_memory_budget(&self.permit);
        match reader.deliver(|bytes| budget.resize_reservation(&mut self.request_bytes, bytes)) {
            Ok(Delivery { delivered_bytes, released_bytes, is_partial }) => {
                if is_partial && context.server.runs_short_handlers_inline {
                    self.call.wake_for_buffering();
                }
                context.read_stats.body_bytes += delivered_bytes;
                context.sink.release_capacity(self.writer.stream_id, released_bytes);
                let has_several_messages = reader.has_several_messages();
                self.reader.take_if(|reader| reader.has_ended());
                if has_several_messages {
                    self.reclassify_as_long_lived(context);
                }
            }
            Err(error) => self.abort_for_memory(error, context),
        }
    }

    /// Moves the call to the limit for long-lived calls, or aborts it if that limit is reached.
    fn reclassify_as_long_lived(&mut self, context: &StreamContext) {
        if self.permit.class == LimitClass::LongLived {
            return;
        }
        let moved = context.server.admission.reclassify_as_long_lived(&mut self.permit);
        match moved {
            Ok(()) => self.call.set_long_lived(),
            Err(reason) => self.abort(AbortReason::Refuse(reason), context),
        }
    }

    /// Ends the call if its method is marked long-lived, because the server is draining.
    pub(super) fn terminate_if_long_lived(&self) {
        if self.ends_on_drain {
            // This runs inside an iteration, so no wake-up is needed.
            self.call.abort_if_not_started(AbortReason::draining());
            self.call.terminate_long_lived();
        }
    }

    fn apply_timer(&mut self, context: &StreamContext) {
        if self.aborted.is_some() {
            self.timer = None;
            return self.writer.cancel();
        }
        match self.check_timeouts(context.now) {
            Ok(check_at) => self.timer = check_at,
            Err(reason) => return self.abort(reason, context),
        }
        if self.reader.as_ref().is_some_and(|reader| reader.is_idle()) {
            self.reclassify_as_long_lived(context);
        }
    }

    /// Returns when to check again, or why the call must be aborted.
    fn check_timeouts(&mut self, now: Instant) -> Result<Option<Instant>, AbortReason> {
        let expiry_check =
            expiry::check_expiry(&self.call, &self.permit, self.has_response_started, now)?;
        // A two-way HTTP stream has no messages, so its idle request would look incomplete.
        let reader = self.reader.as_ref().filter(|_| !self.has_response_started);
        let received_bytes = reader.and_then(|reader| reader.find_incomplete_message());
        // Not reading a response stream is ordinary backpressure.
        let unsent_bytes =
            self.writer.count_unsent_bytes().filter(|_| self.permit.class != LimitClass::LongLived);
        let wait = (unsent_bytes.map(|unsent_bytes| ClientWait::UnaryResponse { unsent_bytes }))
            .or(received_bytes.map(|received_bytes| ClientWait::Request { received_bytes }))
            .filter(|_| self.call.deadline.is_none());
        let stall_check = self.stall_timer.check_progress(wait, now)?;
        Ok(expiry_check.into_iter().chain(stall_check).min())
    }

    /// Ends the call with a status other than the handler's. Only the first abort counts.
    pub(super) fn abort(&mut self, reason: AbortReason, context: &StreamContext) {
        if self.aborted.is_some() {
            return;
        }
        self.call.record_abort(&reason);
        let handler_ran = self.call.cancel(context.now).started.is_some();
        let (ending, trailers) = match reason {
            AbortReason::Fail(status) => {
                ((status.code(), None), ResponseEnd::trailers_for(&status))
            }
            AbortReason::Refuse(reason) => {
                let refusal =
                    context.server.admission.refuse(reason, &self.permit, handler_ran, context.now);
                ((reason.code(), (!handler_ran).then_some(reason)), refusal.trailers(handler_ran))
            }
        };
        self.writer.abort_with_trailers(trailers);
        self.aborted = Some(ending);
        self.timer = Some(context.now + LAST_MESSAGE_TIMEOUT);
    }

    /// Ends a call whose request does not fit in the memory budget.
    pub(super) fn abort_for_memory(&mut self, error: ReserveError, context: &StreamContext) {
        let ReserveError::TooLarge { bytes, limit } = error else {
            return self.abort(AbortReason::Refuse(RefusalReason::BufferedBytes), context);
        };
        let advice = match self.permit.is_builtin {
            true => "the limit for health and reflection",
            false => "four fifths of the server's max_buffered_bytes; raise that setting",
        };
        let message =
            format!("the request is too large: {bytes} bytes exceed {limit}, which is {advice}");
        self.abort(AbortReason::Fail(Status::resource_exhausted(message)), context);
    }

    /// Also returns the call's permit, unless its handler or a hold has yet to end.
    pub(super) fn close(
        mut self,
        code: Code,
        context: &StreamContext,
    ) -> (CallOutcome, Option<CallCompletion>) {
        let (code, refusal) = self.aborted.unwrap_or((code, None));
        let permit = self.permit;
        let request_bytes = std::mem::take(&mut self.request_bytes);
        let mut completion =
            Some(CallCompletion::new(permit, self.registry_key, code, request_bytes));
        let usage = self.call.close(&mut completion, context.now);
        let phases = Some(PhaseDurations::new(&usage, self.call.arrival, context.now));
        let is_long_lived = permit.class == LimitClass::LongLived;
        let outcome = CallOutcome {
            method: permit.method,
            code,
            refusal,
            is_retry: permit.is_retry,
            is_long_lived,
            is_inline: permit.executor.is_inline(),
            is_plain_http: self.writer.is_plain_http(),
            phases,
        };
        self.report_outcome(&outcome, context);
        (outcome, completion)
    }

    /// Writes the slow-call log and ends the call's span.
    fn report_outcome(
        &self,
        outcome: &CallOutcome,
        StreamContext { server, now, .. }: &StreamContext,
    ) {
        let resolve_labels = || {
            server.admission.resolve_labels(
                outcome.method,
                outcome.verifies_method(),
                self.permit.caller,
            )
        };
        let is_slow = |phases: &PhaseDurations| {
            !outcome.is_long_lived && phases.total() >= server.slow_log.threshold
        };
        if let Some(phases) = outcome.phases.filter(is_slow) {
            let write = || server.slow_log.write(phases, outcome.code, resolve_labels, *now);
            match &self.call.trace {
                Some(trace) => trace.in_scope(Some(&trace.span()), write),
                None => write(),
            }
        }
        self.call
            .trace
            .as_ref()
            .inspect(|trace| trace.end(outcome.code, outcome.refusal, resolve_labels));
    }
}
