//! Retries a store call after failures that the channel does not retry.
//!
//! The channel retries refusals within its retry budget. It cannot retry a call whose response has
//! started, and a crash of the store or its database fails all calls together, which exhausts the
//! budget. This module retries those calls. An overloaded store sends pushback, so only the budget
//! applies to it. An overloaded database or proxy is indistinguishable from an unavailable one, so
//! both get the longer backoff.

use std::time::Duration;

use http::HeaderValue;
use raincheck_proto::store::store_service_client::StoreServiceClient;
use raincheck_wire::{
    connect::Backoff, deadline, idempotency, refusal::PUSHBACK, status::code_name, timeout,
};
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Request, Response, Status};
use tracing::debug;

use crate::{channel::Channel, failure::FailureInfo};

pub(super) type Client = StoreServiceClient<Channel>;

/// Calls `method` with `message` and the idempotency `key`, retrying for up to `total_timeout`.
pub(super) async fn send_with_retries<
    M: Clone,
    R,
    F: Future<Output = Result<Response<R>, Status>>,
>(
    channel: &Channel,
    message: M,
    key: Option<HeaderValue>,
    total_timeout: Duration,
    method: impl Fn(Client, Request<M>) -> F,
) -> Result<R, Status> {
    let mut remaining_time = total_timeout;
    let own_deadline = Instant::now() + remaining_time;
    let deadline = deadline::get_current().map_or(own_deadline, |it| own_deadline.min(it.into()));
    let mut connection_backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(1));
    let mut unavailable_backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4));
    let mut not_executed = true;
    loop {
        let mut request = Request::new(message.clone());
        let headers = request.metadata_mut().as_mut();
        headers.insert(timeout::HEADER, timeout::encode(remaining_time));
        headers.extend(key.clone().map(|key| (idempotency::HEADER, key)));
        let status = match method(Client::new(channel.clone()), request).await {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => status,
        };
        let info = FailureInfo::from_status(&status);
        not_executed &= info.not_executed;
        let backoff = if info.is_connection_failure {
            &mut connection_backoff
        } else {
            &mut unavailable_backoff
        };
        let delay = backoff.next_delay(&mut fastrand::Rng::new());
        let retry_at = Instant::now() + delay;
        let is_backend_unavailable = status.code() == Code::Unavailable
            && !status.metadata().as_ref().contains_key(PUSHBACK);
        if !(info.is_connection_failure || is_backend_unavailable) || retry_at >= deadline {
            return Err(FailureInfo { not_executed, ..info }.attach_to(status));
        }
        debug!(
            ?delay,
            code = code_name(status.code()),
            info.is_connection_failure,
            "store call failed; retry scheduled"
        );
        sleep_until(retry_at).await;
        remaining_time = deadline - Instant::now();
    }
}
