//! The rules that decide when a response may be sent, and which status it has.

use tonic::Status;

/// Counts a call's open holds, and records the results of the holds and the handler.
#[derive(Default)]
pub(super) struct ReplyBarrier {
    open_holds: usize,
    first_failure: Option<Status>,
    /// The layers got `first_failure` as the handler's result, so their error waits for no hold.
    is_failure_reported: bool,
    handler: HandlerState,
}

#[derive(Default, PartialEq)]
enum HandlerState {
    #[default]
    Running,
    Succeeded,
    Failed,
}

pub(super) enum BarrierDecision<'a> {
    /// Send nothing yet.
    Wait,
    /// Send the handler's response.
    Send,
    /// Send this status instead of the handler's response.
    Fail(&'a Status),
}

impl ReplyBarrier {
    pub(super) fn add_hold(&mut self) {
        self.open_holds += 1;
    }

    pub(super) fn end_hold(&mut self, failure: Option<Status>) {
        self.open_holds -= 1;
        self.first_failure = self.first_failure.take().or(failure);
    }

    /// Only the first result counts: a stream that fails later has already passed the barrier.
    pub(super) fn record_handler_result(&mut self, is_success: bool) {
        if self.handler == HandlerState::Running {
            self.handler = if is_success { HandlerState::Succeeded } else { HandlerState::Failed };
        }
    }

    pub(super) fn decide(&self) -> BarrierDecision<'_> {
        match (&self.handler, &self.first_failure) {
            (HandlerState::Running, _) => BarrierDecision::Wait,
            (HandlerState::Succeeded, Some(failure)) => BarrierDecision::Fail(failure),
            _ if self.is_failure_reported => BarrierDecision::Send,
            // A handler's error waits too, since it may reveal state that is not yet durable.
            _ if self.is_held() => BarrierDecision::Wait,
            _ => BarrierDecision::Send,
        }
    }

    /// Returns the first failure, which the caller must pass to the layers.
    pub(super) fn report_failure(&mut self) -> Option<Status> {
        self.is_failure_reported = self.first_failure.is_some();
        self.first_failure.clone()
    }

    pub(super) fn is_pending(&self) -> bool {
        matches!(self.decide(), BarrierDecision::Wait)
    }

    pub(super) fn is_held(&self) -> bool {
        self.open_holds > 0
    }

    pub(super) fn first_failure(&self) -> Option<&Status> {
        self.first_failure.as_ref()
    }
}
