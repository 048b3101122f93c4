//! Raw HTTP/2 frames, for tests and benchmarks that need frames that h2 would not send or expose.
//!
//! Frame types and flags are named as in RFC 9113.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

/// The client connection preface, including an empty SETTINGS frame.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;

pub const END_STREAM: u8 = 1;
pub const ACK: u8 = 1;
pub const END_HEADERS: u8 = 4;

/// The payload of a RST_STREAM frame that cancels a call.
pub const CANCEL: &[u8] = &[0, 0, 0, 8];

/// `:method: POST` and `:scheme: http`, from HPACK's static table.
pub const POST_HTTP: [u8; 2] = [0x83, 0x86];

/// The longest name or value whose length HPACK writes in one byte.
pub const MAX_LITERAL: usize = 126;

const HEADER_BYTES: usize = 9;

#[derive(Debug)]
pub struct Frame<Payload = Vec<u8>> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Payload,
}

/// Appends a frame.
pub fn append_frame(buffer: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    buffer.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    buffer.extend([kind, flags]);
    buffer.extend(stream.to_be_bytes());
    buffer.extend(payload);
}

/// Removes the first frame from `buffer`, if it is complete.
pub fn take_frame<'a>(buffer: &mut &'a [u8]) -> Option<Frame<&'a [u8]>> {
    let (header, rest) = buffer.split_first_chunk()?;
    let payload;
    (payload, *buffer) = rest.split_at_checked(parse_payload_length(header))?;
    Some(build_frame(*header, payload))
}

pub async fn read_frame(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let mut header = [0; HEADER_BYTES];
    socket.read_exact(&mut header).await?;
    let mut payload = vec![0; parse_payload_length(&header)];
    socket.read_exact(&mut payload).await?;
    Ok(build_frame(header, payload))
}

/// Encodes a header block of literal fields with incremental indexing.
pub fn encode_literals<Text: AsRef<[u8]>>(
    fields: impl IntoIterator<Item = (Text, Text)>,
) -> Vec<u8> {
    let mut block = Vec::new();
    for (name, value) in fields {
        block.push(0x40);
        for text in [name.as_ref(), value.as_ref()] {
            assert!(text.len() <= MAX_LITERAL, "a literal of {} bytes", text.len());
            block.push(text.len() as u8);
            block.extend(text);
        }
    }
    block
}

fn parse_payload_length(&[a, b, c, ..]: &[u8; HEADER_BYTES]) -> usize {
    u32::from_be_bytes([0, a, b, c]) as usize
}

fn build_frame<Payload>(header: [u8; HEADER_BYTES], payload: Payload) -> Frame<Payload> {
    let [_, _, _, kind, flags, stream @ ..] = header;
    Frame { kind, flags, stream: u32::from_be_bytes(stream), payload }
}
