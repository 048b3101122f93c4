//! The part of the policy that applies to admitted calls: their wait in a backlog, and the release
//! of their permits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    backlog::BacklogAction, cost::Resource, limit_change::LimitChange, policy::AdmissionPolicy,
    run::CompletedRun,
};
use crate::{
    thresholds::ASSUMED_TIMEOUT_MULTIPLE,
    types::{AdmissionPermit, LimitClass, RefusalReason, WaitingCall},
};

impl AdmissionPolicy {
    pub(super) fn attach_waiting_call(
        &mut self,
        permit: &AdmissionPermit,
        call: Arc<dyn WaitingCall>,
    ) {
        let backlog = self.methods.get_mut(permit.method).backlog.as_mut();
        self.backlog_actions.extend(match backlog.zip(permit.backlog_ticket) {
            Some((backlog, ticket)) => backlog.attach_call(ticket, call),
            None => Some(BacklogAction::Start(call)),
        });
    }

    /// Does what no arrival or completion triggers. Returns whether any call is still waiting.
    pub(super) fn tick_backlogs(&mut self, now: Instant) -> bool {
        let mut has_waiting_calls = false;
        for method in self.methods.iter_mut() {
            if let Some(backlog) = method.backlog.as_mut().filter(|backlog| backlog.has_calls()) {
                has_waiting_calls = true;
                backlog.shed_infeasible(&mut self.backlog_actions, now);
                method.concurrency_limit.raise_if_stalled(now);
                method.start_waiting_calls(&mut self.backlog_actions, now);
            }
        }
        has_waiting_calls
    }

    /// Moves a call that turned out to be a stream under `max_long_lived`, and out of any backlog.
    pub(super) fn reclassify_as_long_lived(
        &mut self,
        permit: &mut AdmissionPermit,
    ) -> Result<(), RefusalReason> {
        let long_lived = self.in_flight[LimitClass::LongLived as usize];
        if !permit.is_builtin && long_lived >= self.max_long_lived_for(permit) {
            return Err(RefusalReason::LongLived);
        }
        *self.in_flight_mut(permit) -= 1;
        let method = self.methods.get_mut(permit.method);
        *method.call_count_mut(permit.class) -= 1;
        if let Some((backlog, ticket)) = method.backlog.as_mut().zip(permit.backlog_ticket.take()) {
            backlog.remove_call(ticket, BacklogAction::Start, &mut self.backlog_actions);
        }
        permit.class = LimitClass::LongLived;
        permit.timeout = None;
        *method.call_count_mut(permit.class) += 1;
        *self.in_flight_mut(permit) += 1;
        Ok(())
    }

    /// Returns any change in the adaptive limit of the run's method, for the caller to log.
    pub(super) fn release_run(
        &mut self,
        run: &CompletedRun<'_>,
        now: Instant,
    ) -> Option<LimitChange> {
        let &CompletedRun { permit, call_count, .. } = run;
        *self.in_flight_mut(permit) -= call_count as usize;
        let key = permit.flow.key;
        let flow_in_flight = self.callers.record_completions(permit.caller, key, call_count);
        let method = self.methods.get_mut(permit.method);
        *method.call_count_mut(permit.class) -= call_count;
        let mut concurrency = Some(permit.concurrency);
        if let Some((backlog, ticket)) = method.backlog.as_mut().zip(permit.backlog_ticket) {
            concurrency =
                backlog.remove_call(ticket, BacklogAction::Drop, &mut self.backlog_actions);
        }
        // A stream's total time says nothing about how long its first poll occupies a thread.
        if let (Some(usage), Some(timeout)) = (&run.usage, permit.timeout) {
            method.cost.record_usage(usage);
            // Calls that are already queued must not keep an estimate that has proved wrong.
            if self.callers.get_cost_mut(key).record_usage(usage) && flow_in_flight > 0 {
                self.handler_queue.update_cost(self.callers.get_flow(key, Resource::Thread));
                if let Some(backlog) = &mut method.backlog {
                    backlog.update_cost(self.callers.get_flow(key, Resource::Backend));
                }
            }
            if let Some(concurrency) = concurrency.filter(|_| run.is_latency_sample) {
                let active_count = method.count_active_calls();
                // An assumed timeout must not make a slow method's calls look late at any limit.
                let timeout = match permit.server_timeouts.is_assumed {
                    true => timeout.max(
                        Duration::from_micros(usage.latency_micros as u64)
                            * ASSUMED_TIMEOUT_MULTIPLE,
                    ),
                    false => timeout,
                };
                let limit = &mut method.concurrency_limit;
                limit.record_usage(usage, concurrency, active_count, timeout, self.clock, now);
            }
        }
        method.start_waiting_calls(&mut self.backlog_actions, now);
        method.check_limit_change(now)
    }
}
