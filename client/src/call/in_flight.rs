//! The attempts of one call that are in flight.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderMap, StatusCode};
use raincheck_wire::{connect::StreamError, refusal::Pushback};
use smallvec::SmallVec;
use tonic::{Code, Status};

use crate::{
    body::{ReplayBuffer, Upload, sanitize_trailers, send_request_body},
    failure::{AttemptProgress, Failure},
    multiplexer::RecvStream,
    pool::{Pool, StreamPermit},
    telemetry::SpanGuard,
};

/// The minimum time for which other endpoints are preferred to one that refused a call or is
/// unavailable.
const DEFAULT_SERVER_BACKOFF: Duration = Duration::from_millis(100);

/// Dropping it cancels the stream.
pub(super) struct Attempt {
    pub(super) response: RecvStream,
    pub(super) upload: Upload,
    pub(super) stream_permit: StreamPermit,
    pub(super) span_guard: Option<Box<SpanGuard>>,
}

/// The attempt whose response headers committed the call.
pub(super) struct CommittedAttempt {
    pub(super) http_status: StatusCode,
    pub(super) headers: HeaderMap,
    pub(super) attempt: Attempt,
}

pub(super) struct InFlightAttempts {
    pub(super) replay: ReplayBuffer,
    pub(super) attempts: SmallVec<Attempt, 1>,
}

impl AsMut<Upload> for Attempt {
    fn as_mut(&mut self) -> &mut Upload {
        &mut self.upload
    }
}

impl InFlightAttempts {
    /// Sends the request body on every attempt, until one receives a response or fails. The outer
    /// error comes from the request body, so a retry cannot succeed.
    pub(super) fn poll_next(
        &mut self,
        pool: &Pool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Result<CommittedAttempt, Failure>, Status>> {
        send_request_body(&mut self.replay, &mut self.attempts, cx)?;
        if self.replay.is_committed() {
            self.attempts.truncate(1);
        }
        for (index, attempt) in self.attempts.iter_mut().enumerate() {
            if let Poll::Ready(head) = attempt.response.poll_head(cx) {
                let attempt = self.attempts.remove(index);
                return Poll::Ready(Ok(attempt.handle_head(head, pool)));
            }
        }
        Poll::Pending
    }
}

impl Attempt {
    fn handle_head(
        mut self,
        head: Result<(StatusCode, HeaderMap), StreamError>,
        pool: &Pool,
    ) -> Result<CommittedAttempt, Failure> {
        let mut record_failure = |failure: Failure| {
            self.span_guard.iter_mut().for_each(|span_guard| span_guard.record_failure(&failure));
            failure
        };
        let (http_status, mut headers) =
            head.map_err(|error| record_failure(Failure::from_stream_error(&error)))?;
        let connection = &self.stream_permit.connection;
        connection.record_response();
        sanitize_trailers(&mut headers);
        let failure = Failure::from_response(http_status, &mut headers, connection.hop_id);
        let Some(failure) = failure.map(record_failure) else {
            return Ok(CommittedAttempt { http_status, headers, attempt: self });
        };
        if failure.progress != AttemptProgress::ServerError
            || failure.status.code() == Code::Unavailable
        {
            let pushback_delay = match failure.pushback {
                Some(Pushback::After(delay)) => delay,
                _ => Duration::ZERO,
            };
            pool.back_off_endpoint(
                connection.endpoint_id,
                pushback_delay.max(DEFAULT_SERVER_BACKOFF),
            );
        }
        Err(failure)
    }
}
