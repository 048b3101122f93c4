//! How handlers, the socket and the timer notify a connection.

use std::{
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use parking_lot::Mutex;

use super::{context::ConnectionContext, inline_policy::RunTimes, ready_queue::ReadyQueue};
use crate::{
    admission::AdmissionController,
    call::{ConnectionHandle, SharedCall},
    clock,
    memory::MemoryReservation,
    pool::HandlerPool,
    registry::{ConnectionInfo, ConnectionRegistry, RegisteredConnection},
    types::{AtomicServerPhase, CallCompletion, ExecutorKind, RunTimeSlot},
    wake,
};

/// What a connection has yet to handle. It lives as long as the connection or any of its calls.
/// Waking it schedules an iteration.
pub(super) struct ConnectionEvents {
    pending: Mutex<PendingEvents>,
    pub(super) info: ConnectionInfo,
    /// The key in `connections`, and among the connections of its thread.
    pub(super) key: usize,
    ready_queue: Arc<ReadyQueue>,
    // Not the `ConnectionContext`: it owns the user's services, which may own holds and thus this.
    connections: Arc<ConnectionRegistry>,
    admission: Arc<AdmissionController>,
    handler_pool: Arc<HandlerPool>,
    critical_pool: Arc<HandlerPool>,
    run_times: Arc<RunTimes>,
    phase: Arc<AtomicServerPhase>,
}

#[derive(Default)]
struct PendingEvents {
    stream_keys: Vec<usize>,
    is_in_ready_queue: bool,
    is_evicted: bool,
}

/// The connection must close immediately.
pub(super) struct Evicted;

/// Belongs to one key of a connection's stream table, and serves each call that gets that key. A
/// late wake-up from an earlier call only polls the current one.
pub(super) struct StreamWaker {
    pub(super) key: usize,
    pub(super) events: Arc<ConnectionEvents>,
}

impl ConnectionEvents {
    /// The connection counts as open until [`record_close`](Self::record_close).
    pub(super) fn register(
        context: &ConnectionContext,
        peer: Option<SocketAddr>,
        ready_queue: Arc<ReadyQueue>,
    ) -> Arc<Self> {
        let info = ConnectionInfo::new(peer, context.memory_budget.new_connection_budget());
        context.connections.register(|key| Self {
            pending: Mutex::default(),
            info,
            key,
            ready_queue,
            connections: context.connections.clone(),
            admission: context.admission.clone(),
            handler_pool: context.handler_pool.clone(),
            critical_pool: context.critical_pool.clone(),
            run_times: context.run_times.clone(),
            phase: context.phase.clone(),
        })
    }

    pub(super) fn record_close(&self) {
        self.connections.record_close();
    }

    pub(super) fn evict(self: &Arc<Self>) {
        self.pending.lock().is_evicted = true;
        self.wake_by_ref();
    }

    /// Swaps the keys of the ready streams into `stream_keys`, which must be empty. The next event
    /// schedules another iteration.
    pub(super) fn take_events(&self, stream_keys: &mut Vec<usize>) -> Result<(), Evicted> {
        let mut pending = self.pending.lock();
        mem::swap(&mut pending.stream_keys, stream_keys);
        pending.is_in_ready_queue = false;
        if pending.is_evicted { Err(Evicted) } else { Ok(()) }
    }

    /// Returns whether the connection's thread must be woken.
    fn record_event(&self, stream_key: Option<usize>) -> bool {
        let mut pending = self.pending.lock();
        pending.stream_keys.extend(stream_key);
        let is_first = !mem::replace(&mut pending.is_in_ready_queue, true);
        drop(pending);
        if is_first {
            self.ready_queue.push(self.key);
        }
        is_first
    }
}

impl Wake for ConnectionEvents {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // An earlier event's wake-up may still be deferred.
        self.record_event(None);
        self.ready_queue.wake_by_ref();
    }
}

impl RegisteredConnection for ConnectionEvents {
    fn info(&self) -> &ConnectionInfo {
        &self.info
    }

    fn notify_phase_change(self: Arc<Self>) {
        self.wake();
    }
}

impl Drop for ConnectionEvents {
    fn drop(&mut self) {
        self.connections.unregister(self.key);
    }
}

impl Wake for StreamWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.mark_ready().into_iter().for_each(wake::defer_wake);
    }
}

impl ConnectionHandle for StreamWaker {
    fn mark_ready(&self) -> Option<Waker> {
        self.events.record_event(Some(self.key)).then(|| self.events.ready_queue.clone().into())
    }

    fn schedule(&self, call: Arc<SharedCall>) {
        match call.executor {
            ExecutorKind::Critical => self.events.critical_pool.schedule_call(call),
            _ => self.events.handler_pool.schedule_call(call),
        }
    }

    fn record_run_time(&self, slot: RunTimeSlot, run_time: Duration) {
        self.events.run_times.record(slot, run_time);
    }

    fn release_permit(&self, completion: CallCompletion) {
        let _entry = completion.registry_key.map(|key| self.events.info.calls.lock().remove(key));
        self.events.admission.release_permit(&completion, clock::now());
    }

    fn server_phase(&self) -> Arc<AtomicServerPhase> {
        self.events.phase.clone()
    }

    fn force_reserve(&self, bytes: usize) -> MemoryReservation {
        self.events.info.memory_budget.force_reserve_response(bytes)
    }

    fn has_send_capacity(&self) -> bool {
        self.events.info.memory_budget.has_response_capacity()
    }

    fn can_buffer_response(&self, bytes: usize) -> bool {
        self.events.info.memory_budget.can_buffer_response(bytes)
    }
}
