//! Real servers whose Echo handler is a test's closure.

use std::sync::Arc;

use futures_util::{FutureExt, future::BoxFuture};
use raincheck::Limits;
use raincheck_client::Channel;
use raincheck_proto::lab::{
    lab_service_client::LabServiceClient,
    lab_service_server::{LabService, LabServiceServer},
    *,
};
use tonic::{Request, Response, Status, transport::server::TcpIncoming};

use crate::mock_server::ReservedPort;

pub(crate) type EchoResult = Result<Response<EchoResponse>, Status>;
pub(crate) type EchoHandler =
    Arc<dyn Fn(Request<EchoRequest>) -> BoxFuture<'static, EchoResult> + Send + Sync>;

struct EchoService(EchoHandler);

#[tonic::async_trait]
impl LabService for EchoService {
    async fn echo(&self, request: Request<EchoRequest>) -> EchoResult {
        self.0(request).await
    }

    async fn work(&self, _: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        Err(Status::unimplemented("only Echo is implemented"))
    }

    async fn postpone(
        &self,
        _: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        Err(Status::unimplemented("only Echo is implemented"))
    }

    async fn release(
        &self,
        _: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        Err(Status::unimplemented("only Echo is implemented"))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ServerKind {
    Tonic,
    Raincheck,
    /// Starts a trace for each call that has none.
    TracingRaincheck,
}

/// Returns the server's URL.
pub(crate) fn start_server(kind: ServerKind, limits: Limits, handler: EchoHandler) -> String {
    let listener = ReservedPort::new().listen();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let service = LabServiceServer::new(EchoService(handler));
    let incoming = TcpIncoming::from(listener);
    match kind {
        ServerKind::Tonic => {
            tokio::spawn(
                tonic::transport::Server::builder().serve_with_incoming(service, incoming),
            );
        }
        ServerKind::Raincheck | ServerKind::TracingRaincheck => {
            let mut server = raincheck::Server::builder().limits(limits).add_service(service);
            if matches!(kind, ServerKind::TracingRaincheck) {
                server = server.trace(raincheck::Sampler::AlwaysOn);
            }
            tokio::spawn(server.serve_with_incoming_shutdown(incoming, std::future::pending()));
        }
    }
    url
}

/// Starts a Raincheck server that refuses every call, since one call holds its only permit.
pub(crate) async fn start_saturated_backend() -> String {
    let started = Arc::new(tokio::sync::Notify::new());
    let notifier = started.clone();
    let handler: EchoHandler = Arc::new(move |_| {
        notifier.notify_one();
        std::future::pending().boxed()
    });
    let default_timeout = std::time::Duration::from_secs(3600);
    let limits = Limits { max_in_flight: 1, default_timeout, ..Limits::default() };
    let url = start_server(ServerKind::Raincheck, limits, handler);
    let mut client = LabServiceClient::new(Channel::new(&url).unwrap());
    tokio::spawn(async move { client.echo(EchoRequest::default()).await });
    started.notified().await;
    url
}
