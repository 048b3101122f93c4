//! The handles with which other tasks use a connection.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use raincheck_wire::connect::{OpenStreamError, RequestHead, StreamError};

use super::{
    response_buffer::ResponseEnd,
    state::{Shared, State},
};

/// Opens streams. The connection closes when this is dropped and its streams have ended.
pub(crate) struct Sender(pub(super) Arc<Shared>);

/// Sends pings, without keeping the connection open.
pub(crate) struct Pinger(Arc<Shared>);

/// One of the two references to a stream. Dropping both cancels the stream.
struct StreamHandle {
    shared: Arc<Shared>,
    /// `None` once released, which usually happens under the lock of the last operation.
    token: Option<usize>,
}

/// Sends a request's body.
pub(crate) struct SendStream(StreamHandle);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SendProgress {
    /// The stream accepts another chunk.
    Ready,
    /// Part of the latest chunk waits for flow control.
    Blocked,
    /// The last chunk is sent, or the stream has closed.
    Finished,
}

/// Receives a response. One lock takes all parts of a small one.
pub(crate) struct RecvStream {
    handle: StreamHandle,
    data: Option<Bytes>,
    end: Option<ResponseEnd>,
}

impl Sender {
    pub(crate) fn max_streams(&self) -> usize {
        self.0.max_streams.load(SeqCst)
    }

    pub(crate) fn open_stream(
        &self,
        head: RequestHead<'_>,
    ) -> Result<(RecvStream, SendStream), OpenStreamError> {
        let token = self.0.update(|state| {
            state.open_stream(head).inspect_err(|error| {
                if *error == OpenStreamError::StreamLimit {
                    self.0.publish_max_streams(&state.session);
                }
            })
        })?;
        let new_handle = || StreamHandle { shared: self.0.clone(), token: Some(token) };
        Ok((RecvStream { handle: new_handle(), data: None, end: None }, SendStream(new_handle())))
    }

    pub(crate) fn to_pinger(&self) -> Pinger {
        Pinger(self.0.clone())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.update(|state| state.has_sender = false);
    }
}

impl Pinger {
    /// Returns when the server acknowledges a ping.
    pub(crate) async fn ping(&self) {
        let acknowledged = self.0.ping_ack_notify.notified();
        self.0.update(|state| state.session.send_ping());
        acknowledged.await;
    }
}

impl StreamHandle {
    /// Resets the stream, even if the other handle is still in use.
    fn cancel(&self) {
        let Some(token) = self.token else { return };
        let mut wakers = Vec::new();
        self.shared.update(|state| {
            let slot = &mut state.slots[token];
            if !slot.is_closed {
                state.session.cancel_stream(slot.stream_id);
                slot.response.fail(StreamError::Cancelled);
                slot.close(&mut wakers);
            }
        });
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if let Some(token) = self.token {
            self.shared.update(|state| state.release_handle(token));
        }
    }
}

impl SendStream {
    /// Sends `chunk`. The stream must not be [`SendProgress::Blocked`].
    pub(crate) fn send_chunk(&mut self, chunk: &Bytes, is_last: bool) -> SendProgress {
        self.update(None, |state, token| {
            let slot = &mut state.slots[token];
            slot.has_last_chunk = is_last;
            slot.unsent = state.session.send_chunk(slot.stream_id, chunk, is_last);
        })
    }

    /// Wakes the task when the result changes.
    pub(crate) fn poll_progress(&mut self, cx: &mut Context<'_>) -> SendProgress {
        self.update(Some(cx.waker()), |_, _| {})
    }

    pub(crate) fn cancel(&self) {
        self.0.cancel();
    }

    fn update(
        &mut self,
        waker: Option<&Waker>,
        update: impl FnOnce(&mut State, usize),
    ) -> SendProgress {
        let Some(token) = self.0.token else { return SendProgress::Finished };
        self.0.shared.update(|state| {
            update(state, token);
            let slot = &mut state.slots[token];
            if slot.is_closed || (slot.has_last_chunk && slot.unsent.is_empty()) {
                self.0.token = None;
                state.release_handle(token);
                return SendProgress::Finished;
            }
            waker.inspect(|waker| register_waker(&mut slot.send_waker, waker));
            if slot.unsent.is_empty() { SendProgress::Ready } else { SendProgress::Blocked }
        })
    }
}

impl RecvStream {
    /// Returns the response's HTTP status and headers, once.
    pub(crate) fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(StatusCode, HeaderMap), StreamError>> {
        if let Some((status, headers)) = self.take_parts(cx) {
            let status = StatusCode::from_u16(status).expect("a valid :status has three digits");
            return Poll::Ready(Ok((status, headers)));
        }
        match self.end.take() {
            Some(end) => Poll::Ready(Err(end.expect_err("only an error precedes the headers"))),
            None => Poll::Pending,
        }
    }

    /// Returns the data and then the trailers that follow the head.
    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, StreamError>> {
        if self.data.is_none() {
            self.take_parts(cx);
        }
        if let Some(data) = self.data.take() {
            return Poll::Ready(Ok(Some(Frame::data(data))));
        }
        match (self.end.take(), self.handle.token) {
            (Some(end), _) => Poll::Ready(end.map(|trailers| trailers.map(Frame::trailers))),
            (None, None) => Poll::Ready(Ok(None)),
            (None, Some(_)) => Poll::Pending,
        }
    }

    pub(crate) fn cancel(&self) {
        self.handle.cancel();
    }

    /// Takes the next chunk and the end if they have arrived, and returns the head likewise.
    fn take_parts(&mut self, cx: &mut Context<'_>) -> Option<(u16, HeaderMap)> {
        let token = self.handle.token?;
        self.handle.shared.update(|state| {
            let slot = &mut state.slots[token];
            let head = slot.response.take_head();
            self.data = slot.response.take_data();
            self.end = slot.response.take_end();
            match &self.data {
                _ if self.end.is_some() => {
                    self.handle.token = None;
                    state.release_handle(token);
                }
                Some(data) => state.session.release_capacity(slot.stream_id, data.len()),
                None if head.is_none() => register_waker(&mut slot.receive_waker, cx.waker()),
                None => {}
            }
            head
        })
    }
}

fn register_waker(registered: &mut Option<Waker>, waker: &Waker) {
    if !registered.as_ref().is_some_and(|registered| registered.will_wake(waker)) {
        *registered = Some(waker.clone());
    }
}
