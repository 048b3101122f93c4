//! Sends a request's body on each attempt's stream, subject to that stream's flow control.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use bytes::Bytes;
use tonic::Status;

use super::replay::ReplayBuffer;
use crate::multiplexer::{SendProgress, SendStream};

/// One attempt's position in the request body.
pub(crate) struct Upload {
    stream: SendStream,
    /// If the stream has closed, the attempt's response reports the error.
    progress: SendProgress,
    chunks_sent: usize,
}

impl Upload {
    pub(crate) fn new(stream: SendStream) -> Self {
        Self { stream, progress: SendProgress::Ready, chunks_sent: 0 }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.progress == SendProgress::Finished
    }

    /// Sends buffered chunks as flow control permits. Returns whether the stream can take another.
    fn send_buffered_chunks(&mut self, replay: &ReplayBuffer, cx: &mut Context<'_>) -> bool {
        loop {
            if self.progress == SendProgress::Blocked {
                self.progress = self.stream.poll_progress(cx);
            }
            if self.progress != SendProgress::Ready {
                return false;
            }
            let unsent = replay.chunks_from(self.chunks_sent);
            let is_last = replay.has_ended() && unsent.len() <= 1;
            if unsent.is_empty() && !is_last {
                return true;
            }
            self.progress =
                self.stream.send_chunk(unsent.first().unwrap_or(&Bytes::new()), is_last);
            self.chunks_sent += unsent.len().min(1);
        }
    }

    /// Sends the rest of the body of a call whose response has begun.
    pub(crate) async fn finish(&mut self, mut replay: ReplayBuffer) {
        replay.commit();
        poll_fn(|cx| {
            if send_request_body(&mut replay, std::slice::from_mut(self), cx).is_err() {
                self.stream.cancel();
                return Poll::Ready(());
            }
            // The stream can close while the source is pending.
            if self.progress == SendProgress::Ready {
                self.progress = self.stream.poll_progress(cx);
            }
            if self.is_finished() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

impl AsMut<Self> for Upload {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

/// Sends the body until the source or every stream is pending, or the source fails.
///
/// Once the call is committed, only the upload that has sent the most chunks continues. It moves to
/// index 0, and the caller must drop the others.
pub(crate) fn send_request_body(
    replay: &mut ReplayBuffer,
    mut uploads: &mut [impl AsMut<Upload>],
    cx: &mut Context<'_>,
) -> Result<(), Status> {
    loop {
        if replay.is_committed() && uploads.len() > 1 {
            let sent_counts =
                uploads.iter_mut().map(|upload| upload.as_mut().chunks_sent).enumerate();
            let leader_index =
                sent_counts.rev().max_by_key(|(_, count)| *count).map_or(0, |(index, _)| index);
            uploads.swap(0, leader_index);
            uploads = &mut uploads[..1];
        }
        let mut needs_next_chunk = false;
        for upload in uploads.iter_mut() {
            needs_next_chunk |= upload.as_mut().send_buffered_chunks(replay, cx);
        }
        if let ([upload], true) = (&mut *uploads, replay.is_committed()) {
            replay.discard_before(upload.as_mut().chunks_sent);
        }
        if !needs_next_chunk || replay.poll_next_chunk(cx)?.is_pending() {
            return Ok(());
        }
    }
}
