//! Makes the response that the server's layers see the one that the client gets.
//!
//! The connection decides a call's status after the handler has returned: a hold fails, or the
//! deadline passes. Below the layers, the router therefore waits for the handler's holds, and
//! responds with the status of an abort in place of the handler.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body as _, Frame};
use raincheck_wire::framing::COPY_BELOW_BYTES;
use tonic::{Code, Status, body::Body};

use super::{
    response::{ResponseEnd, normalize_status},
    shared::{AbortReason, SharedCall},
};
use crate::{memory::MemoryReservation, types::RefusalReason};

/// A server without layers buffers the same three frames of a held response.
const MAX_PREFETCHED_FRAMES: usize = 3;

/// `route` calls the service. It runs in the first poll, so that a hold that a layer takes before
/// that counts as the layer's.
pub(crate) async fn report_final_status<F>(
    call: Arc<SharedCall>,
    route: impl FnOnce() -> F,
) -> Result<Response<Body>, Infallible>
where
    F: Future<Output = Result<Response<Body>, Infallible>>,
{
    let mut response = pin!(async {
        call.enter_router();
        let Ok(response) = route().await;
        await_holds(response, &call).await
    });
    let response = poll_fn(|cx| match call.get_abort_status() {
        Some(status) => Poll::Ready(Err(status)),
        None => response.as_mut().poll(cx),
    });
    Ok(response.await.unwrap_or_else(Status::into_http))
}

async fn await_holds(
    response: Response<Body>,
    call: &Arc<SharedCall>,
) -> Result<Response<Body>, Status> {
    let (mut head, body) = response.into_parts();
    let has_status = head.headers.contains_key(Status::GRPC_STATUS);
    let has_failed = has_status && normalize_status(&mut head.headers) != Code::Ok;
    let mut body = AbortableBody {
        call: call.clone(),
        inner: Some(body).filter(|body| !body.is_end_stream()),
        prefetched: VecDeque::new(),
        has_failed,
    };
    if call.begin_awaiting_holds() {
        poll_fn(|cx| {
            // A hold may be inside the body, and end only when that is polled or dropped.
            body.prefetch(cx)?;
            call.poll_handler_holds(!body.has_failed, cx).map(|failure| failure.map_or(Ok(()), Err))
        })
        .await?;
    }
    Ok(Response::from_parts(head, Body::new(body)))
}

/// A response body that ends with the status of its call's abort, if there is one.
struct AbortableBody {
    call: Arc<SharedCall>,
    /// `None` once it has ended.
    inner: Option<Body>,
    prefetched: VecDeque<(Frame<Bytes>, MemoryReservation)>,
    has_failed: bool,
}

impl AbortableBody {
    /// Fails if the response does not fit in the memory budget.
    fn prefetch(&mut self, cx: &mut Context<'_>) -> Result<(), Status> {
        while self.prefetched.len() < MAX_PREFETCHED_FRAMES
            && let Poll::Ready(Some(frame)) = self.poll_inner(cx)
        {
            let byte_count = frame.data_ref().map_or(0, Bytes::len);
            if self.prefetched.is_empty() && !self.call.try_reserve_held_response(byte_count) {
                self.call.shed_response();
                return Err(AbortReason::Refuse(RefusalReason::BufferedBytes).to_status());
            }
            // A slice would retain the whole buffer of tonic's encoder.
            let copy = |bytes: Bytes| Bytes::copy_from_slice(&bytes);
            let frame = if byte_count < COPY_BELOW_BYTES { frame.map_data(copy) } else { frame };
            self.prefetched.push_back((frame, self.call.connection.force_reserve(byte_count)));
        }
        Ok(())
    }

    fn poll_inner(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        let Some(inner) = &mut self.inner else { return Poll::Ready(None) };
        let trailers = match ready!(Pin::new(inner).poll_frame(cx)) {
            Some(Ok(frame)) if frame.is_data() => return Poll::Ready(Some(frame)),
            Some(Ok(frame)) => frame.into_trailers().ok(),
            Some(Err(status)) => Some(ResponseEnd::trailers_for(&status)),
            None => None,
        };
        self.inner = None;
        Poll::Ready(trailers.map(|trailers| self.build_end(trailers)))
    }

    fn build_end(&mut self, mut trailers: HeaderMap) -> Frame<Bytes> {
        self.has_failed |= normalize_status(&mut trailers) != Code::Ok;
        Frame::trailers(trailers)
    }
}

impl http_body::Body for AbortableBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if !self.is_end_stream()
            && let Some(status) = self.call.get_abort_status()
        {
            self.inner = None;
            self.prefetched.clear();
            return Poll::Ready(Some(Ok(Frame::trailers(ResponseEnd::trailers_for(&status)))));
        }
        match self.prefetched.pop_front() {
            Some((frame, _)) => Poll::Ready(Some(Ok(frame))),
            None => self.poll_inner(cx).map(|frame| frame.map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_none() && self.prefetched.is_empty()
    }
}
