//! A service that has a side effect, calls a Raincheck server and forwards its refusal with `?`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::FutureExt;
use raincheck::Limits;
use raincheck_client::{Channel, StatusExt};
use raincheck_proto::lab::{EchoRequest, WorkRequest, lab_service_client::LabServiceClient};
use tonic::{Code, Request, body::Body, transport::Endpoint};

use crate::{handler_server::*, mock_server::call_echo};

#[derive(Clone, Copy, Debug)]
enum ChannelKind {
    Tonic,
    /// Leaves `user-agent` as the request has it, like a tonic client built directly on hyper.
    Transparent,
    Raincheck,
}

async fn call_backend(kind: ChannelKind, url: String, request: Request<EchoRequest>) -> EchoResult {
    match kind {
        ChannelKind::Tonic => {
            LabServiceClient::new(Endpoint::new(url).unwrap().connect_lazy()).echo(request).await
        }
        ChannelKind::Transparent => {
            let origin = url.parse().unwrap();
            let transport = tower::service_fn(|request| send_unmodified(request).boxed());
            LabServiceClient::with_origin(transport, origin).echo(request).await
        }
        ChannelKind::Raincheck => {
            let channel = Channel::builder(&url).attempt_limit(1).build().unwrap();
            LabServiceClient::new(channel).echo(request).await
        }
    }
}

/// Sends the headers of `request`, which suffice for a refusal, and returns the response's.
async fn send_unmodified(request: http::Request<Body>) -> Result<http::Response<Body>, h2::Error> {
    let address = request.uri().authority().unwrap().to_string();
    let socket = tokio::net::TcpStream::connect(address).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(socket).await?;
    tokio::spawn(connection);
    let (response, _body) = sender.send_request(request.map(drop), true)?;
    Ok(response.await?.map(|_| Body::empty()))
}

#[tokio::test]
async fn direct_refusal_is_trusted() {
    let channel = Channel::new(&start_saturated_backend().await).unwrap();
    let status = call_echo(&channel).await.unwrap_err();
    assert_eq!((status.never_ran(), channel.stats().attempts), (true, 5));
}

#[tokio::test]
async fn forwarded_refusal_is_not_trusted() {
    let backend_url = start_saturated_backend().await;
    for server_kind in [ServerKind::Tonic, ServerKind::Raincheck] {
        for channel_kind in [ChannelKind::Tonic, ChannelKind::Transparent, ChannelKind::Raincheck] {
            for copies_metadata in [false, true] {
                let effect_count = Arc::new(AtomicUsize::new(0));
                let counter = effect_count.clone();
                let backend_url = backend_url.clone();
                let handler: EchoHandler = Arc::new(move |mut request| {
                    counter.fetch_add(1, SeqCst);
                    if !copies_metadata {
                        request.metadata_mut().clear();
                    }
                    call_backend(channel_kind, backend_url.clone(), request).boxed()
                });
                let url = start_server(server_kind, Limits::default(), handler);
                let status = call_echo(&Channel::new(&url).unwrap()).await.unwrap_err();

                let case = (server_kind, channel_kind, copies_metadata, &status);
                assert_eq!(status.code(), Code::Unavailable, "{case:?}");
                assert!(status.metadata().contains_key("grpc-retry-pushback-ms"), "{case:?}");
                assert!(!status.metadata().contains_key("raincheck-refused"), "{case:?}");
                assert_eq!((status.never_ran(), effect_count.load(SeqCst)), (false, 1), "{case:?}");
            }
        }
    }
}

#[tokio::test]
async fn forwarded_refusal_names_the_refusing_method() {
    let backend = Channel::builder(&start_saturated_backend().await).attempt_limit(1);
    let backend = backend.build().unwrap();
    let handler: EchoHandler = Arc::new(move |_| {
        let mut client = LabServiceClient::new(backend.clone());
        async move { client.work(WorkRequest::default()).await.map(|_| unreachable!()) }.boxed()
    });
    let mut url = start_server(ServerKind::Raincheck, Limits::default(), handler);
    for server_kind in [ServerKind::Tonic, ServerKind::Raincheck] {
        let handler: EchoHandler = Arc::new(move |request| {
            call_backend(ChannelKind::Raincheck, url.clone(), request).boxed()
        });
        url = start_server(server_kind, Limits::default(), handler);
    }
    let status = call_echo(&Channel::new(&url).unwrap()).await.unwrap_err();
    let method = "raincheck.lab.v1.LabService/Work";
    assert_eq!(status.metadata().get("raincheck-refused-by").unwrap(), method);
    assert!(status.message().starts_with(&format!("{method} refused the call: ")), "{status:?}");
}
