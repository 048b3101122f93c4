//! The event loop of an HTTP/1.1 connection. An iteration lets hyper read, advances the one call,
//! and lets hyper write.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, header::EXPECT};
use http_body::Body;
use hyper::{
    body::Incoming,
    server::conn::http1::{Builder, UpgradeableConnection},
};
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;

use super::{
    hyper_waker::HyperWaker,
    tracked_socket::{TrackedSocket, WriteProgress},
};
use crate::{
    clock,
    connection::{
        context::{CONNECTION_LOG_TARGET, ConnectionContext},
        event_loop::Step,
        events::ConnectionEvents,
        http1_exchange::{ExchangeService, Http1Exchange},
        lifecycle::{ConnectionLifecycle, LifecycleAction},
        response_sink::Transport,
        socket::{Peer, Socket, linger},
        streams::{RequestEvent, Streams},
        thread_state::ThreadState,
        timers::ConnectionTimer,
    },
    telemetry::ThreadMetrics,
    types::ServerPhase,
};

/// The limit of each of hyper's two buffers, unless a request's head may be larger.
const BUFFER_BYTES: usize = 64 * 1024;

pub(crate) struct Http1Loop {
    streams: Streams,
    hyper: UpgradeableConnection<TokioIo<TrackedSocket>, ExchangeService>,
    hyper_waker: HyperWaker,
    has_suppressed_wake: bool,
    /// The rest of the current request. Once its call has ended, one window of it is discarded, so
    /// that a refusal need not close the connection.
    request_body: Option<Incoming>,
    /// Reading the body has stopped at the end of its window, so more of it wakes nothing.
    is_body_paused: bool,
    write_progress: Arc<WriteProgress>,
    socket_closed: oneshot::Receiver<()>,
    /// Since when the server has waited for a request, more of its body or a read, without progress.
    awaits_peer_since: Option<Instant>,
    is_running_handlers: bool,
    has_hyper_ended: bool,
    lifecycle: ConnectionLifecycle,
    timer: ConnectionTimer,
    events: Arc<ConnectionEvents>,
    ready_keys: Vec<usize>,
    context: Arc<ConnectionContext>,
}

struct Closed;

impl Http1Loop {
    /// `prefix` has already been read from `socket`.
    pub(crate) fn new(
        prefix: Bytes,
        socket: Socket,
        peer: Peer,
        events: Arc<ConnectionEvents>,
        context: Arc<ConnectionContext>,
        metrics: Arc<ThreadMetrics>,
    ) -> Self {
        let now = clock::now();
        let (exchange, service) = Http1Exchange::new();
        let write_progress = Arc::<WriteProgress>::default();
        let (open, socket_closed) = oneshot::channel();
        let socket = TrackedSocket::new(socket, prefix, write_progress.clone(), open);
        let max_head_bytes = context.transport.max_header_list_size as usize;
        let hyper = Builder::new()
            // `awaits_peer_since` needs no timer for each request.
            .header_read_timeout(None)
            .max_header_size(max_head_bytes)
            .max_buf_size(BUFFER_BYTES.max(max_head_bytes))
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades();
        let transport = Transport::Http1(exchange);
        Self {
            streams: Streams::new(transport, peer, events.clone(), context.clone(), metrics, now),
            hyper,
            hyper_waker: HyperWaker::new(events.clone()),
            has_suppressed_wake: false,
            request_body: None,
            is_body_paused: false,
            write_progress,
            socket_closed,
            awaits_peer_since: None,
            is_running_handlers: false,
            has_hyper_ended: false,
            lifecycle: ConnectionLifecycle::new(&context.transport, fastrand::f64(), now)
                .for_http1(),
            timer: ConnectionTimer::new(),
            events,
            ready_keys: Vec::new(),
            context,
        }
    }

    /// Runs one iteration, or as much of it as it can before handlers must run.
    pub(crate) fn poll(&mut self, thread: &mut ThreadState, cx: &mut Context<'_>) -> Step {
        self.run_iteration(thread, cx).unwrap_or(Step::Close)
    }

    /// Cancels the remaining call. Returns what must end before the connection counts as closed.
    pub(crate) fn into_lingering(mut self) -> Option<BoxFuture<'static, ()>> {
        let deadline = match self.has_hyper_ended {
            // An orderly close would end a body that has no length, as if it were complete.
            _ if self.streams.http1_mut().is_reset() => None,
            true => Some(self.lifecycle.compute_delivery_deadline(clock::now())),
            false => self.lifecycle.linger_deadline(clock::now()),
        };
        let Self { hyper, socket_closed, context, .. } = self;
        drop(self.streams);
        let Some(parts) = hyper.into_parts() else {
            // A task of the user has the upgraded socket, and gets the drain's grace period.
            let closed = async move {
                tokio::select! {
                    _ = socket_closed => {}
                    () = context.wait_for_phase(|phase| phase == ServerPhase::Closing) => {}
                }
            };
            return Some(closed.boxed());
        };
        let socket = parts.io.into_inner().socket;
        deadline.map(|deadline| linger(socket, deadline).boxed())
    }

    fn run_iteration(
        &mut self,
        thread: &mut ThreadState,
        cx: &mut Context<'_>,
    ) -> Result<Step, Closed> {
        let now = clock::now();
        if !mem::take(&mut self.is_running_handlers) {
            self.begin_iteration(thread, now, cx)?;
            self.is_running_handlers = !thread.inline_calls.is_empty();
            if self.is_running_handlers {
                return Ok(Step::RunHandlers);
            }
        }
        self.streams.poll_running_streams(now);
        self.end_iteration(now, cx).map(|()| Step::Wait)
    }

    /// Acts on timers, the server's phase and a finished response, and reads.
    fn begin_iteration(
        &mut self,
        thread: &mut ThreadState,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Result<(), Closed> {
        self.events.take_events(&mut self.ready_keys).map_err(|_| Closed)?;
        self.streams.socket_backlog = thread.round_timer.record_iteration(now);
        // The exchange limits the output.
        self.streams.begin_iteration(usize::MAX, now);
        let is_last = self.apply_lifecycle(now);
        self.ready_keys.drain(..).for_each(|key| self.streams.poll_stream(key));
        self.poll_hyper()?;
        if is_last {
            return Err(Closed);
        }
        self.streams.advance_http1_response();
        if let Some(request) = self.streams.http1_mut().take_request() {
            self.admit_request(request, thread)?;
        }
        self.read_request_body(cx)?;
        self.streams.dispatch_woken_calls(thread);
        Ok(())
    }

    /// Writes, and sets the timer.
    fn end_iteration(&mut self, now: Instant, cx: &mut Context<'_>) -> Result<(), Closed> {
        self.streams.end_iteration();
        if mem::take(&mut self.has_suppressed_wake)
            || self.streams.http1_mut().take_has_new_output()
        {
            self.poll_hyper()?;
        }
        let written_bytes = self.write_progress.take_written_bytes();
        self.lifecycle.record_write(written_bytes, now);
        let has_call = !self.streams.is_empty();
        let has_woken_calls = self.streams.has_woken_calls();
        let exchange = self.streams.http1_mut();
        let has_request = exchange.has_request();
        let is_write_blocked = self.write_progress.is_blocked();
        let is_idle =
            !(has_call || has_request || is_write_blocked || exchange.has_queued_output());
        let awaits_body = self.request_body.is_some() && exchange.window_bytes > 0;
        if has_request
            || has_woken_calls
            || has_call && (exchange.can_resume_writer() || exchange.is_response_complete())
            || self.request_body.is_some() && self.is_body_paused && (awaits_body || !has_call)
        {
            cx.waker().wake_by_ref();
        }
        let since = self.awaits_peer_since.filter(|_| written_bytes == 0).unwrap_or(now);
        self.awaits_peer_since = (is_idle || is_write_blocked || awaits_body).then_some(since);
        let idle_timeout = self.context.transport.http1_idle_timeout;
        let timeout_at = self.awaits_peer_since.and_then(|since| since.checked_add(idle_timeout));
        if timeout_at.is_some_and(|timeout_at| now >= timeout_at) {
            let peer = &self.events.info.peer;
            tracing::debug!(target: CONNECTION_LOG_TARGET, peer, ?idle_timeout, "http1_idle_timeout expired");
            return Err(Closed);
        }
        self.lifecycle.record_iteration(is_idle, now);
        self.timer.update(
            [self.streams.next_timer(), self.lifecycle.next_timer(), timeout_at],
            now,
            cx,
        );
        Ok(())
    }

    /// Returns whether this iteration is the last.
    ///
    /// In place of GOAWAY, the next response closes the connection. Closing an idle one immediately, as
    /// hyper's graceful shutdown does, would lose a request that is in transit.
    fn apply_lifecycle(&mut self, now: Instant) -> bool {
        let action = self.lifecycle.next_action(self.context.phase.get(), now);
        self.streams.http1_mut().is_closing |= action != LifecycleAction::Continue;
        match action {
            LifecycleAction::Continue | LifecycleAction::SendGoaway => {}
            LifecycleAction::Drain => self.streams.terminate_long_lived(),
            LifecycleAction::SendFinalGoaway | LifecycleAction::Close => {
                self.streams.abort_all();
                return true;
            }
        }
        false
    }

    fn poll_hyper(&mut self) -> Result<(), Closed> {
        let cx = &mut Context::from_waker(&self.hyper_waker.waker);
        self.streams.http1_mut().take_has_new_output();
        let Poll::Ready(result) = self.hyper.poll_unpin(cx) else { return Ok(()) };
        self.has_hyper_ended = true;
        result.inspect_err(|error| self.log_error(error)).map_err(|_| Closed)?;
        self.streams.advance_http1_response();
        Err(Closed)
    }

    fn log_error(&self, error: &hyper::Error) {
        let peer = &self.events.info.peer;
        tracing::debug!(target: CONNECTION_LOG_TARGET, peer, %error, "cannot continue with HTTP/1.1");
    }

    /// Admits or refuses `request`, with the part of its body that has arrived.
    fn admit_request(
        &mut self,
        request: Request<Incoming>,
        thread: &mut ThreadState,
    ) -> Result<(), Closed> {
        let (head, mut body) = request.into_parts();
        let expects_continue = head.headers.contains_key(EXPECT);
        let mut data = Bytes::new();
        let poll_body = || Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop()));
        // Polling the body sends 100 Continue, which a refused request must not get.
        if !expects_continue
            && let Poll::Ready(Some(frame)) = self.hyper_waker.suppress_during(poll_body)
        {
            let frame = frame.inspect_err(|error| self.log_error(error)).map_err(|_| Closed)?;
            data = frame.into_data().unwrap_or_default();
        }
        self.has_suppressed_wake = true;
        self.awaits_peer_since = None;
        self.streams.http1_mut().window_bytes =
            self.context.transport.stream_window as isize - data.len() as isize;
        self.streams.admit_http1_request(head, data, body.is_end_stream(), thread);
        let is_withheld = expects_continue && self.streams.is_empty();
        self.request_body = (!body.is_end_stream() && !is_withheld).then_some(body);
        Ok(())
    }

    fn read_request_body(&mut self, cx: &mut Context<'_>) -> Result<(), Closed> {
        while self.streams.http1_mut().window_bytes > 0
            && let Some(body) = &mut self.request_body
            && let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(cx)
        {
            let is_end = frame.is_none() || body.is_end_stream();
            let frame =
                frame.transpose().inspect_err(|error| self.log_error(error)).map_err(|_| Closed)?;
            match frame.map_or(Ok(Bytes::new()), |frame| frame.into_data()) {
                Ok(data) => {
                    self.streams.http1_mut().window_bytes -= data.len() as isize;
                    self.streams.receive_http1_body(RequestEvent::Data { data: &data, is_end });
                    self.request_body.take_if(|_| is_end);
                }
                Err(frame) => {
                    let trailers = frame.into_trailers().unwrap_or_default();
                    self.streams.receive_http1_body(RequestEvent::Trailers(trailers));
                    self.request_body = None;
                }
            }
            self.awaits_peer_since.take_if(|_| !self.streams.is_empty());
        }
        self.is_body_paused = self.streams.http1_mut().window_bytes <= 0;
        if self.is_body_paused && self.streams.is_empty() {
            // hyper then closes the connection after the response.
            self.request_body.take().inspect(|_| cx.waker().wake_by_ref());
        }
        Ok(())
    }
}
