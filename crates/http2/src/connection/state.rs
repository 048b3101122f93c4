//! The state of a connection, and the transitions that sending and receiving share.

use bytes::Buf;
use foldhash::HashMap;

use super::control_backlog::ControlBacklog;
use crate::{
    config::{Config, DEFAULT_WINDOW_BYTES, FRAME_BYTES_RANGE},
    error::{ConnectionError, ErrorCode, StreamError},
    event::{Event, ResetCause},
    flow::{ReceiveWindow, SendFlow},
    frame::{self, HeadersFrame},
    hpack::{Decoder, Encoder, OutgoingField},
    output::Output,
    stream::Stream,
    stream_id::StreamId,
};

/// A client's stream limit until the server's SETTINGS arrive: the least that RFC 9113 recommends.
const ASSUMED_STREAM_LIMIT: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Client,
    Server,
}

/// A field block whose CONTINUATION frames are still arriving.
#[derive(Debug)]
pub(super) struct PartialBlock {
    pub(super) frame: HeadersFrame,
    pub(super) bytes: Vec<u8>,
    /// Includes frame headers, so that empty frames count too.
    pub(super) wire_bytes: usize,
}

/// The peer's settings that are not stored where they apply.
#[derive(Debug)]
pub(super) struct PeerSettings {
    pub(super) is_received: bool,
    pub(super) max_concurrent_streams: u32,
    pub(super) max_frame_bytes: usize,
    pub(super) max_header_list_bytes: u32,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) role: Role,
    pub(super) config: Config,
    pub(super) peer: PeerSettings,
    /// Until then the peer may assume the default stream window.
    pub(super) is_config_acknowledged: bool,
    pub(super) streams: HashMap<StreamId, Stream>,
    /// Without push, only the client opens streams. Higher ids are idle.
    pub(super) last_stream_id: StreamId,
    /// The last id that the client opened after skipping others. Every higher closed id was used.
    pub(super) first_consecutive_id: StreamId,
    /// The peer may have frames in transit for any closed stream up to this one, which are ignored.
    /// Storing no more than this makes a flood of resets cost no memory.
    pub(super) max_reset_stream_id: StreamId,
    /// The last stream id of the most recent GOAWAY in each direction.
    pub(super) sent_goaway_id: Option<StreamId>,
    pub(super) received_goaway_id: Option<StreamId>,
    /// Streams that a GOAWAY excluded, with their tokens, which are still to be reported.
    pub(super) unprocessed_streams: Vec<(StreamId, usize)>,
    /// A client's streams that a connection error closed, with their tokens.
    pub(super) aborted_streams: Vec<(StreamId, usize)>,
    pub(super) partial_block: Option<PartialBlock>,
    pub(super) decoder: Decoder,
    pub(super) encoder: Encoder,
    pub(super) receive_window: ReceiveWindow,
    pub(super) send_flow: SendFlow,
    pub(super) output: Output,
    pub(super) max_output_bytes: usize,
    pub(super) control_backlog: ControlBacklog,
    pub(super) error: Option<ConnectionError>,
}

impl State {
    pub(super) fn new(role: Role, config: Config) -> Self {
        Self {
            role,
            config,
            peer: PeerSettings {
                is_received: false,
                max_concurrent_streams: ASSUMED_STREAM_LIMIT,
                max_frame_bytes: *FRAME_BYTES_RANGE.start() as usize,
                max_header_list_bytes: u32::MAX,
            },
            is_config_acknowledged: false,
            streams: HashMap::default(),
            last_stream_id: StreamId::CONNECTION,
            first_consecutive_id: StreamId::CONNECTION,
            max_reset_stream_id: StreamId::CONNECTION,
            sent_goaway_id: None,
            received_goaway_id: None,
            unprocessed_streams: Vec::new(),
            aborted_streams: Vec::new(),
            partial_block: None,
            decoder: Decoder::new(),
            encoder: Encoder::new(),
            receive_window: ReceiveWindow::new(config.connection_window_bytes),
            send_flow: SendFlow::new(),
            output: Output::default(),
            max_output_bytes: usize::MAX,
            control_backlog: ControlBacklog::default(),
            error: None,
        }
    }

    pub(super) fn is_idle_stream(&self, stream_id: StreamId) -> bool {
        stream_id > self.last_stream_id || !stream_id.is_client_initiated()
    }

    /// By how much the peer may exceed a stream's window.
    pub(super) fn allowed_excess_bytes(&self) -> u32 {
        match self.is_config_acknowledged {
            true => 0,
            false => DEFAULT_WINDOW_BYTES.saturating_sub(self.config.stream_window_bytes),
        }
    }

    pub(super) fn remove_stream(&mut self, stream_id: StreamId) -> Option<Stream> {
        let stream = self.streams.remove(&stream_id)?;
        self.send_flow.remove_stream(stream_id, &stream.send_window);
        Some(stream)
    }

    /// Closes every stream without sending anything.
    pub(super) fn abort_streams(&mut self) {
        let streams = self.streams.drain().map(|(stream_id, stream)| (stream_id, stream.token));
        if self.role == Role::Client {
            self.aborted_streams.extend(streams);
        }
    }

    /// How many more body bytes the output accepts.
    pub(super) fn output_capacity(&self) -> usize {
        self.max_output_bytes.saturating_sub(self.output.remaining())
    }

    pub(super) fn write_headers<'a>(
        &mut self,
        stream_id: StreamId,
        fields: impl IntoIterator<Item = OutgoingField<'a>>,
        is_end: bool,
    ) {
        let encode_block = |buffer: &mut _| self.encoder.encode_block(fields, buffer);
        frame::write_headers(
            &mut self.output,
            stream_id,
            is_end,
            self.peer.max_frame_bytes,
            encode_block,
        );
    }

    pub(super) fn write_reset(&mut self, stream_id: StreamId, code: ErrorCode) {
        self.max_reset_stream_id = self.max_reset_stream_id.max(stream_id);
        frame::write_rst_stream(&mut self.output, stream_id, code);
    }

    /// Counts a frame that was just written in response to the peer.
    pub(super) fn record_reply(&mut self) {
        self.control_backlog.record_reply(self.output.end_offset());
    }

    /// Resets a stream for the peer's violation. There is an event if the owner knows the stream.
    pub(super) fn fail_stream(
        &mut self,
        stream_id: StreamId,
        StreamError { code, reason }: StreamError,
    ) -> Option<Event<'static>> {
        self.write_reset(stream_id, code);
        self.record_reply();
        let token = self.remove_stream(stream_id)?.token;
        Some(Event::Reset { stream_id, token, cause: ResetCause::Violation { code, reason } })
    }

    /// A later GOAWAY never has a higher `last_stream_id`, since the peer may already have retried.
    pub(super) fn write_goaway(
        &mut self,
        last_stream_id: StreamId,
        code: ErrorCode,
        debug_data: &[u8],
    ) {
        let last_stream_id = match self.role {
            Role::Client => StreamId::CONNECTION,
            Role::Server => last_stream_id.min(self.sent_goaway_id.unwrap_or(StreamId::MAX)),
        };
        self.sent_goaway_id = Some(last_stream_id);
        frame::write_goaway(&mut self.output, last_stream_id, code, debug_data);
    }
}
