//! [`SharedCall`] and the state under its lock.

use std::{
    mem,
    panic::Location,
    pin::Pin,
    sync::Arc,
    task::{Wake, Waker},
    time::{Duration, Instant},
};

use slab::Slab;
use tonic::Status;

use super::event::AbortReason;
use crate::{
    call::{
        barrier::{BarrierDecision, ReplyBarrier},
        response::ResponsePart,
        sync::{Mutex, MutexGuard},
    },
    memory::MemoryReservation,
    telemetry::Trace,
    types::{
        AtomicServerPhase, CallCompletion, CallSnapshot, ExecutorKind, HandlerUsage, RunTimeSlot,
    },
    wake,
};

const MAX_SNAPSHOT_HOLDS: usize = 16;

/// The future that runs the handler and publishes its response.
pub(crate) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A call's interface to its connection.
pub(crate) trait ConnectionHandle: Send + Sync {
    /// Marks the call as having a pending `CallEvent`. Returns a waker if the connection's thread
    /// must be woken.
    fn mark_ready(&self) -> Option<Waker>;
    /// Arranges for [`SharedCall::poll_task`] to be called on a handler thread.
    fn schedule(&self, call: Arc<SharedCall>);
    /// Reports how long one poll of a handler took.
    fn record_run_time(&self, _slot: RunTimeSlot, _run_time: Duration) {}
    /// Releases the permit of an orphaned call: one whose handler or holds outlived its response.
    fn release_permit(&self, completion: CallCompletion);
    fn server_phase(&self) -> Arc<AtomicServerPhase>;
    /// Reserves `bytes` for a response in the memory budget, even above the limit.
    fn force_reserve(&self, bytes: usize) -> MemoryReservation;
    /// Whether the client reads its responses fast enough for another call to start.
    fn has_send_capacity(&self) -> bool;
    /// Whether the memory budget, if there is one, allows `bytes` more of a response.
    fn can_buffer_response(&self, _bytes: usize) -> bool {
        true
    }
}

/// One call, as shared by its connection, its handler and its holds.
pub(crate) struct SharedCall {
    pub(crate) executor: ExecutorKind,
    pub(crate) run_time_slot: RunTimeSlot,
    pub(crate) arrival: Instant,
    /// The deadline that the client set.
    pub(crate) deadline: Option<Instant>,
    pub(crate) trace: Option<Box<Trace>>,
    pub(crate) connection: Arc<dyn ConnectionHandle>,
    pub(super) state: Mutex<CallState>,
}

#[derive(Default)]
pub(super) struct CallState {
    pub(super) barrier: ReplyBarrier,
    pub(super) holds: Slab<OpenHold>,
    /// The number of live `KeepAlive` guards.
    pub(super) keep_alive_count: u32,
    /// A hold without `is_outer` has failed.
    pub(super) has_inner_failure: bool,
    pub(super) task: TaskState,
    pub(super) usage: HandlerUsage,
    /// The start of the poll in which the handler returned.
    pub(super) returned_at: Option<Instant>,
    /// The memory budget accepted the response before the router waited for its holds.
    pub(super) is_response_reserved: bool,
    pub(super) response_part: Option<ResponsePart>,
    /// The handler has another response part, and waits for the connection to take the current one.
    pub(super) awaits_send_capacity: bool,
    pub(super) abort_reason: Option<AbortReason>,
    /// The task is scheduled, and waits for the connection to take [`CallEvent::Run`](super::event::CallEvent::Run).
    pub(super) has_run_event: bool,
    /// The task was woken only to buffer part of a request message.
    pub(super) is_buffering: bool,
    /// The connection will take the next event anyway, so it needs no notification.
    pub(super) is_connection_notified: bool,
    pub(super) is_long_lived: bool,
    pub(super) is_plain_http: bool,
    /// The server is draining: the handler gets one more poll.
    pub(super) is_last_poll: bool,
    /// The client's result is decided: the call was responded to, cancelled or timed out.
    pub(super) is_finished: bool,
    pub(super) router_stage: RouterStage,
    /// The status that replaced the handler's, for the server's layers to see.
    pub(super) abort_status: Option<Status>,
    pub(super) watchers: Vec<Waker>,
    /// The completion of an orphaned call, released once the call is no longer busy.
    pub(super) pending_completion: Option<Box<CallCompletion>>,
}

pub(super) struct OpenHold {
    pub(super) name: &'static str,
    pub(super) location: &'static Location<'static>,
    pub(super) created_at: Instant,
    /// This hold, or the one that it was forked from, is older than the call's keep-alive guard.
    pub(super) is_outer: bool,
    /// This hold, or the one that it was forked from, was taken before the call reached the router.
    pub(super) is_from_layer: bool,
}

/// How far a call has got below the server's layers. It is tracked only if there are any.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum RouterStage {
    #[default]
    NotEntered,
    Entered,
    /// The handler has returned, and the layers do not have its response yet.
    AwaitingHolds,
}

#[derive(Default)]
pub(super) enum TaskState {
    Scheduled(Task),
    Running {
        is_woken: bool,
    },
    Waiting(Task),
    #[default]
    Done,
}

impl CallState {
    fn has_event(&self) -> bool {
        let barrier_has_event = match self.barrier.decide() {
            BarrierDecision::Wait => false,
            BarrierDecision::Send => self.response_part.is_some(),
            BarrierDecision::Fail(_) => true,
        };
        !self.is_finished
            && (barrier_has_event || self.has_run_event || self.abort_reason.is_some())
    }

    /// Returns whether the call must be scheduled on its executor.
    pub(super) fn wake(&mut self) -> bool {
        self.is_buffering = false;
        let was_waiting = matches!(self.task, TaskState::Waiting(_));
        self.task = match mem::take(&mut self.task) {
            TaskState::Waiting(task) => TaskState::Scheduled(task),
            TaskState::Running { .. } => TaskState::Running { is_woken: true },
            other => other,
        };
        was_waiting
    }

    /// A task that never started holds no user state, so any thread may drop it.
    pub(super) fn take_unstarted(&mut self) -> Option<TaskState> {
        self.usage.started.is_none().then(|| mem::take(&mut self.task))
    }

    pub(super) fn record_return(&mut self) {
        self.returned_at = self.returned_at.or(self.usage.counted_until);
    }

    pub(super) fn is_busy(&self) -> bool {
        self.barrier.is_held() || self.keep_alive_count > 0 || !matches!(self.task, TaskState::Done)
    }

    /// Adds the time up to `now` to the current phase. Must be called before the phase changes.
    pub(super) fn accumulate_time(&mut self, now: Instant) {
        let time = now.saturating_duration_since(self.usage.counted_until.unwrap_or(now));
        self.usage.counted_until = self.usage.counted_until.max(Some(now));
        match self.task {
            TaskState::Running { .. } => self.usage.thread_time += time,
            _ if self.barrier.is_held() => self.usage.held += time,
            _ => {}
        }
    }
}

impl SharedCall {
    pub(crate) fn new(
        connection: Arc<dyn ConnectionHandle>,
        executor: ExecutorKind,
        run_time_slot: RunTimeSlot,
        arrival: Instant,
        deadline: Option<Instant>,
        trace: Option<Trace>,
    ) -> Arc<Self> {
        let trace = trace.map(Box::new);
        let state = Mutex::new(CallState::default());
        Arc::new(Self { executor, run_time_slot, arrival, deadline, trace, connection, state })
    }

    pub(crate) fn set_plain_http(&self) {
        self.state.lock().is_plain_http = true;
    }

    pub(crate) fn is_plain_http(&self) -> bool {
        self.state.lock().is_plain_http
    }

    /// Returns `None` once the call is complete.
    pub(crate) fn capture_snapshot(&self) -> Option<CallSnapshot> {
        let state = self.state.lock();
        if state.is_finished && !state.is_busy() {
            return None;
        }
        let phase = match state.task {
            _ if state.usage.started.is_none() => "queued",
            TaskState::Running { .. } => "running",
            _ if state.barrier.is_held() => "held",
            _ => "waiting",
        };
        let holds = state.holds.iter().map(|(_, hold)| (hold.name, hold.location, hold.created_at));
        Some(CallSnapshot {
            phase,
            is_long_lived: state.is_long_lived,
            is_cancelled: state.is_finished,
            holds: holds.take(MAX_SNAPSHOT_HOLDS).collect(),
            hold_count: state.holds.len(),
        })
    }

    /// Selects the estimate that the next poll's run time belongs to.
    pub(super) fn select_slot(&self, state: &CallState) -> RunTimeSlot {
        if state.is_buffering { self.run_time_slot.to_buffering_slot() } else { self.run_time_slot }
    }

    /// Unlocks, then releases the permit if the call is complete and reports any pending event.
    /// Returns a waker if the connection's thread must be woken.
    pub(super) fn unlock(&self, mut state: MutexGuard<'_, CallState>) -> Option<Waker> {
        let must_notify = !state.is_connection_notified && state.has_event();
        state.is_connection_notified |= must_notify;
        let completion = if state.is_busy() { None } else { state.pending_completion.take() };
        let usage = state.usage;
        drop(state);
        if let Some(completion) = completion {
            self.connection.release_permit(CallCompletion { usage, ..*completion });
        }
        if must_notify { self.connection.mark_ready() } else { None }
    }

    /// Wakes the handler, and unlocks.
    pub(super) fn resume(self: &Arc<Self>, mut state: MutexGuard<'_, CallState>) {
        if state.wake() {
            self.schedule(state).into_iter().for_each(wake::defer_wake);
        }
    }

    /// Passes a task that has become scheduled to its executor, and [unlocks](Self::unlock).
    pub(super) fn schedule(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, CallState>,
    ) -> Option<Waker> {
        // The connection has forgotten a finished call, or may be closed.
        let is_inline = self.executor.is_inline() && !state.is_finished;
        state.has_run_event = is_inline;
        let waker = self.unlock(state);
        if !is_inline {
            self.connection.schedule(self.clone());
        }
        waker
    }
}

impl Wake for SharedCall {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.resume(self.state.lock());
    }
}
