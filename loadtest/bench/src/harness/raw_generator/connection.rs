//! The client's side of one HTTP/2 connection, without I/O. Times are seconds since a run's start.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use raincheck_proto::lab::EchoRequest;
use raincheck_wire::{frames::*, framing::frame_message};

use super::{
    header_blocks::{HeaderBlocks, TABLE_BYTES},
    status_decoder::StatusDecoder,
    tally::Tally,
};

/// Above this much output, calls keep waiting, so that they can be dropped on expiry.
const MAX_OUTPUT_BYTES: usize = 64 * 1024;

const DEFAULT_WINDOW_BYTES: usize = 65_535;
const RECEIVE_WINDOW_BYTES: usize = 16 << 20;

const HEADER_TABLE_SIZE: u16 = 1;
const MAX_CONCURRENT_STREAMS: u16 = 3;
const INITIAL_WINDOW_SIZE: u16 = 4;
const REFUSED_STREAM: &[u8] = &[0, 0, 0, 7];

#[derive(Clone, Copy)]
struct Call {
    scheduled_at: f64,
    response_bytes: u32,
    is_retry: bool,
}

pub(super) struct Connection {
    pub(super) output: Vec<u8>,
    timeout_seconds: f64,
    header_blocks: HeaderBlocks,
    message: Vec<u8>,
    status_decoder: StatusDecoder,
    /// Calls that wait for a stream, a window or the socket, oldest first.
    waiting: VecDeque<Call>,
    /// Sent calls in stream order, starting at `oldest_stream_id`. Ended calls are `None`.
    sent: VecDeque<Option<Call>>,
    oldest_stream_id: u32,
    open_stream_count: usize,
    /// `None` until the server's first SETTINGS.
    max_stream_count: Option<usize>,
    stream_send_window: usize,
    connection_send_window: usize,
    unreleased_bytes: usize,
}

impl Connection {
    pub(super) fn new(header_blocks: HeaderBlocks, timeout_seconds: f64) -> Self {
        let mut output = PREFACE.to_vec();
        append_window_update(&mut output, RECEIVE_WINDOW_BYTES - DEFAULT_WINDOW_BYTES);
        let request = EchoRequest { body: vec![b'x'; 64].into() };
        Self {
            output,
            timeout_seconds,
            header_blocks,
            message: frame_message(&request.encode_to_vec(), false),
            status_decoder: StatusDecoder::new(),
            waiting: VecDeque::new(),
            sent: VecDeque::new(),
            oldest_stream_id: 1,
            open_stream_count: 0,
            max_stream_count: None,
            stream_send_window: DEFAULT_WINDOW_BYTES,
            connection_send_window: DEFAULT_WINDOW_BYTES,
            unreleased_bytes: 0,
        }
    }

    /// Starts over for a new socket. Sent calls are lost, and waiting ones keep waiting.
    pub(super) fn reset(&mut self) {
        let header_blocks = std::mem::take(&mut self.header_blocks).rewind();
        let waiting = std::mem::take(&mut self.waiting);
        *self = Self { waiting, ..Self::new(header_blocks, self.timeout_seconds) };
    }

    /// The number of calls that have not ended.
    pub(super) fn call_count(&self) -> usize {
        self.waiting.len() + self.open_stream_count
    }

    pub(super) fn schedule_call(&mut self, scheduled_at: f64, tally: &mut Tally) {
        tally.scheduled_count += tally.get_weight(scheduled_at);
        self.waiting.push_back(Call { scheduled_at, response_bytes: 0, is_retry: false });
    }

    /// Resets or drops the calls that have expired, and sends as many others as the server allows.
    pub(super) fn send_calls(&mut self, now: f64, tally: &mut Tally) {
        let expired_before = now - self.timeout_seconds;
        let is_expired = |call: &Call| call.scheduled_at <= expired_before;
        while let Some(call) = self.sent.pop_front_if(|call| call.as_ref().is_none_or(is_expired)) {
            if call.is_some() {
                append_frame(&mut self.output, RST_STREAM, 0, self.oldest_stream_id, CANCEL);
                self.open_stream_count -= 1;
            }
            self.oldest_stream_id += 2;
        }
        while self.waiting.pop_front_if(|call| is_expired(call)).is_some() {}
        while self.open_stream_count < self.max_stream_count.unwrap_or(0)
            && self.message.len() <= self.stream_send_window.min(self.connection_send_window)
            && self.output.len() < MAX_OUTPUT_BYTES
            && let Some(call) = self.waiting.pop_front()
        {
            let stream_id = self.oldest_stream_id + 2 * self.sent.len() as u32;
            let block = self.header_blocks.next_block();
            append_frame(&mut self.output, HEADERS, END_HEADERS, stream_id, block);
            append_frame(&mut self.output, DATA, END_STREAM, stream_id, &self.message);
            self.connection_send_window -= self.message.len();
            self.sent.push_back(Some(call));
            self.open_stream_count += 1;
            if !call.is_retry {
                tally.sent_count += tally.get_weight(call.scheduled_at);
            }
        }
    }

    /// Consumes the complete frames of `input`.
    pub(super) fn receive(&mut self, input: &mut &[u8], now: f64, tally: &mut Tally) -> Result<()> {
        while let Some(Frame { kind, flags, stream, payload }) = take_frame(input) {
            match (kind, flags) {
                (DATA, 0) => {
                    self.unreleased_bytes += payload.len();
                    if let Some(Some(call)) = self.get_entry(stream) {
                        call.response_bytes += payload.len() as u32;
                    }
                }
                (HEADERS, _) if flags & !END_STREAM == END_HEADERS => {
                    let is_ok = self.status_decoder.decode_is_ok(payload);
                    let is_ok = is_ok.context("the server sent a malformed header block")?;
                    if flags & END_STREAM != 0
                        && let Some(call) = self.end_call(stream)
                        && is_ok
                        && call.response_bytes as usize == self.message.len()
                        && now < call.scheduled_at + self.timeout_seconds
                    {
                        tally.ok_count += tally.get_weight(call.scheduled_at);
                    }
                }
                (DATA | HEADERS, _) => bail!("frame type {kind} has unsupported flags {flags:#x}"),
                (RST_STREAM, _) => {
                    // gRPC clients retry once a call that the server did not process.
                    if let Some(call) = self.end_call(stream)
                        && payload == REFUSED_STREAM
                        && !call.is_retry
                    {
                        self.waiting.push_front(Call { is_retry: true, ..call });
                    }
                }
                (SETTINGS, 0) => self.apply_settings(payload)?,
                (PING, 0) => append_frame(&mut self.output, PING, ACK, 0, payload),
                // A stream's whole request is sent with its headers, so its window is not needed.
                (WINDOW_UPDATE, _) if stream == 0 => {
                    self.connection_send_window += u32::from_be_bytes(payload.try_into()?) as usize;
                }
                _ => {}
            }
        }
        if self.unreleased_bytes >= RECEIVE_WINDOW_BYTES / 4 {
            append_window_update(&mut self.output, std::mem::take(&mut self.unreleased_bytes));
        }
        Ok(())
    }

    fn apply_settings(&mut self, payload: &[u8]) -> Result<()> {
        self.max_stream_count.get_or_insert(usize::MAX);
        for &[id_high, id_low, value @ ..] in payload.as_chunks::<6>().0 {
            let value = u32::from_be_bytes(value) as usize;
            match u16::from_be_bytes([id_high, id_low]) {
                HEADER_TABLE_SIZE => ensure!(
                    value >= TABLE_BYTES,
                    "SETTINGS_HEADER_TABLE_SIZE must be at least {TABLE_BYTES}, got {value}"
                ),
                MAX_CONCURRENT_STREAMS => self.max_stream_count = Some(value),
                INITIAL_WINDOW_SIZE => self.stream_send_window = value,
                _ => {}
            }
        }
        append_frame(&mut self.output, SETTINGS, ACK, 0, &[]);
        Ok(())
    }

    fn get_entry(&mut self, stream_id: u32) -> Option<&mut Option<Call>> {
        self.sent.get_mut(stream_id.checked_sub(self.oldest_stream_id)? as usize / 2)
    }

    fn end_call(&mut self, stream_id: u32) -> Option<Call> {
        self.get_entry(stream_id)?.take().inspect(|_| self.open_stream_count -= 1)
    }
}

fn append_window_update(output: &mut Vec<u8>, increment: usize) {
    append_frame(output, WINDOW_UPDATE, 0, 0, &(increment as u32).to_be_bytes());
}
