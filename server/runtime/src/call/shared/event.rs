//! What a call reports to its connection.

use tonic::Status;

use crate::{call::response::ResponsePart, types::RefusalReason};

/// What the connection must do next for a call.
pub(crate) enum CallEvent {
    Nothing,
    Send(ResponsePart),
    Abort(AbortReason),
    /// An inline handler was woken. The connection must have it polled, and then take its next event.
    Run,
}

/// A status that replaces the handler's response.
#[derive(Clone)]
pub(crate) enum AbortReason {
    /// Reported to the client as a refusal if the handler has not started, in which case it never
    /// will.
    Refuse(RefusalReason),
    Fail(Status),
}

impl AbortReason {
    pub(crate) fn deadline() -> Self {
        Self::Fail(Status::deadline_exceeded("the deadline passed"))
    }

    pub(crate) fn draining() -> Self {
        Self::Refuse(RefusalReason::ShuttingDown)
    }

    pub(crate) fn to_status(&self) -> Status {
        match self {
            Self::Refuse(reason) => Status::new(reason.code(), reason.message()),
            Self::Fail(status) => status.clone(),
        }
    }
}
