//! The response body, to which the call's deadline still applies.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, uri::PathAndQuery};
use http_body::Frame;
use raincheck_wire::{
    lookup::find_header,
    refusal::{Pushback, REFUSED},
    status,
};
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Code, Status};

use super::context::ChannelState;
use crate::{
    body::{SizeLimit, sanitize_trailers},
    deadline::{DeadlineTimer, is_deadline_cancellation},
    failure::Failure,
    multiplexer::RecvStream,
    pool::StreamPermit,
    telemetry::CallRecorder,
};

/// The body of a [`Channel`](crate::Channel)'s response.
///
/// Dropping it cancels the call, unless the request is still being sent. As with tonic's channel,
/// the request then continues until its stream ends.
pub struct ResponseBody(pub(super) Option<Box<ActiveResponse>>);

/// Boxed, because tonic moves a response many times.
pub(super) struct ActiveResponse {
    pub(super) stream: RecvStream,
    pub(super) limit: SizeLimit,
    pub(super) deadline_timer: DeadlineTimer,
    pub(super) _permits: CallPermits,
    pub(super) channel: Arc<ChannelState>,
    pub(super) path: PathAndQuery,
    pub(super) recorder: Option<Box<CallRecorder>>,
    pub(super) has_status: bool,
}

/// The call's permits against `max_in_flight` and against its connection's stream limit.
pub(super) enum CallPermits {
    Owned {
        _permits: (OwnedSemaphorePermit, StreamPermit),
    },
    /// Shared with the task that is still sending the request.
    SharedWithUpload {
        _permits: Arc<(OwnedSemaphorePermit, StreamPermit)>,
    },
}

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(response) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(response.poll_frame(cx));
        if !matches!(&frame, Ok(Some(frame)) if frame.is_data()) {
            if let Err(status) = &frame {
                response.stream.cancel();
                if let Some(recorder) = &mut response.recorder {
                    recorder.call_span.code = status.code();
                }
            }
            self.0 = None;
        }
        Poll::Ready(frame.transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}

impl ActiveResponse {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Status>> {
        // The deadline is checked first, or a response that is always ready would never time out.
        if self.deadline_timer.as_ref().is_some_and(|timer| timer.is_elapsed()) {
            return Poll::Ready(Err(build_deadline_status()));
        }
        match (self.poll_stream(cx), &mut self.deadline_timer) {
            (Poll::Pending, Some(timer)) => {
                timer.as_mut().poll(cx).map(|()| Err(build_deadline_status()))
            }
            (frame, _) => frame,
        }
    }

    fn poll_stream(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Status>> {
        let deadline = self.deadline_timer.as_ref().map(|timer| timer.deadline());
        let map_stream_error = |error| match Failure::from_stream_error(&error) {
            failure if is_deadline_cancellation(failure.status.code(), deadline) => {
                build_deadline_status()
            }
            failure => failure.into_status(false),
        };
        let mut frame = ready!(self.stream.poll_frame(cx)).map_err(map_stream_error)?;
        if let Some(chunk) = frame.as_ref().and_then(Frame::data_ref) {
            self.limit.check(chunk)?;
            return Poll::Ready(Ok(frame));
        }
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            let code = status::read_code(trailers);
            if code.is_some_and(|code| is_deadline_cancellation(code, deadline)) {
                return Poll::Ready(Err(build_deadline_status()));
            }
            sanitize_trailers(trailers);
            // A refusal is Trailers-Only, so this one was forwarded from another hop.
            if find_header(trailers, &REFUSED).is_some() {
                trailers.remove(REFUSED);
            }
            self.record_final_status(code, trailers);
        }
        Poll::Ready(match self.has_status {
            true => Ok(frame),
            false => Err(Status::unknown("the response ended without a grpc-status")),
        })
    }

    /// Records the `code` of `trailers`, if they have one, in the retry throttle and the call's telemetry.
    pub(super) fn record_final_status(&mut self, code: Option<Code>, trailers: &HeaderMap) {
        let ChannelState { retry_rules, config, .. } = &*self.channel;
        self.has_status |= code.is_some();
        if let (Some(code), Some(recorder)) = (code, &mut self.recorder) {
            recorder.call_span.code = code;
        }
        match code {
            None => {}
            Some(Code::Ok) => retry_rules.throttle.record_success(),
            Some(code) => {
                let policy = config
                    .find_method_config(self.path.path())
                    .and_then(|method| method.policy.as_ref());
                let is_throttled_failure = Pushback::read(trailers) == Some(Pushback::Stop)
                    || policy.is_some_and(|policy| policy.codes().contains(&code));
                if is_throttled_failure && let Some(throttle) = retry_rules.select_throttle(policy)
                {
                    throttle.record_failure();
                }
            }
        }
    }
}

fn build_deadline_status() -> Status {
    Status::deadline_exceeded("deadline exceeded while receiving the response")
}

impl Default for ResponseBody {
    /// An empty body, which tonic requires in order to wrap a channel in an interceptor.
    fn default() -> Self {
        Self(None)
    }
}

impl fmt::Debug for ResponseBody {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
