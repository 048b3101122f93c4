//! Parses every frame type except DATA, which the reader streams.

use super::{
    header::{ACK, END_HEADERS, END_STREAM, FrameHeader, FrameType, PADDED, PRIORITY},
    settings::SETTING_BYTES,
};
use crate::{
    error::{ConnectionError, ErrorCode, StreamError},
    stream_id::StreamId,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadersFrame {
    pub(crate) stream_id: StreamId,
    pub(crate) is_end_stream: bool,
    /// The block must be decoded all the same, to keep the HPACK state in step.
    pub(crate) priority_error: Option<StreamError>,
}

#[derive(Debug)]
pub(crate) enum Frame<'a> {
    Headers { frame: HeadersFrame, fragment: &'a [u8], is_end_headers: bool },
    Continuation { stream_id: StreamId, fragment: &'a [u8], is_end_headers: bool },
    Priority { stream_id: StreamId, error: Option<StreamError> },
    RstStream { stream_id: StreamId, code: ErrorCode },
    Settings(&'a [[u8; SETTING_BYTES]]),
    SettingsAck,
    Ping { payload: [u8; 8], is_ack: bool },
    GoAway { last_stream_id: StreamId, code: ErrorCode },
    WindowUpdate { stream_id: StreamId, increment: u32 },
    Unknown,
}

const PRIORITY_BYTES: usize = 5;

const INVALID_SIZE: ConnectionError = ConnectionError {
    code: ErrorCode::FRAME_SIZE_ERROR,
    reason: "a frame has the wrong size for its type",
};

pub(super) fn parse_frame(
    header: FrameHeader,
    payload: &[u8],
) -> Result<Frame<'_>, ConnectionError> {
    let FrameHeader { stream_id, frame_type, .. } = header;
    let is_end_headers = header.has_flag(END_HEADERS);
    Ok(match frame_type {
        FrameType::HEADERS => parse_headers(header, payload)?,
        FrameType::CONTINUATION => {
            Frame::Continuation { stream_id, fragment: payload, is_end_headers }
        }
        FrameType::PRIORITY => {
            let error = match payload.try_into() {
                Ok(priority) => check_priority(stream_id, priority),
                Err(_) => Some(StreamError::new(INVALID_SIZE.code, INVALID_SIZE.reason)),
            };
            Frame::Priority { stream_id, error }
        }
        FrameType::RST_STREAM => {
            Frame::RstStream { stream_id, code: ErrorCode(u32::from_be_bytes(to_array(payload)?)) }
        }
        FrameType::SETTINGS => match (header.has_flag(ACK), payload.as_chunks()) {
            (false, (settings, [])) => Frame::Settings(settings),
            (true, ([], [])) => Frame::SettingsAck,
            _ => return Err(INVALID_SIZE),
        },
        FrameType::PUSH_PROMISE => return Err(ConnectionError::protocol("push is disabled")),
        FrameType::PING => {
            Frame::Ping { payload: to_array(payload)?, is_ack: header.has_flag(ACK) }
        }
        FrameType::GOAWAY => {
            let ([last_stream_id, code, ..], _) = payload.as_chunks() else {
                return Err(INVALID_SIZE);
            };
            Frame::GoAway {
                last_stream_id: StreamId::from_wire(u32::from_be_bytes(*last_stream_id)),
                code: ErrorCode(u32::from_be_bytes(*code)),
            }
        }
        FrameType::WINDOW_UPDATE => {
            let increment = u32::from_be_bytes(to_array(payload)?) & (u32::MAX >> 1);
            Frame::WindowUpdate { stream_id, increment }
        }
        _ => Frame::Unknown,
    })
}

/// Checks that a frame's type allows its stream id.
pub(super) fn check_stream_id(header: FrameHeader) -> Result<(), ConnectionError> {
    let is_connection_frame = header.stream_id == StreamId::CONNECTION;
    match header.frame_type {
        FrameType::SETTINGS | FrameType::PING | FrameType::GOAWAY if !is_connection_frame => {
            Err(ConnectionError::protocol("a connection's frame has a stream id"))
        }
        FrameType::DATA
        | FrameType::HEADERS
        | FrameType::PRIORITY
        | FrameType::RST_STREAM
        | FrameType::CONTINUATION
            if is_connection_frame =>
        {
            Err(ConnectionError::protocol("a stream's frame has the stream id 0"))
        }
        _ => Ok(()),
    }
}

/// The length of `available_bytes` without the padding at their end.
pub(super) fn subtract_padding(
    available_bytes: usize,
    padding_bytes: u8,
) -> Result<usize, ConnectionError> {
    let content_bytes = available_bytes.checked_sub(padding_bytes.into());
    content_bytes.ok_or(ConnectionError::protocol("a frame's padding exceeds its payload"))
}

fn parse_headers(header: FrameHeader, mut payload: &[u8]) -> Result<Frame<'_>, ConnectionError> {
    let mut padding_bytes = 0;
    if header.has_flag(PADDED) {
        padding_bytes = *payload.split_off_first().ok_or(INVALID_SIZE)?;
    }
    let mut priority_error = None;
    if header.has_flag(PRIORITY) {
        let (priority, rest) = payload.split_first_chunk().ok_or(INVALID_SIZE)?;
        priority_error = check_priority(header.stream_id, priority);
        payload = rest;
    }
    let is_end_stream = header.has_flag(END_STREAM);
    Ok(Frame::Headers {
        frame: HeadersFrame { stream_id: header.stream_id, is_end_stream, priority_error },
        fragment: &payload[..subtract_padding(payload.len(), padding_bytes)?],
        is_end_headers: header.has_flag(END_HEADERS),
    })
}

fn check_priority(stream_id: StreamId, priority: &[u8; PRIORITY_BYTES]) -> Option<StreamError> {
    let [dependency @ .., _weight] = *priority;
    let is_cyclic = StreamId::from_wire(u32::from_be_bytes(dependency)) == stream_id;
    is_cyclic.then_some(StreamError::protocol("a stream depends on itself"))
}

fn to_array<const LENGTH: usize>(payload: &[u8]) -> Result<[u8; LENGTH], ConnectionError> {
    payload.try_into().map_err(|_| INVALID_SIZE)
}
