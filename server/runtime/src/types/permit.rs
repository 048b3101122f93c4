//! The permit that admission gives a call, and the record with which the call returns it.

use std::time::{Duration, Instant};

use tonic::Code;

use super::{
    caller::CallerId,
    flow::Flow,
    method::{ExecutorKind, LimitClass, MethodId},
    timeouts::ServerTimeouts,
    waiting_call::BacklogTicket,
};
use crate::memory::MemoryReservation;

/// An admitted call's claim on the server's capacity. It must be released in a [`CallCompletion`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdmissionPermit {
    pub(crate) method: MethodId,
    pub(crate) caller: CallerId,
    pub(crate) flow: Flow,
    /// The method's calls in flight when this call arrived, including this one and excluding its
    /// backlog.
    pub(crate) concurrency: u32,
    pub(crate) class: LimitClass,
    pub(crate) executor: ExecutorKind,
    /// Set if the method is at its concurrency limit. The call must then not be started or queued,
    /// but passed to `AdmissionController::add_to_backlog`.
    pub(crate) backlog_ticket: Option<BacklogTicket>,
    /// The timeout that overload control works with. No limit of the call expires before it. `None`
    /// for a long-lived call.
    pub(crate) timeout: Option<Duration>,
    pub(crate) server_timeouts: ServerTimeouts,
    pub(crate) is_retry: bool,
    /// A call to health or reflection, which have their own limits.
    pub(crate) is_builtin: bool,
}

/// The time that a call has spent running and held.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HandlerUsage {
    pub(crate) started: Option<Instant>,
    pub(crate) thread_time: Duration,
    /// Time not running, with a hold open.
    pub(crate) held: Duration,
    /// The time up to which the durations are accumulated. Its final value is when the handler and
    /// all holds had ended.
    pub(crate) counted_until: Option<Instant>,
}

impl HandlerUsage {
    /// The time from the handler's start until it and all holds had ended. `None` if it never
    /// started.
    pub(crate) fn processing_time(&self) -> Option<Duration> {
        Some(self.counted_until?.saturating_duration_since(self.started?))
    }
}

/// A call whose response is decided, and whose handler and holds have ended.
#[derive(Debug)]
pub(crate) struct CallCompletion {
    pub(crate) permit: AdmissionPermit,
    /// The call's key in its connection's call registry, unless it ended in its first iteration.
    pub(crate) registry_key: Option<usize>,
    /// The status that the client received.
    pub(crate) code: Code,
    pub(crate) usage: HandlerUsage,
    /// Reserved until completion, since the owner of a hold probably retains the request too.
    pub(crate) _request_bytes: MemoryReservation,
}

impl CallCompletion {
    /// `usage` starts empty, and is set when the call closes.
    pub(crate) fn new(
        permit: AdmissionPermit,
        registry_key: Option<usize>,
        code: Code,
        request_bytes: MemoryReservation,
    ) -> Self {
        Self {
            permit,
            registry_key,
            code,
            usage: HandlerUsage::default(),
            _request_bytes: request_bytes,
        }
    }
}
