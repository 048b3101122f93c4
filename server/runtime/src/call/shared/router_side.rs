//! The operations with which the router passes a call's final status to the server's layers.

use std::task::{Context, Poll};

use tonic::Status;

use super::{
    event::AbortReason,
    state::{CallState, RouterStage, SharedCall},
};

impl SharedCall {
    /// The holds that are open now belong to layers, which may end them only once they have the
    /// response.
    pub(crate) fn enter_router(&self) {
        let mut state = self.state.lock();
        state.router_stage = RouterStage::Entered;
        state.holds.iter_mut().for_each(|(_, hold)| hold.is_from_layer = true);
    }

    /// Returns whether holds decide the response of a handler that has just returned.
    pub(crate) fn begin_awaiting_holds(&self) -> bool {
        let mut state = self.state.lock();
        let must_wait = state.has_handler_holds() || state.has_handler_failure();
        if must_wait {
            state.router_stage = RouterStage::AwaitingHolds;
            state.record_return();
        }
        must_wait
    }

    /// Whether a held response whose first chunk has `byte_count` bytes may be buffered. That of a
    /// call with a keep-alive guard must first reach the retry cache, and is checked after that.
    pub(crate) fn try_reserve_held_response(&self, byte_count: usize) -> bool {
        let fits = self.can_start_response(byte_count);
        let mut state = self.state.lock();
        state.is_response_reserved = fits;
        fits || state.keep_alive_count > 0
    }

    /// Waits for the handler's holds as the barrier would. Returns the failure that replaces the
    /// handler's response, which must have been successful for that.
    pub(crate) fn poll_handler_holds(
        &self,
        is_success: bool,
        cx: &Context<'_>,
    ) -> Poll<Option<Status>> {
        let is_decided = |state: &CallState| {
            is_success && state.has_handler_failure() || !state.has_handler_holds()
        };
        self.poll_state(cx, |state| is_decided(state).then_some(())).map(|()| {
            let mut state = self.state.lock();
            state.router_stage = RouterStage::Entered;
            (is_success && state.has_handler_failure()).then(|| state.barrier.report_failure())?
        })
    }

    /// Must be called before the call is cancelled. Its task is then polled once more, unless its
    /// handler is to outlive the call.
    pub(crate) fn record_abort(&self, reason: &AbortReason) {
        let mut state = self.state.lock();
        if state.router_stage != RouterStage::NotEntered && state.keep_alive_count == 0 {
            state.abort_status = Some(reason.to_status());
        }
    }

    pub(crate) fn get_abort_status(&self) -> Option<Status> {
        self.state.lock().abort_status.clone()
    }
}

impl CallState {
    /// The failure of a hold above a retry cache must not replace the response that it stores.
    fn has_handler_failure(&self) -> bool {
        self.barrier.first_failure().is_some()
            && (self.keep_alive_count == 0 || self.has_inner_failure)
    }

    fn has_handler_holds(&self) -> bool {
        self.holds.iter().any(|(_, hold)| !hold.is_from_layer)
    }
}
