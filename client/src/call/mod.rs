//! One call, from its request to the response that commits it.
//!
//! All of a call's attempts run in the caller's own task, so they share its request without a
//! lock, and a unary call costs no task or queue.

mod attempts;
mod context;
mod in_flight;
mod response;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{
    HeaderMap, Request, Response, Version, header::AUTHORIZATION, request::Parts, uri::PathAndQuery,
};
use raincheck_wire::{baggage, deadline, status, timeout};
use tokio::{sync::OwnedSemaphorePermit, time::Instant};
use tonic::{Status, body::Body};

pub(crate) use self::context::ChannelState;
pub use self::response::ResponseBody;
use self::{
    attempts::{AttemptHistory, AttemptRunner},
    in_flight::{Attempt, CommittedAttempt, InFlightAttempts},
    response::{ActiveResponse, CallPermits},
};
use crate::{
    body::{ReplayBuffer, SizeLimit, Upload},
    config::MethodConfig,
    deadline::{is_deadline_cancellation, saturating_add_duration, start_timer, wait_for_deadline},
    failure::FailureInfo,
    pool::StreamPermit,
    retry::RetryState,
    telemetry::CallRecorder,
};

const DEFAULT_METHOD_CONFIG: &MethodConfig = &MethodConfig {
    policy: None,
    timeout: None,
    wait_for_ready: false,
    max_request_message_bytes: None,
    max_response_message_bytes: None,
};

/// Takes `request` apart first, so that the future is smaller.
pub(crate) fn execute_call(
    channel: Arc<ChannelState>,
    request: Request<Body>,
) -> impl Future<Output = Result<Response<ResponseBody>, Status>> {
    let (Parts { uri, mut headers, .. }, body) = request.into_parts();
    let path = uri.path_and_query().cloned().unwrap_or(const { PathAndQuery::from_static("/") });
    if let Some(token) = &channel.authorization {
        headers.entry(AUTHORIZATION).or_insert_with(|| token.clone());
    }
    async move {
        baggage::inject_current(&mut headers);
        let mut recorder = CallRecorder::start(&channel.telemetry, path.path(), &headers);
        let response = run_until_committed(channel, path, headers, body, &mut recorder).await;
        if let (Err(status), Some(recorder)) = (&response, &mut recorder) {
            recorder.call_span.code = status.code();
        }
        response
    }
}

/// On success, `recorder` moves into the response body.
async fn run_until_committed(
    channel: Arc<ChannelState>,
    path: PathAndQuery,
    mut headers: HeaderMap,
    body: Body,
    recorder: &mut Option<Box<CallRecorder>>,
) -> Result<Response<ResponseBody>, Status> {
    channel.call_count.fetch_add(1, Relaxed);
    let method = channel.config.find_method_config(path.path()).unwrap_or(DEFAULT_METHOD_CONFIG);
    let now = Instant::now();
    let call_timeout = resolve_timeout(&mut headers, method.timeout, channel.default_timeout)?;
    let own_deadline = call_timeout.map(|call_timeout| saturating_add_duration(now, call_timeout));
    let inherited_deadline = deadline::get_current().map(Instant::from_std);
    let deadline = own_deadline.into_iter().chain(inherited_deadline).min();
    let mut deadline_timer = start_timer(deadline);

    let limit = SizeLimit::new("maxRequestMessageBytes", method.max_request_message_bytes);
    let replay = ReplayBuffer::new(body, limit, channel.replay_budget.clone());
    let mut runner = AttemptRunner {
        channel: &channel,
        path: &path,
        headers,
        started_at: now,
        deadline,
        is_deadline_inherited: deadline != own_deadline,
        wait_for_ready: method.wait_for_ready,
        retry_state: RetryState::new(&channel.retry_rules, method.policy.as_ref(), now),
        in_flight: InFlightAttempts { replay, attempts: Default::default() },
        history: AttemptHistory::default(),
        recorder: recorder.as_deref_mut(),
    };
    let acquire_and_run = async {
        let semaphore = &channel.in_flight_permits;
        let call_permit = match semaphore.clone().try_acquire_owned() {
            Ok(permit) => permit,
            Err(_) => semaphore.clone().acquire_owned().await.expect("the semaphore stays open"),
        };
        runner.run().await.map(|attempt| (call_permit, attempt))
    };
    let (call_permit, attempt) = tokio::select! {
        biased;
        result = acquire_and_run => match result {
            Err(status) if is_deadline_cancellation(status.code(), deadline) => {
                return Err(runner.build_deadline_status());
            }
            result => result?,
        },
        () = wait_for_deadline(&mut deadline_timer) => return Err(runner.build_deadline_status()),
    };

    let CommittedAttempt { http_status, headers, attempt } = attempt;
    let Attempt { response: stream, upload, stream_permit, span_guard } = attempt;
    let permits =
        spawn_upload(upload, runner.in_flight.replay, (call_permit, stream_permit), deadline);
    let limit = SizeLimit::new("maxResponseMessageBytes", method.max_response_message_bytes);
    let mut recorder = recorder.take();
    if let Some(recorder) = &mut recorder {
        recorder.committed_attempt = span_guard;
    }
    let mut active_response = Box::new(ActiveResponse {
        stream,
        limit,
        deadline_timer,
        _permits: permits,
        channel,
        path,
        recorder,
        has_status: false,
    });
    active_response.record_final_status(status::read_code(&headers), &headers);
    let mut response = Response::new(ResponseBody(Some(active_response)));
    *response.status_mut() = http_status;
    *response.version_mut() = Version::HTTP_2;
    *response.headers_mut() = headers;
    Ok(response)
}

/// Returns the shorter of the request's `grpc-timeout` and `method_timeout`, or `default_timeout`
/// if both are absent, and writes the result to `headers`.
fn resolve_timeout(
    headers: &mut HeaderMap,
    method_timeout: Option<Duration>,
    default_timeout: Option<Duration>,
) -> Result<Option<Duration>, Status> {
    let request_timeout =
        headers.get(timeout::HEADER).map(|value| timeout::parse(value.as_bytes()));
    let request_timeout = request_timeout.transpose().map_err(|error| {
        let info = FailureInfo { not_executed: true, is_connection_failure: false };
        info.attach_to(Status::invalid_argument(error.to_string()))
    })?;
    let call_timeout = request_timeout.into_iter().chain(method_timeout).min().or(default_timeout);
    if call_timeout != request_timeout
        && let Some(call_timeout) = call_timeout
    {
        headers.insert(timeout::HEADER, timeout::encode(call_timeout));
    }
    Ok(call_timeout)
}

/// Spawns a task to send the rest of a streaming request, since the application may never poll the
/// response.
fn spawn_upload(
    mut upload: Upload,
    replay: ReplayBuffer,
    permits: (OwnedSemaphorePermit, StreamPermit),
    deadline: Option<Instant>,
) -> CallPermits {
    if upload.is_finished() {
        return CallPermits::Owned { _permits: permits };
    }
    let permits = Arc::new(permits);
    let task_permits = permits.clone();
    tokio::spawn(async move {
        let _permits = task_permits;
        let mut deadline_timer = start_timer(deadline);
        tokio::select! {
            () = upload.finish(replay) => {}
            () = wait_for_deadline(&mut deadline_timer) => {}
        }
    });
    CallPermits::SharedWithUpload { _permits: permits }
}
