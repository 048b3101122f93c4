//! The event loop of one connection. An iteration queues responses, reads once and writes once.

use std::{
    io,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use raincheck_http2::Event;
use raincheck_wire::socket_io::SocketIo;

use super::{
    backlog_probe::BacklogProbe,
    context::{CONNECTION_LOG_TARGET, ConnectionContext},
    events::ConnectionEvents,
    goaway::GoawayState,
    incoming::IncomingCalls,
    io_budget::{IoBudget, READ_BYTES},
    keepalive::Keepalive,
    lifecycle::ConnectionLifecycle,
    response_sink::Transport,
    socket::{Peer, Socket},
    stream::ReadStats,
    stream_limit::{CallCounts, LimitAction, StreamLimiter},
    streams::Streams,
    thread_state::ThreadState,
    timers::ConnectionTimer,
};
use crate::{
    clock,
    telemetry::{IoEvent, ThreadMetrics},
};

/// After this long, an iteration leaves the rest of its input for the next round.
const MAX_ITERATION_TIME: Duration = Duration::from_millis(2);

/// After an iteration that has read this much, buffers are kept for the next, up to this long.
const LARGE_READ_BYTES: usize = 1024;
const BUFFER_RETENTION: Duration = Duration::from_secs(1);

const KEEPALIVE_PING: [u8; 8] = *b"keepaliv";
const BACKLOG_PING: [u8; 8] = *b"backlog?";

pub(super) struct EventLoop {
    streams: Streams,
    io: SocketIo<Socket>,
    events: Arc<ConnectionEvents>,
    ready_keys: Vec<usize>,
    /// Set while the iteration waits for the thread to run its handlers.
    iteration: Option<Iteration>,
    /// Input that the previous iteration had no time for.
    unparsed_input: Bytes,
    timer: ConnectionTimer,
    keepalive: Keepalive,
    backlog_probe: BacklogProbe,
    lifecycle: ConnectionLifecycle,
    stream_limiter: StreamLimiter,
    goaway: GoawayState,
    io_budget: IoBudget,
    retains_buffers_until: Option<Instant>,
    context: Arc<ConnectionContext>,
}

struct Iteration {
    /// What has been read and not yet parsed.
    input: Bytes,
    read_bytes: usize,
    /// If not, nothing will wake the connection when the socket has more.
    has_polled_socket: bool,
    ends_at: Instant,
    is_last: bool,
}

/// What a connection needs from its thread.
pub(super) enum Step {
    /// To run its `inline_calls`, and then to poll this connection before any other.
    RunHandlers,
    /// Nothing until the connection is woken.
    Wait,
    Close,
}

struct Closed;

impl EventLoop {
    pub(super) fn new(
        http2: raincheck_http2::Connection,
        socket: Socket,
        peer: Peer,
        events: Arc<ConnectionEvents>,
        context: Arc<ConnectionContext>,
        metrics: Arc<ThreadMetrics>,
    ) -> Self {
        let now = clock::now();
        Self {
            streams: Streams::new(
                Transport::Http2(http2),
                peer,
                events.clone(),
                context.clone(),
                metrics,
                now,
            ),
            io: SocketIo::new(socket),
            events,
            ready_keys: Vec::new(),
            iteration: None,
            unparsed_input: Bytes::new(),
            backlog_probe: BacklogProbe::new(now),
            timer: ConnectionTimer::new(),
            keepalive: Keepalive::new(&context.transport, now),
            lifecycle: ConnectionLifecycle::new(&context.transport, fastrand::f64(), now),
            stream_limiter: StreamLimiter::default(),
            goaway: GoawayState::NotSent,
            io_budget: IoBudget::default(),
            retains_buffers_until: None,
            context,
        }
    }

    /// Runs one iteration, or as much of it as it can before handlers must run.
    pub(super) fn poll(&mut self, thread: &mut ThreadState, cx: &mut Context<'_>) -> Step {
        self.run_iteration(thread, cx).unwrap_or(Step::Close)
    }

    /// Cancels the remaining calls. If the server initiated the close, returns the socket and how
    /// long to keep it open.
    pub(super) fn into_lingering(self) -> Option<(Socket, Instant)> {
        drop(self.streams);
        Some((self.io.socket, self.lifecycle.linger_deadline(clock::now())?))
    }

    fn run_iteration(
        &mut self,
        thread: &mut ThreadState,
        cx: &mut Context<'_>,
    ) -> Result<Step, Closed> {
        let mut now = clock::now();
        let mut iteration = match self.iteration.take() {
            Some(iteration) => iteration,
            None => {
                let mut iteration = self.begin_iteration(thread, now, cx)?;
                self.accept_batch(&mut iteration.input, thread, now, cx)?;
                // Only once, since a handler can wake itself for ever.
                self.streams.dispatch_woken_calls(thread);
                iteration
            }
        };
        while thread.inline_calls.is_empty() {
            self.streams.poll_running_streams(now);
            if iteration.input.is_empty() || now >= iteration.ends_at {
                return self.end_iteration(iteration, thread, now, cx).map(|()| Step::Wait);
            }
            self.accept_batch(&mut iteration.input, thread, now, cx)?;
            if thread.inline_calls.is_empty() {
                now = clock::now();
            }
        }
        self.iteration = Some(iteration);
        Ok(Step::RunHandlers)
    }

    /// Acts on timers, the server's phase and finished responses, and reads.
    fn begin_iteration(
        &mut self,
        thread: &mut ThreadState,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Result<Iteration, Closed> {
        self.events.take_events(&mut self.ready_keys).map_err(|_| Closed)?;
        self.streams.begin_iteration(self.io_budget.max_write_bytes(), now);
        let action = self.lifecycle.next_action(self.context.phase.get(), now);
        let is_last = self.goaway.apply_action(action, &mut self.streams);
        self.ready_keys.drain(..).for_each(|key| self.streams.poll_stream(key));

        let may_read = self.can_read() && self.stream_limiter.try_start_read(&mut thread.load);
        let has_polled_socket = may_read && self.unparsed_input.is_empty();
        let input = if may_read { self.read_input(now, cx)? } else { Bytes::new() };
        // Calls wait in the socket both for the thread and behind earlier bytes. The longer wait counts.
        let [round, probe] =
            [thread.round_timer.record_iteration(now), self.backlog_probe.get_backlog(now)];
        self.streams.socket_backlog = if probe.delay > round.delay { probe } else { round };
        Ok(Iteration {
            read_bytes: input.len(),
            input,
            has_polled_socket,
            ends_at: now + MAX_ITERATION_TIME,
            is_last,
        })
    }

    /// False if nothing may be read until the peer reads.
    fn can_read(&self) -> bool {
        self.io_budget.allows_read() && self.streams.http2().can_receive()
    }

    fn read_input(&mut self, now: Instant, cx: &mut Context<'_>) -> Result<Bytes, Closed> {
        if !self.unparsed_input.is_empty() {
            self.backlog_probe.record_read(true, now);
            return Ok(std::mem::take(&mut self.unparsed_input));
        }
        let input = match self.io.poll_read(READ_BYTES, cx) {
            Poll::Ready(read) => read.map_err(|error| self.fail(&error, now, cx))?,
            Poll::Pending => Bytes::new(),
        };
        self.backlog_probe.record_read(input.len() >= READ_BYTES / 2, now);
        Ok(input)
    }

    /// Writes, and sets the timer.
    fn end_iteration(
        &mut self,
        iteration: Iteration,
        thread: &mut ThreadState,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Result<(), Closed> {
        let Iteration { input, has_polled_socket, is_last, .. } = iteration;
        let read_bytes = iteration.read_bytes - input.len();
        if !input.is_empty() {
            self.unparsed_input = input;
        }
        let ReadStats { body_bytes, calls } = self.streams.end_iteration();
        self.update_stream_limit(calls, thread, now);
        // While output is blocked only reading it counts, or a peer could hold it for ever.
        if read_bytes > 0 && !self.io_budget.is_write_blocked() {
            self.keepalive.record_activity(now);
        }
        if self.keepalive.should_ping(now).map_err(|_| Closed)? {
            self.streams.http2_mut().send_ping(KEEPALIVE_PING);
        }
        if self.backlog_probe.should_ping(now) {
            self.streams.http2_mut().send_ping(BACKLOG_PING);
            self.streams.metrics().record_event(IoEvent::BacklogProbe);
        }
        let is_flushed = self.flush(now, cx)?;
        self.io_budget.record_write(is_flushed, read_bytes.saturating_sub(body_bytes));
        let is_idle = is_flushed && self.streams.is_empty() && self.unparsed_input.is_empty();
        if is_last || is_idle && self.goaway == GoawayState::Final {
            return Err(Closed);
        }
        self.retains_buffers_until.take_if(|until| now >= *until);
        if read_bytes >= LARGE_READ_BYTES {
            self.retains_buffers_until = Some(now + BUFFER_RETENTION);
        } else if is_idle && self.retains_buffers_until.is_none() {
            self.streams.release_memory();
        }
        self.lifecycle.record_iteration(is_idle, now);
        self.update_timer(now, cx);

        let has_input = !has_polled_socket || !self.unparsed_input.is_empty();
        if has_input && self.can_read()
            || is_flushed && self.streams.awaits_socket()
            || self.streams.has_woken_calls()
        {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn update_stream_limit(&mut self, calls: CallCounts, thread: &mut ThreadState, now: Instant) {
        let max_streams = self.context.transport.max_streams.unwrap_or(i32::MAX as u32);
        let limit =
            match self.stream_limiter.record_iteration(calls, &mut thread.load, fastrand::f64, now)
            {
                LimitAction::Keep => return,
                LimitAction::Restore => max_streams,
                LimitAction::Lower => {
                    self.streams.metrics().record_event(IoEvent::StreamLimit);
                    0
                }
            };
        tracing::debug!(target: CONNECTION_LOG_TARGET, peer = self.events.info.peer, limit, "stream limit changed");
        self.streams.http2_mut().advertise_stream_limit(limit);
    }

    /// Parses the next batch of calls in `input`, and admits or refuses them.
    fn accept_batch(
        &mut self,
        input: &mut Bytes,
        thread: &mut ThreadState,
        now: Instant,
        cx: &mut Context<'_>,
    ) -> Result<(), Closed> {
        if !input.is_empty() {
            self.receive_batch(input, &mut thread.incoming, now)
                .map_err(|error| self.fail(&error, now, cx))?;
            self.streams.admit_incoming(thread);
        }
        Ok(())
    }

    fn receive_batch(
        &mut self,
        input: &mut Bytes,
        incoming: &mut IncomingCalls,
        now: Instant,
    ) -> io::Result<()> {
        let mut has_client_finished = false;
        let on_event = |event: Event<'_>| match event {
            Event::PingAck { payload: KEEPALIVE_PING } => self.keepalive.record_ping_ack(),
            Event::PingAck { payload: BACKLOG_PING } => self.backlog_probe.record_ping_ack(now),
            _ => has_client_finished |= self.goaway.is_last_client_event(&event),
        };
        let mut rest = &input[..];
        self.streams.receive_batch(&mut rest, incoming, on_event).map_err(io::Error::other)?;
        input.advance(input.len() - rest.len());
        if has_client_finished {
            self.goaway.send_final(&mut self.streams);
        }
        Ok(())
    }

    fn fail(&mut self, error: &io::Error, now: Instant, cx: &mut Context<'_>) -> Closed {
        let peer = &self.events.info.peer;
        tracing::debug!(target: CONNECTION_LOG_TARGET, peer, %error, "cannot read further");
        // After a protocol error, the output ends with a GOAWAY that names it.
        let _ = self.flush(now, cx);
        Closed
    }

    /// Returns whether the socket has taken all of the output.
    fn flush(&mut self, now: Instant, cx: &mut Context<'_>) -> Result<bool, Closed> {
        let output = self.streams.http2_mut().output_mut();
        let unwritten_bytes = output.remaining();
        let flushed = self.io.poll_flush(output, cx);
        let written_bytes = unwritten_bytes - output.remaining();
        self.lifecycle.record_write(written_bytes, now);
        if written_bytes > 0 && self.io_budget.is_write_blocked() {
            self.keepalive.record_activity(now);
        }
        Ok(flushed.map_err(|_| Closed)?.is_ready())
    }

    fn update_timer(&mut self, now: Instant, cx: &mut Context<'_>) {
        let times = [
            self.streams.next_timer(),
            self.keepalive.next_timer(),
            self.lifecycle.next_timer(),
            self.stream_limiter.next_timer(),
            self.retains_buffers_until,
        ];
        self.timer.update(times, now, cx);
    }
}
