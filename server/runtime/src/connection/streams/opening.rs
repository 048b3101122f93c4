//! Turns a batch of incoming calls into refusals and admitted streams.

use std::sync::Arc;

use http::Extensions;
use raincheck_http2::FieldBuffer;
use tonic::{Code, body::Body};

use super::table::Streams;
use crate::{
    admission::{AdmissionDecision, AdmissionRequest, AdmittedBatch, ConnectionLoad, Refusal},
    call::{Call, ResponseEnd, ResponseHeaders, ResponsePart, SharedCall},
    connection::{
        events::StreamWaker,
        incoming::{IncomingCall, IncomingCalls},
        inline_policy::InlineBudget,
        request_body::RequestBody,
        request_reader::RequestReader,
        stream::Stream,
        thread_state::ThreadState,
        translation::{Base64Body, BodyFormat},
    },
    queue::{QueueEntry, QueueSnapshot},
    telemetry::CallOutcome,
    types::{AdmissionPermit, ExecutorKind, MethodId},
};

/// A connection with this many responses waiting for its peer gets no more calls, so that a peer
/// that does not read cannot take every permit of the server.
const MAX_STALLED_RESPONSES: usize = 8192;

impl Streams {
    /// Admits or refuses the incoming calls of `thread`, and passes each admitted one to its executor.
    pub(crate) fn admit_incoming(&mut self, thread: &mut ThreadState) {
        let IncomingCalls { calls, fields, .. } = &mut thread.incoming;
        if calls.is_empty() {
            return thread.incoming.clear();
        }
        // Calls that ended in this iteration free their permits first.
        self.release_permits();
        let server = self.context.server.clone();
        let now = self.context.now;
        if server.hooks.identifies_callers() {
            calls.iter_mut().for_each(|call| call.run_hooks(&server.hooks, &self.peer, fields));
        }
        let queue = server.handler_pool.queue_snapshot();
        let AdmittedBatch { decisions, queue_limit, in_flight, has_low_usage_callers } =
            self.decide_admission(calls, &queue, &mut thread.inline_budget);
        thread.pacer.record_queue_delay(queue.longest_wait(now), has_low_usage_callers);
        let mut entries = Vec::new();
        for (incoming, decision) in calls.iter_mut().zip(decisions) {
            let permit = match decision {
                AdmissionDecision::Admit(permit) => permit,
                AdmissionDecision::Refuse(method, refusal) => {
                    self.refuse_call(incoming, method, Some(refusal), fields);
                    continue;
                }
                AdmissionDecision::Invalid(method) => {
                    self.refuse_call(incoming, method, None, fields);
                    continue;
                }
            };
            let call = self.open_stream(incoming, permit, fields);
            let AdmissionPermit { flow, timeout, .. } = permit;
            match permit.executor {
                _ if permit.backlog_ticket.is_some() => {
                    server.admission.add_to_backlog(&permit, call, &server.runtime)
                }
                ExecutorKind::Pool => {
                    entries.push(QueueEntry { call, flow, arrival: now, timeout })
                }
                ExecutorKind::Critical => server.critical_pool.schedule_call(call),
                ExecutorKind::Inline | ExecutorKind::InlineIfShort => {
                    thread.inline_calls.push(call)
                }
            }
        }
        thread.incoming.clear();
        let queued_count = match entries.is_empty() {
            true => 0,
            false => server.handler_pool.enqueue(&mut entries, queue_limit),
        };
        self.context.metrics.record_depths(queued_count, in_flight, now);
    }

    fn decide_admission(
        &mut self,
        batch: &[IncomingCall],
        queue: &QueueSnapshot,
        inline_budget: &mut InlineBudget,
    ) -> AdmittedBatch {
        let server = &self.context.server;
        let now = self.context.now;
        let has_waiting_calls = queue.len > 0;
        let requests = batch.iter().map(|call| AdmissionRequest {
            path: call.get_method_path(),
            caller: call.info.caller.as_ref().unwrap_or(&self.peer.caller),
            address: &self.peer.caller,
            timeout: call.info.timeout,
            is_retry: call.info.is_retry,
            is_invalid: call.info.error.is_some(),
            is_short: call.info.error.is_none()
                && inline_budget
                    .try_reserve(server.run_times.get_nanos(call.route.run_time_slot), || {
                        has_waiting_calls
                    }),
        });
        let mut load = ConnectionLoad {
            socket_backlog: self.socket_backlog,
            builtin_call_count: self.builtin_call_count,
            has_too_many_unread_responses: self.stalled_count >= MAX_STALLED_RESPONSES,
        };
        let admitted = server.admission.admit_batch(requests, &mut load, queue, now);
        self.builtin_call_count = load.builtin_call_count;
        admitted
    }

    /// Sends a Trailers-Only response. Without a `refusal`, it reports the request's own error.
    fn refuse_call(
        &mut self,
        incoming: &mut IncomingCall,
        method: MethodId,
        refusal: Option<Refusal>,
        fields: &FieldBuffer,
    ) {
        let server = &self.context.server;
        let trace = incoming.begin_trace(&server.hooks, &self.peer, fields);
        let is_translated = incoming.is_translated();
        let writer = incoming.take_response_writer();
        let info = &incoming.info;
        let code = match (refusal, &info.error) {
            (Some(refusal), _) if is_translated => {
                let response = ResponsePart::trailers_only(refusal.trailers(false), info.hop_id);
                writer.send_rejection(response, &mut self.context.sink);
                refusal.reason.code()
            }
            (Some(refusal), _) => {
                self.context.sink.send_refusal(incoming.stream_id, refusal, info.hop_id);
                refusal.reason.code()
            }
            (None, Some(error)) => {
                let mut response =
                    ResponsePart::trailers_only(ResponseEnd::trailers_for(error), None);
                if let Some(ResponseHeaders::Custom(status, _)) = &mut response.head {
                    *status = info.http_status;
                }
                writer.send_rejection(response, &mut self.context.sink);
                error.code()
            }
            (None, None) => unreachable!("admission rejects only a request that has an error"),
        };
        self.context.read_stats.calls.refused +=
            u64::from(refusal.is_some_and(|refusal| refusal.causes_read_backlog));
        let refusal = refusal.map(|refusal| refusal.reason);
        let caller = info.caller.as_ref().unwrap_or(&self.peer.caller);
        if let Some(trace) = trace {
            trace.end(code, refusal, || {
                (server.admission.resolve_method_name(method), caller.clone())
            });
        }
        let outcome = CallOutcome {
            method,
            code,
            refusal,
            is_retry: info.is_retry,
            is_long_lived: false,
            is_inline: false,
            is_plain_http: false,
            phases: None,
        };
        if server.hooks.on_call_end.is_some() {
            self.report_call_end(&outcome, incoming.get_method_path(), caller);
        }
        self.outcomes.push(outcome);
    }

    fn open_stream(
        &mut self,
        incoming: &mut IncomingCall,
        permit: AdmissionPermit,
        fields: &FieldBuffer,
    ) -> Arc<SharedCall> {
        let key = self.table.vacant_key();
        if key == self.wakers.len() {
            let waker = Arc::new(StreamWaker { key, events: self.events.clone() });
            self.wakers.push((waker.clone(), waker.into()));
        }
        // Neither needs credentials, so neither protects its connection from eviction.
        if !permit.is_builtin && !incoming.is_preflight() {
            self.events.info.mark_used();
        }
        self.context.read_stats.calls.admitted += 1;
        let now = self.context.now;
        let trace = incoming.begin_trace(&self.context.server.hooks, &self.peer, fields);
        let trace = trace.inspect(|trace| trace.record_queued());
        let deadline = incoming.info.timeout.map(|timeout| now + timeout);
        let connection = self.wakers[key].0.clone();
        let call = SharedCall::new(
            connection,
            permit.executor,
            incoming.route.run_time_slot,
            now,
            deadline,
            trace,
        );
        let names = self.context.server.hooks.on_call_end.is_some().then(|| {
            let caller = incoming.info.caller.as_ref().unwrap_or(&self.peer.caller);
            Box::new((incoming.get_method_path().into(), caller.clone()))
        });
        let (reader, request_bytes) = self.set_task(incoming, &call, key, fields);

        let writer = incoming.take_response_writer();
        if writer.is_plain_http() {
            call.set_plain_http();
        }
        let stream =
            self.table.vacant_entry().insert(Stream::new(call.clone(), permit, reader, writer));
        stream.names = names;
        if incoming.is_reset {
            self.close_stream(key, Code::Cancelled);
        } else if let Err(error) = stream.reserve_request_bytes(request_bytes, &self.context) {
            self.update_stream(key, |stream, context| stream.abort_for_memory(error, context));
        } else if stream.get_reader().is_some() {
            self.poll_stream(key);
        } else if !permit.executor.is_inline() {
            self.track_stream(key);
        }
        if permit.executor.is_inline() {
            self.running_keys.push(key);
        }
        call
    }

    /// Gives `call` the task that runs its handler. Returns the reader of a body that is still
    /// arriving, and the bytes to reserve. A reader reserves those of its body separately.
    fn set_task(
        &mut self,
        incoming: &mut IncomingCall,
        call: &Arc<SharedCall>,
        key: usize,
        fields: &FieldBuffer,
    ) -> (Option<Box<RequestReader>>, usize) {
        let server = &self.context.server;
        let add_extensions = |extensions: &mut Extensions| {
            if !server.hooks.identifies_callers() {
                (self.peer.add_extensions)(extensions);
            }
            extensions.insert(Call(call.clone()));
        };
        let mut request_bytes = incoming.info.header_bytes;
        let (body_format, is_complete) = incoming.prepare_body();
        let (reader, body) = if is_complete {
            self.context.read_stats.body_bytes += incoming.body.len();
            request_bytes += incoming.body.len();
            if body_format == BodyFormat::Messages
                && let Some(method) = incoming.find_unary_method()
            {
                let dispatch = method.dispatch.clone();
                let mut request = incoming.take_unary_request(fields);
                add_extensions(request.extensions_mut());
                call.set_task(dispatch.new_call_task(request, call.clone()));
                return (None, request_bytes);
            }
            (
                None,
                RequestBody::Complete(Some(incoming.take_body()).filter(|body| !body.is_empty())),
            )
        } else {
            let stream_window = server.transport.stream_window;
            let (mut reader, body) =
                RequestReader::new(request_bytes, stream_window, self.wakers[key].1.clone());
            reader.body_format = body_format;
            reader.receive_data(&incoming.body);
            if incoming.is_request_ended {
                reader.receive_end(incoming.trailers.take().map(|trailers| *trailers));
            }
            (Some(Box::new(reader)), body)
        };
        let mut head = incoming.take_head(fields);
        add_extensions(&mut head.extensions);
        let body = match body_format {
            BodyFormat::Base64 => Body::new(Base64Body::new(body)),
            BodyFormat::Messages | BodyFormat::Opaque => Body::new(body),
        };
        let request = http::Request::from_parts(head, body);
        call.set_task(server.dispatch.clone().new_call_task(request, call.clone()));
        (reader, request_bytes)
    }
}
