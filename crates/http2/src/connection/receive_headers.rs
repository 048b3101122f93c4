//! Assembles and decodes field blocks, which open streams or carry responses and trailers.

use super::state::{PartialBlock, Role, State};
use crate::{
    error::{ConnectionError, ErrorCode, StreamError},
    event::Event,
    field_buffer::{BlockId, FieldBuffer},
    frame::{HEADER_BYTES, HeadersFrame},
    hpack::{DecodeLimits, OutgoingField},
    message::{ResponseHead, validate_request, validate_response, validate_trailers},
    stream::{ReceiveState, Stream},
    stream_id::StreamId,
};

type BlockResult = Result<Option<Event<'static>>, ConnectionError>;

impl State {
    pub(super) fn receive_headers(
        &mut self,
        frame: HeadersFrame,
        fragment: &[u8],
        is_end_headers: bool,
        fields: &mut FieldBuffer,
    ) -> BlockResult {
        if is_end_headers {
            return self.receive_block(frame, fragment, fields);
        }
        let wire_bytes = HEADER_BYTES + fragment.len();
        self.partial_block = Some(PartialBlock { frame, bytes: fragment.to_vec(), wire_bytes });
        Ok(None)
    }

    pub(super) fn receive_continuation(
        &mut self,
        stream_id: StreamId,
        fragment: &[u8],
        is_end_headers: bool,
        fields: &mut FieldBuffer,
    ) -> BlockResult {
        let partial =
            self.partial_block.take().filter(|partial| partial.frame.stream_id == stream_id);
        let mut partial = partial.ok_or(ConnectionError::protocol("CONTINUATION is unexpected"))?;
        partial.wire_bytes += HEADER_BYTES + fragment.len();
        if partial.wire_bytes > self.config.max_block_bytes() {
            let reason = "an encoded field block is too large";
            return Err(ConnectionError::new(ErrorCode::ENHANCE_YOUR_CALM, reason));
        }
        partial.bytes.extend_from_slice(fragment);
        if is_end_headers {
            return self.receive_block(partial.frame, &partial.bytes, fields);
        }
        self.partial_block = Some(partial);
        Ok(None)
    }

    fn receive_block(
        &mut self,
        frame: HeadersFrame,
        encoded: &[u8],
        fields: &mut FieldBuffer,
    ) -> BlockResult {
        let stream_id = frame.stream_id;
        let limits = DecodeLimits {
            max_list_bytes: self.config.max_header_list_bytes as usize,
            // Huffman coding saves less than half, so only indexed names can exceed this.
            max_literal_bytes: encoded.len() * 4 + self.config.max_header_list_bytes as usize,
        };
        // Every block changes the HPACK state, including one whose stream is then ignored.
        let block = self.decoder.decode_block(encoded, limits, fields)?;
        let accepted = if self.is_idle_stream(stream_id) {
            if self.role == Role::Client || !stream_id.is_client_initiated() {
                return Err(ConnectionError::protocol(
                    "HEADERS has a stream id that the peer may not open",
                ));
            }
            self.accept_stream(frame, block, fields)
        } else if self.streams.contains_key(&stream_id) {
            self.continue_stream(frame, block, fields)
        } else if stream_id <= self.max_reset_stream_id {
            Ok(None)
        } else if stream_id >= self.first_consecutive_id {
            return Err(ConnectionError::new(
                ErrorCode::STREAM_CLOSED,
                "HEADERS on a closed stream",
            ));
        } else {
            return Err(ConnectionError::protocol("a new stream's id is below an earlier one"));
        };
        if let (Ok(None) | Err(_), Some(block)) = (accepted, block) {
            fields.discard(block);
        }
        Ok(accepted.unwrap_or_else(|error| self.fail_stream(stream_id, error)))
    }

    /// `block` is `None` if it exceeded `max_header_list_bytes`.
    fn accept_stream(
        &mut self,
        frame: HeadersFrame,
        block: Option<BlockId>,
        fields: &FieldBuffer,
    ) -> Result<Option<Event<'static>>, StreamError> {
        let HeadersFrame { stream_id, is_end_stream: is_end, priority_error } = frame;
        if self.last_stream_id.next_client_id() != Some(stream_id) {
            self.first_consecutive_id = stream_id;
        }
        self.last_stream_id = stream_id;
        if self.sent_goaway_id.is_some_and(|last_stream_id| stream_id > last_stream_id) {
            self.max_reset_stream_id = stream_id;
            return Ok(None);
        }
        priority_error.map_or(Ok(()), Err)?;
        if self.config.max_concurrent_streams.is_some_and(|max| self.streams.len() >= max as usize)
        {
            return Err(StreamError::new(ErrorCode::REFUSED_STREAM, "too many streams are open"));
        }
        let Some(block) = block else {
            self.write_headers(stream_id, [OutgoingField::literal(":status", "431")], true);
            if !is_end {
                self.write_reset(stream_id, ErrorCode::NO_ERROR);
            }
            self.record_reply();
            return Ok(None);
        };
        let remaining_bytes = validate_request(fields.get(block), self.config.is_strict)?;
        let mut receive_state = ReceiveState::Body { remaining_bytes };
        receive_state.record_body(0, is_end)?;
        self.streams
            .insert(stream_id, Stream::new(0, receive_state, self.config.stream_window_bytes));
        Ok(Some(Event::Request { stream_id, block, is_end }))
    }

    fn continue_stream(
        &mut self,
        frame: HeadersFrame,
        block: Option<BlockId>,
        fields: &FieldBuffer,
    ) -> Result<Option<Event<'static>>, StreamError> {
        let HeadersFrame { stream_id, is_end_stream: is_end, priority_error } = frame;
        priority_error.map_or(Ok(()), Err)?;
        let too_large = StreamError::protocol("a field section exceeds max_header_list_bytes");
        let block = block.ok_or(too_large)?;
        let stream = self.streams.get_mut(&stream_id).expect("the caller found the stream");
        let token = stream.token;
        let event = if let ReceiveState::Headers { is_head_request } = stream.receive_state {
            let ResponseHead { status, content_length } = validate_response(fields.get(block))?;
            match status {
                ..200 if is_end => {
                    return Err(StreamError::protocol("a 1xx response ends its stream"));
                }
                ..200 => return Ok(None),
                _ => {}
            }
            let has_no_body = is_head_request || matches!(status, 204 | 304);
            let remaining_bytes = if has_no_body { Some(0) } else { content_length };
            stream.receive_state = ReceiveState::Body { remaining_bytes };
            stream.receive_state.record_body(0, is_end)?;
            Event::Response { stream_id, token, status, block, is_end }
        } else {
            stream.receive_state.record_body(0, is_end)?;
            if !is_end {
                return Err(StreamError::protocol("trailers lack END_STREAM"));
            }
            validate_trailers(fields.get(block))?;
            Event::Trailers { stream_id, token, block }
        };
        if stream.is_closed() {
            self.remove_stream(stream_id);
        }
        Ok(Some(event))
    }
}
