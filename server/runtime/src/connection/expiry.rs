//! Decides when a call has run out of time.

use std::time::{Duration, Instant};

use tonic::Status;

use crate::{
    call::{AbortReason, SharedCall},
    types::{AdmissionPermit, FallbackTimeout, HOLD_TIMEOUT, LimitClass},
};

/// Returns when [`check_expiry`] must first be called.
pub(super) fn find_first_check(call: &SharedCall, permit: &AdmissionPermit) -> Option<Instant> {
    match permit.timeout {
        Some(timeout) => Some(call.arrival + timeout),
        None => {
            let timeout_at = permit.server_timeouts.response.map(|timeout| call.arrival + timeout);
            timeout_at.into_iter().chain(call.deadline).min()
        }
    }
}

/// Returns when to check again, or why the call must be aborted.
pub(super) fn check_expiry(
    call: &SharedCall,
    permit: &AdmissionPermit,
    has_response_started: bool,
    now: Instant,
) -> Result<Option<Instant>, AbortReason> {
    if call.deadline.is_some_and(|deadline| now >= deadline) {
        return Err(AbortReason::deadline());
    }
    let mut next_check = call.deadline;
    let mut check = |start: Instant, timeout: Duration, cause: &str| {
        let expires_at = start + timeout;
        next_check = Some(next_check.map_or(expires_at, |time| time.min(expires_at)));
        if now < expires_at {
            return Ok(());
        }
        Err(AbortReason::Fail(Status::deadline_exceeded(format!("{cause} {timeout:?}"))))
    };
    if let Some(timeout) = permit.server_timeouts.response.filter(|_| !has_response_started) {
        // It starts with tonic's message, which callers may match.
        check(
            call.arrival,
            timeout,
            "Timeout expired: no response within the server's timeout of",
        )?;
    }
    match (permit.server_timeouts.fallback, permit.timeout) {
        (FallbackTimeout::Default, Some(timeout)) => {
            check(call.arrival, timeout, "no response within the server's default_timeout of")?
        }
        (FallbackTimeout::Default | FallbackTimeout::Hold, _) if !has_response_started => {
            // A hold that is yet to be taken expires no sooner than one that is taken now.
            let start = call.find_hold_start(permit.class == LimitClass::LongLived).unwrap_or(now);
            check(start, HOLD_TIMEOUT, "a hold on the response was not released within")?
        }
        _ => {}
    }
    Ok(next_check)
}
