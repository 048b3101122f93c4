//! Failed attempts, and whether their handler may have executed, which determines if a retry is
//! safe.

use std::{error::Error, fmt, sync::Arc};

use http::{HeaderMap, StatusCode};
use raincheck_wire::{
    connect::StreamError,
    refusal::{HopId, Pushback, REFUSED, REFUSED_BY},
    response::{Execution, ResponseKind, classify_response},
};
use tonic::{Code, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AttemptProgress {
    /// No endpoint was reachable.
    NoServer,
    /// The server refused the stream or is shutting down, and did not process the call.
    NotProcessed,
    /// The server refused the call before its handler ran.
    Refused,
    /// The connection failed, so the handler may have executed.
    ConnectionLost,
    /// The server responded with an error, or reset the stream.
    ServerError,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) progress: AttemptProgress,
    pub(crate) pushback: Option<Pushback>,
}

impl AttemptProgress {
    pub(crate) fn is_not_executed(self) -> bool {
        matches!(self, Self::NoServer | Self::NotProcessed | Self::Refused)
    }

    fn is_connection_failure(self) -> bool {
        matches!(self, Self::NoServer | Self::NotProcessed | Self::ConnectionLost)
    }
}

impl Failure {
    pub(crate) fn new(status: Status, progress: AttemptProgress) -> Self {
        Self { status, progress, pushback: None }
    }

    pub(crate) fn from_stream_error(error: &StreamError) -> Self {
        let progress = match error.is_not_processed() {
            true => AttemptProgress::NotProcessed,
            false if error.reset_code().is_some() => AttemptProgress::ServerError,
            false => AttemptProgress::ConnectionLost,
        };
        Self::new(Status::new(error.code(), error.to_string()), progress)
    }

    /// Returns the failure in a Trailers-Only or non-gRPC response. Any other response commits the
    /// call. A refusal counts only with the proof for `hop_id`.
    pub(crate) fn from_response(
        http_status: StatusCode,
        headers: &mut HeaderMap,
        hop_id: HopId,
    ) -> Option<Self> {
        let kind = classify_response(http_status, headers, hop_id);
        let (status, execution) = match kind {
            ResponseKind::InitialHeaders | ResponseKind::TrailersOnly(Code::Ok, _) => return None,
            ResponseKind::TrailersOnly(_, execution) => {
                (Status::from_header_map(headers)?, execution)
            }
            ResponseKind::NonGrpc(error) => {
                let message = format!("the server responded with {error}");
                (Status::new(error.code(), message), Execution::Possible)
            }
        };
        let progress = match execution {
            Execution::NotProcessed => AttemptProgress::NotProcessed,
            Execution::Refused => AttemptProgress::Refused,
            Execution::Possible => AttemptProgress::ServerError,
        };
        Some(Self { status, progress, pushback: Pushback::read(headers) })
    }

    /// If this is a refusal, adds the method at `path` to its message and metadata. A handler may
    /// forward the status, and its client could not otherwise tell which service refused.
    pub(crate) fn with_refusing_method(mut self, path: &str) -> Self {
        if self.status.metadata().as_ref().contains_key(REFUSED) {
            let method = path.trim_start_matches('/');
            let message = format!("{method} refused the call: {}", self.status.message());
            let mut metadata = std::mem::take(self.status.metadata_mut());
            metadata.as_mut().extend(method.parse().map(|method| (REFUSED_BY, method)));
            self.status = Status::with_metadata(self.status.code(), message, metadata);
        }
        self
    }

    /// Converts this into the call's final status. `not_executed` covers all of the call's
    /// attempts.
    pub(crate) fn into_status(self, not_executed: bool) -> Status {
        FailureInfo { not_executed, is_connection_failure: self.progress.is_connection_failure() }
            .attach_to(self.status)
    }
}

/// What is known about a failed call, across all its attempts. It is stored as the status's error
/// source, which a server cannot forge and a handler cannot forward.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FailureInfo {
    pub(crate) not_executed: bool,
    /// The last attempt failed for lack of a connection, not with an error from a running server.
    #[cfg_attr(not(feature = "store"), expect(dead_code))]
    pub(crate) is_connection_failure: bool,
}

impl FailureInfo {
    pub(crate) fn from_status(status: &Status) -> Self {
        status.source().and_then(|source| source.downcast_ref()).copied().unwrap_or_default()
    }

    pub(crate) fn attach_to(self, mut status: Status) -> Status {
        if !self.not_executed {
            status.metadata_mut().as_mut().remove(REFUSED);
        }
        status.set_source(Arc::new(self));
        status
    }
}

impl Error for FailureInfo {}

impl fmt::Display for FailureInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.not_executed {
            "the call did not execute"
        } else {
            "the call may have executed"
        })
    }
}

/// Reports whether a failed call may have executed.
pub trait StatusExt {
    /// Returns `true` if no handler ran for any attempt, so that the call is safe to send again.
    /// `false` means that a handler may have run.
    fn never_ran(&self) -> bool;
}

impl StatusExt for Status {
    fn never_ran(&self) -> bool {
        FailureInfo::from_status(self).not_executed
    }
}
