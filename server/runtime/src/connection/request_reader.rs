//! Reads a request body that did not arrive complete with its headers.
//!
//! All received bytes count against the memory budget, and a message counts from its length prefix
//! on. The window of the first message is released as it arrives, so a queued call blocks nothing.
//! The window of later messages is released as the handler consumes them. So is that of a first
//! message that may exceed the service's size limit, which only its decoder knows.

use std::{mem, sync::Arc, task::Waker};

use http::HeaderMap;
use parking_lot::Mutex;
use raincheck_wire::framing::{PREFIX_BYTES, Scanner};

use super::{
    request_body::{BodyBuffer, ChunkQueue, RequestBody},
    translation::BodyFormat,
};
use crate::call::DEFAULT_MAX_REQUEST_BYTES;

const MAX_PREFETCHED_MESSAGE_BYTES: u32 = DEFAULT_MAX_REQUEST_BYTES as u32;

pub(super) struct RequestReader {
    /// A body without length prefixes is treated as one message, which a handler may collect.
    pub(super) body_format: BodyFormat,
    /// Received since the last delivery to the handler.
    undelivered: ChunkQueue,
    /// The end of the body with its trailers, until it is delivered.
    undelivered_end: Option<Option<HeaderMap>>,
    has_undelivered_prefix: bool,
    has_ended: bool,
    buffer: Arc<Mutex<BodyBuffer>>,
    scanner: Scanner,
    message_count: u64,
    max_message_bytes: usize,
    /// The window of bytes up to this offset is released before the handler consumes them.
    prefetch_end: u64,
    header_bytes: usize,
    received_bytes: u64,
    delivered_bytes: u64,
    released_bytes: u64,
    /// The handler wakes the stream each time that it has consumed this many more bytes.
    wake_interval_bytes: u64,
}

/// The result of [`RequestReader::deliver`].
pub(super) struct Delivery {
    pub(super) delivered_bytes: usize,
    /// By how much the stream's window can grow.
    pub(super) released_bytes: usize,
    /// The handler waits for a message of which only a part was delivered, and was not woken.
    pub(super) is_partial: bool,
}

impl RequestReader {
    pub(super) fn new(
        header_bytes: usize,
        stream_window: u32,
        stream_waker: Waker,
    ) -> (Self, RequestBody) {
        let buffer = Arc::new(Mutex::new(BodyBuffer::new(stream_waker)));
        let reader = Self {
            body_format: BodyFormat::Messages,
            undelivered: ChunkQueue::default(),
            undelivered_end: None,
            has_undelivered_prefix: false,
            has_ended: false,
            buffer: buffer.clone(),
            scanner: Scanner::default(),
            message_count: 0,
            max_message_bytes: 0,
            prefetch_end: u64::MAX,
            header_bytes,
            received_bytes: 0,
            delivered_bytes: 0,
            released_bytes: 0,
            wake_interval_bytes: u64::from(stream_window / 4).max(1),
        };
        (reader, RequestBody::Streaming(buffer))
    }

    /// Whether the whole body has been delivered, after which the reader is no longer needed.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn has_several_messages(&self) -> bool {
        self.message_count > 1
    }

    /// Whether the client keeps the request open with no message in progress.
    pub(super) fn is_idle(&self) -> bool {
        self.body_format == BodyFormat::Messages && self.scanner.is_between_messages()
    }

    /// Returns the bytes received so far, if only the client delays the rest of a message.
    pub(super) fn find_incomplete_message(&self) -> Option<u64> {
        let has_window = self.received_bytes < self.prefetch_end
            || self.buffer.lock().consumed_bytes == self.received_bytes;
        (has_window && !self.is_idle()).then_some(self.received_bytes)
    }

    pub(super) fn receive_data(&mut self, mut data: &[u8]) {
        self.undelivered.push_slice(data);
        self.received_bytes += data.len() as u64;
        if self.body_format != BodyFormat::Messages {
            self.prefetch_end = MAX_PREFETCHED_MESSAGE_BYTES.into();
            // tonic keeps all of a gRPC-Web request, whereas a route may stream its body.
            self.max_message_bytes = match self.body_format {
                BodyFormat::Opaque => self.received_bytes.min(self.prefetch_end),
                _ => self.received_bytes,
            } as usize;
            // The handler has a use for every byte.
            self.has_undelivered_prefix |= !data.is_empty();
            return;
        }
        while let Some(length) = self.scanner.next_length(&mut data) {
            self.has_undelivered_prefix = true;
            self.message_count += 1;
            self.max_message_bytes = self.max_message_bytes.max(length as usize);
            if self.message_count == 1 {
                let prefetched = if length <= MAX_PREFETCHED_MESSAGE_BYTES { length } else { 0 };
                self.prefetch_end = PREFIX_BYTES as u64 + u64::from(prefetched);
            }
        }
    }

    pub(super) fn receive_end(&mut self, trailers: Option<HeaderMap>) {
        self.undelivered_end = Some(trailers);
    }

    /// Passes what has been received to the handler, if `reserve` accepts the memory that the
    /// request now needs. That must come first, since tonic allocates a message at its prefix.
    pub(super) fn deliver<E>(
        &mut self,
        reserve: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<Delivery, E> {
        let mut buffer = self.buffer.lock();
        let free_offset = buffer.consumed_bytes.max(self.received_bytes.min(self.prefetch_end));
        let buffered_bytes = (self.received_bytes - free_offset) as usize;
        reserve(self.header_bytes + self.max_message_bytes + buffered_bytes)?;
        while let Some(chunk) = self.undelivered.pop() {
            buffer.push(chunk);
        }
        if let Some(trailers) = self.undelivered_end.take() {
            buffer.end = Some(Ok(trailers));
            self.has_ended = true;
        }
        let delivered_bytes =
            self.received_bytes - mem::replace(&mut self.delivered_bytes, self.received_bytes);
        // A decoder checks a length immediately, but has no use for part of a prefetched message.
        let is_useful = mem::take(&mut self.has_undelivered_prefix)
            || self.has_ended
            || delivered_bytes > 0 && self.received_bytes >= self.prefetch_end;
        let handler_waker = buffer.handler_waker.take_if(|_| is_useful);
        let is_partial = delivered_bytes > 0 && buffer.handler_waker.is_some();
        let released_offset = free_offset.max(buffer.consumed_bytes);
        buffer.wake_offset =
            if self.has_ended { u64::MAX } else { released_offset + self.wake_interval_bytes };
        drop(buffer);

        // Not deferred, so that an inline handler runs in this iteration.
        handler_waker.into_iter().for_each(Waker::wake);
        let released_bytes =
            released_offset - mem::replace(&mut self.released_bytes, released_offset);
        Ok(Delivery {
            delivered_bytes: delivered_bytes as usize,
            released_bytes: released_bytes as usize,
            is_partial,
        })
    }
}

impl Drop for RequestReader {
    fn drop(&mut self) {
        self.buffer.lock().abort_body();
    }
}
