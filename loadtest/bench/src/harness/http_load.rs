//! Open-loop load over either HTTP version, from hyper's pooling client.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{
    task::JoinSet,
    time::{sleep_until, timeout_at},
};

/// Over HTTP/1.1, a request opens a connection if none is idle, and closes it if it times out.
pub(crate) struct HttpLoad {
    pub(crate) request: Request<Full<Bytes>>,
    pub(crate) is_http1: bool,
    pub(crate) requests_per_second: f64,
    pub(crate) duration: Duration,
    /// Counted from a request's scheduled time.
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HttpOutcome {
    Ok,
    Refused,
    /// Usually a timeout.
    Failed,
}

impl HttpLoad {
    /// Returns the outcome of each request that completed after the first `warm_up` of the load and
    /// before its end.
    pub(crate) fn run(&self, warm_up: Duration) -> Result<Vec<HttpOutcome>> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client =
            Client::builder(TokioExecutor::new()).http2_only(!self.is_http1).build(connector);
        Ok(runtime.block_on(async {
            let start = Instant::now();
            let mut scheduled_at = start;
            let mut requests = JoinSet::new();
            while scheduled_at < start + self.duration {
                sleep_until(scheduled_at.into()).await;
                let send = send_request(client.clone(), self.request.clone());
                let send = timeout_at((scheduled_at + self.timeout).into(), send);
                requests.spawn(async { (send.await.ok().flatten(), Instant::now()) });
                let interval_seconds = -(1.0 - fastrand::f64()).ln() / self.requests_per_second;
                scheduled_at += Duration::from_secs_f64(interval_seconds);
            }
            let window = start + warm_up..start + self.duration;
            let results = requests.join_all().await.into_iter();
            results
                .filter(|(_, ended_at)| window.contains(ended_at))
                .map(|(outcome, _)| outcome.unwrap_or(HttpOutcome::Failed))
                .collect()
        }))
    }
}

async fn send_request(
    client: Client<HttpConnector, Full<Bytes>>,
    request: Request<Full<Bytes>>,
) -> Option<HttpOutcome> {
    let (head, body) = client.request(request).await.ok()?.into_parts();
    body.collect().await.ok()?;
    if head.headers.contains_key("raincheck-refused") {
        return Some(HttpOutcome::Refused);
    }
    // A unary gRPC-Web call that fails has its status in the headers.
    let is_ok = head.status == StatusCode::OK && !head.headers.contains_key("grpc-status");
    is_ok.then_some(HttpOutcome::Ok)
}
