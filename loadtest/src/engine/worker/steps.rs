//! Applies a step's expectations, and continues a call with its next step.
//!
//! All steps use the same key, so a sequence occupies one caller of a closed loop.

use super::state::Worker;
use crate::{
    engine::{
        call::{AttemptParams, Call, State},
        outcome::AttemptOutcome,
    },
    load::{Nanos, ScheduledCall},
    request::Method,
};

impl Worker<'_> {
    /// Decides whether the attempt of the call `key` succeeded, and stores its captures.
    #[inline(never)]
    pub(super) fn apply_expectations(
        &mut self,
        key: usize,
        method: &Method,
        outcome: &mut AttemptOutcome,
    ) {
        let Call { params, state: State::Running(attempt), variables, .. } = &mut self.calls[key]
        else {
            return;
        };
        if !method.expectations.is_default {
            attempt.inspection.apply_expectations(outcome, method, variables);
        }
        if !outcome.is_success() && method.metadata.has_inputs() {
            let inputs = self.dispatcher.build_inputs(key, params.call_seed, variables);
            outcome
                .redact_message(|text| method.metadata.redact_inputs(inputs, &method.scope, text));
        }
    }

    /// Queues the step after the one that has succeeded. Returns `false` if the sequence ends here
    /// instead, because the run is interrupted or an expected error left nothing to capture.
    #[inline(never)]
    pub(super) fn queue_next_step(&mut self, key: usize, now: Nanos) -> bool {
        let call = &mut self.calls[key];
        let AttemptParams { due, method_index, call_seed, .. } = call.params;
        let next_method = &self.config.workload.methods()[method_index + 1];
        if self.cancel_at.is_some() || call.variables.len() < next_method.scope.variables.len() {
            return false;
        }
        let due = ScheduledCall { at: now, ..due };
        call.params = AttemptParams::new(due, method_index + 1, call_seed, self.timeout);
        call.sent_at = now;
        call.state = State::Queued;
        self.deadlines.postpone(key, call.params.deadline);
        self.recorder.record_step_start();
        self.dispatcher.queue(key);
        true
    }
}
