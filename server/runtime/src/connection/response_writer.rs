//! Writes a response no faster than the client's window and the socket take it.
//!
//! What cannot be sent stays here, where it counts against the memory budget and can be dropped.

use http::HeaderMap;
use raincheck_http2::{ErrorCode, StreamClosed, StreamId};
use raincheck_wire::{fields::is_connection_specific, refusal::HopId};
use tonic::Code;

use super::{
    response_sink::ResponseSink,
    translation::{ResponseTranslator, Truncated},
};
use crate::call::{ResponseEnd, ResponseHeaders, ResponsePart};

pub(super) struct ResponseWriter {
    pub(super) stream_id: StreamId,
    unsent: Option<Box<ResponsePart>>,
    has_sent_headers: bool,
    /// Part of the unsent chunk was sent, so trailers now would truncate a message.
    is_mid_chunk: bool,
    is_reset: bool,
    hop_id: Option<HopId>,
    /// `None` for native gRPC.
    translator: Option<Box<ResponseTranslator>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Progress {
    /// Ready for the next part.
    Sent,
    AwaitingWindow,
    AwaitingSocket,
    Ended(Code),
}

impl ResponseWriter {
    pub(super) fn new(
        stream_id: StreamId,
        hop_id: Option<HopId>,
        translator: Option<Box<ResponseTranslator>>,
    ) -> Self {
        Self {
            stream_id,
            unsent: None,
            has_sent_headers: false,
            is_mid_chunk: false,
            is_reset: false,
            hop_id,
            translator,
        }
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.unsent.is_some()
    }

    pub(super) fn is_plain_http(&self) -> bool {
        self.translator.as_ref().is_some_and(|translator| translator.is_plain_http())
    }

    /// Returns `None` unless the response is stalled.
    pub(super) fn count_unsent_bytes(&self) -> Option<usize> {
        Some(self.unsent.as_ref()?.chunk.as_ref().map_or(0, |chunk| chunk.bytes.len()))
    }

    /// Makes the next [`resume`](Self::resume) reset the stream.
    pub(super) fn cancel(&mut self) {
        self.is_reset = true;
    }

    /// Drops what is unsent, except for the rest of a partly sent chunk, and ends with `trailers`.
    pub(super) fn abort_with_trailers(&mut self, trailers: HeaderMap) {
        if self.translator.as_ref().is_some_and(|translator| translator.has_started_trailer_frame())
        {
            return;
        }
        let mut part = self.unsent.take().filter(|_| self.is_mid_chunk).unwrap_or_default();
        match self.has_sent_headers {
            false => *part = ResponsePart::trailers_only(trailers, self.hop_id),
            true => part.end_with(trailers),
        }
        if let Some(translator) = &mut self.translator {
            self.is_reset |= translator.translate_head_and_end(&mut part).is_err();
        }
        self.unsent = Some(part);
    }

    /// Continues with what an earlier [`send`](Self::send) left unsent.
    pub(super) fn resume(&mut self, sink: &mut ResponseSink) -> Progress {
        if self.is_reset {
            sink.reset_stream(self.stream_id, ErrorCode::CANCEL);
            return Progress::Ended(Code::Cancelled);
        }
        self.unsent.take().map_or(Progress::Sent, |part| self.send_translated(*part, sink))
    }

    /// Sends the response of a call that has no stream, and closes it.
    pub(super) fn send_rejection(mut self, response: ResponsePart, sink: &mut ResponseSink) {
        // Nothing could send the rest of its short body later.
        let budget_bytes = std::mem::replace(&mut sink.budget_bytes, usize::MAX);
        if !matches!(self.send(response, sink), Progress::Ended(_)) {
            sink.reset_stream(self.stream_id, ErrorCode::CANCEL);
        }
        sink.budget_bytes = budget_bytes;
    }

    /// Sends as much of `part` as it can, and keeps the rest.
    #[inline]
    pub(super) fn send(&mut self, mut part: ResponsePart, sink: &mut ResponseSink) -> Progress {
        if let Some(translator) = &mut self.translator {
            if let Some(chunk) = &mut part.chunk {
                translator.translate_chunk(chunk, &sink.memory_budget);
            }
            if let Err(Truncated) = translator.translate_head_and_end(&mut part) {
                return self.fail_stream(sink);
            }
        }
        self.send_translated(part, sink)
    }

    fn fail_stream(&self, sink: &mut ResponseSink) -> Progress {
        sink.reset_stream(self.stream_id, ErrorCode::INTERNAL_ERROR);
        Progress::Ended(Code::Internal)
    }

    fn send_translated(&mut self, mut part: ResponsePart, sink: &mut ResponseSink) -> Progress {
        if has_forbidden_metadata(&part) && sink.is_http2() {
            return self.fail_stream(sink);
        }
        let progress = self.write_part(&mut part, sink).unwrap_or(Progress::Ended(Code::Cancelled));
        match progress {
            Progress::AwaitingWindow | Progress::AwaitingSocket => {
                self.unsent = Some(Box::new(part))
            }
            Progress::Ended(_) => sink.reset_stream(self.stream_id, ErrorCode::NO_ERROR),
            Progress::Sent => {}
        }
        progress
    }

    fn write_part(
        &mut self,
        part: &mut ResponsePart,
        sink: &mut ResponseSink,
    ) -> Result<Progress, StreamClosed> {
        if part.chunk.is_some() && sink.budget_bytes == 0 {
            return Ok(Progress::AwaitingSocket);
        }
        if let Some(headers) = part.head.take() {
            self.has_sent_headers = true;
            let final_code = self.find_final_code(part).filter(|_| part.chunk.is_none());
            sink.send_headers(self.stream_id, headers, final_code.is_some())?;
            if let Some(code) = final_code {
                return Ok(Progress::Ended(code));
            }
        }
        loop {
            let final_code = self.find_final_code(part);
            if let Some(chunk) = &mut part.chunk {
                let chunk_bytes = chunk.bytes.len();
                sink.send_data(self.stream_id, &mut chunk.bytes, final_code.is_some())?;
                let has_sent_bytes = chunk.bytes.len() < chunk_bytes;
                self.is_mid_chunk =
                    !chunk.bytes.is_empty() && (self.is_mid_chunk || has_sent_bytes);
                match (chunk.bytes.is_empty(), final_code) {
                    (false, _) if sink.budget_bytes == 0 => return Ok(Progress::AwaitingSocket),
                    (false, _) => return Ok(Progress::AwaitingWindow),
                    (true, Some(code)) => return Ok(Progress::Ended(code)),
                    (true, None) => {}
                }
            }
            match self.translator.as_mut().and_then(|translator| translator.take_trailer_frame()) {
                Some(frame) => part.chunk = Some(frame),
                None => break,
            }
        }
        let Some((end, code)) = part.end.take() else { return Ok(Progress::Sent) };
        sink.send_end(self.stream_id, end)?;
        Ok(Progress::Ended(code))
    }

    /// Returns the call's code if nothing follows the head and the chunk of `part`.
    fn find_final_code(&self, part: &ResponsePart) -> Option<Code> {
        let Some((ResponseEnd::NoTrailers, code)) = part.end else { return None };
        self.translator
            .as_ref()
            .is_none_or(|translator| !translator.has_trailer_frame())
            .then_some(code)
    }
}

fn has_connection_specific_field(headers: &HeaderMap) -> bool {
    headers.iter().any(|(name, value)| is_connection_specific(name, value))
}

fn has_forbidden_metadata(part: &ResponsePart) -> bool {
    matches!(&part.head, Some(ResponseHeaders::Custom(_, headers)) if has_connection_specific_field(headers))
        || matches!(&part.end, Some((ResponseEnd::Trailers(trailers), _)) if has_connection_specific_field(trailers))
}
