//! Plain data types that several layers share. They hold no policy and take no locks.

mod call_snapshot;
mod caller;
mod flow;
mod http_method;
mod method;
mod permit;
mod phase;
mod priority;
mod recent_counts;
mod refusal;
mod timeouts;
mod waiting_call;

pub use self::caller::Caller;
pub(crate) use self::{
    call_snapshot::CallSnapshot,
    caller::CallerId,
    flow::{Flow, FlowKey},
    http_method::{HTTP_SERVICE, PREFLIGHT_PATH, UnauthenticatedPreflight},
    method::{ExecutorKind, LimitClass, MethodId, RunTimeSlot},
    permit::{AdmissionPermit, CallCompletion, HandlerUsage},
    phase::{AtomicServerPhase, ServerPhase},
    priority::Priority,
    recent_counts::RecentCounts,
    refusal::RefusalReason,
    timeouts::{FallbackTimeout, HOLD_TIMEOUT, ServerTimeouts},
    waiting_call::{BacklogTicket, WaitingCall},
};
