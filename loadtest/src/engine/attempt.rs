//! One attempt of a call: an HTTP/2 stream of any call shape. Response messages are counted, and
//! decoded only if an expression reads them.

use std::borrow::Cow;

use bytes::Bytes;
use http::StatusCode;
use raincheck_http2::{FieldBlock, FieldBuffer, StreamId};
use raincheck_wire::{
    connect::{Session, StreamEvent},
    fields::build_header_map,
    framing::Scanner,
    refusal::REFUSED,
    response::{Execution, ResponseKind, classify_response, has_ok_status, is_initial_headers},
    status::{self, Code},
};

use super::{
    inspection::Inspection,
    outcome::AttemptOutcome,
    upload::{Progress, Upload},
};
use crate::{
    load::Nanos,
    report::Stats,
    request::{CallInputs, HOP_ID, Method},
};

const MISSING_STATUS: &str = "the response ended without a grpc-status";

pub(super) struct Attempt {
    pub(super) connection_key: usize,
    pub(super) stream_id: StreamId,
    /// When the attempt must be advanced next, even without an I/O event.
    pub(super) wake_at: Nanos,
    /// When a message of a measured stream was last sent or received.
    pub(super) streamed_at: Nanos,
    pub(super) inspection: Inspection,
    /// When the client ends a response stream as OK.
    ends_at: Nanos,
    upload: Option<Box<Upload>>,
    counter: MessageCounter,
    has_headers: bool,
    received_count: u64,
    last_message_at: Nanos,
}

/// The state of the call that an attempt needs.
pub(super) struct AttemptContext<'a> {
    pub(super) session: &'a mut Session,
    pub(super) method: &'a Method,
    pub(super) inputs: CallInputs<'a>,
    pub(super) due_at: Nanos,
    pub(super) now: Nanos,
    /// Present for a measured call.
    pub(super) stats: Option<&'a mut Stats>,
}

impl Attempt {
    /// Starts to send `single_message`, which is the complete request, or `None` for a
    /// client-streaming method.
    pub(super) fn start(
        session: &mut Session,
        (connection_key, stream_id): (usize, StreamId),
        method: &Method,
        single_message: Option<Cow<'_, Bytes>>,
        now: Nanos,
    ) -> Self {
        let mut inspection = Inspection::default();
        let upload = match single_message {
            Some(message) => {
                let unsent = session.send_chunk(stream_id, &message, true);
                if method.expectations.reads_request
                    && let Cow::Owned(message) = message
                {
                    inspection.retain_request(message);
                }
                (!unsent.is_empty()).then(|| Upload::from_last_chunk(unsent).into())
            }
            None => Some(Upload::new(now).into()),
        };
        Self {
            connection_key,
            stream_id,
            wake_at: Nanos::MAX,
            streamed_at: 0,
            inspection,
            ends_at: if method.server_streams { method.stream.end(now) } else { Nanos::MAX },
            upload,
            counter: MessageCounter::default(),
            has_headers: false,
            received_count: 0,
            last_message_at: 0,
        }
    }

    /// Whether a response message has arrived. A retry would then duplicate it.
    pub(super) fn is_committed(&self) -> bool {
        self.received_count > 0
    }

    /// Sends the messages that are due, and ends a response stream at its duration. Returns the
    /// outcome if the attempt has ended.
    pub(super) fn advance(&mut self, call: AttemptContext) -> Option<AttemptOutcome> {
        let AttemptContext { session, method, inputs, now, stats, .. } = call;
        self.wake_at = Nanos::MAX;
        if let Some(upload) = &mut self.upload {
            let before = upload.sent_count;
            let progress = upload.advance((session, self.stream_id), method, inputs, now);
            let stats = stats.and_then(|stats| stats.stream.as_mut());
            if let Some(stats) = stats.filter(|_| upload.sent_count > before) {
                stats.messages_sent += upload.sent_count - before;
                self.streamed_at = now;
            }
            match progress {
                Ok(Progress::Waiting(until)) => self.wake_at = until,
                Ok(Progress::Finished) => {}
                Err(ref error) => return Some(AttemptOutcome::encode_failed(error)),
            }
            // A server that ends the stream once it is half-closed needs time to send its status.
            let half_close_at = method.stream.end(upload.started_at);
            if method.client_streams && method.server_streams && now >= half_close_at {
                self.ends_at = half_close_at.saturating_add(method.half_close_grace);
            }
            if matches!(progress, Ok(Progress::Finished)) {
                self.upload = None;
            }
        }
        self.wake_at = self.wake_at.min(self.ends_at);
        (now >= self.ends_at).then(|| AttemptOutcome::duration_elapsed(self.has_headers))
    }

    /// Returns the outcome if `event` ends the attempt. A successful response needs no `HeaderMap`.
    // Inlining removes the parts of `call` that only checks and streams read.
    #[inline(always)]
    pub(super) fn handle_event(
        &mut self,
        event: StreamEvent<'_>,
        fields: &FieldBuffer,
        call: AttemptContext,
    ) -> Option<AttemptOutcome> {
        let is_last = event.is_last();
        let outcome = match event {
            StreamEvent::Headers { status, block, .. } => {
                self.has_headers = true;
                self.classify_headers(status, fields.get(block), call.method)
            }
            StreamEvent::Data { data, .. } => self.count_messages(data, call),
            StreamEvent::Trailers(block) => self.classify_trailers(fields.get(block), call.method),
            StreamEvent::Failed(error) => Some(error.into()),
        };
        outcome.or_else(|| is_last.then(|| AttemptOutcome::new(Code::Unknown, MISSING_STATUS)))
    }

    fn classify_headers(
        &self,
        http_status: u16,
        block: FieldBlock<'_>,
        method: &Method,
    ) -> Option<AttemptOutcome> {
        if is_initial_headers(http_status, block) {
            return None;
        }
        let http_status = StatusCode::from_u16(http_status).expect(":status has three digits");
        let mut headers = build_header_map(block, 0);
        Some(match classify_response(http_status, &mut headers, *HOP_ID) {
            ResponseKind::InitialHeaders => return None,
            ResponseKind::TrailersOnly(Code::Ok, _) => self.validate_messages(method),
            ResponseKind::TrailersOnly(code, execution) => {
                AttemptOutcome::from_trailers(code, headers, execution)
            }
            ResponseKind::NonGrpc(error) => AttemptOutcome::new(error.code(), error.to_string()),
        })
    }

    #[inline(always)]
    fn count_messages(&mut self, data: &[u8], mut call: AttemptContext) -> Option<AttemptOutcome> {
        call.session.release_capacity(self.stream_id, data.len());
        let Method { expectations, stream, .. } = call.method;
        let max_count = stream.count.filter(|_| call.method.is_subscription()).unwrap_or(u64::MAX);
        let message_count = self.counter.feed(data).min(max_count - self.received_count);
        let max_bytes = expectations.max_message_bytes;
        if self.counter.max_length as usize > max_bytes {
            let message =
                format!("a response exceeds --max-recv-message-size of {max_bytes} bytes");
            return Some(AttemptOutcome::new(Code::ResourceExhausted, message));
        }
        if expectations.reads_response {
            let counts = call.stats.as_mut().map_or(&mut [][..], |stats| &mut stats.checks);
            self.inspection.inspect_chunk((data, message_count), call.method, call.inputs, counts);
        }
        let mut stream_stats = call.stats.and_then(|stats| stats.stream.as_mut());
        for _ in 0..message_count {
            if let Some(stats) = &mut stream_stats {
                stats.messages_received += 1;
                self.streamed_at = call.now;
                match self.received_count {
                    0 => stats.first_message_ms.record(call.now - call.due_at),
                    _ => stats.message_gap_ms.record(call.now - self.last_message_at),
                }
            }
            self.received_count += 1;
            self.last_message_at = call.now;
        }
        (self.received_count == max_count).then_some(AttemptOutcome::OK)
    }

    fn classify_trailers(&self, block: FieldBlock<'_>, method: &Method) -> Option<AttemptOutcome> {
        if has_ok_status(block) {
            return Some(self.validate_messages(method));
        }
        let mut trailers = build_header_map(block, 0);
        // A refusal is Trailers-Only, so one in trailers was forwarded from another hop.
        trailers.remove(REFUSED);
        let code = status::read_code(&trailers)?;
        Some(AttemptOutcome::from_trailers(code, trailers, Execution::Possible))
    }

    /// An OK status counts only if a real client would have accepted the response.
    fn validate_messages(&self, method: &Method) -> AttemptOutcome {
        if !self.counter.scanner.is_between_messages() {
            AttemptOutcome::new(Code::Internal, "the response ended in the middle of a message")
        } else if !method.server_streams && self.received_count != 1 {
            AttemptOutcome::new(Code::Internal, "the response did not contain exactly one message")
        } else {
            AttemptOutcome::OK
        }
    }
}

/// Counts each message of a body when its last byte arrives.
#[derive(Default)]
pub(crate) struct MessageCounter {
    scanner: Scanner,
    /// The bytes of the current message that have not arrived yet.
    missing_bytes: usize,
    /// The largest length that a prefix has declared.
    max_length: u32,
}

impl MessageCounter {
    /// Returns the number of messages that `chunk` completes.
    pub(crate) fn feed(&mut self, mut chunk: &[u8]) -> u64 {
        let mut completed = u64::from((1..=chunk.len()).contains(&self.missing_bytes));
        self.missing_bytes = self.missing_bytes.saturating_sub(chunk.len());
        while let Some(length) = self.scanner.next_length(&mut chunk) {
            self.max_length = self.max_length.max(length);
            self.missing_bytes = (length as usize).saturating_sub(chunk.len());
            completed += u64::from(self.missing_bytes == 0);
        }
        completed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_counter_counts_last_byte_for_any_chunk_size() {
        let body = [&[0, 0, 0, 0, 2, 9, 9][..], &[0; 5], &[0, 0, 0, 0, 1, 9]].concat();
        for size in 1..=body.len() {
            let mut counter = MessageCounter::default();
            let mut fed = 0;
            let mut counted = 0;
            for chunk in body.chunks(size) {
                fed += chunk.len();
                counted += counter.feed(chunk) as usize;
                assert_eq!(counted, [7, 12, 18].iter().filter(|end| **end <= fed).count());
            }
        }
    }
}
