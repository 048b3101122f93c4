//! Splits received bytes into frames.
//!
//! It consumes all of its input, so connections can share one read buffer. DATA is passed through
//! as it arrives. Any other frame is parsed in place, and copied only if it spans two reads.

use super::{
    header::{END_STREAM, FrameHeader, FrameType, HEADER_BYTES, PADDED},
    parse::{Frame, check_stream_id, parse_frame, subtract_padding},
};
use crate::{
    error::{ConnectionError, ErrorCode},
    stream_id::StreamId,
};

/// What an HTTP/2 client sends first.
pub const CLIENT_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Part of a DATA frame.
#[derive(Debug)]
pub(crate) struct DataChunk<'a> {
    pub(crate) stream_id: StreamId,
    pub(crate) data: &'a [u8],
    /// What counts against flow control: `data`, and in a frame's first chunk all of its padding.
    pub(crate) flow_bytes: u32,
    pub(crate) is_end_stream: bool,
}

pub(crate) enum Received<'reader, 'input> {
    Data(DataChunk<'input>),
    Frame(Frame<'reader>),
}

#[derive(Clone, Copy, Debug)]
enum ReadState {
    /// The rest of the client's preface.
    Preface(&'static [u8]),
    Header,
    Payload(FrameHeader),
    PadLength(FrameHeader),
    Data {
        header: FrameHeader,
        remaining_bytes: usize,
        padding_bytes: u8,
        overhead_bytes: u32,
    },
    Padding {
        remaining_bytes: usize,
    },
}

#[derive(Debug)]
pub(crate) struct FrameReader {
    state: ReadState,
    max_frame_bytes: usize,
    /// The start of a header or payload that spans reads.
    partial: Vec<u8>,
    /// Whether `partial` holds a complete item that was already returned.
    is_partial_consumed: bool,
}

impl FrameReader {
    /// `preface` is what precedes the first frame.
    pub(crate) fn new(preface: &'static [u8], max_frame_bytes: u32) -> Self {
        Self {
            state: ReadState::Preface(preface),
            max_frame_bytes: max_frame_bytes as usize,
            partial: Vec::new(),
            is_partial_consumed: false,
        }
    }

    /// Returns `None` only when `input` is empty.
    pub(crate) fn read<'reader, 'input: 'reader>(
        &'reader mut self,
        input: &mut &'input [u8],
    ) -> Result<Option<Received<'reader, 'input>>, ConnectionError> {
        loop {
            match self.state {
                ReadState::Preface([]) | ReadState::Padding { remaining_bytes: 0 } => {
                    self.state = ReadState::Header;
                }
                ReadState::Payload(header) => {
                    if !self.fill(input, header.payload_bytes) {
                        return Ok(None);
                    }
                    self.state = ReadState::Header;
                    let payload = self.take(input, header.payload_bytes);
                    return Ok(Some(Received::Frame(parse_frame(header, payload)?)));
                }
                ReadState::Data { header, remaining_bytes, padding_bytes, overhead_bytes }
                    if remaining_bytes == 0 || !input.is_empty() =>
                {
                    let data = split_up_to(input, remaining_bytes);
                    let remaining_bytes = remaining_bytes - data.len();
                    self.state = match remaining_bytes {
                        0 => ReadState::Padding { remaining_bytes: padding_bytes.into() },
                        _ => ReadState::Data {
                            header,
                            remaining_bytes,
                            padding_bytes,
                            overhead_bytes: 0,
                        },
                    };
                    return Ok(Some(Received::Data(DataChunk {
                        stream_id: header.stream_id,
                        data,
                        flow_bytes: data.len() as u32 + overhead_bytes,
                        is_end_stream: remaining_bytes == 0 && header.has_flag(END_STREAM),
                    })));
                }
                ReadState::Header => {
                    if !self.fill(input, HEADER_BYTES) {
                        return Ok(None);
                    }
                    let bytes = self.take(input, HEADER_BYTES);
                    let header = FrameHeader::decode(bytes.try_into().expect("take is exact"));
                    self.state = self.start_frame(header)?;
                }
                ReadState::Preface(expected) if !input.is_empty() => {
                    let rest = expected.strip_prefix(split_up_to(input, expected.len()));
                    let invalid = ConnectionError::protocol("the client preface is invalid");
                    self.state = ReadState::Preface(rest.ok_or(invalid)?);
                }
                ReadState::PadLength(header) if !input.is_empty() => {
                    let padding_bytes = split_up_to(input, 1)[0];
                    self.state = ReadState::Data {
                        header,
                        remaining_bytes: subtract_padding(header.payload_bytes - 1, padding_bytes)?,
                        padding_bytes,
                        overhead_bytes: u32::from(padding_bytes) + 1,
                    };
                }
                ReadState::Padding { remaining_bytes } if !input.is_empty() => {
                    let remaining_bytes =
                        remaining_bytes - split_up_to(input, remaining_bytes).len();
                    self.state = ReadState::Padding { remaining_bytes };
                }
                _ => return Ok(None),
            }
        }
    }

    pub(crate) fn release_memory(&mut self) {
        self.discard_consumed();
        self.partial.shrink_to_fit();
    }

    fn start_frame(&self, header: FrameHeader) -> Result<ReadState, ConnectionError> {
        let size_error = |reason| Err(ConnectionError::new(ErrorCode::FRAME_SIZE_ERROR, reason));
        if header.payload_bytes > self.max_frame_bytes {
            return size_error("a frame exceeds SETTINGS_MAX_FRAME_SIZE");
        }
        check_stream_id(header)?;
        Ok(match (header.frame_type, header.has_flag(PADDED), header.payload_bytes) {
            (FrameType::DATA, true, 0) => return size_error("a padded DATA frame is empty"),
            (FrameType::DATA, true, _) => ReadState::PadLength(header),
            (FrameType::DATA, false, remaining_bytes) => {
                ReadState::Data { header, remaining_bytes, padding_bytes: 0, overhead_bytes: 0 }
            }
            _ => ReadState::Payload(header),
        })
    }

    /// Whether the next `byte_count` bytes are complete, in `input` or else in `partial`.
    fn fill(&mut self, input: &mut &[u8], byte_count: usize) -> bool {
        self.discard_consumed();
        if self.partial.is_empty() && input.len() >= byte_count {
            return true;
        }
        self.partial.extend_from_slice(split_up_to(input, byte_count - self.partial.len()));
        self.partial.len() == byte_count
    }

    /// Returns the bytes for which [`fill`](Self::fill) returned true.
    fn take<'reader, 'input: 'reader>(
        &'reader mut self,
        input: &mut &'input [u8],
        byte_count: usize,
    ) -> &'reader [u8] {
        self.is_partial_consumed = !self.partial.is_empty();
        if self.is_partial_consumed { &self.partial } else { split_up_to(input, byte_count) }
    }

    fn discard_consumed(&mut self) {
        if std::mem::take(&mut self.is_partial_consumed) {
            self.partial.clear();
        }
    }
}

fn split_up_to<'a>(input: &mut &'a [u8], byte_count: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(byte_count.min(input.len()));
    *input = rest;
    taken
}
