//! The client's side of an HTTP/2 connection as gRPC uses it, without I/O.

use std::{io, sync::Arc};

use bytes::{Buf, Bytes};
use http::uri::{Authority, Scheme};
use raincheck_http2::{
    BlockId, Config, Connection, EncodedBlock, ErrorCode, Event, FieldBuffer, OpenError,
    OutgoingField, Output, ResetCause, StreamId,
};
use smallvec::SmallVec;

use super::{
    request_head::RequestHead,
    stream_error::{OpenStreamError, StreamError},
};
use crate::framing::COPY_BELOW_BYTES;

const CONFIG: Config = Config {
    max_concurrent_streams: None,
    stream_window_bytes: 2 << 20,
    connection_window_bytes: 16 << 20,
    max_frame_bytes: 64 << 10,
    max_header_list_bytes: 64 << 10,
    is_strict: false,
};

/// Request bodies wait while this much output is pending, whatever the server's windows allow.
const MAX_BODY_OUTPUT_BYTES: usize = 512 << 10;

/// No stream opens while this much output is pending. Otherwise the headers of calls that time out
/// would accumulate without limit for a server that does not read.
const MAX_OUTPUT_BYTES: usize = 4 << 20;

/// A larger head is not cached, since each connection would hold a copy.
const MAX_CACHED_HEAD_BYTES: usize = 4096;

/// The streams of one connection. A [`Transport`](super::Transport) moves its bytes.
#[derive(Debug)]
pub struct Session {
    http2: Connection,
    scheme: Scheme,
    authority: Authority,
    /// Indexed by [`RequestHead::cache_index`].
    cached_heads: Vec<Option<EncodedBlock>>,
    last_opened_id: StreamId,
    /// No byte of a later stream has been passed to the transport.
    last_flushed_id: StreamId,
    goaway_code: Option<ErrorCode>,
    is_aborted: bool,
}

/// What the server sent.
#[derive(Debug)]
pub enum SessionEvent<'a> {
    /// An event of the stream that was opened with this token.
    Stream(usize, StreamEvent<'a>),
    /// The server answered [`Session::send_ping`].
    PingAck,
}

/// A part of a response. After one that [`is_last`](Self::is_last), the stream is closed.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are those of raincheck_http2::Event")]
pub enum StreamEvent<'a> {
    /// The response's headers.
    Headers { status: u16, block: BlockId, is_end: bool },
    /// Part of the body. Pass its length to [`Session::release_capacity`] once it is consumed.
    Data { data: &'a [u8], is_end: bool },
    /// The response's trailers.
    Trailers(BlockId),
    /// The stream ended early.
    Failed(StreamError),
}

impl StreamEvent<'_> {
    /// Whether the stream has no further event.
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Headers { is_end: false, .. } | Self::Data { is_end: false, .. })
    }
}

/// Streams.
impl Session {
    /// The current limit on open streams. The server can change it at any time, and it is 0 while
    /// the server leaves too much output unread.
    pub fn max_streams(&self) -> usize {
        match self.http2.peer_max_concurrent_streams() {
            Some(max_streams) if self.pending_bytes() < MAX_OUTPUT_BYTES => max_streams as usize,
            _ => 0,
        }
    }

    /// The number of open streams.
    pub fn stream_count(&self) -> usize {
        self.http2.stream_count()
    }

    /// Whether new calls need another connection, as [`OpenStreamError::ConnectionClosed`] describes.
    pub fn is_exhausted(&self) -> bool {
        self.is_aborted || self.http2.get_next_stream_id() == Err(OpenError::ConnectionExhausted)
    }

    /// Fails as [`open_stream`](Self::open_stream) would for a valid request.
    pub fn check_capacity(&self) -> Result<(), OpenStreamError> {
        if self.is_exhausted() {
            Err(OpenStreamError::ConnectionClosed)
        } else if self.stream_count() >= self.max_streams() {
            Err(OpenStreamError::StreamLimit)
        } else {
            Ok(())
        }
    }

    /// Queues a request's headers on a new stream, whose events will carry `token`.
    pub fn open_stream(
        &mut self,
        head: RequestHead<'_>,
        token: usize,
    ) -> Result<StreamId, OpenStreamError> {
        self.check_capacity()?;
        let cache_index = head.cache_index.filter(|_| head.attempt_headers.is_empty());
        if let Some(Some(block)) = cache_index.and_then(|index| self.cached_heads.get(index))
            && let Some(stream_id) = self.http2.open_preencoded_stream(block, false, token)
        {
            self.last_opened_id = stream_id;
            return Ok(stream_id);
        }
        let mut fields = SmallVec::<_, 16>::new();
        fields.extend([
            OutgoingField::indexed(":method", "POST"),
            OutgoingField::indexed(":scheme", self.scheme.as_str()),
            OutgoingField::indexed(":authority", self.authority.as_str()),
            OutgoingField::indexed(":path", head.path),
        ]);
        head.visit_fields(|field| fields.push(field))?;
        let list_bytes = fields.iter().map(OutgoingField::size).sum();
        let max_bytes = self.http2.peer_max_header_list_bytes();
        if list_bytes > max_bytes as usize {
            return Err(OpenStreamError::HeaderListTooLarge { list_bytes, max_bytes });
        }
        let opened = self.http2.open_stream(fields.iter().copied(), false, token);
        self.last_opened_id = opened.expect("the stream limit and the stream ids were checked");
        if let Some(index) = cache_index.filter(|_| list_bytes <= MAX_CACHED_HEAD_BYTES) {
            self.cached_heads.resize_with(self.cached_heads.len().max(index + 1), || None);
            self.cached_heads[index] = self.http2.preencode(fields.iter().copied());
        }
        Ok(self.last_opened_id)
    }

    /// Queues as much of `chunk` as flow control and the output allow, and returns the rest. If there
    /// is any, `is_last` has no effect, and [`poll_writable`](Self::poll_writable) later returns the
    /// stream. A closed stream discards `chunk`.
    pub fn send_chunk(&mut self, stream_id: StreamId, chunk: &Bytes, is_last: bool) -> Bytes {
        // A small chunk is copied anyway, and cloning it could allocate its reference count.
        let (result, unsent) = if chunk.len() < COPY_BELOW_BYTES {
            let mut unsent = &chunk[..];
            (self.http2.send_data(stream_id, &mut unsent, is_last), chunk.slice_ref(unsent))
        } else {
            let mut unsent = chunk.clone();
            (self.http2.send_data(stream_id, &mut unsent, is_last), unsent)
        };
        if result.is_ok() && !unsent.is_empty() { unsent } else { Bytes::new() }
    }

    /// Returns the token of a stream that can send again. Call it after receiving, until it returns
    /// `None`.
    pub fn poll_writable(&mut self) -> Option<usize> {
        self.http2.poll_writable().map(|(_, token)| token)
    }

    /// Lets the server send `byte_count` more bytes on the stream.
    pub fn release_capacity(&mut self, stream_id: StreamId, byte_count: usize) {
        self.http2.release_capacity(stream_id, byte_count);
    }

    /// Cancels the stream unless it is closed. It has no more events.
    pub fn cancel_stream(&mut self, stream_id: StreamId) {
        self.http2.reset_stream(stream_id, ErrorCode::CANCEL);
    }
}

/// The connection as a whole.
impl Session {
    pub(super) fn new(scheme: Scheme, authority: Authority) -> Self {
        let mut http2 = Connection::new_client(CONFIG).expect("CONFIG is valid");
        http2.set_max_output_bytes(MAX_BODY_OUTPUT_BYTES);
        Self {
            http2,
            scheme,
            authority,
            cached_heads: Vec::new(),
            last_opened_id: StreamId::default(),
            last_flushed_id: StreamId::default(),
            goaway_code: None,
            is_aborted: false,
        }
    }

    /// Consumes `input` up to the next event. Call it until it returns `None`, or fails and needs
    /// [`Transport::abort`](super::Transport::abort). It clears `fields`, so a block is valid only until the next call.
    pub fn receive<'input>(
        &mut self,
        input: &mut &'input [u8],
        fields: &mut FieldBuffer,
    ) -> io::Result<Option<SessionEvent<'input>>> {
        fields.clear();
        loop {
            let received = self.http2.receive(input, fields);
            let Some(event) =
                received.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?
            else {
                return Ok(None);
            };
            let (stream_id, token, event) = match event {
                Event::Response { stream_id, token, status, block, is_end } => {
                    (stream_id, token, StreamEvent::Headers { status, block, is_end })
                }
                Event::Data { stream_id, token, data, is_end } => {
                    (stream_id, token, StreamEvent::Data { data, is_end })
                }
                Event::Trailers { stream_id, token, block } => {
                    (stream_id, token, StreamEvent::Trailers(block))
                }
                Event::Reset { stream_id, token, cause } => {
                    (stream_id, token, StreamEvent::Failed(self.to_stream_error(cause)))
                }
                Event::PingAck { .. } => return Ok(Some(SessionEvent::PingAck)),
                Event::GoAway { code } => {
                    self.goaway_code = Some(code);
                    continue;
                }
                // The limit on the header list may have changed.
                Event::Settings => {
                    self.cached_heads.clear();
                    continue;
                }
                Event::Request { .. } => unreachable!("a client receives no request"),
            };
            if event.is_last() {
                // gRPC ends a call at its trailers, and requires this code if the request is open.
                self.http2.reset_stream(stream_id, ErrorCode::NO_ERROR);
            }
            return Ok(Some(SessionEvent::Stream(token, event)));
        }
    }

    fn to_stream_error(&self, cause: ResetCause) -> StreamError {
        match cause {
            ResetCause::Peer(code) => StreamError::Reset(code),
            ResetCause::Violation { code, reason } => StreamError::InvalidResponse { code, reason },
            ResetCause::NotProcessed => {
                StreamError::Excluded(self.goaway_code.expect("a GOAWAY precedes its resets"))
            }
        }
    }

    /// Closes every stream because of `error`, and returns the token and the error of each. No
    /// output is passed to the transport afterwards, so a request that is unwritten stays so.
    pub(super) fn abort(&mut self, error: &io::Error) -> Vec<(usize, StreamError)> {
        self.is_aborted = true;
        let cause = Arc::<str>::from(match self.goaway_code {
            Some(code) => format!("{error} after GOAWAY with {code:?}"),
            None => error.to_string(),
        });
        let to_failure = |(stream_id, token)| {
            let may_be_written = stream_id <= self.last_flushed_id;
            (token, StreamError::ConnectionLost { cause: cause.clone(), may_be_written })
        };
        self.http2.abort_streams().into_iter().map(to_failure).collect()
    }

    /// Queues a PING.
    pub fn send_ping(&mut self) {
        self.http2.send_ping([0; 8]);
    }

    /// Queues a GOAWAY, after which no stream opens.
    pub fn send_goaway(&mut self) {
        self.http2.send_goaway(ErrorCode::NO_ERROR, b"");
    }

    /// Whether there is output for [`Transport::take_output`](super::Transport::take_output).
    pub fn has_output(&self) -> bool {
        self.pending_bytes() > 0 && !self.is_aborted
    }

    /// For tests of stream id exhaustion: allows only `stream_count` more streams.
    #[doc(hidden)]
    pub fn set_remaining_stream_ids(&mut self, stream_count: u32) {
        self.http2.set_remaining_stream_ids(stream_count);
    }

    pub(super) fn can_receive(&self) -> bool {
        self.http2.can_receive()
    }

    /// Moves the output into `empty`. Returns whether streams may have been waiting for that.
    pub(super) fn move_output(&mut self, empty: &mut Output) -> bool {
        let was_full = self.pending_bytes() >= MAX_BODY_OUTPUT_BYTES;
        self.last_flushed_id = self.last_opened_id;
        self.http2.output_mut().move_into(empty);
        was_full
    }

    fn pending_bytes(&self) -> usize {
        self.http2.output().remaining()
    }
}
