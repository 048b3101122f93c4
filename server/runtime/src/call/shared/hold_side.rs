//! The operations that holds and keep-alive guards perform on a call.

use std::{
    mem,
    panic::Location,
    task::{Context, Poll},
    time::Instant,
};

use tonic::Status;

use super::state::{CallState, OpenHold, RouterStage, SharedCall};
use crate::{call::error::CallError, clock, wake};

impl SharedCall {
    /// Returns the key of the new hold.
    pub(crate) fn postpone(
        &self,
        location: &'static Location<'static>,
    ) -> Result<usize, CallError> {
        let mut state = self.state.lock();
        if state.keep_alive_count == 0 && (state.is_finished || !state.barrier.is_pending()) {
            return Err(CallError::Answered);
        }
        Ok(state.add_hold(location, false, false))
    }

    pub(crate) fn fork_hold(
        &self,
        parent_key: usize,
        location: &'static Location<'static>,
    ) -> usize {
        let mut state = self.state.lock();
        let OpenHold { is_outer, is_from_layer, .. } = state.holds[parent_key];
        state.add_hold(location, is_outer, is_from_layer)
    }

    pub(crate) fn name_hold(&self, key: usize, name: &'static str) {
        self.state.lock().holds[key].name = name;
    }

    pub(crate) fn end_hold(&self, key: usize, failure: Option<Status>) {
        let mut state = self.state.lock();
        let hold = state.holds.remove(key);
        state.has_inner_failure |= failure.is_some() && !hold.is_outer;
        let mut watchers = Vec::new();
        if state.holds.is_empty() {
            state.accumulate_time(clock::now());
        }
        if state.holds.is_empty() || state.router_stage == RouterStage::AwaitingHolds {
            watchers = mem::take(&mut state.watchers);
        }
        state.barrier.end_hold(failure);
        self.unlock(state).into_iter().chain(watchers).for_each(wake::defer_wake);
    }

    /// Returns `false`, and changes nothing, if the call is already finished.
    pub(crate) fn acquire_keep_alive(&self) -> bool {
        let mut state = self.state.lock();
        if state.is_finished {
            return false;
        }
        if state.keep_alive_count == 0 {
            state.holds.iter_mut().for_each(|(_, hold)| hold.is_outer = true);
            state.has_inner_failure = false;
        }
        state.keep_alive_count += 1;
        true
    }

    pub(crate) fn release_keep_alive(&self) {
        let mut state = self.state.lock();
        state.keep_alive_count -= 1;
        self.unlock(state).into_iter().for_each(wake::defer_wake);
    }

    /// Whether a hold that was taken after the keep-alive guard has failed.
    pub(crate) fn has_inner_failure(&self) -> bool {
        self.state.lock().has_inner_failure
    }

    /// Returns when the oldest open hold was taken. For a stream, which may rightly keep a hold
    /// while its handler runs, the time counts only from the handler's return.
    pub(crate) fn find_hold_start(&self, is_stream: bool) -> Option<Instant> {
        let state = self.state.lock();
        let created_at = state.holds.iter().map(|(_, hold)| hold.created_at).min()?;
        if !is_stream {
            return Some(created_at);
        }
        Some(created_at.max(state.returned_at?))
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.state.lock().is_finished
    }

    pub(crate) fn poll_finished(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_state(cx, |state| state.is_finished.then_some(()))
    }

    pub(crate) fn poll_holds_ended(&self, cx: &Context<'_>) -> Poll<Result<(), Status>> {
        self.poll_state(cx, |CallState { barrier, .. }| {
            (!barrier.is_held()).then(|| barrier.first_failure().cloned().map_or(Ok(()), Err))
        })
    }

    pub(super) fn poll_state<T>(
        &self,
        cx: &Context<'_>,
        check: impl FnOnce(&CallState) -> Option<T>,
    ) -> Poll<T> {
        let mut state = self.state.lock();
        if let Some(value) = check(&state) {
            return Poll::Ready(value);
        }
        if !state.watchers.iter().any(|watcher| watcher.will_wake(cx.waker())) {
            state.watchers.push(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl CallState {
    fn add_hold(
        &mut self,
        location: &'static Location<'static>,
        is_outer: bool,
        is_from_layer: bool,
    ) -> usize {
        self.barrier.add_hold();
        // Reserve exactly one entry: most calls have one hold, and 100,000 calls may be held.
        if self.holds.capacity() == 0 {
            self.holds.reserve_exact(1);
        }
        self.holds.insert(OpenHold {
            name: "",
            location,
            created_at: clock::now(),
            is_outer,
            is_from_layer,
        })
    }
}
