//! The outcome of an attempt, and the policy that decides whether to retry it.

use std::{borrow::Cow, time::Duration};

use http::HeaderMap;
use raincheck_wire::{
    connect::StreamError,
    refusal::{Pushback, REFUSED},
    response::Execution,
    status::{self, Code},
};

use crate::report::CHECK_FAILED;

pub(super) struct AttemptOutcome {
    pub(super) code: Code,
    /// Whether the client ended a stream that had received neither headers nor a message.
    pub(super) is_unanswered_stream: bool,
    classification: Classification,
    detail: Detail,
}

/// Whether the call succeeded, where its status alone does not tell.
#[derive(Clone, Copy, PartialEq)]
enum Classification {
    ByStatus,
    ExpectedStatus,
    CheckFailed,
}

enum Detail {
    Trailers(Box<ServerStatus>, Execution),
    Local(Cow<'static, str>),
    /// The stream failed with an error that guarantees that the server did not process it.
    NotProcessed(String),
    /// The generator could not encode a request message.
    EncodeFailed(String),
}

struct ServerStatus {
    trailers: HeaderMap,
    redacted_message: Option<String>,
}

impl AttemptOutcome {
    pub(super) const OK: Self = Self::with_detail(Code::Ok, Detail::Local(Cow::Borrowed("")));

    const fn with_detail(code: Code, detail: Detail) -> Self {
        Self { code, is_unanswered_stream: false, classification: Classification::ByStatus, detail }
    }

    /// Creates an outcome whose status the client determined, not the server.
    pub(super) fn new(code: Code, message: impl Into<Cow<'static, str>>) -> Self {
        Self::with_detail(code, Detail::Local(message.into()))
    }

    /// Creates the outcome of a stream that the client ends at `--stream-call-duration`.
    pub(super) fn duration_elapsed(has_headers: bool) -> Self {
        Self { is_unanswered_stream: !has_headers, ..Self::OK }
    }

    pub(super) fn timed_out() -> Self {
        Self::new(Code::DeadlineExceeded, "no response within --timeout")
    }

    pub(super) fn from_trailers(code: Code, trailers: HeaderMap, execution: Execution) -> Self {
        Self::with_detail(
            code,
            Detail::Trailers(ServerStatus { trailers, redacted_message: None }.into(), execution),
        )
    }

    pub(super) fn encode_failed(error: &anyhow::Error) -> Self {
        Self::with_detail(Code::Cancelled, Detail::EncodeFailed(format!("{error:#}")))
    }

    /// Fails an attempt whose status was no error, but whose response was not expected.
    pub(super) fn fail_check(&mut self, message: impl Into<Cow<'static, str>>) {
        self.code = Code::Ok;
        self.classification = Classification::CheckFailed;
        self.detail = Detail::Local(message.into());
    }

    /// Counts the status as a success if the server sent it, so that an outage never is one.
    pub(super) fn accept_server_status(&mut self) {
        if self.trailers().is_some() {
            self.classification = Classification::ExpectedStatus;
        }
    }

    #[inline]
    pub(super) fn is_success(&self) -> bool {
        match self.classification {
            Classification::ByStatus => self.code == Code::Ok,
            classification => classification == Classification::ExpectedStatus,
        }
    }

    /// The name under which reports count the outcome.
    pub(super) fn status_name(&self) -> &'static str {
        if self.classification == Classification::CheckFailed {
            CHECK_FAILED
        } else {
            status::code_name(self.code)
        }
    }

    /// Applies `redact` to a message that may quote the call's metadata.
    pub(super) fn redact_message(&mut self, redact: impl FnOnce(&mut String)) {
        let mut message = self.message().into_owned();
        redact(&mut message);
        match &mut self.detail {
            Detail::Trailers(status, _) => status.redacted_message = Some(message),
            Detail::Local(local) => *local = message.into(),
            Detail::NotProcessed(_) | Detail::EncodeFailed(_) => {}
        }
    }

    pub(super) fn is_encode_failure(&self) -> bool {
        matches!(self.detail, Detail::EncodeFailed(_))
    }

    pub(super) fn is_not_processed(&self) -> bool {
        matches!(
            self.detail,
            Detail::NotProcessed(_) | Detail::Trailers(_, Execution::NotProcessed)
        )
    }

    /// Whether the handler may have run for an attempt that was sent.
    pub(super) fn may_have_executed(&self) -> bool {
        !self.is_not_processed() && self.refusal().is_none()
    }

    pub(super) fn message(&self) -> Cow<'_, str> {
        match &self.detail {
            Detail::Trailers(status, _) => match &status.redacted_message {
                Some(message) => message.into(),
                None => status::read_message(&status.trailers),
            },
            Detail::Local(message) => Cow::Borrowed(message),
            Detail::NotProcessed(message) | Detail::EncodeFailed(message) => Cow::Borrowed(message),
        }
    }

    /// The reason for which the server refused the attempt, if it did.
    pub(super) fn refusal(&self) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(self.trailers()?.get(REFUSED)?.as_bytes()))
    }

    fn trailers(&self) -> Option<&HeaderMap> {
        match &self.detail {
            Detail::Trailers(status, _) => Some(&status.trailers),
            _ => None,
        }
    }
}

impl From<StreamError> for AttemptOutcome {
    fn from(error: StreamError) -> Self {
        let code = error.code();
        let message = error.to_string();
        match error.is_not_processed() {
            true => Self::with_detail(code, Detail::NotProcessed(message)),
            false => Self::new(code, message),
        }
    }
}

/// The retry policy of the simulated clients.
#[derive(Clone, Debug)]
pub(crate) struct RetryPolicy {
    /// The maximum number of attempts after the first.
    pub(crate) limit: u32,
    pub(crate) codes: Vec<Code>,
    pub(crate) delay: Duration,
    pub(crate) honors_pushback: bool,
}

impl RetryPolicy {
    /// Returns the delay before the next attempt, or `None` if the call is not retried.
    pub(super) fn get_delay(&self, attempts: u32, outcome: &AttemptOutcome) -> Option<Duration> {
        if attempts > self.limit || !self.codes.contains(&outcome.code) {
            return None;
        }
        match outcome.trailers().filter(|_| self.honors_pushback).and_then(Pushback::read) {
            Some(Pushback::After(wait)) => Some(wait),
            Some(Pushback::Stop) => None,
            None => Some(self.delay),
        }
    }
}
