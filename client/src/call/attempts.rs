//! Starts a call's attempts as its [`RetryState`] schedules them, until one commits the call.

use std::{
    future::{pending, poll_fn},
    sync::atomic::Ordering::Relaxed,
};

use http::{HeaderMap, uri::PathAndQuery};
use raincheck_wire::{
    connect::OpenStreamError, refusal::write_attempt_counts, status::code_name, timeout,
};
use smallvec::SmallVec;
use tokio::time::{Instant, sleep_until};
use tonic::Status;
use tracing::debug;

use super::{
    context::ChannelState,
    in_flight::{Attempt, CommittedAttempt, InFlightAttempts},
};
use crate::{
    body::Upload,
    failure::{AttemptProgress, Failure, FailureInfo},
    pool::{EndpointId, OpenError, StreamPermit},
    retry::{RetryDecision, RetryState},
    telemetry::CallRecorder,
};

pub(super) struct AttemptRunner<'a> {
    pub(super) channel: &'a ChannelState,
    pub(super) path: &'a PathAndQuery,
    pub(super) headers: HeaderMap,
    pub(super) started_at: Instant,
    pub(super) deadline: Option<Instant>,
    /// `deadline` is that of the current handler's call, so `headers` do not state it.
    pub(super) is_deadline_inherited: bool,
    pub(super) wait_for_ready: bool,
    pub(super) retry_state: RetryState<'a>,
    pub(super) in_flight: InFlightAttempts,
    pub(super) history: AttemptHistory,
    pub(super) recorder: Option<&'a mut CallRecorder>,
}

/// The results of a call's attempts so far.
#[derive(Default)]
pub(super) struct AttemptHistory {
    tried_endpoints: SmallVec<EndpointId, 2>,
    /// Attempts that were sent, excluding those known not to have executed.
    maybe_executed_count: u32,
    failure: Option<Failure>,
}

impl AttemptRunner<'_> {
    /// Cancel-safe.
    pub(super) async fn run(&mut self) -> Result<CommittedAttempt, Status> {
        let pool = &self.channel.pool;
        let mut now = self.started_at;
        loop {
            let next_permit = async {
                match self.retry_state.next_due_at() {
                    Some(due_at) if due_at <= now => {}
                    Some(due_at) => sleep_until(due_at).await,
                    None => pending().await,
                }
                if !self.retry_state.may_start() {
                    return None;
                }
                Some(pool.acquire_stream(&self.history.tried_endpoints, self.wait_for_ready).await)
            };
            let failure = tokio::select! {
                biased;
                result = poll_fn(|cx| self.in_flight.poll_next(pool, cx)) => match result {
                    Ok(Ok(committed_attempt)) => return Ok(committed_attempt),
                    Ok(Err(failure)) => {
                        let is_not_executed = failure.progress.is_not_executed();
                        self.history.maybe_executed_count -= u32::from(is_not_executed);
                        Some(failure)
                    }
                    Err(status) => return Err(self.finalize_status(status)),
                },
                stream_permit = next_permit => match stream_permit {
                    Some(stream_permit) if !self.in_flight.replay.is_committed() => {
                        now = Instant::now();
                        self.start_attempt(stream_permit, now)?
                    }
                    _ => None,
                },
            };
            if self.in_flight.replay.is_committed() {
                self.retry_state.stop();
            }
            let mut decision = RetryDecision::Retryable;
            if let Some(failure) = failure {
                now = Instant::now();
                decision = self.retry_state.record_failure(&failure, now, fastrand::f64());
                self.log_retry_decision(&failure, now);
                self.record_failure(failure.with_refusing_method(self.path.path()));
            }
            let is_exhausted =
                self.in_flight.attempts.is_empty() && self.retry_state.next_due_at().is_none();
            if (is_exhausted || decision == RetryDecision::Final)
                && let Some(failure) = self.history.failure.take()
            {
                return Err(failure.into_status(self.history.maybe_executed_count == 0));
            }
        }
    }

    /// Starts the scheduled attempt. Returns its failure immediately if no endpoint was available.
    fn start_attempt(
        &mut self,
        stream_permit: Result<StreamPermit, String>,
        now: Instant,
    ) -> Result<Option<Failure>, Status> {
        let mut attempt_headers = HeaderMap::new();
        if let Some(deadline) = self.deadline {
            if deadline <= now {
                return Err(self.build_deadline_status());
            }
            // If under 0.1% of the timeout has elapsed, the original value is sent. It repeats
            // across calls, so HPACK compresses it to one byte.
            if self.is_deadline_inherited || (now - self.started_at) * 1000 > deadline - now {
                attempt_headers.insert(timeout::HEADER, timeout::encode(deadline - now));
            }
        }
        write_attempt_counts(
            &mut attempt_headers,
            self.retry_state.previous_attempt_count(),
            self.history.maybe_executed_count,
        );
        let mut span_guard = self
            .recorder
            .as_mut()
            .and_then(|recorder| recorder.start_attempt(&mut attempt_headers));
        let opened = stream_permit.map(|permit| {
            (
                permit.connection.open_stream(self.path.as_str(), &self.headers, &attempt_headers),
                permit,
            )
        });
        let failure = match opened {
            Ok((Ok((response, stream)), stream_permit)) => {
                if let (Some(recorder), Some(span_guard)) = (self.recorder.as_mut(), &span_guard) {
                    recorder.record_peer(span_guard, &stream_permit.connection.address);
                }
                self.history.tried_endpoints.push(stream_permit.connection.endpoint_id);
                self.history.maybe_executed_count += 1;
                let upload = Upload::new(stream);
                let span_guard = span_guard.take();
                self.in_flight.attempts.push(Attempt {
                    response,
                    upload,
                    stream_permit,
                    span_guard,
                });
                None
            }
            // Nothing was sent, so the attempt remains scheduled.
            Ok((Err(OpenError::Stream(OpenStreamError::ConnectionClosed)), stream_permit)) => {
                self.channel.pool.retire_connection(&stream_permit.connection);
                return Ok(None);
            }
            // The server lowered its limit after the permit was acquired.
            Ok((Err(OpenError::Stream(OpenStreamError::StreamLimit)), _)) => return Ok(None),
            Ok((Err(OpenError::Stream(error @ OpenStreamError::HeaderListTooLarge { .. })), _)) => {
                return Err(self.finalize_status(Status::resource_exhausted(error.to_string())));
            }
            Ok((Err(OpenError::Stream(error @ OpenStreamError::InvalidHeader(_))), _)) => {
                return Err(self.finalize_status(Status::internal(error.to_string())));
            }
            Ok((Err(OpenError::Plaintext(error)), _)) => {
                return Err(self.finalize_status(Status::unauthenticated(error.to_string())));
            }
            Err(outage) => {
                Some(Failure::new(Status::unavailable(outage), AttemptProgress::NoServer))
            }
        };
        if let (Some(span_guard), Some(failure)) = (&mut span_guard, &failure) {
            span_guard.record_failure(failure);
        }
        self.retry_state.record_start(now);
        if failure.is_none() && self.in_flight.attempts.len() > 1 {
            debug!(
                method = self.path.path(),
                attempt = self.retry_state.started_count(),
                delay = ?(now - self.started_at),
                in_flight_count = self.in_flight.attempts.len(),
                "hedge started while an earlier attempt is in flight"
            );
        }
        self.channel.attempt_count.fetch_add(1, Relaxed);
        Ok(failure)
    }

    /// Omits the status message and metadata, which may contain the application's data.
    fn log_retry_decision(&self, failure: &Failure, now: Instant) {
        let due_at = self.retry_state.next_due_at();
        debug!(
            method = self.path.path(),
            attempt = self.retry_state.started_count(),
            code = code_name(failure.status.code()),
            cause = ?failure.progress,
            pushback = failure.pushback.map(tracing::field::debug),
            delay = due_at.map(|due_at| tracing::field::debug(due_at - now)),
            "attempt failed; {}",
            match due_at {
                None => "no further attempt scheduled",
                Some(_) if self.retry_state.is_hedging() => "hedge scheduled",
                Some(_) => "retry scheduled",
            }
        );
    }

    /// Stores the latest failure, except that an unexecuted hedge does not replace one that may
    /// have executed.
    fn record_failure(&mut self, failure: Failure) {
        let previous = self.history.failure.as_ref();
        let keeps_previous = self.retry_state.is_hedging()
            && failure.progress.is_not_executed()
            && previous.is_some_and(|previous| !previous.progress.is_not_executed());
        if !keeps_previous {
            self.history.failure = Some(failure);
        }
    }

    /// Builds the `DEADLINE_EXCEEDED` status, with the cause of the delay if it is known.
    pub(super) fn build_deadline_status(&self) -> Status {
        let last_status = self.history.failure.as_ref().map(|failure| &failure.status);
        let message = match (self.channel.pool.describe_outage(), last_status) {
            (Some(outage), _) => format!("deadline exceeded with no server available: {outage}"),
            (None, Some(last_status)) => format!(
                "deadline exceeded after an attempt failed with {:?}: {}",
                last_status.code(),
                last_status.message()
            ),
            (None, None) if self.history.tried_endpoints.is_empty() => {
                "deadline exceeded before the call could be sent".into()
            }
            (None, None) => "deadline exceeded".into(),
        };
        self.finalize_status(Status::deadline_exceeded(message))
    }

    fn finalize_status(&self, status: Status) -> Status {
        let not_executed = self.history.maybe_executed_count == 0;
        FailureInfo { not_executed, is_connection_failure: false }.attach_to(status)
    }
}
