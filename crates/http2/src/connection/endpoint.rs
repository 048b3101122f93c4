//! The interface of a connection.

use bytes::{Buf, BufMut};

use super::state::{Role, State};
use crate::{
    config::{Config, ConfigError, DEFAULT_WINDOW_BYTES},
    error::{ConnectionError, ErrorCode, OpenError, StreamClosed},
    event::{Event, ResetCause},
    field_buffer::FieldBuffer,
    frame::{self, CLIENT_PREFACE, FrameReader, Setting},
    hpack::{EncodedBlock, OutgoingField},
    output::Output,
    stream::{ReceiveState, Stream},
    stream_id::StreamId,
};

/// An idle connection keeps room for this many streams, so that a single call allocates none.
const IDLE_STREAM_CAPACITY: usize = 3;

/// One end of an HTTP/2 connection. See the [crate's documentation](crate).
#[derive(Debug)]
pub struct Connection {
    reader: FrameReader,
    state: State,
}

/// Creating a connection, and moving bytes in and out.
impl Connection {
    /// Creates a client, with its preface in the output. It may open streams immediately.
    pub fn new_client(config: Config) -> Result<Self, ConfigError> {
        Self::new(Role::Client, config)
    }

    /// Creates a server, with its preface in the output.
    pub fn new_server(config: Config) -> Result<Self, ConfigError> {
        Self::new(Role::Server, config)
    }

    fn new(role: Role, config: Config) -> Result<Self, ConfigError> {
        config.validate()?;
        let mut state = State::new(role, config);
        let mut settings = vec![
            Setting { id: Setting::INITIAL_WINDOW_SIZE, value: config.stream_window_bytes },
            Setting { id: Setting::MAX_FRAME_SIZE, value: config.max_frame_bytes },
            Setting { id: Setting::MAX_HEADER_LIST_SIZE, value: config.max_header_list_bytes },
        ];
        let mut expected_preface = CLIENT_PREFACE;
        if role == Role::Client {
            state.output.tail_mut().put_slice(std::mem::take(&mut expected_preface));
            settings.push(Setting { id: Setting::ENABLE_PUSH, value: 0 });
        } else if let Some(value) = config.max_concurrent_streams {
            settings.push(Setting { id: Setting::MAX_CONCURRENT_STREAMS, value });
        }
        frame::write_settings(&mut state.output, &settings);
        if let increment @ 1.. = config.connection_window_bytes - DEFAULT_WINDOW_BYTES {
            frame::write_window_update(&mut state.output, StreamId::CONNECTION, increment);
        }
        Ok(Self { reader: FrameReader::new(expected_preface, config.max_frame_bytes), state })
    }

    /// Consumes `input` up to the next event. Call it until it returns `None`, when `input` is
    /// empty. Field blocks are appended to `fields`.
    ///
    /// After an error every stream is closed without an event, and further calls repeat the error.
    pub fn receive<'input>(
        &mut self,
        input: &mut &'input [u8],
        fields: &mut FieldBuffer,
    ) -> Result<Option<Event<'input>>, ConnectionError> {
        let state = &mut self.state;
        if let Some((stream_id, token)) = state.unprocessed_streams.pop() {
            return Ok(Some(Event::Reset { stream_id, token, cause: ResetCause::NotProcessed }));
        }
        state.error.map_or(Ok(()), Err)?;
        let mut find_event = || {
            while let Some(received) = self.reader.read(input)? {
                if let Some(event) = state.receive(received, fields)? {
                    return Ok(Some(event));
                }
            }
            Ok(None)
        };
        find_event().inspect_err(|error: &ConnectionError| {
            state.write_goaway(state.last_stream_id, error.code, error.reason.as_bytes());
            state.error = Some(*error);
            state.abort_streams();
        })
    }

    /// Whether the owner may read from the socket. It is false while the peer has provoked many
    /// replies that it does not read, and turns true when more output has been written.
    pub fn can_receive(&self) -> bool {
        !self.state.control_backlog.is_full(self.state.output.written_offset())
    }

    /// The bytes to write to the socket.
    pub fn output(&self) -> &Output {
        &self.state.output
    }

    /// The output, to advance by the number of bytes written.
    pub fn output_mut(&mut self) -> &mut Output {
        &mut self.state.output
    }

    /// Makes [`send_data`](Self::send_data) wait while the output holds `max_bytes`, as it waits for
    /// flow control. Call [`poll_writable`](Self::poll_writable) after writing, too.
    pub fn set_max_output_bytes(&mut self, max_bytes: usize) {
        self.state.max_output_bytes = max_bytes;
    }

    /// Frees the buffers that are empty, for a connection that has become idle.
    pub fn release_memory(&mut self) {
        self.reader.release_memory();
        self.state.output.release_memory();
        self.state.streams.shrink_to(IDLE_STREAM_CAPACITY);
        self.state.unprocessed_streams.shrink_to(IDLE_STREAM_CAPACITY);
    }
}

/// Streams.
impl Connection {
    /// Sends a request's headers on a new stream, whose events will carry `token`. With `is_end`
    /// the request has no body.
    ///
    /// # Panics
    ///
    /// If this is a server.
    pub fn open_stream<'a>(
        &mut self,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
        is_end: bool,
        token: usize,
    ) -> Result<StreamId, OpenError> {
        let stream_id = self.get_next_stream_id()?;
        let mut is_head_request = false;
        let fields = fields.into_iter().inspect(|field| is_head_request |= field.is_head_method());
        self.state.write_headers(stream_id, fields, is_end);
        self.insert_client_stream(stream_id, is_head_request, is_end, token);
        Ok(stream_id)
    }

    /// Encodes `fields` for [`open_preencoded_stream`](Self::open_preencoded_stream) or
    /// [`send_preencoded_headers`](Self::send_preencoded_headers).
    /// Returns `None` unless HPACK has already indexed them, as sending the same fields does.
    pub fn preencode<'a>(
        &self,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
    ) -> Option<EncodedBlock> {
        self.state.encoder.preencode(fields)
    }

    /// Like [`open_stream`](Self::open_stream), with a `block` that this connection encoded. Returns
    /// `None` if that would fail, or if the HPACK table has changed since.
    pub fn open_preencoded_stream(
        &mut self,
        block: &EncodedBlock,
        is_end: bool,
        token: usize,
    ) -> Option<StreamId> {
        let stream_id = self.get_next_stream_id().ok()?;
        let State { output, peer, encoder, .. } = &mut self.state;
        if !encoder.is_current(block) {
            return None;
        }
        frame::write_headers(output, stream_id, is_end, peer.max_frame_bytes, |buffer| {
            buffer.extend_from_slice(&block.bytes);
        });
        self.insert_client_stream(stream_id, block.is_head_request, is_end, token);
        Some(stream_id)
    }

    fn insert_client_stream(
        &mut self,
        stream_id: StreamId,
        is_head_request: bool,
        is_end: bool,
        token: usize,
    ) {
        let state = &mut self.state;
        assert_eq!(state.role, Role::Client, "only a client opens streams");
        state.last_stream_id = stream_id;
        let receive_state = ReceiveState::Headers { is_head_request };
        let mut stream = Stream::new(token, receive_state, state.config.stream_window_bytes);
        stream.is_send_closed = is_end;
        state.streams.insert(stream_id, stream);
    }

    /// The result that [`open_stream`](Self::open_stream) would have now.
    pub fn get_next_stream_id(&self) -> Result<StreamId, OpenError> {
        let state = &self.state;
        let is_closing = state.sent_goaway_id.or(state.received_goaway_id).is_some();
        let stream_id = state.last_stream_id.next_client_id().filter(|_| !is_closing);
        let stream_id = stream_id.ok_or(OpenError::ConnectionExhausted)?;
        if state.streams.len() >= state.peer.max_concurrent_streams as usize {
            return Err(OpenError::StreamLimit(state.peer.max_concurrent_streams));
        }
        Ok(stream_id)
    }

    /// Sets the token of the stream's later events, which is 0 for a stream that the peer opened.
    pub fn set_token(&mut self, stream_id: StreamId, token: usize) {
        if let Some(stream) = self.state.streams.get_mut(&stream_id) {
            stream.token = token;
        }
    }

    /// Sends a response's headers or, with `is_end`, trailers. Neither waits for flow control.
    pub fn send_headers<'a>(
        &mut self,
        stream_id: StreamId,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
        is_end: bool,
    ) -> Result<(), StreamClosed> {
        self.record_sent_headers(stream_id, is_end)?;
        self.state.write_headers(stream_id, fields, is_end);
        Ok(())
    }

    /// Like [`send_headers`](Self::send_headers), with a `block` that this connection encoded and
    /// then `last_field`. Returns `None` if the HPACK table has changed since.
    pub fn send_preencoded_headers(
        &mut self,
        stream_id: StreamId,
        block: &EncodedBlock,
        last_field: Option<OutgoingField<'_>>,
        is_end: bool,
    ) -> Option<Result<(), StreamClosed>> {
        self.state.encoder.is_current(block).then(|| {
            self.record_sent_headers(stream_id, is_end)?;
            let State { output, peer, encoder, .. } = &mut self.state;
            frame::write_headers(output, stream_id, is_end, peer.max_frame_bytes, |buffer| {
                buffer.extend_from_slice(&block.bytes);
                // A current block implies that no table size update is due.
                last_field.into_iter().for_each(|field| encoder.encode_block([field], buffer));
            });
            Ok(())
        })
    }

    fn record_sent_headers(
        &mut self,
        stream_id: StreamId,
        is_end: bool,
    ) -> Result<(), StreamClosed> {
        let stream = self.state.streams.get_mut(&stream_id);
        let stream = stream.filter(|stream| !stream.is_send_closed).ok_or(StreamClosed)?;
        stream.is_send_closed = is_end;
        if stream.is_closed() {
            self.state.remove_stream(stream_id);
        }
        Ok(())
    }

    /// Sends as much of `data` as flow control allows, and advances it. `is_end` takes effect only
    /// if nothing remains. Otherwise [`poll_writable`](Self::poll_writable) returns the stream when
    /// it can send more. A large [`Bytes`](bytes::Bytes) is not copied.
    pub fn send_data(
        &mut self,
        stream_id: StreamId,
        data: &mut impl Buf,
        is_end: bool,
    ) -> Result<(), StreamClosed> {
        let state = &mut self.state;
        let max_bytes = state.output_capacity();
        let stream = state.streams.get_mut(&stream_id);
        let stream = stream.filter(|stream| !stream.is_send_closed).ok_or(StreamClosed)?;
        let byte_count = state.send_flow.reserve(
            stream_id,
            &mut stream.send_window,
            data.remaining(),
            max_bytes,
        );
        let is_end = is_end && byte_count == data.remaining();
        stream.is_send_closed = is_end;
        if stream.is_closed() {
            state.remove_stream(stream_id);
        }
        if byte_count > 0 || is_end {
            let max_frame_bytes = state.peer.max_frame_bytes;
            frame::write_data(
                &mut state.output,
                stream_id,
                data,
                byte_count,
                is_end,
                max_frame_bytes,
            );
        }
        Ok(())
    }

    /// Returns the id and token of a stream that flow control had blocked and that can send again.
    /// Streams take turns. Call it after receiving, until it returns `None`.
    pub fn poll_writable(&mut self) -> Option<(StreamId, usize)> {
        let state = &mut self.state;
        if state.output_capacity() == 0 {
            return None;
        }
        loop {
            let stream_id = state.send_flow.pop_unblocked()?;
            if let Some(stream) = state.streams.get_mut(&stream_id)
                && state.send_flow.resume(stream_id, &mut stream.send_window)
                && !stream.is_send_closed
            {
                return Some((stream_id, stream.token));
            }
        }
    }

    /// Lets the peer send `byte_count` more bytes on the stream, in place of bytes that it has
    /// sent. Releasing more than was received, or on a closed stream, has no effect.
    pub fn release_capacity(&mut self, stream_id: StreamId, byte_count: usize) {
        if let Some(stream) = self.state.streams.get_mut(&stream_id)
            && stream.receive_state != ReceiveState::Closed
            && let Some(increment) =
                stream.receive_window.release(byte_count.try_into().unwrap_or(u32::MAX))
        {
            frame::write_window_update(&mut self.state.output, stream_id, increment);
            self.state.record_reply();
        }
    }

    /// Closes the stream in both directions, unless it is closed already. It has no more events.
    pub fn reset_stream(&mut self, stream_id: StreamId, code: ErrorCode) {
        if self.state.remove_stream(stream_id).is_some() {
            self.state.write_reset(stream_id, code);
        }
    }

    /// Closes a client's streams after its socket or [`receive`](Self::receive) has failed. Returns
    /// the id and token of each that has had no final event, oldest first.
    pub fn abort_streams(&mut self) -> Vec<(StreamId, usize)> {
        self.state.abort_streams();
        let mut streams = std::mem::take(&mut self.state.aborted_streams);
        streams.append(&mut self.state.unprocessed_streams);
        streams.sort_unstable();
        streams
    }

    /// The number of streams that are open or half-closed.
    pub fn stream_count(&self) -> usize {
        self.state.streams.len()
    }
}

/// The connection as a whole.
impl Connection {
    /// Changes a server's stream limit, and tells the client. Streams that are open stay open.
    pub fn set_max_concurrent_streams(&mut self, max_stream_count: u32) {
        self.state.config.max_concurrent_streams = Some(max_stream_count);
        self.advertise_stream_limit(max_stream_count);
    }

    /// Tells the client a stream limit without enforcing it, so that requests in transit are still
    /// accepted.
    pub fn advertise_stream_limit(&mut self, max_stream_count: u32) {
        let setting = Setting { id: Setting::MAX_CONCURRENT_STREAMS, value: max_stream_count };
        frame::write_settings(&mut self.state.output, &[setting]);
    }

    /// The peer's SETTINGS_MAX_CONCURRENT_STREAMS, or `None` until its first SETTINGS arrive.
    pub fn peer_max_concurrent_streams(&self) -> Option<u32> {
        self.state.peer.is_received.then_some(self.state.peer.max_concurrent_streams)
    }

    /// The peer's SETTINGS_MAX_HEADER_LIST_SIZE, which limits the sum of [`OutgoingField::size`] in
    /// a block. Sending does not enforce it.
    pub fn peer_max_header_list_bytes(&self) -> u32 {
        self.state.peer.max_header_list_bytes
    }

    /// Sends a PING, which the peer answers with [`Event::PingAck`].
    pub fn send_ping(&mut self, payload: [u8; 8]) {
        frame::write_ping(&mut self.state.output, payload, false);
    }

    /// Asks the client to open no more streams, and still accepts those in transit. Follow it with
    /// [`send_goaway`](Self::send_goaway) after a round trip.
    pub fn announce_shutdown(&mut self) {
        self.state.write_goaway(StreamId::MAX, ErrorCode::NO_ERROR, b"");
    }

    /// Sends GOAWAY. Open streams continue, and later ones are ignored. `debug_data` must be short.
    pub fn send_goaway(&mut self, code: ErrorCode, debug_data: &[u8]) {
        self.state.write_goaway(self.state.last_stream_id, code, debug_data);
    }
}

#[doc(hidden)]
impl Connection {
    /// For tests: skips stream ids, so that a client can open only `stream_count` more streams.
    pub fn set_remaining_stream_ids(&mut self, stream_count: u32) {
        self.state.last_stream_id =
            StreamId::from_wire(u32::from(StreamId::MAX) - 2 * stream_count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn client_reports_exhausted_stream_ids() {
        let mut client = Connection::new_client(Config::default()).unwrap();
        client.set_remaining_stream_ids(1);
        assert_eq!(client.open_stream([], true, 0), Ok(StreamId::MAX));
        assert_eq!(client.open_stream([], true, 0), Err(OpenError::ConnectionExhausted));
    }
}
