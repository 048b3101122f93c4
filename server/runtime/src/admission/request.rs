//! The inputs and results of an admission decision.

use std::{ptr, time::Duration};

use super::refusal::Refusal;
use crate::{
    thresholds::SOCKET_DELAY_FRACTION,
    types::{AdmissionPermit, Caller, MethodId, Priority},
};

/// What is known about a call once its headers have been read.
pub(crate) struct AdmissionRequest<'a> {
    pub(crate) path: &'a str,
    pub(crate) caller: &'a Caller,
    /// The peer's IP address.
    pub(crate) address: &'a Caller,
    /// The client's `grpc-timeout`.
    pub(crate) timeout: Option<Duration>,
    pub(crate) is_retry: bool,
    /// The call is malformed or unauthenticated, and only needs a method label for the metrics.
    pub(crate) is_invalid: bool,
    /// The I/O thread offers to run the handler itself, so the call need not be queued.
    pub(crate) is_short: bool,
}

impl AdmissionRequest<'_> {
    /// Whether one decision can cover both calls.
    pub(super) fn is_in_same_run(&self, other: &Self) -> bool {
        let has_similar_timeout = || match (self.timeout, other.timeout) {
            (Some(first), Some(second)) => first.abs_diff(second) <= first / 8,
            (first, second) => first == second,
        };
        (ptr::eq(self.path, other.path) || self.path == other.path)
            && self.caller == other.caller
            && self.address == other.address
            && self.is_invalid == other.is_invalid
            && self.is_short == other.is_short
            && has_similar_timeout()
    }
}

/// The state of the connection on which a call arrived.
#[derive(Default)]
pub(crate) struct ConnectionLoad {
    pub(crate) socket_backlog: SocketBacklog,
    /// Open calls to the built-in services.
    pub(crate) builtin_call_count: usize,
    /// The peer is not reading its responses, so new calls are refused.
    pub(crate) has_too_many_unread_responses: bool,
}

/// Calls that wait in a connection's socket buffers because its I/O thread is saturated.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketBacklog {
    /// How long recent calls waited to be read.
    pub(crate) delay: Duration,
    /// How long the backlog has existed.
    pub(crate) age: Duration,
}

impl SocketBacklog {
    /// A burst that can be served in time ends within `timeout`, so an older backlog is a standing
    /// one. A high-priority caller does not cause it, and is refused only once its call has timed
    /// out.
    pub(super) fn exceeds_delay_threshold(self, timeout: Duration, priority: Priority) -> bool {
        let max_delay =
            if priority == Priority::High { timeout } else { SOCKET_DELAY_FRACTION.of(timeout) };
        self.age > timeout && self.delay > max_delay
    }
}

/// The decision on one call. A `MethodId` here is the label under which metrics count the call.
pub(crate) enum AdmissionDecision {
    Admit(AdmissionPermit),
    Refuse(MethodId, Refusal),
    /// See [`AdmissionRequest::is_invalid`].
    Invalid(MethodId),
}

/// The decisions on a batch of calls, with the state that was read under the same lock.
#[derive(Default)]
pub(crate) struct AdmittedBatch {
    /// One for each request, in order.
    pub(crate) decisions: Vec<AdmissionDecision>,
    pub(crate) queue_limit: usize,
    /// Regular calls in flight after the batch.
    pub(crate) in_flight: usize,
    /// Whether a caller above low priority has been active recently.
    pub(crate) has_low_usage_callers: bool,
}
