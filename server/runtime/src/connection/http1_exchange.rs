//! Passes one request at a time from hyper to its connection, and the response back.
//!
//! Both sides run in the connection's event loop, which polls hyper after it has queued any output.
//! So nothing here has a waker, and the lock is never contended.

use std::{
    collections::VecDeque,
    io, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header::CONNECTION};
use http_body::{Body, Frame, SizeHint};
use hyper::{body::Incoming, service::Service};
use parking_lot::Mutex;

/// Further chunks wait in their call until hyper has taken these.
const MAX_QUEUED_BYTES: usize = 64 * 1024;

#[derive(Default)]
struct State {
    request: Option<Request<Incoming>>,
    response_head: Option<Response<()>>,
    frames: VecDeque<Frame<Bytes>>,
    queued_bytes: usize,
    is_ended: bool,
    is_reset: bool,
    is_response_dropped: bool,
}

/// The connection's side.
pub(super) struct Http1Exchange {
    state: Arc<Mutex<State>>,
    /// How much more of the request's body may be read, like the window of an HTTP/2 stream.
    pub(super) window_bytes: isize,
    /// Responses tell the client to use another connection.
    pub(super) is_closing: bool,
    /// The status of the latest response.
    pub(super) status: StatusCode,
    has_new_output: bool,
    is_writer_blocked: bool,
}

impl Http1Exchange {
    pub(super) fn new() -> (Self, ExchangeService) {
        let state = Arc::<Mutex<State>>::default();
        let service = ExchangeService(state.clone());
        let exchange = Self {
            state,
            window_bytes: 0,
            is_closing: false,
            status: StatusCode::OK,
            has_new_output: false,
            is_writer_blocked: false,
        };
        (exchange, service)
    }

    /// Returns the next request, and discards what is left of the previous response.
    pub(super) fn take_request(&mut self) -> Option<Request<Incoming>> {
        let mut state = self.state.lock();
        let request = state.request.take()?;
        let mut frames = mem::take(&mut state.frames);
        frames.clear();
        *state = State { frames, ..State::default() };
        Some(request)
    }

    pub(super) fn has_request(&self) -> bool {
        self.state.lock().request.is_some()
    }

    /// Whether hyper takes no more of the response, because it has written its `Content-Length`.
    pub(super) fn is_response_complete(&self) -> bool {
        let state = self.state.lock();
        state.is_response_dropped || state.request.is_some()
    }

    /// Whether a chunk had to wait, and now fits.
    pub(super) fn can_resume_writer(&self) -> bool {
        self.is_writer_blocked && self.state.lock().queued_bytes < MAX_QUEUED_BYTES
    }

    pub(super) fn is_reset(&self) -> bool {
        self.state.lock().is_reset
    }

    pub(super) fn has_queued_output(&self) -> bool {
        !self.state.lock().frames.is_empty()
    }

    /// Returns whether output was queued since the previous call.
    pub(super) fn take_has_new_output(&mut self) -> bool {
        mem::take(&mut self.has_new_output)
    }

    pub(super) fn send_headers(&mut self, status: StatusCode, headers: HeaderMap, is_end: bool) {
        self.status = status;
        let mut head = Response::new(());
        *head.status_mut() = status;
        *head.headers_mut() = headers;
        if self.is_closing && status != StatusCode::SWITCHING_PROTOCOLS {
            head.headers_mut().insert(CONNECTION, const { HeaderValue::from_static("close") });
        }
        self.update_state(|state| {
            state.response_head = Some(head);
            state.is_ended = is_end;
        });
    }

    /// Takes all of `data`, or none if hyper has not taken enough of the earlier data.
    pub(super) fn send_data(&mut self, data: &mut Bytes, is_end: bool) {
        self.is_writer_blocked =
            !data.is_empty() && self.state.lock().queued_bytes >= MAX_QUEUED_BYTES;
        if !self.is_writer_blocked {
            self.update_state(|state| {
                state.queued_bytes += data.len();
                state.frames.extend((!data.is_empty()).then(|| Frame::data(mem::take(data))));
                state.is_ended = is_end;
            });
        }
    }

    pub(super) fn send_trailers(&mut self, trailers: HeaderMap) {
        self.update_state(|state| {
            state.frames.push_back(Frame::trailers(trailers));
            state.is_ended = true;
        });
    }

    /// Makes hyper close the connection without ending the response.
    pub(super) fn reset(&mut self) {
        self.update_state(|state| state.is_reset = true);
    }

    fn update_state(&mut self, update: impl FnOnce(&mut State)) {
        self.has_new_output = true;
        self.is_writer_blocked = false;
        update(&mut self.state.lock());
    }
}

/// hyper's side.
pub(super) struct ExchangeService(Arc<Mutex<State>>);

pub(super) struct ResponseFuture(Arc<Mutex<State>>);

pub(super) struct ResponseBody(Arc<Mutex<State>>);

impl Service<Request<Incoming>> for ExchangeService {
    type Response = Response<ResponseBody>;
    type Error = io::Error;
    type Future = ResponseFuture;

    fn call(&self, request: Request<Incoming>) -> ResponseFuture {
        let mut state = self.0.lock();
        state.request = Some(request);
        // They belong to the previous response.
        state.is_reset = false;
        state.response_head = None;
        ResponseFuture(self.0.clone())
    }
}

fn build_reset_error() -> io::Error {
    io::Error::other("the call failed during its response")
}

impl Future for ResponseFuture {
    type Output = io::Result<Response<ResponseBody>>;

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.lock();
        match state.response_head.take() {
            Some(head) => Poll::Ready(Ok(head.map(|()| ResponseBody(self.0.clone())))),
            None if state.is_reset => Poll::Ready(Err(build_reset_error())),
            None => Poll::Pending,
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut state = self.0.lock();
        match state.frames.pop_front() {
            _ if state.is_reset => Poll::Ready(Some(Err(build_reset_error()))),
            Some(frame) => {
                state.queued_bytes -= frame.data_ref().map_or(0, Bytes::len);
                Poll::Ready(Some(Ok(frame)))
            }
            None if state.is_ended => Poll::Ready(None),
            None => Poll::Pending,
        }
    }

    fn is_end_stream(&self) -> bool {
        let state = self.0.lock();
        state.is_ended && state.frames.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let state = self.0.lock();
        let is_complete = state.is_ended && state.frames.iter().all(Frame::is_data);
        if is_complete { SizeHint::with_exact(state.queued_bytes as u64) } else { SizeHint::new() }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.0.lock().is_response_dropped = true;
    }
}
