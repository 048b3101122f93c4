//! A tonic client of `ClosureService`, for servers that `raincheck::testing` runs.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};
use tonic::{Status, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::Message;

#[derive(Clone)]
pub(crate) struct ProbeClient(pub(crate) Channel);

impl ProbeClient {
    pub(crate) async fn call(
        &self,
        method: &str,
        body: &'static str,
    ) -> Result<Vec<Bytes>, Status> {
        self.stream(method, stream::iter([body.into()])).await
    }

    pub(crate) async fn stream(
        &self,
        method: &str,
        bodies: impl Stream<Item = Bytes> + Send + 'static,
    ) -> Result<Vec<Bytes>, Status> {
        let mut grpc = Grpc::new(self.0.clone());
        grpc.ready().await.unwrap();
        let request = tonic::Request::new(bodies.map(|body| Message { body }));
        let path = format!("/test.Probe/{method}").parse().unwrap();
        let responses = grpc.streaming(request, path, ProstCodec::<_, Message>::default()).await?;
        responses.into_inner().map_ok(|message| message.body).try_collect().await
    }
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Yields `count` messages, each after `interval`.
pub(crate) fn pace_messages(count: usize, interval: Duration) -> impl Stream<Item = Bytes> {
    stream::repeat(Bytes::new()).take(count).then(move |body| async move {
        sleep(interval).await;
        body
    })
}

/// Returns the output of `future`, and its duration in whole seconds.
pub(crate) async fn measure_seconds<T>(future: impl Future<Output = T>) -> (T, u64) {
    let started_at = Instant::now();
    (future.await, started_at.elapsed().as_secs())
}
