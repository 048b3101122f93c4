//! The state of a call from its first attempt to its end.

use super::attempt::Attempt;
use crate::{
    expression::Value,
    load::{Nanos, ScheduledCall},
    request::CallSeed,
};

/// The scheduler's decision about a thread's next call.
pub(super) enum Next {
    Start(ScheduledCall),
    /// No call starts before this time, unless an in-flight call ends.
    Wait(Nanos),
    Done,
}

pub(super) struct Call {
    pub(super) params: AttemptParams,
    pub(super) sent_at: Nanos,
    pub(super) state: State,
    /// The values that earlier steps captured.
    pub(super) variables: Vec<Value<'static>>,
}

/// The parameters of a call's next attempt.
#[derive(Clone, Copy)]
pub(super) struct AttemptParams {
    pub(super) due: ScheduledCall,
    pub(super) method_index: usize,
    pub(super) call_seed: CallSeed,
    pub(super) deadline: Nanos,
    /// The number of finished attempts that count against `--retries`.
    pub(super) attempts: u32,
    /// The number of `attempts` whose handler may have run.
    pub(super) executed_attempts: u32,
    pub(super) kind: AttemptKind,
    pub(super) had_transparent_retry: bool,
}

impl AttemptParams {
    /// The parameters of a call's first attempt.
    pub(super) fn new(
        due: ScheduledCall,
        method_index: usize,
        call_seed: CallSeed,
        timeout: Nanos,
    ) -> Self {
        Self {
            due,
            method_index,
            call_seed,
            deadline: due.at.saturating_add(timeout),
            attempts: 0,
            executed_attempts: 0,
            kind: AttemptKind::First,
            had_transparent_retry: false,
        }
    }
}

/// Why an attempt is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AttemptKind {
    First,
    Retry,
    /// The server did not process the previous attempt.
    TransparentRetry,
}

pub(super) enum State {
    Running(Attempt),
    /// Waits until this time before the next attempt.
    BackingOff(Nanos),
    /// Waits for a connection with stream capacity.
    Queued,
}
