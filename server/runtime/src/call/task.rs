//! The task of a call: runs the service, then forwards its response body part by part.
//!
//! Any number of started calls can resume concurrently, so the memory budget is enforced here too.
//! A response stream is not polled while the budget is exhausted, just as when its client does not
//! read. A handler is never suspended, since it may hold a lock or a large uncounted value: if its
//! response does not fit, the response is dropped and the call fails.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::Body as _;
use raincheck_wire::framing::COPY_BELOW_BYTES;
use tonic::{Code, Status, body::Body};
use tower::{BoxError, Service};

use super::{
    backoff::Backoff,
    http_status::map_status_to_code,
    response::{Chunk, ResponseEnd, ResponseHeaders, ResponsePart},
    shared::{SharedCall, Task},
};
use crate::{memory::UNCOUNTED_BYTES, types::ExecutorKind};

/// The user's services and layers, with their types erased.
pub(crate) trait Dispatch: Send + Sync {
    /// No user code runs until the task is first polled.
    fn new_call_task(self: Arc<Self>, request: http::Request<Body>, call: Arc<SharedCall>) -> Task;
}

impl<S, B> Dispatch for S
where
    S: Service<http::Request<Body>, Response = http::Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    fn new_call_task(self: Arc<Self>, request: http::Request<Body>, call: Arc<SharedCall>) -> Task {
        Box::pin(async move {
            let mut service = S::clone(&self);
            let response = match poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into) {
                Ok(()) => service.call(request).await.map_err(Into::into),
                Err(error) => Err(error),
            };
            let response = match response {
                Ok(response) => response.map(Body::new),
                Err(error) => Status::from_error(error).into_http(),
            };
            let mut forwarder = BodyForwarder::new(response, &call);
            poll_fn(|cx| forwarder.poll(&call, cx)).await;
        })
    }
}

struct BodyForwarder {
    /// Dropped before the last part is published, so that a hold inside it ends before the status
    /// is decided.
    body: Option<Body>,
    response_part: ResponsePart,
    /// Reading one frame ahead finds a unary response's trailers. In a stream it finds this chunk.
    next_chunk: Option<Chunk>,
    /// The estimate for the size of the next chunk.
    last_chunk_bytes: usize,
    /// Set while the stream waits for the memory budget.
    backoff: Option<Box<Backoff>>,
    /// The code of a plain HTTP response, which has no `grpc-status`.
    http_code: Option<Code>,
}

struct BudgetExhausted;

impl BodyForwarder {
    fn new(response: http::Response<Body>, call: &SharedCall) -> Self {
        let (parts, body) = response.into_parts();
        let head = ResponseHeaders::new(parts.status, parts.headers);
        let is_plain_http = !head.is_grpc() && call.is_plain_http();
        Self {
            body: Some(body),
            response_part: ResponsePart { head: Some(head), chunk: None, end: None },
            next_chunk: None,
            last_chunk_bytes: 0,
            backoff: None,
            http_code: is_plain_http.then(|| map_status_to_code(parts.status)),
        }
    }

    /// Publishes at most one part per poll, so that an endless stream cannot monopolize its thread.
    fn poll(&mut self, call: &SharedCall, cx: &mut Context<'_>) -> Poll<()> {
        if self.collect_frames(call, cx).is_err() {
            self.body = None;
            call.shed_response();
            return Poll::Ready(());
        }
        if !self.response_part.is_empty() && call.publish_response_part(&mut self.response_part) {
            if self.body.is_none() {
                return Poll::Ready(());
            }
            self.response_part.chunk = self.next_chunk.take();
            if self.response_part.chunk.is_some() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn collect_frames(
        &mut self,
        call: &SharedCall,
        cx: &mut Context<'_>,
    ) -> Result<(), BudgetExhausted> {
        while self.next_chunk.is_none()
            && self.poll_budget(call, cx).is_ready()
            && let Some(body) = &mut self.body
            && let Poll::Ready(frame) = Pin::new(body).poll_frame(cx)
        {
            match frame.map(|frame| frame.map(|frame| frame.into_data())) {
                Some(Ok(Ok(bytes))) => self.add_chunk(bytes, call)?,
                Some(Ok(Err(frame))) => self.finish_body(frame.into_trailers().ok()),
                Some(Err(status)) => {
                    self.http_code = None;
                    self.finish_body(Some(ResponseEnd::trailers_for(&status)));
                }
                None => self.finish_body(None),
            }
        }
        Ok(())
    }

    /// Ready unless this is a stream that must wait before it produces another chunk.
    fn poll_budget(&mut self, call: &SharedCall, cx: &mut Context<'_>) -> Poll<()> {
        let is_streaming = self.response_part.head.is_none() && self.body.is_some();
        // Health watches and heartbeats must continue under overload.
        let is_exempt =
            call.executor == ExecutorKind::Critical && self.last_chunk_bytes <= UNCOUNTED_BYTES;
        if !is_streaming || is_exempt || call.connection.can_buffer_response(self.last_chunk_bytes)
        {
            self.backoff = None;
            return Poll::Ready(());
        }
        self.backoff.get_or_insert_with(|| Box::new(Backoff::new())).schedule_wake(cx);
        Poll::Pending
    }

    fn add_chunk(&mut self, bytes: Bytes, call: &SharedCall) -> Result<(), BudgetExhausted> {
        let is_first = self.response_part.head.is_some() && self.response_part.chunk.is_none();
        if is_first && !call.can_start_response(bytes.len()) {
            return Err(BudgetExhausted);
        }
        self.last_chunk_bytes = bytes.len();
        let reservation = call.connection.force_reserve(bytes.len());
        // A slice would retain the whole buffer of tonic's encoder.
        let bytes =
            if bytes.len() < COPY_BELOW_BYTES { Bytes::copy_from_slice(&bytes) } else { bytes };
        let chunk = Some(Chunk::new(bytes, reservation));
        match self.response_part.chunk {
            None => self.response_part.chunk = chunk,
            Some(_) => self.next_chunk = chunk,
        }
        Ok(())
    }

    fn finish_body(&mut self, trailers: Option<http::HeaderMap>) {
        self.body = None;
        match (self.http_code, trailers) {
            (Some(code), trailers) => {
                let end = trailers
                    .map_or(ResponseEnd::NoTrailers, |map| ResponseEnd::Trailers(map.into()));
                self.response_part.end = Some((end, code));
            }
            (None, trailers) => self.response_part.end_from_handler(trailers),
        }
    }
}
