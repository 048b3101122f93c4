//! Ends a call whose client has stopped in the middle of a message. Without a deadline, such a call
//! would keep its permit and its share of the memory budget for as long as its connection lasts.

use std::time::{Duration, Instant};

use tonic::Status;

use crate::call::AbortReason;

const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// What a call needs from its client. The byte count changes whenever the client makes progress.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClientWait {
    Request { received_bytes: u64 },
    UnaryResponse { unsent_bytes: usize },
}

/// Has the wait that the latest check found, and when a check first found it.
#[derive(Default)]
pub(super) struct StallTimer(Option<Box<(ClientWait, Instant)>>);

impl StallTimer {
    /// Returns when to check again, or why the call must be aborted.
    pub(super) fn check_progress(
        &mut self,
        wait: Option<ClientWait>,
        now: Instant,
    ) -> Result<Option<Instant>, AbortReason> {
        let previous = self.0.take();
        let Some(wait) = wait else { return Ok(None) };
        let stall =
            previous.filter(|stall| stall.0 == wait).unwrap_or_else(|| Box::new((wait, now)));
        let expires_at = self.0.insert(stall).1 + STALL_TIMEOUT;
        if now < expires_at {
            return Ok(Some(expires_at));
        }
        let action = match wait {
            ClientWait::Request { .. } => "sent no more of a request message",
            ClientWait::UnaryResponse { .. } => "read no more of the response",
        };
        let message = format!("the client {action} for {STALL_TIMEOUT:?}");
        Err(AbortReason::Fail(Status::deadline_exceeded(message)))
    }
}
