//! Appends frames to the output.

use bytes::{Buf, BufMut, BytesMut};

use super::{
    header::{ACK, END_HEADERS, END_STREAM, FrameHeader, FrameType, HEADER_BYTES},
    settings::{SETTING_BYTES, Setting},
};
use crate::{error::ErrorCode, output::Output, stream_id::StreamId};

/// Moves `byte_count` bytes of `data` into as many frames as `max_frame_bytes` requires.
pub(crate) fn write_data(
    output: &mut Output,
    stream_id: StreamId,
    data: &mut impl Buf,
    mut byte_count: usize,
    is_end_stream: bool,
    max_frame_bytes: usize,
) {
    loop {
        let payload_bytes = byte_count.min(max_frame_bytes);
        byte_count -= payload_bytes;
        let flags = if is_end_stream && byte_count == 0 { END_STREAM } else { 0 };
        put_header(output.tail_mut(), FrameType::DATA, flags, stream_id, payload_bytes);
        output.put_payload(data, payload_bytes);
        if byte_count == 0 {
            return;
        }
    }
}

/// Writes a HEADERS frame whose block `encode_block` appends in place. The part of the block that
/// exceeds `max_frame_bytes` is moved into CONTINUATION frames.
pub(crate) fn write_headers(
    output: &mut Output,
    stream_id: StreamId,
    is_end_stream: bool,
    max_frame_bytes: usize,
    encode_block: impl FnOnce(&mut BytesMut),
) {
    let buffer = output.tail_mut();
    let header_start = buffer.len();
    let block_start = header_start + HEADER_BYTES;
    buffer.put_slice(&[0; HEADER_BYTES]);
    encode_block(buffer);
    let payload_bytes = (buffer.len() - block_start).min(max_frame_bytes);
    let mut flags = if is_end_stream { END_STREAM } else { 0 };
    if buffer.len() == block_start + payload_bytes {
        flags |= END_HEADERS;
    } else {
        let excess = buffer.split_off(block_start + payload_bytes);
        let mut fragments = excess.chunks(max_frame_bytes).peekable();
        while let Some(fragment) = fragments.next() {
            let flags = if fragments.peek().is_none() { END_HEADERS } else { 0 };
            put_header(buffer, FrameType::CONTINUATION, flags, stream_id, fragment.len());
            buffer.put_slice(fragment);
        }
    }
    let header = FrameHeader { payload_bytes, frame_type: FrameType::HEADERS, flags, stream_id };
    buffer[header_start..block_start].copy_from_slice(&header.encode());
}

pub(crate) fn write_rst_stream(output: &mut Output, stream_id: StreamId, code: ErrorCode) {
    write_frame(output, FrameType::RST_STREAM, 0, stream_id, &code.0.to_be_bytes());
}

pub(crate) fn write_window_update(output: &mut Output, stream_id: StreamId, increment: u32) {
    write_frame(output, FrameType::WINDOW_UPDATE, 0, stream_id, &increment.to_be_bytes());
}

pub(crate) fn write_ping(output: &mut Output, payload: [u8; 8], is_ack: bool) {
    let flags = if is_ack { ACK } else { 0 };
    write_frame(output, FrameType::PING, flags, StreamId::CONNECTION, &payload);
}

pub(crate) fn write_settings_ack(output: &mut Output) {
    write_frame(output, FrameType::SETTINGS, ACK, StreamId::CONNECTION, &[]);
}

pub(crate) fn write_settings(output: &mut Output, settings: &[Setting]) {
    let buffer = output.tail_mut();
    put_header(
        buffer,
        FrameType::SETTINGS,
        0,
        StreamId::CONNECTION,
        settings.len() * SETTING_BYTES,
    );
    for setting in settings {
        buffer.put_u16(setting.id);
        buffer.put_u32(setting.value);
    }
}

pub(crate) fn write_goaway(
    output: &mut Output,
    last_stream_id: StreamId,
    code: ErrorCode,
    debug_data: &[u8],
) {
    let payload = [&u32::from(last_stream_id).to_be_bytes(), &code.0.to_be_bytes(), debug_data];
    write_frame(output, FrameType::GOAWAY, 0, StreamId::CONNECTION, &payload.concat());
}

fn write_frame(
    output: &mut Output,
    frame_type: FrameType,
    flags: u8,
    stream_id: StreamId,
    payload: &[u8],
) {
    put_header(output.tail_mut(), frame_type, flags, stream_id, payload.len());
    output.tail_mut().put_slice(payload);
}

fn put_header(
    buffer: &mut BytesMut,
    frame_type: FrameType,
    flags: u8,
    stream_id: StreamId,
    payload_bytes: usize,
) {
    buffer.put_slice(&FrameHeader { payload_bytes, frame_type, flags, stream_id }.encode());
}
