//! The table of a connection's admitted calls, and the transitions that they share.

use std::{collections::VecDeque, mem, sync::Arc, task::Waker, time::Instant};

use slab::Slab;

use crate::{
    admission::SocketBacklog,
    call::{AbortReason, SharedCall},
    connection::{
        context::ConnectionContext,
        events::{ConnectionEvents, StreamWaker},
        http1_exchange::Http1Exchange,
        response_sink::{ResponseSink, Transport},
        response_writer::Progress,
        routes::RouteCache,
        socket::Peer,
        stream::{ReadStats, Stream, StreamContext},
        thread_state::ThreadState,
        timers::Timers,
    },
    registry::CallRegistryEntry,
    telemetry::{CallOutcome, ThreadMetrics},
    types::{CallCompletion, ExecutorKind},
};

/// An idle connection keeps room for this many calls, the least that a `Vec` allocates.
const IDLE_CAPACITY: usize = 4;

pub(crate) struct Streams {
    pub(super) table: Slab<Stream>,
    /// One for each key that `table` has had.
    pub(super) wakers: Vec<(Arc<StreamWaker>, Waker)>,
    pub(super) routes: RouteCache,
    /// How long the calls that this iteration reads have waited in the socket.
    pub(crate) socket_backlog: SocketBacklog,
    timers: Timers,
    awaiting_socket: VecDeque<usize>,
    /// Inline handlers that have been woken, with their keys.
    pub(super) woken_calls: Vec<(usize, Arc<SharedCall>)>,
    /// The streams to poll once the thread has run its inline calls.
    pub(super) running_keys: Vec<usize>,
    /// The streams that have part of a response that they cannot send.
    pub(super) stalled_count: usize,
    pub(super) builtin_call_count: usize,
    pub(super) outcomes: Vec<CallOutcome>,
    pub(super) completions: Vec<CallCompletion>,
    pub(super) peer: Peer,
    pub(super) events: Arc<ConnectionEvents>,
    pub(super) context: StreamContext,
}

impl Streams {
    pub(crate) fn new(
        transport: Transport,
        peer: Peer,
        events: Arc<ConnectionEvents>,
        server: Arc<ConnectionContext>,
        metrics: Arc<ThreadMetrics>,
        now: Instant,
    ) -> Self {
        let context = StreamContext {
            memory_budget: events.info.memory_budget.clone(),
            builtin_memory_budget: server.builtin_memory_budget.new_connection_budget(),
            server,
            metrics,
            now,
            sink: ResponseSink::new(transport, events.info.memory_budget.clone()),
            read_stats: ReadStats::default(),
        };
        Self {
            table: Slab::new(),
            wakers: Vec::new(),
            routes: RouteCache::default(),
            socket_backlog: SocketBacklog::default(),
            timers: Timers::default(),
            awaiting_socket: VecDeque::new(),
            woken_calls: Vec::new(),
            running_keys: Vec::new(),
            stalled_count: 0,
            builtin_call_count: 0,
            outcomes: Vec::new(),
            completions: Vec::new(),
            peer,
            events,
            context,
        }
    }

    pub(crate) fn http2(&self) -> &raincheck_http2::Connection {
        let Transport::Http2(http2) = &self.context.sink.transport else {
            unreachable!("only the HTTP/2 event loop calls this")
        };
        http2
    }

    pub(crate) fn http2_mut(&mut self) -> &mut raincheck_http2::Connection {
        let Transport::Http2(http2) = &mut self.context.sink.transport else {
            unreachable!("only the HTTP/2 event loop calls this")
        };
        http2
    }

    pub(crate) fn http1_mut(&mut self) -> &mut Http1Exchange {
        let Transport::Http1(exchange) = &mut self.context.sink.transport else {
            unreachable!("only the HTTP/1.1 event loop calls this")
        };
        exchange
    }

    pub(crate) fn metrics(&self) -> &ThreadMetrics {
        &self.context.metrics
    }

    pub(crate) fn get_peer_name(&self) -> &str {
        &self.events.info.peer
    }

    /// The number of admitted calls.
    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(crate) fn awaits_socket(&self) -> bool {
        !self.awaiting_socket.is_empty()
    }

    pub(crate) fn has_woken_calls(&self) -> bool {
        !self.woken_calls.is_empty()
    }

    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn begin_iteration(&mut self, max_write_bytes: usize, now: Instant) {
        self.context.sink.budget_bytes = max_write_bytes;
        self.context.now = now;
        while let Some((due_at, key)) = self.timers.pop_due(now) {
            if self.table.get(key).is_some_and(|stream| stream.timer == Some(due_at)) {
                self.poll_stream(key);
            }
        }
        while self.context.sink.budget_bytes > 0
            && let Some(key) = self.awaiting_socket.pop_front()
        {
            self.update_stream(key, |stream, _| stream.is_awaiting_socket = false);
        }
    }

    /// Passes each woken handler to `thread` if it is still short, or else to the handler pool.
    pub(crate) fn dispatch_woken_calls(&mut self, thread: &mut ThreadState) {
        let server = &self.context.server;
        for (key, call) in self.woken_calls.drain(..) {
            let get_nanos = || server.run_times.get_nanos(call.find_next_poll_slot());
            self.running_keys.push(key);
            if call.executor == ExecutorKind::Inline
                || thread
                    .inline_budget
                    .try_reserve(get_nanos(), || server.handler_pool.has_waiting_calls())
            {
                thread.inline_calls.push(call);
            } else {
                server.handler_pool.schedule_call(call);
            }
        }
    }

    /// Sends what the handlers that were last dispatched have produced.
    pub(crate) fn poll_running_streams(&mut self, now: Instant) {
        self.context.now = now;
        let mut keys = mem::take(&mut self.running_keys);
        keys.drain(..).for_each(|key| self.poll_stream(key));
        self.running_keys = keys;
    }

    pub(crate) fn end_iteration(&mut self) -> ReadStats {
        self.release_permits();
        let table = &self.table;
        self.timers.remove_stale(table.len(), |due_at, key| {
            table.get(key).is_some_and(|stream| stream.timer == Some(due_at))
        });
        self.context.read_stats.calls.socket_delay = self.socket_backlog.delay;
        mem::take(&mut self.context.read_stats)
    }

    /// Frees what a busy period has allocated. No call may be open.
    pub(crate) fn release_memory(&mut self) {
        self.http2_mut().release_memory();
        if self.wakers.len() > IDLE_CAPACITY || self.outcomes.capacity() > IDLE_CAPACITY {
            self.table = Slab::new();
            self.wakers = Vec::new();
            self.timers = Timers::default();
            self.awaiting_socket = VecDeque::new();
            self.woken_calls.shrink_to_fit();
            self.running_keys = Vec::new();
            self.outcomes = Vec::new();
            self.completions = Vec::new();
        }
    }

    /// Lets the stream at `key`, if there is one, make all the progress that it can.
    pub(crate) fn poll_stream(&mut self, key: usize) {
        self.update_stream(key, |_, _| {});
    }

    /// Ends the calls that are marked long-lived, because the server is draining.
    pub(crate) fn terminate_long_lived(&mut self) {
        self.update_all(|stream, _| stream.terminate_if_long_lived());
    }

    pub(crate) fn abort_all(&mut self) {
        self.update_all(|stream, context| stream.abort(AbortReason::draining(), context));
    }

    fn update_all(&mut self, change: impl Fn(&mut Stream, &StreamContext)) {
        (0..self.wakers.len()).for_each(|key| self.update_stream(key, &change));
    }

    /// Applies `change` to a stream, advances the stream, and updates the counters and timers.
    pub(super) fn update_stream(
        &mut self,
        key: usize,
        change: impl FnOnce(&mut Stream, &StreamContext),
    ) {
        let Some(stream) = self.table.get_mut(key) else { return };
        self.stalled_count -= usize::from(stream.writer.is_stalled());
        change(stream, &self.context);
        let progress = stream.transfer_request_and_response(&mut self.context);
        self.stalled_count += usize::from(stream.writer.is_stalled());
        if mem::take(&mut stream.is_runnable) {
            self.woken_calls.push((key, stream.call.clone()));
        }
        match progress {
            Progress::Ended(code) => return self.close_stream(key, code),
            Progress::AwaitingSocket if !stream.is_awaiting_socket => {
                stream.is_awaiting_socket = true;
                self.awaiting_socket.push_back(key);
            }
            _ => {}
        }
        self.track_stream(key);
    }

    /// Makes the stream known to the timers, to HTTP/2 events and to the admin port. A call that
    /// ends as soon as its inline handler has run needs none of that.
    pub(super) fn track_stream(&mut self, key: usize) {
        let stream = &mut self.table[key];
        if mem::replace(&mut stream.scheduled_timer, stream.timer) != stream.timer {
            stream.timer.inspect(|due_at| self.timers.add(*due_at, key));
        }
        if stream.registry_key.is_none() {
            if let Transport::Http2(http2) = &mut self.context.sink.transport {
                http2.set_token(stream.writer.stream_id, key + 1);
            }
            let (method, caller) = (stream.permit.method, stream.permit.caller);
            let entry = CallRegistryEntry { call: stream.call.clone(), method, caller };
            stream.registry_key = Some(self.events.info.calls.lock().insert(entry));
        }
    }
}
