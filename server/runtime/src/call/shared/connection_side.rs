//! The operations that a connection performs on a call: taking its response and closing it.

use std::{mem, sync::Arc, time::Instant};

use super::{
    event::{AbortReason, CallEvent},
    state::{SharedCall, TaskState},
};
use crate::{
    call::barrier::BarrierDecision,
    types::{CallCompletion, ExecutorKind, HandlerUsage, RunTimeSlot},
    wake,
};

impl SharedCall {
    /// Takes the next event. Unless `can_send`, that is no part of the response.
    pub(crate) fn take_response_event(self: &Arc<Self>, can_send: bool) -> CallEvent {
        let mut state = self.state.lock();
        state.is_connection_notified = false;
        match state.barrier.decide() {
            BarrierDecision::Fail(status) => {
                return CallEvent::Abort(AbortReason::Fail(status.clone()));
            }
            BarrierDecision::Send if can_send => {
                if let Some(response_part) = state.response_part.take() {
                    if mem::take(&mut state.awaits_send_capacity) {
                        // The caller takes another event after this one, unless it aborts the call.
                        state.is_connection_notified = true;
                        self.resume(state);
                    }
                    return CallEvent::Send(response_part);
                }
            }
            _ => {}
        }
        if let Some(abort_reason) = state.abort_reason.take() {
            return CallEvent::Abort(abort_reason);
        }
        state.is_connection_notified = mem::take(&mut state.has_run_event);
        if state.is_connection_notified { CallEvent::Run } else { CallEvent::Nothing }
    }

    /// Lets a waiting handler's decoder take part of a message while those bytes are in the CPU cache,
    /// so that the message is not stored twice. Such a poll is short even if the method's others are
    /// long. The caller must then take an event.
    pub(crate) fn wake_for_buffering(&self) {
        let mut state = self.state.lock();
        if self.executor != ExecutorKind::Critical && matches!(state.task, TaskState::Waiting(_)) {
            state.has_run_event = state.wake();
            state.is_buffering = true;
        }
    }

    pub(crate) fn find_next_poll_slot(&self) -> RunTimeSlot {
        self.select_slot(&self.state.lock())
    }

    pub(crate) fn set_long_lived(&self) {
        self.state.lock().is_long_lived = true;
    }

    /// Terminates a long-lived call, after one more poll in which it can send a final response.
    pub(crate) fn terminate_long_lived(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.is_last_poll = true;
        if matches!(state.task, TaskState::Done) && state.barrier.is_held() {
            state.abort_reason = Some(AbortReason::draining());
        }
        self.resume(state);
    }

    /// Marks the call as finished, and schedules a pending handler to be dropped on a handler thread.
    pub(crate) fn cancel(self: &Arc<Self>, now: Instant) -> HandlerUsage {
        self.close(&mut None, now)
    }

    /// Cancels the call. If its handler or a hold has not ended, the call takes `completion` and
    /// releases it when they have, because orphaned work must still count against the limits.
    pub(crate) fn close(
        self: &Arc<Self>,
        completion: &mut Option<CallCompletion>,
        now: Instant,
    ) -> HandlerUsage {
        let mut state = self.state.lock();
        state.is_finished = true;
        let _unused = (state.take_unstarted(), state.response_part.take());
        if state.is_busy() {
            state.accumulate_time(now);
            state.pending_completion = completion.take().map(Box::new);
        }
        let usage = state.usage;
        let watchers = mem::take(&mut state.watchers);
        let must_schedule = mem::take(&mut state.has_run_event) | state.wake();
        drop(state);
        if must_schedule {
            self.connection.schedule(self.clone());
        }
        watchers.into_iter().for_each(wake::defer_wake);
        if let Some(completion) = completion {
            completion.usage = usage;
        }
        usage
    }
}
