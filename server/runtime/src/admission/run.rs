//! Runs: consecutive calls of one flow, for which the policy does its work once.
//!
//! The per-call work, which is finding a run and expanding its decision, needs no lock.

use std::time::Duration;

use tonic::Code;

use super::{
    cost::MeanUsage,
    refusal::RunRefusal,
    request::{AdmissionDecision, AdmissionRequest, ConnectionLoad},
    timeouts::TimeoutRule,
};
use crate::{
    thresholds::MIN_FAILED_SAMPLE_FRACTION,
    types::{AdmissionPermit, BacklogTicket, CallCompletion, ExecutorKind, MethodId},
};

/// A slower call is released alone, since the concurrency limit needs its exact latency.
const MAX_GROUPED_LATENCY: Duration = Duration::from_millis(1);

/// `call_count` calls that are like `request`.
pub(super) struct RequestRun<'a> {
    pub(super) request: &'a AdmissionRequest<'a>,
    pub(super) call_count: u32,
    pub(super) connection: &'a ConnectionLoad,
    /// The length of the handler queue, including the earlier runs of this batch.
    pub(super) queue_len: usize,
    /// Whether the handler queue had calls before this batch.
    pub(super) has_queue: bool,
}

/// The first `admitted_count` calls are admitted, and those after `started_count` must wait.
pub(super) struct RunDecision {
    /// The permit of the first call.
    pub(super) permit: AdmissionPermit,
    pub(super) timeouts: TimeoutRule,
    pub(super) started_count: u32,
    pub(super) admitted_count: u32,
    /// The waiting calls have consecutive tickets.
    pub(super) first_ticket: Option<BacklogTicket>,
    /// The metrics label and the refusal of the remaining calls.
    pub(super) refusal: Option<(MethodId, RunRefusal)>,
}

impl RunDecision {
    pub(super) fn count_queued_calls(&self) -> usize {
        if self.permit.executor == ExecutorKind::Pool { self.started_count as usize } else { 0 }
    }

    pub(super) fn count_builtin_calls(&self) -> usize {
        if self.permit.is_builtin { self.admitted_count as usize } else { 0 }
    }

    /// Appends the decision on each of `calls` to `decisions`.
    pub(super) fn expand(
        &self,
        calls: &[AdmissionRequest<'_>],
        decisions: &mut Vec<AdmissionDecision>,
    ) {
        let (admitted, refused) = calls.split_at(self.admitted_count as usize);
        decisions.extend(admitted.iter().enumerate().map(|(index, call)| {
            let mut permit = self.permit;
            permit.concurrency += index as u32;
            permit.timeout = permit.timeout.map(|_| self.timeouts.apply(call.timeout));
            permit.is_retry = call.is_retry;
            if let Some(first_ticket) = self.first_ticket
                && let Some(offset) = index.checked_sub(self.started_count as usize)
            {
                permit.backlog_ticket = Some(first_ticket.add_offset(offset as u32));
                // The I/O thread would run an inline call without waiting.
                permit.executor = ExecutorKind::Pool;
            }
            AdmissionDecision::Admit(permit)
        }));
        if let Some((label, refusal)) = self.refusal {
            let refusals = refused.iter().map(|call| refusal.to_refusal(call.is_retry));
            decisions.extend(refusals.map(|refusal| AdmissionDecision::Refuse(label, refusal)));
        }
    }
}

/// Completed calls whose permits are like `permit`.
pub(super) struct CompletedRun<'a> {
    pub(super) permit: &'a AdmissionPermit,
    pub(super) call_count: u32,
    /// `None` if the calls never started.
    pub(super) usage: Option<MeanUsage>,
    /// False if the first call failed or was cancelled early.
    pub(super) is_latency_sample: bool,
}

impl<'a> CompletedRun<'a> {
    /// Removes the first run from `completions`.
    pub(super) fn split_first(completions: &mut &'a [CallCompletion]) -> Option<Self> {
        let CallCompletion { permit, code, usage, .. } = completions.split_off_first()?;
        let Some(latency) = usage.processing_time() else {
            return Some(Self { permit, call_count: 1, usage: None, is_latency_sample: false });
        };
        let is_latency_sample = *code == Code::Ok
            || permit
                .timeout
                .is_some_and(|timeout| latency >= MIN_FAILED_SAMPLE_FRACTION.of(timeout));
        let mut call_count = 1;
        let mut thread_nanos = usage.thread_time.as_nanos() as u64;
        let mut latency_nanos = latency.as_nanos() as u64;
        if latency < MAX_GROUPED_LATENCY && permit.backlog_ticket.is_none() {
            while let Some(next) = completions.first()
                && is_released_like(&next.permit, permit)
                && let Some(latency) = next.usage.processing_time()
                && latency < MAX_GROUPED_LATENCY
            {
                call_count += 1;
                thread_nanos += u64::from(next.usage.thread_time.subsec_nanos());
                latency_nanos += u64::from(latency.subsec_nanos());
                completions.split_off_first();
            }
        }
        let scale = (1000.0 * call_count as f32).recip();
        let usage = MeanUsage {
            call_count,
            thread_micros: thread_nanos as f32 * scale,
            latency_micros: latency_nanos as f32 * scale,
        };
        Some(Self { permit, call_count, usage: Some(usage), is_latency_sample })
    }
}

fn is_released_like(permit: &AdmissionPermit, first: &AdmissionPermit) -> bool {
    permit.flow.key.index == first.flow.key.index
        && permit.caller == first.caller
        && permit.method.0 == first.method.0
        && permit.class == first.class
        && permit.backlog_ticket.is_none()
}
