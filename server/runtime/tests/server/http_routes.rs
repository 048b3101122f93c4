//! Tests plain HTTP routes, over both HTTP versions.

use std::{sync::Arc, time::Duration};

use axum::routing::get;
use bytes::Bytes;
use http::Version;
use http_body_util::BodyExt;
use raincheck::{Caller, ClientCertificates, Limits, Mark, rustls};
use tokio::net::TcpStream;
use tonic::Status;

use crate::{access::TestCa, support::*};

#[tokio::test]
async fn routes_and_grpc_share_a_port() {
    let (service, _handlers) = default_service();
    let (server, _routes) = start_with_routes(server_builder().add_closure_service(service));
    server.connect().await.assert_serves().await;
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        let response = client.get("/hello").await;
        assert_eq!((response.status, &response.body[..]), (200, &b"hello"[..]));
        assert!(response.get_header("date").is_some());
        assert_eq!(response.get_header("keep-alive").is_some(), version == Version::HTTP_11);
        let head = client.send("HEAD /hello", &[], ()).await;
        assert_eq!((head.get_header("content-length"), head.body.len()), (Some("5"), 0));
        assert_eq!(client.get("/users/7?query").await.body, "7");
        for (path, expected) in
            [("/status/204", 204), ("/status/418", 418), ("/missing", 404), ("/panic", 500)]
        {
            assert_eq!(client.get(path).await.status, expected, "{version:?} {path}");
        }
        assert_eq!(client.send("HEAD /panic", &[], ()).await.status, 500);
        assert_eq!(client.get("/hello").await.status, 200);
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn alpn_offers_http1_only_if_it_is_accepted() {
    let ca = TestCa::new();
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add_parsable_certificates(raincheck_wire::tls::read_certificates(&ca.path("ca")).unwrap());
    let connect = async |server: &TestServer, protocol: &str| {
        let provider = raincheck_wire::tls::find_crypto_provider().unwrap();
        let builder = rustls::ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_root_certificates(roots.clone()).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let socket = TcpStream::connect(server.address).await.unwrap();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        connector.connect("localhost".try_into().unwrap(), socket).await
    };
    let builder = || server_builder().tls_config(ca.tls(ClientCertificates::Ignored));
    let (server, _routes) = start_with_routes(builder());
    for (version, protocol) in HTTP_VERSIONS.into_iter().zip(["http/1.1", "h2"]) {
        let mut client =
            HttpClient::from_io(connect(&server, protocol).await.unwrap(), version).await;
        assert_eq!(client.send("POST /length", &[], vec![0; 300_000]).await.body, "300000");
    }
    connect(&start_server(builder()), "http/1.1").await.unwrap_err();
}

#[tokio::test]
async fn bodies_larger_than_every_window_arrive_intact() {
    let (server, _routes) = start_with_routes(server_builder().initial_stream_window_size(65_535));
    let expected: Bytes = (0..251).collect::<Vec<u8>>().repeat(25_000).into();
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        assert!(client.send("POST /echo", &[], expected.clone()).await.body == expected);
        let response = client.send("POST /length", &[], expected.clone()).await;
        assert_eq!(response.body, expected.len().to_string());
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn chunks_are_forwarded_as_they_arrive() {
    let (server, _routes) = start_with_routes(server_builder());
    for version in HTTP_VERSIONS {
        let (sender, body) = new_streaming_body();
        let mut client = server.connect_http(version).await;
        let mut response = client.start("POST /echo", &[], body).await.await;
        for chunk in ["a", "bc"] {
            sender.send(Ok(chunk.into())).await.unwrap();
            let frame = with_timeout(response.frame()).await.unwrap().unwrap();
            assert_eq!(frame.into_data().unwrap(), chunk);
        }
        drop(sender);
        assert_eq!(HttpResponse::collect(response).await.body, "");
    }
}

#[tokio::test]
async fn failed_body_is_not_reported_as_complete() {
    let (server, mut routes) = start_with_routes(server_builder());
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        let response = client.start("GET /stream", &[], ()).await.await;
        routes.streams.next().await.send(Err(std::io::Error::other("injected"))).await.unwrap();
        with_timeout(response.collect()).await.unwrap_err();
    }
}

#[tokio::test]
async fn disconnect_cancels_the_handler() {
    let (server, mut routes) = start_with_routes(server_builder());
    for version in HTTP_VERSIONS {
        drop(server.connect_http(version).await.start("GET /stream", &[], ()).await.await);
        with_timeout(routes.streams.next().await.closed()).await;
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn hold_delays_or_fails_the_response() {
    let (server, mut routes) = start_with_routes(server_builder());
    for version in HTTP_VERSIONS {
        let mut client = server.connect_http(version).await;
        let mut response = client.start("GET /hold", &[], ()).await;
        let hold = routes.holds.next().await;
        assert!(stays_pending(&mut response).await);
        hold.release();
        assert_eq!(HttpResponse::collect(response.await).await.body, "released");

        let response = client.start("GET /hold", &[], ()).await;
        routes.holds.next().await.fail(Status::data_loss("the sync failed"));
        let response = HttpResponse::collect(response.await).await;
        assert_eq!((response.status, &response.body[..]), (500, &b"the sync failed\n"[..]));
    }
}

#[tokio::test]
async fn timeout_is_reported_as_504() {
    let (server, _routes) = start_with_routes(server_builder().timeout(Duration::from_millis(50)));
    for version in HTTP_VERSIONS {
        assert_eq!(server.connect_http(version).await.get("/hold").await.status, 504);
    }
}

#[tokio::test]
async fn refusal_has_status_and_retry_after() {
    for version in HTTP_VERSIONS {
        let (server, mut routes) = start_with_routes(server_builder());
        server.update_limits(|limits| {
            limits.max_in_flight = 1;
            limits.quotas = vec!["rate=1/h,method=http/users".parse().unwrap()];
        });
        let mut client = server.connect_http(version).await;
        assert_eq!(client.get("/users/1").await.status, 200);
        let response = client.get("/users/2").await;
        assert_eq!(
            (response.status, response.get_header("raincheck-refused")),
            (429, Some("quota"))
        );
        assert!(response.get_header("retry-after").unwrap().parse::<u32>().unwrap() > 3000);

        let mut other_client = server.connect_http(version).await;
        let _held = other_client.start("GET /hold", &[], ()).await;
        let _hold = routes.holds.next().await;
        // Only a request that needed a preflight shows that its origin is allowed.
        for (content_type, expected_origin) in
            [("application/json", Some("https://a.test")), ("text/plain", None)]
        {
            let headers = [("origin", "https://a.test"), ("content-type", content_type)];
            let response = client.send("POST /any", &headers, vec![0; 10_000]).await;
            assert_eq!((response.status, response.get_header("retry-after")), (503, Some("1")));
            assert_eq!(response.get_header("access-control-allow-origin"), expected_origin);
            assert!(response.body.starts_with(b"overloaded"));
        }
        assert!(routes.any_requests.is_empty());
    }
}

#[tokio::test]
async fn refusal_without_window_leaves_the_connection_usable() {
    let (server, _routes) =
        start_with_routes(server_builder().authenticate(|_| Err(Status::unauthenticated("no"))));
    let socket = TcpStream::connect(server.address).await.unwrap();
    let (mut client, connection) = h2::client::Builder::new()
        .initial_window_size(0)
        .handshake::<_, Bytes>(socket)
        .await
        .unwrap();
    tokio::spawn(connection);
    for _ in 0..3 {
        let request = http::Request::post("http://localhost/any").body(()).unwrap();
        let (response, mut body) = client.send_request(request, false).unwrap();
        match with_timeout(response).await {
            Ok(response) => assert_eq!(response.status(), 401),
            Err(error) => assert_eq!(error.reason(), Some(h2::Reason::CANCEL)),
        }
        let _ = body.send_data("late".into(), true);
    }
}

#[tokio::test]
async fn unauthenticated_preflight_reaches_cors_layer_but_no_route() {
    let (router, routes) = build_routes();
    let server = server_builder().accept_http1(true).authenticate(|head| {
        match head.headers.get("authorization") {
            Some(_) => Ok(Caller::new("ann")),
            None => Err(Status::unauthenticated("no token")),
        }
    });
    let server_with_cors = start_server(
        server.layer(tower_http::cors::CorsLayer::permissive()).add_routes(router.clone().into()),
    );
    let server =
        server_builder().accept_http1(true).authenticate(|_| Err(Status::unauthenticated("")));
    let server_without_cors = start_server(server.add_routes(router.fallback(async || "").into()));
    let preflight = [("origin", "https://a.test"), ("access-control-request-method", "PUT")];
    for version in HTTP_VERSIONS {
        let mut client = server_with_cors.connect_http(version).await;
        assert_eq!(client.get("/any").await.status, 401);
        assert_eq!(client.send("OPTIONS /any", &[], ()).await.status, 401);
        assert_eq!(client.send("GET /hello", &[("authorization", "x")], ()).await.status, 200);
        let response = client.send("OPTIONS /any", &preflight, ()).await;
        assert_eq!(
            (response.status, response.get_header("access-control-allow-origin")),
            (200, Some("*"))
        );
        let mut client = server_without_cors.connect_http(version).await;
        for request in ["OPTIONS /any", "OPTIONS /a.B/C"] {
            assert_eq!(client.send(request, &preflight, ()).await.status, 404);
        }
    }
    assert!(routes.any_requests.is_empty());
}

#[tokio::test]
async fn plain_request_never_runs_a_grpc_handler() {
    let (service, handlers) = default_service();
    let builder = || server_builder().accept_http1(true);
    let named = start_server(builder().add_service(service.clone()));
    let unnamed = start_server(builder().add_routes(tonic::service::Routes::new(service)));
    let preflight = [("origin", "https://a.test"), ("access-control-request-method", "POST")];
    for (server, version) in [&named, &unnamed]
        .into_iter()
        .flat_map(|server| HTTP_VERSIONS.map(|version| (server, version)))
    {
        let mut client = server.connect_http(version).await;
        for headers in [&[][..], &[("content-type", "Text/Plain; charset=utf-8")]] {
            assert_eq!(
                client.send("POST /test.Probe/Echo", headers, encode_message("a")).await.status,
                415
            );
        }
        assert_ne!(client.send("OPTIONS /test.Probe/Hold", &preflight, ()).await.status, 200);
        assert!([404, 415].contains(&client.get("/").await.status));
    }
    let mut client = named.connect_http(Version::HTTP_11).await;
    let native = client.send(
        "POST /test.Probe/Echo",
        &[("content-type", "application/grpc")],
        encode_message("a"),
    );
    assert_eq!(native.await.status, 505);
    assert!(handlers.echoed.is_empty() && handlers.holds.is_empty());
}

#[tokio::test]
async fn metrics_group_paths_and_limit_their_labels() {
    let admin = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let admin_address = admin.local_addr().unwrap();
    let router = build_routes().0.route("/{name}/page", get(async || ()));
    let server = server_builder().admin(admin).mark("http/users/admin", Mark::Inline);
    let server = start_server(server.add_routes(router.into()));
    let mut client = server.connect_http(Version::HTTP_2).await;
    for path in ["/users/1", "/users/2", "/users/admin", "/status/200", "/status/503", "/missing"] {
        client.get(path).await;
    }
    for index in 0..100 {
        client.get(&format!("/name{index}/page")).await;
    }
    server.wait_until_idle().await;
    let socket = TcpStream::connect(admin_address).await.unwrap();
    let mut admin_client = HttpClient::from_io(socket, Version::HTTP_11).await;
    let metrics = admin_client.send("GET /metrics", &[("host", "localhost")], ()).await.body;
    let counts: Vec<_> = str::from_utf8(&metrics)
        .unwrap()
        .lines()
        .filter(|line| line.starts_with("rpc_server_call_duration_seconds_count"))
        .collect();
    for (method, code, count) in [
        ("http/users", "OK", 2),
        ("http/users/admin", "OK", 1),
        ("http/status", "UNAVAILABLE", 1),
        ("_OTHER", "NOT_FOUND", 1),
    ] {
        let is_expected = |line: &&str| {
            line.contains(&format!("\"{method}\""))
                && line.contains(&format!("\"{code}\""))
                && line.ends_with(&format!(" {count}"))
        };
        assert!(counts.iter().any(is_expected), "{method} {code}: {counts:#?}");
    }
    assert_eq!(
        counts.iter().filter(|line| line.contains("\"http/") && line.contains("\"OK\"")).count(),
        64
    );
}

#[tokio::test]
async fn drain_finishes_requests_and_streams() {
    for version in HTTP_VERSIONS {
        let (mut server, mut routes) =
            start_with_routes(server_builder().drain_grace(TEST_TIMEOUT));
        let mut clients = [server.connect_http(version).await, server.connect_http(version).await];
        let held = clients[0].start("GET /hold", &[], ()).await;
        let hold = routes.holds.next().await;
        let streamed = clients[1].start("GET /stream", &[], ()).await.await;
        server.begin_drain();
        server.wait_until_listener_closed().await;
        hold.release();
        routes.streams.next().await.send(Ok("late".into())).await.unwrap();
        assert_eq!(HttpResponse::collect(held.await).await.body, "released");
        assert_eq!(HttpResponse::collect(streamed).await.body, "late");
        drop(clients);
        server.wait_for_exit().await;
    }
}

#[tokio::test]
async fn slow_upload_keeps_its_default_timeout() {
    let limits = Limits { default_timeout: Duration::from_millis(1500), ..Limits::default() };
    let (server, _routes) = start_with_routes(server_builder().limits(limits));
    let upload = async |version| {
        let (sender, body) = new_streaming_body();
        sender.send(Ok("start".into())).await.unwrap();
        let mut client = server.connect_http(version).await;
        HttpResponse::collect(client.start("POST /length", &[], body).await.await).await.status
    };
    assert_eq!(futures_util::future::join_all(HTTP_VERSIONS.map(upload)).await, [504; 2]);
}
