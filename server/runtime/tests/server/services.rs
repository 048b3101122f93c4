//! Tests the features of tonic's server API, with generated services.

use bytes::Bytes;
use raincheck::{Error, Handlers, Mark, RequestExt};
use raincheck_proto::lab::{
    lab_service_client::LabServiceClient,
    lab_service_server::{LabService, LabServiceServer},
    *,
};
use tonic::{Code, Request, Response, Status, codec::CompressionEncoding, service::Routes};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::util::MapRequestLayer;

use crate::support::*;

/// Echoes the request, and returns the peer address in the `peer` metadata.
struct EchoLab;

#[tonic::async_trait]
impl LabService for EchoLab {
    async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
        let peer = format!("{:?}", request.remote_addr().map(|address| address.ip()));
        let mut response = Response::new(EchoResponse { body: request.into_inner().body });
        response.metadata_mut().insert("peer", peer.parse().unwrap());
        Ok(response)
    }

    async fn work(&self, _: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        std::future::pending().await
    }

    async fn postpone(
        &self,
        _: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        Err(Status::unimplemented(""))
    }

    async fn release(
        &self,
        _: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        Err(Status::unimplemented(""))
    }
}

fn echo_request() -> EchoRequest {
    EchoRequest { body: Bytes::from("hello ".repeat(1000)) }
}

#[tokio::test]
async fn compression_and_peer_address_are_supported() {
    for (encoding, name) in
        [(CompressionEncoding::Gzip, "gzip"), (CompressionEncoding::Zstd, "zstd")]
    {
        let service =
            LabServiceServer::new(EchoLab).accept_compressed(encoding).send_compressed(encoding);
        let server = start_server(server_builder().add_service(service));
        let client = LabServiceClient::new(server.channel().await);
        let response = client
            .send_compressed(encoding)
            .accept_compressed(encoding)
            .echo(echo_request())
            .await
            .unwrap();
        assert_eq!(response.metadata().get("grpc-encoding").unwrap(), name);
        assert_eq!(response.metadata().get("peer").unwrap(), "Some(127.0.0.1)");
        assert_eq!(response.into_inner().body, echo_request().body);
    }
}

#[tokio::test]
async fn interceptors_and_layers_run_in_order_and_can_postpone() {
    let (send_to_test, mut holds) = output_channel();
    let tag_layer = |name: &'static str| {
        MapRequestLayer::new(move |mut request: http::Request<tonic::body::Body>| {
            request.headers_mut().append("order", name.parse().unwrap());
            request
        })
    };
    let service = LabServiceServer::with_interceptor(EchoLab, move |request: Request<()>| {
        assert_eq!(
            request.metadata().get_all("order").iter().collect::<Vec<_>>(),
            ["outer", "inner"]
        );
        send_to_test(request.postpone()?);
        Ok(request)
    });
    let server = start_server(
        server_builder().layer(tag_layer("outer")).add_service(service).layer(tag_layer("inner")),
    );
    let mut client = LabServiceClient::new(server.channel().await);
    let mut response = std::pin::pin!(client.echo(echo_request()));
    assert!(stays_pending(&mut response).await);
    holds.next().await.release();
    assert_eq!(
        with_timeout(response).await.unwrap().metadata().get("peer").unwrap(),
        "Some(127.0.0.1)"
    );
}

#[tokio::test]
async fn layer_error_becomes_status() {
    let timeout = tower::timeout::TimeoutLayer::new(std::time::Duration::from_millis(1));
    let server =
        start_server(server_builder().layer(timeout).add_service(LabServiceServer::new(EchoLab)));
    let status = LabServiceClient::new(server.channel().await)
        .work(WorkRequest::default())
        .await
        .unwrap_err();
    assert_eq!(status.message(), "request timed out");
}

#[tokio::test]
async fn routes_and_optional_services_are_served() {
    let routes = Routes::new(LabServiceServer::new(EchoLab));
    let server = start_server(
        server_builder().add_routes(routes).add_optional_service(None::<ClosureService>),
    );
    LabServiceClient::new(server.channel().await).echo(echo_request()).await.unwrap();
    assert_eq!(server.connect().await.call("Echo", "").code().await, Code::Unimplemented);
}

#[tokio::test]
async fn server_accepts_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("grpc.sock");
    let incoming = tokio_stream::wrappers::UnixListenerStream::new(
        tokio::net::UnixListener::bind(&path).unwrap(),
    );
    tokio::spawn(
        server_builder().add_service(LabServiceServer::new(EchoLab)).serve_with_incoming(incoming),
    );
    let mut client = LabServiceClient::connect(format!("unix://{}", path.display())).await.unwrap();
    assert_eq!(client.echo(echo_request()).await.unwrap().metadata().get("peer").unwrap(), "None");
}

#[tokio::test]
async fn in_memory_connection_is_served_until_closed() {
    let (client_io, server_io) = tokio::io::duplex(1000);
    let incoming = tokio_stream::once(Ok::<_, std::io::Error>(server_io));
    let serving = tokio::spawn(
        server_builder().add_service(default_service().0).serve_with_incoming(incoming),
    );
    let client = RawClient::from_io(client_io, 65_535).await;
    assert_eq!(client.call("Echo", vec![0; 1 << 20]).code().await, Code::Ok);
    client.connection.abort();
    with_timeout(serving).await.unwrap().unwrap();
}

#[tokio::test]
async fn health_reports_per_service_status() {
    let server = start_server(server_builder().add_service(LabServiceServer::new(EchoLab)));
    let mut health = HealthClient::new(server.channel().await);
    let health_request = |service: &str| HealthCheckRequest { service: service.into() };
    assert_eq!(
        health
            .check(health_request(lab_service_server::SERVICE_NAME))
            .await
            .unwrap()
            .get_ref()
            .status,
        1
    );
    assert_eq!(health.check(health_request("later")).await.unwrap_err().code(), Code::NotFound);

    let mut watch = health.watch(health_request("later")).await.unwrap().into_inner();
    let mut next_status =
        async || with_timeout(watch.message()).await.unwrap().unwrap().status().as_str_name();
    assert_eq!(next_status().await, "SERVICE_UNKNOWN");
    server.control.set_service_serving("later", true);
    assert_eq!(next_status().await, "SERVING");
    server.control.set_serving(false);
    assert_eq!(next_status().await, "NOT_SERVING");
}

#[tokio::test]
async fn reflection_serves_v1_and_v1alpha_past_unknown_names() {
    let server = start_server(
        server_builder()
            .add_service(LabServiceServer::new(EchoLab))
            .reflection(FILE_DESCRIPTOR_SET),
    );
    macro_rules! list_services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                server_reflection_client::*, server_reflection_request::*,
                server_reflection_response::*, *,
            };
            let requests = [
                MessageRequest::FileContainingSymbol("no.Such".into()),
                MessageRequest::FileByFilename("no_such.proto".into()),
                MessageRequest::ListServices(String::new()),
            ]
            .map(|request| ServerReflectionRequest {
                host: String::new(),
                message_request: Some(request),
            });
            let mut client = ServerReflectionClient::new(server.channel().await);
            let responses =
                client.server_reflection_info(tokio_stream::iter(requests.clone())).await;
            let mut responses = responses.unwrap().into_inner();
            for request in &requests[..2] {
                let response = responses.message().await.unwrap().unwrap();
                assert_eq!(response.original_request.as_ref(), Some(request));
                let Some(MessageResponse::ErrorResponse(error)) = response.message_response else {
                    panic!("expected an error response, got {response:?}");
                };
                assert_eq!(error.error_code, Code::NotFound as i32);
            }
            format!("{:?}", responses.message().await)
        }};
    }
    for listing in [list_services!(v1), list_services!(v1alpha)] {
        assert!(
            listing.contains("raincheck.lab.v1.LabService")
                && listing.contains("grpc.health.v1.Health")
        );
    }
}

#[tokio::test]
async fn startup_error_names_invalid_setting_or_bound_port() {
    let running_server = start_server(server_builder());
    for (server, cause) in [
        (server_builder().handlers(Handlers::Fixed(0)), "handler thread"),
        (server_builder().io_threads(0), "I/O thread"),
        (server_builder().thread_stack_size(1), "thread_stack_size"),
        (server_builder().max_frame_size(1), "frame size"),
        (server_builder().limits(raincheck::Limits { queue: 0, ..Default::default() }), "queue"),
        (server_builder().mark("no.Such/Method", Mark::Inline), "no.Such"),
        (server_builder().mark("grpc.health.v1.Health/check", Mark::Inline), "Health/check"),
    ] {
        let error = server.serve("127.0.0.1:0".parse().unwrap()).await.unwrap_err();
        assert!(matches!(&error, Error::InvalidSetting(text) if text.contains(cause)), "{error}");
    }
    assert!(matches!(server_builder().serve(running_server.address).await, Err(Error::Listen(..))));
}
