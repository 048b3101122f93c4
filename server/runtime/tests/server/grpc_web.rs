//! Tests gRPC-Web, built in and with `tonic-web`, over both HTTP versions.

use std::sync::atomic::Ordering::SeqCst;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http::Version;
use http_body_util::BodyExt;
use raincheck::{Caller, Server};
use tonic::{Status, service::LayerExt};
use tonic_web::{GrpcWebClientService, GrpcWebLayer};
use tower::{ServiceBuilder, ServiceExt};
use tower_http::cors::CorsLayer;

use crate::support::*;

const ORIGIN: &str = "https://app.test";
const BINARY: [(&str, &str); 2] =
    [("content-type", "application/grpc-web+proto"), ("origin", ORIGIN)];
const TEXT: [(&str, &str); 1] = [("content-type", "application/grpc-web-text")];
const ECHO: &str = "POST /test.Probe/Echo";
const OK_TRAILERS: &[u8] = b"\x80\0\0\0\x0fgrpc-status:0\r\n";

fn authenticate_by_default(server: Server) -> Server {
    server.authenticate(|head| {
        match head.method == http::Method::POST && !head.headers.contains_key("anonymous") {
            true => Ok(Caller::new("ann")),
            false => Err(Status::unauthenticated("no token")),
        }
    })
}

/// Starts a server with the built-in support, one with layers, and one with a wrapped service.
fn start_each_kind() -> [(TestServer, DefaultHandlers); 3] {
    let builder = || authenticate_by_default(server_builder().accept_http1(true));
    let cors = CorsLayer::very_permissive();
    let [built_in, layered, wrapped] = [(); 3].map(|()| default_service());
    let layers = ServiceBuilder::new().layer(cors.clone()).layer(GrpcWebLayer::new()).into_inner();
    [
        (start_server(builder().grpc_web([ORIGIN]).add_closure_service(built_in.0)), built_in.1),
        (
            start_server(
                builder().layer(cors).layer(GrpcWebLayer::new()).add_closure_service(layered.0),
            ),
            layered.1,
        ),
        (start_server(builder().add_service(layers.named_layer(wrapped.0))), wrapped.1),
    ]
}

/// Each frame is encoded separately, so padding can follow any group.
fn decode_text(text: &[u8]) -> Vec<u8> {
    text.chunks(4).flat_map(|group| STANDARD.decode(group).unwrap()).collect()
}

fn assert_page_can_read_status(response: &HttpResponse, expected_status: &str) {
    assert_eq!((response.status, response.get_header("grpc-status")), (200, Some(expected_status)));
    assert_eq!(response.get_header("content-type"), Some("application/grpc-web+proto"));
    assert_eq!(response.get_header("access-control-allow-origin"), Some(ORIGIN));
    assert!(response.get_header("access-control-expose-headers").unwrap().contains("grpc-status"));
}

#[tokio::test]
async fn unary_call_works_in_binary_and_text() {
    for (server, _handlers) in start_each_kind() {
        for version in HTTP_VERSIONS {
            let mut client = server.connect_http(version).await;
            let preflight = [
                ("origin", ORIGIN),
                ("access-control-request-method", "POST"),
                ("access-control-request-headers", "x-token"),
            ];
            let response = client.send("OPTIONS /test.Probe/Echo", &preflight, ()).await;
            assert!(response.status < 300);
            assert_eq!(response.get_header("access-control-allow-origin"), Some(ORIGIN));
            assert_eq!(response.get_header("access-control-allow-headers"), Some("x-token"));

            for message in [0, 1, 2, 300_000].map(|length| encode_message(vec![7; length])) {
                let expected = [&message[..], OK_TRAILERS].concat();
                let response = client.send(ECHO, &BINARY, message.clone()).await;
                assert!(response.body == expected, "{version:?}");
                assert_eq!(response.get_header("access-control-allow-origin"), Some(ORIGIN));
                let text = STANDARD.encode(&message[..1]) + &STANDARD.encode(&message[1..]);
                let response = client.send(ECHO, &TEXT, text).await;
                assert_eq!(
                    response.get_header("content-type"),
                    Some("application/grpc-web-text+proto")
                );
                assert!(decode_text(&response.body) == expected, "{version:?}");
            }
        }
        server.connect().await.assert_serves().await;
        server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn page_can_read_status_that_the_server_decides() {
    for (server, mut handlers) in start_each_kind() {
        for version in HTTP_VERSIONS {
            let mut client = server.connect_http(version).await;
            let response =
                client.start("POST /test.Probe/Hold", &BINARY, encode_message("a")).await;
            handlers.holds.next().await.fail(Status::data_loss("the sync failed"));
            let response = HttpResponse::collect(response.await).await;
            assert_eq!(response.get_header("grpc-status"), Some("15"));
            assert_eq!(response.get_header("access-control-allow-origin"), Some(ORIGIN));

            let headers = [BINARY[0], BINARY[1], ("anonymous", "")];
            assert_page_can_read_status(
                &client.send(ECHO, &headers, encode_message("a")).await,
                "16",
            );
        }
        server.update_limits(|limits| limits.quotas = vec!["rate=1/h".parse().unwrap()]);
        server.connect().await.assert_serves().await;
        for version in HTTP_VERSIONS {
            let response =
                server.connect_http(version).await.send(ECHO, &BINARY, encode_message("a")).await;
            assert_page_can_read_status(&response, "8");
            assert_eq!(response.get_header("raincheck-refused"), Some("quota"));
        }
    }
}

#[tokio::test]
async fn client_of_tonic_web_reads_stream_and_its_deadline() {
    let (server, _, _handlers) =
        start_with_default_handlers(server_builder().grpc_web([ORIGIN])).await;
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        let (sender, body) = new_streaming_body();
        sender.send(Ok(encode_message("first"))).await.unwrap();
        let headers = [BINARY[0], ("grpc-timeout", "1S")];
        let mut response = Some(client.start("POST /test.Probe/Chat", &headers, body).await.await);
        let replay =
            tower::service_fn(|_| std::future::ready(Ok::<_, Status>(response.take().unwrap())));
        let decoded =
            GrpcWebClientService::new(replay).oneshot(http::Request::new(())).await.unwrap();
        let body = with_timeout(decoded.collect()).await.unwrap();
        assert_eq!(body.trailers().unwrap()["grpc-status"], "4");
        assert_eq!(body.to_bytes(), encode_message("first"));
    }
}

#[tokio::test]
async fn text_body_may_be_split_anywhere_but_must_be_base64() {
    let (server, _, _handlers) =
        start_with_default_handlers(server_builder().grpc_web([ORIGIN])).await;
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        let (sender, body) = new_streaming_body();
        let response = client.start(ECHO, &TEXT, body).await;
        for byte in STANDARD.encode(encode_message("abc")).bytes() {
            sender.send(Ok(Bytes::from(vec![byte]))).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        drop(sender);
        let body = HttpResponse::collect(response.await).await.body;
        assert!(decode_text(&body).starts_with(&encode_message("abc")));
        let response = client.send(ECHO, &TEXT, "?not base64").await;
        assert!(response.get_header("grpc-message").unwrap().contains("base64"));
    }
}

#[tokio::test]
async fn other_origins_reach_no_handler() {
    let server = server_builder().grpc_web(["HTTPS://App.test:443/", "http://[::1]:8080"]);
    let (server, _, handlers) = start_with_default_handlers(server).await;
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        // The last is a page whose host name was rebound to the server.
        for origin in ["https://app.test.evil.test", "http://app.test", "null", "http://localhost"]
        {
            let preflight = [("origin", origin), ("access-control-request-method", "POST")];
            for response in [
                client.send("OPTIONS /test.Probe/Echo", &preflight, ()).await,
                client.send(ECHO, &[BINARY[0], ("origin", origin)], encode_message("a")).await,
            ] {
                assert_eq!(
                    (response.status, response.get_header("access-control-allow-origin")),
                    (403, None)
                );
            }
        }
    }
    assert!(handlers.echoed.is_empty());
    for origin in [ORIGIN, "http://[::1]:8080"] {
        let mut client = server.connect_http(Version::HTTP_11).await;
        assert_eq!(
            client.send(ECHO, &[BINARY[0], ("origin", origin)], encode_message("a")).await.status,
            200
        );
    }
}

#[tokio::test]
async fn other_origin_cannot_pass_with_another_content_type() {
    let (service, handlers) = default_service();
    let routes = tonic::service::Routes::new(service);
    let server = start_server(server_builder().grpc_web([ORIGIN]).add_routes(routes));
    let mut client = server.connect_http(Version::HTTP_2).await;
    for content_type in ["application/grpc", "application/octet-stream"] {
        let headers = [("content-type", content_type), ("origin", "http://localhost")];
        assert_eq!(client.send(ECHO, &headers, encode_message("a")).await.status, 403);
    }
    assert!(handlers.echoed.is_empty());
}

#[tokio::test]
async fn text_request_counts_against_the_memory_budget() {
    let limits = raincheck::Limits { max_buffered_bytes: 6 << 20, ..Default::default() };
    let (server, _, _handlers) =
        start_with_default_handlers(server_builder().limits(limits).grpc_web([ORIGIN])).await;
    // Within tonic's limit once it is decoded.
    let text = STANDARD.encode(encode_message(vec![0; 4_000_000]));
    let response = server.connect_http(Version::HTTP_2).await.send(ECHO, &TEXT, text).await;
    assert_eq!(response.get_header("grpc-status"), Some("8"));
}

#[tokio::test]
async fn invalid_origin_is_an_error_that_names_it() {
    for (origin, expected) in [
        ("*", "wildcard"),
        ("https://*.a.test", "wildcard"),
        ("null", "no scheme"),
        ("a.test:80", "no scheme"),
        ("", "not a URL"),
        ("https://a.test/app", "has a path"),
        ("https://ann@a.test", "user name"),
        ("https://a.test:99999", "invalid port"),
        ("https://bücher.test", "Punycode"),
    ] {
        let serve = server_builder().grpc_web([origin]).serve("127.0.0.1:0".parse().unwrap());
        let error = with_timeout(serve).await.unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(&format!("{origin:?}")), "{error}");
    }
}

#[tokio::test]
async fn grpc_web_is_off_by_default_and_keeps_direct_dispatch() {
    let (service, _handlers) = default_service();
    let server = start_server(server_builder().add_generated_service(service.clone()));
    let response =
        server.connect_http(Version::HTTP_2).await.send(ECHO, &BINARY, encode_message("a")).await;
    assert_eq!(response.status, 415);

    let server =
        start_server(server_builder().grpc_web([ORIGIN]).add_generated_service(service.clone()));
    let mut peer = FrameClient::connect(server.address).await;
    let call =
        [encode_headers(1, "/test.Probe/Echo", &[]), encode_data(1, &encode_message("a"), true)];
    peer.send(&call.concat()).await;
    assert_eq!([peer.next().await.kind, peer.next().await.kind], [HEADERS, DATA]);
    let response =
        server.connect_http(Version::HTTP_11).await.send(ECHO, &BINARY, encode_message("a")).await;
    assert!(response.body.ends_with(OK_TRAILERS));
    assert_eq!(service.tower_call_count.load(SeqCst), 0);
}
