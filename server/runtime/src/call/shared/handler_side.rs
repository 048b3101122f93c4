//! The operations that an executor performs on a call: polling its handler and publishing the
//! response.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::{Context, Waker},
    time::Instant,
};

use tonic::Status;

use super::{
    event::AbortReason,
    state::{SharedCall, Task, TaskState},
};
use crate::{call::response::ResponsePart, clock, memory::UNCOUNTED_BYTES, types::RefusalReason};

impl SharedCall {
    /// Sets the task, which the first [`poll_task`](Self::poll_task) starts. After that poll,
    /// the connection of an inline call must take an event.
    pub(crate) fn set_task(&self, task: Task) {
        let mut state = self.state.lock();
        state.task = TaskState::Scheduled(task);
        state.is_connection_notified = self.executor.is_inline();
    }

    /// Polls the task if it is scheduled, and advances `now` to the end of that poll. Returns a
    /// waker for the connection's thread if there is an event, so that the executor can batch wake-ups.
    pub(crate) fn poll_task(self: &Arc<Self>, now: &mut Instant) -> Option<Waker> {
        let mut state = self.state.lock();
        if !matches!(state.task, TaskState::Scheduled(_)) {
            return None;
        }
        let is_first = state.usage.started.is_none();
        if is_first && let Some(abort_reason) = self.check_start_conditions(*now) {
            drop(state);
            return self.abort_if_not_started(abort_reason);
        }
        state.usage.started.get_or_insert(*now);
        state.accumulate_time(*now);
        let TaskState::Scheduled(task) =
            mem::replace(&mut state.task, TaskState::Running { is_woken: false })
        else {
            unreachable!("checked under the same lock")
        };
        let is_cancelled = state.is_finished;
        let has_abort_status = state.abort_status.is_some();
        let is_last_poll = state.is_last_poll;
        let slot = self.select_slot(&state);
        drop(state);

        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if !is_cancelled {
                return self.poll(task, is_first);
            }
            if has_abort_status {
                // The first poll may only publish a chunk that was waiting for the client.
                self.poll(task, false).and_then(|task| self.poll(task, false));
            }
            None
        }));
        let started_at = mem::replace(now, clock::now());
        self.connection.record_run_time(slot, now.duration_since(started_at));

        let mut state = self.state.lock();
        state.accumulate_time(*now);
        let is_woken = matches!(state.task, TaskState::Running { is_woken: true });
        state.task = match outcome {
            Ok(Some(task)) if is_woken => TaskState::Scheduled(task),
            Ok(Some(task)) => TaskState::Waiting(task),
            Ok(None) => TaskState::Done,
            Err(_) => {
                state.abort_reason =
                    Some(AbortReason::Fail(Status::internal("the handler panicked")));
                TaskState::Done
            }
        };
        // The drain may also have begun during the poll in which the handler returned.
        let is_held_after_return = matches!(state.task, TaskState::Done) && state.barrier.is_held();
        if is_last_poll && state.is_busy() || state.is_last_poll && is_held_after_return {
            state.abort_reason.get_or_insert_with(AbortReason::draining);
        }
        match state.task {
            TaskState::Scheduled(_) => self.schedule(state),
            _ => self.unlock(state),
        }
    }

    /// Drops the task of a scheduled call that no executor will poll.
    pub(crate) fn drop_handler(self: &Arc<Self>) {
        // Its connection may have yet to close.
        if !self.is_finished() {
            self.cancel(clock::now());
        }
        self.poll_task(&mut clock::now());
    }

    /// Returns the task if it is still pending.
    fn poll(self: &Arc<Self>, mut task: Task, is_first: bool) -> Option<Task> {
        let waker = Waker::from(self.clone());
        let poll = move || {
            task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending().then_some(task)
        };
        let poll = || raincheck_wire::deadline::in_scope(self.deadline, poll);
        let Some(trace) = &self.trace else { return poll() };
        if is_first {
            trace.record_started();
        }
        let task = trace.in_scope(None, poll);
        if task.is_none() {
            trace.record_returned();
        }
        task
    }

    fn check_start_conditions(&self, now: Instant) -> Option<AbortReason> {
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            Some(AbortReason::deadline())
        } else {
            (!self.connection.has_send_capacity())
                .then_some(AbortReason::Refuse(RefusalReason::BufferedBytes))
        }
    }

    /// Aborts the call unless its handler has started. Returns a waker for the connection's thread.
    pub(crate) fn abort_if_not_started(&self, abort_reason: AbortReason) -> Option<Waker> {
        let mut state = self.state.lock();
        let _task = state.take_unstarted()?;
        state.abort_reason = Some(abort_reason);
        self.unlock(state)
    }

    /// Whether the memory budget allows a response whose first chunk has `byte_count` bytes.
    pub(crate) fn can_start_response(&self, byte_count: usize) -> bool {
        byte_count <= UNCOUNTED_BYTES
            || self.connection.can_buffer_response(byte_count)
            || self.state.lock().is_response_reserved
    }

    /// Aborts the call because its response does not fit in the memory budget.
    pub(crate) fn shed_response(&self) {
        self.state
            .lock()
            .abort_reason
            .get_or_insert(AbortReason::Refuse(RefusalReason::BufferedBytes));
    }

    /// Takes `response_part` and returns `true`, unless the connection has yet to take the previous
    /// part. In that case the task is woken once it has.
    pub(crate) fn publish_response_part(&self, response_part: &mut ResponsePart) -> bool {
        let mut state = self.state.lock();
        state.awaits_send_capacity = state.response_part.is_some();
        if !state.awaits_send_capacity {
            state.record_return();
            state.barrier.record_handler_result(!response_part.is_failure());
            state.response_part = Some(mem::take(response_part));
        }
        !state.awaits_send_capacity
    }
}
