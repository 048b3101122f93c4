//! Tests what is specific to HTTP/1.1, with bytes on a socket.

use std::time::Duration;

use axum::{body::Body, routing::get};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::Status;

use crate::support::*;

const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

async fn connect_and_send(server: &TestServer, text: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    socket.write_all(text.as_bytes()).await.unwrap();
    socket
}

async fn read_until(socket: &mut TcpStream, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        let byte = with_timeout(socket.read_u8()).await;
        text.push(byte.unwrap_or_else(|_| panic!("expected {end:?} after {text:?}")).into());
    }
    text
}

async fn read_until_closed(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = with_timeout(socket.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into()
}

#[tokio::test]
async fn http1_is_off_by_default() {
    let server = start_server(server_builder().add_routes(build_routes().0.into()));
    let socket = connect_and_send(&server, "GET /hello HTTP/1.1\r\n\r\n").await;
    assert!(!read_until_closed(socket).await.contains("hello"));
}

#[tokio::test]
async fn protocol_is_detected_from_split_or_short_input() {
    let (server, _routes) = start_with_routes(server_builder());
    let mut socket = connect_and_send(&server, "P").await;
    assert!(stays_pending(socket.read_u8()).await);
    socket.write_all(b"UT /any HTTP/1.0\n\n").await.unwrap();
    assert!(read_until_closed(socket).await.starts_with("HTTP/1.0 200"));
}

#[tokio::test]
async fn pipelined_requests_are_served_in_order() {
    let (server, _routes) = start_with_routes(server_builder());
    let paths = ["/users/first", "/sized", "/status/204", "/users/last"];
    let requests = paths.map(|path| format!("GET {path} HTTP/1.1\r\n\r\n"));
    let mut socket = connect_and_send(&server, &requests.concat()).await;
    for expected in ["first", "sized", "204 No Content", "last"] {
        read_until(&mut socket, expected).await;
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn only_an_admitted_request_gets_100_continue() {
    let request = "POST /length HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 3\r\n\r\n";
    let (server, _routes) = start_with_routes(server_builder());
    let mut socket = connect_and_send(&server, request).await;
    assert_eq!(read_until(&mut socket, "\r\n\r\n").await, "HTTP/1.1 100 Continue\r\n\r\n");
    socket.write_all(b"abc").await.unwrap();
    read_until(&mut socket, "\r\n\r\n3").await;

    let (server, _routes) =
        start_with_routes(server_builder().authenticate(|_| Err(Status::unauthenticated(""))));
    let response = read_until_closed(connect_and_send(&server, request).await).await;
    assert!(response.starts_with("HTTP/1.1 401"), "{response}");
}

#[tokio::test]
async fn refused_upload_is_discarded_up_to_one_window() {
    let server = server_builder().initial_stream_window_size(1000);
    let (server, _routes) =
        start_with_routes(server.authenticate(|_| Err(Status::unauthenticated(""))));
    let mut socket =
        connect_and_send(&server, "POST /any HTTP/1.1\r\ncontent-length: 3\r\n\r\n").await;
    read_until(&mut socket, "401").await;
    socket.write_all(b"abcPOST /any HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n").await.unwrap();
    socket.write_all(&[0; 50_000]).await.unwrap();
    assert!(read_until_closed(socket).await.contains("401"));
}

#[tokio::test]
async fn malformed_request_gets_an_error_and_no_handler() {
    let (server, routes) = start_with_routes(server_builder());
    for (request, expected) in [
        (format!("GET /any HTTP/1.1\r\nname: {}\r\n\r\n", "x".repeat(20_000)), "HTTP/1.1 431"),
        (
            "GET /any HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n".into(),
            "HTTP/1.1 400",
        ),
        ("\u{16}\u{3}\u{1} is not HTTP\r\n\r\n".into(), "HTTP/1.1 400"),
    ] {
        let response = read_until_closed(connect_and_send(&server, &request).await).await;
        assert!(response.starts_with(expected), "{response}");
    }
    assert!(routes.any_requests.is_empty());
}

#[tokio::test]
async fn idle_timeout_closes_only_a_connection_that_waits_for_its_peer() {
    let (server, mut routes) =
        start_with_routes(server_builder().http1_idle_timeout(SHORT_TIMEOUT));
    let mut held = connect_and_send(&server, "GET /hold HTTP/1.1\r\n\r\n").await;
    let hold = routes.holds.next().await;
    let idle = connect_and_send(&server, "GET /hello HTTP/1.1\r\n\r\n").await;
    let stalled_body =
        connect_and_send(&server, "POST /length HTTP/1.1\r\ncontent-length: 9\r\n\r\na").await;
    let _unread = connect_and_send(&server, "GET /stream HTTP/1.1\r\n\r\n").await;
    let stream = routes.streams.next().await;
    with_timeout(async { while stream.send(Ok(vec![0; 1 << 20].into())).await.is_ok() {} }).await;
    assert!(read_until_closed(idle).await.ends_with("hello"));
    assert_eq!(read_until_closed(stalled_body).await, "");

    let mut slow_head = connect_and_send(&server, "GET /hello HTTP/1.1\r\nname: ").await;
    let trickle = async {
        while slow_head.write_all(b"x").await.is_ok() {
            tokio::time::sleep(SHORT_TIMEOUT / 10).await;
        }
    };
    with_timeout(trickle).await;
    hold.release();
    read_until(&mut held, "released").await;
}

#[tokio::test]
async fn preflight_does_not_protect_its_connection_from_eviction() {
    let (server, _routes) = start_with_routes(server_builder());
    server.update_limits(|limits| limits.max_connections = 1);
    let preflight =
        "OPTIONS /any HTTP/1.1\r\norigin: null\r\naccess-control-request-method: PUT\r\n\r\n";
    let mut socket = connect_and_send(&server, preflight).await;
    read_until(&mut socket, "200 OK").await;
    // A younger connection is not evicted.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(server.connect_http(http::Version::HTTP_11).await.get("/hello").await.status, 200);
    read_until_closed(socket).await;
}

#[tokio::test]
async fn handler_that_does_not_read_stops_the_upload() {
    let ignore_body = async |_body: Body| std::future::pending::<()>().await;
    let router = axum::Router::new().route("/", axum::routing::post(ignore_body));
    let server = start_server(server_builder().accept_http1(true).add_routes(router.into()));
    let mut socket =
        connect_and_send(&server, "POST / HTTP/1.1\r\ncontent-length: 1000000000\r\n\r\n").await;
    assert!(stays_pending(socket.write_all(&vec![0; 64 << 20])).await);
    server.wait_until(|stats| stats.buffered_bytes > 4 << 20).await;
    assert!(stays_pending(server.wait_until(|stats| stats.buffered_bytes > 6 << 20)).await);
}

#[tokio::test]
async fn drain_closes_a_connection_with_its_next_response() {
    let (mut server, mut routes) = start_with_routes(server_builder().drain_grace(TEST_TIMEOUT));
    let held = connect_and_send(&server, "GET /hold HTTP/1.1\r\n\r\n").await;
    let hold = routes.holds.next().await;
    let mut idle = connect_and_send(&server, "GET /hello HTTP/1.1\r\n\r\n").await;
    read_until(&mut idle, "hello").await;
    server.begin_drain();
    assert_eq!(read_until_closed(idle).await, "");
    hold.release();
    let response = read_until_closed(held).await;
    assert!(response.contains("connection: close") && response.ends_with("released"), "{response}");
    server.wait_for_exit().await;
}

#[tokio::test]
async fn upgraded_connection_is_counted_until_it_closes() {
    let upgrade = async |request: http::Request<Body>| {
        tokio::spawn(async {
            let upgraded = hyper::upgrade::on(request).await.unwrap();
            let (mut reader, mut writer) = tokio::io::split(TokioIo::new(upgraded));
            tokio::io::copy(&mut reader, &mut writer).await
        });
        (http::StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "echo")])
    };
    let router = axum::Router::new().route("/", get(upgrade));
    let server = start_server(server_builder().accept_http1(true).add_routes(router.into()));
    let request = "GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\nearly";
    let mut socket = connect_and_send(&server, request).await;
    assert!(read_until(&mut socket, "early").await.starts_with("HTTP/1.1 101"));
    socket.write_all(b"late").await.unwrap();
    read_until(&mut socket, "late").await;
    server.wait_until_idle().await;
    assert_eq!(server.control.stats().connections, 1);
    drop(socket);
    server.wait_until(|stats| stats.connections == 0).await;
}
