//! A request's body as the handler sees it.

use std::{
    collections::VecDeque,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::Frame;
use parking_lot::Mutex;
use raincheck_wire::framing::COPY_BELOW_BYTES;
use tonic::Status;

use crate::wake;

pub(super) enum RequestBody {
    /// One message, or a plain HTTP body, that arrived with its headers.
    Complete(Option<Bytes>),
    Streaming(Arc<Mutex<BodyBuffer>>),
}

/// Bytes in order. Small pieces are merged, so memory follows bytes and not the number of frames.
#[derive(Default)]
pub(super) struct ChunkQueue {
    chunks: VecDeque<Bytes>,
    /// Follows `chunks`.
    small_pieces: BytesMut,
}

impl ChunkQueue {
    pub(super) fn push_slice(&mut self, data: &[u8]) {
        match data.len() {
            ..COPY_BELOW_BYTES => self.small_pieces.extend_from_slice(data),
            _ => self.push(Bytes::copy_from_slice(data)),
        }
    }

    pub(super) fn push(&mut self, chunk: Bytes) {
        if chunk.len() < COPY_BELOW_BYTES {
            return self.small_pieces.extend_from_slice(&chunk);
        }
        let earlier = self.take_small_pieces();
        self.chunks.extend(earlier.into_iter().chain([chunk]));
    }

    pub(super) fn pop(&mut self) -> Option<Bytes> {
        self.chunks.pop_front().or_else(|| self.take_small_pieces())
    }

    fn take_small_pieces(&mut self) -> Option<Bytes> {
        (!self.small_pieces.is_empty()).then(|| mem::take(&mut self.small_pieces).freeze())
    }
}

/// Bytes in transit from the I/O thread to the handler.
pub(super) struct BodyBuffer {
    queue: ChunkQueue,
    pub(super) end: Option<Result<Option<HeaderMap>, Status>>,
    pub(super) handler_waker: Option<Waker>,
    /// Bytes that the handler has taken, or will never take.
    pub(super) consumed_bytes: u64,
    /// When `consumed_bytes` reaches this, the stream is woken to release more of its window.
    pub(super) wake_offset: u64,
    stream_waker: Waker,
    is_abandoned: bool,
}

impl BodyBuffer {
    pub(super) fn new(stream_waker: Waker) -> Self {
        Self {
            queue: ChunkQueue::default(),
            end: None,
            handler_waker: None,
            consumed_bytes: 0,
            wake_offset: u64::MAX,
            stream_waker,
            is_abandoned: false,
        }
    }

    pub(super) fn push(&mut self, chunk: Bytes) {
        match self.is_abandoned {
            true => self.consumed_bytes += chunk.len() as u64,
            false => self.queue.push(chunk),
        }
    }

    /// Uses ABORTED, since tonic reads CANCELLED as a clean end and half an upload would pass for
    /// all of it.
    pub(super) fn abort_body(&mut self) {
        if self.end.is_none() {
            self.end = Some(Err(Status::aborted("the call ended before its request did")));
            self.handler_waker.take().into_iter().for_each(wake::defer_wake);
        }
    }

    fn take_chunk(&mut self) -> Option<Bytes> {
        let chunk = self.queue.pop()?;
        self.consumed_bytes += chunk.len() as u64;
        if self.consumed_bytes >= self.wake_offset {
            self.wake_offset = u64::MAX;
            self.stream_waker.wake_by_ref();
        }
        Some(chunk)
    }

    fn poll_frame(&mut self, cx: &Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(chunk) = self.take_chunk() {
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        match &mut self.end {
            Some(Ok(trailers)) => Poll::Ready(trailers.take().map(Frame::trailers).map(Ok)),
            Some(Err(status)) => Poll::Ready(Some(Err(status.clone()))),
            None => {
                self.handler_waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl http_body::Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match self.get_mut() {
            Self::Complete(message) => Poll::Ready(message.take().map(Frame::data).map(Ok)),
            Self::Streaming(buffer) => buffer.lock().poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Complete(None))
    }
}

/// Discards the rest of the body, so that the client can finish sending.
impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Self::Streaming(buffer) = self {
            let mut buffer = buffer.lock();
            buffer.is_abandoned = true;
            buffer.handler_waker = None;
            while buffer.take_chunk().is_some() {}
        }
    }
}
