//! Admission: decides whether an arriving call gets a permit or is refused.
//!
//! [`AdmissionController`] is the entry point and owns the only lock. Everything behind it is a
//! state machine that takes the current time as a parameter.
//!
//! | File | Contents |
//! |---|---|
//! | `controller.rs` | `admit_batch` and `release_permits`, which lock once for each run |
//! | `run.rs` | Runs: consecutive calls of one flow, which are accounted for together |
//! | `policy.rs`, `release.rs` | The checks that a call must pass, in order, and what its completion updates |
//! | `limits.rs`, `builtin.rs`, `quota/` | Configured limits and rate limits |
//! | `timeouts.rs` | Which of the server's timeouts apply to a call |
//! | `callers.rs`, `cost.rs` | Callers and their flows: the cost of a call, and their recent usage |
//! | `queueing_detector.rs`, `concurrency_limit.rs`, `wall_clock.rs` | The adaptive concurrency limit of a method |
//! | `backlog.rs` | The calls that wait for that limit |
//! | `overload.rs`, `refusal.rs` | The pushback and trailers of a refusal |

mod activity;
mod backlog;
mod builtin;
mod bypass_filter;
mod callers;
mod concurrency_limit;
mod controller;
mod cost;
mod limit_change;
mod limits;
mod methods;
mod overload;
mod policy;
mod queueing_detector;
mod quota;
mod refusal;
mod release;
mod request;
mod run;
mod selector;
#[cfg(test)]
pub(crate) mod simulation;
mod timeouts;
mod wall_clock;

pub(crate) use self::{
    builtin::MAX_BUILTIN_REQUEST_BYTES,
    controller::{AdmissionController, AdmissionSnapshot},
    methods::MethodTable,
    refusal::Refusal,
    request::{AdmissionDecision, AdmissionRequest, AdmittedBatch, ConnectionLoad, SocketBacklog},
    selector::MethodSelector,
    timeouts::TimeoutSettings,
    wall_clock::WallClock,
};
pub use self::{
    limits::Limits,
    methods::Mark,
    quota::{InvalidQuota, Quota},
};
