//! What a connection reports to its owner.

use crate::{error::ErrorCode, field_buffer::BlockId, stream_id::StreamId};

/// The result of receiving a frame. It may borrow from the received bytes.
///
/// `token` is the owner's key for the stream, from
/// [`open_stream`](crate::Connection::open_stream) or [`set_token`](crate::Connection::set_token).
/// `is_end` means that the peer sends nothing more on the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields that variants share are documented above")]
pub enum Event<'a> {
    /// A client opened a stream with a well-formed request.
    Request { stream_id: StreamId, block: BlockId, is_end: bool },
    /// A server sent its final response. Informational responses are validated and dropped.
    Response { stream_id: StreamId, token: usize, status: u16, block: BlockId, is_end: bool },
    /// Part of a body. One frame may arrive as several events, and only the last may be empty.
    Data { stream_id: StreamId, token: usize, data: &'a [u8], is_end: bool },
    /// Trailers, which end the peer's side of the stream.
    Trailers { stream_id: StreamId, token: usize, block: BlockId },
    /// The stream is closed in both directions.
    Reset { stream_id: StreamId, token: usize, cause: ResetCause },
    /// The peer is closing the connection. Each stream that it did not process is reset next.
    GoAway { code: ErrorCode },
    /// The peer sent SETTINGS, which may have changed its stream limit.
    Settings,
    /// The peer answered a [`send_ping`](crate::Connection::send_ping).
    PingAck { payload: [u8; 8] },
}

/// Why a stream ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetCause {
    /// The peer sent RST_STREAM.
    Peer(ErrorCode),
    /// The peer's GOAWAY excluded the stream, so its request is safe to send again.
    NotProcessed,
    /// The peer violated the protocol or a limit, and this endpoint sent RST_STREAM.
    Violation {
        /// The code that was sent.
        code: ErrorCode,
        /// The rule that the peer violated.
        reason: &'static str,
    },
}
