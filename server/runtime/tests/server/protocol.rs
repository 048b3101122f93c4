//! Tests conformance to the gRPC over HTTP/2 specification.

use http::Method;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn non_grpc_request_gets_http_error_status() {
    let (_server, client, handlers) = start_with_default_handlers(server_builder()).await;
    for (http_method, content_type, status, cause) in [
        (Method::POST, "application/json", 415, "content-type"),
        (Method::GET, "application/grpc", 405, "POST"),
    ] {
        let response = client
            .open_with(http_method, "Echo", &[("content-type", content_type)])
            .response()
            .await;
        assert_eq!(response.http_status, status);
        assert!(response.trailer("grpc-message").unwrap().contains(cause));
    }
    let unknown = client.call("/no.Such/Service", "").response().await;
    assert_eq!((unknown.http_status, unknown.code), (200, Code::Unimplemented));
    assert!(handlers.echoed.is_empty());
    let suffixed = client.call_with("Echo", &[("content-type", "application/grpc+proto")], "");
    assert_eq!(suffixed.code().await, Code::Ok);
}

#[tokio::test]
async fn early_response_is_followed_by_no_error_reset() {
    let (server, _, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut peer = FrameClient::connect(server.address).await;
    let cases =
        [("/no.Such/Service", "9S"), ("/test.Probe/Echo", "invalid"), ("/test.Probe/Echo", "9m")];
    for (id, (path, timeout)) in stream_ids(3).zip(cases) {
        peer.send(&encode_headers(id, path, &[("grpc-timeout", timeout)])).await;
        let trailers = peer.next().await;
        let reset = peer.next().await;
        assert_eq!((trailers.kind, trailers.flags & END_STREAM), (HEADERS, END_STREAM));
        assert_eq!((reset.kind, reset.stream, &reset.payload[..]), (RST_STREAM, id, &[0; 4][..]));
    }
}

#[tokio::test]
async fn response_is_headers_data_then_trailers() {
    let (server, _, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut peer = FrameClient::connect(server.address).await;
    peer.send(
        &[encode_headers(1, "/test.Probe/Echo", &[]), encode_data(1, &encode_message("hi"), true)]
            .concat(),
    )
    .await;
    let frames = [peer.next().await, peer.next().await, peer.next().await];
    let kinds_and_flags = frames.each_ref().map(|frame| (frame.kind, frame.flags & END_STREAM));
    assert_eq!(kinds_and_flags, [(HEADERS, 0), (DATA, 0), (HEADERS, END_STREAM)]);
    assert_eq!(frames[1].payload, encode_message("hi"));
}

#[tokio::test]
async fn messages_may_span_frame_boundaries() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..200 {
        let random_size = |random: &mut fastrand::Rng| random.usize(..30_000) >> random.u32(..15);
        let message_count = random.usize(..8);
        let messages: Vec<_> =
            (0..message_count).map(|_| vec![random.u8(..); random_size(&mut random)]).collect();
        let mut body = bytes::Bytes::from_iter(messages.iter().cloned().flat_map(encode_message));
        let mut chat = client.open("Chat", &[]);
        while !body.is_empty() {
            chat.request
                .send_data(body.split_to(random_size(&mut random).min(body.len())), false)
                .unwrap();
            if random.bool() {
                tokio::task::yield_now().await;
            }
        }
        chat.request.send_data(body, true).unwrap();
        let response = chat.response().await;
        assert_eq!(
            (response.code, response.messages),
            (Code::Ok, messages.into_iter().map(Into::into).collect())
        );
    }
}

#[tokio::test]
async fn invalid_framing_never_reaches_unary_handler() {
    let (_server, client, handlers) = start_with_default_handlers(server_builder()).await;
    let encoded = encode_message("hello");
    let with_flag = |flag: u8| [&[flag], &encoded[1..]].concat();
    for body in [vec![], encoded[..3].into(), encoded[..8].into(), with_flag(1), with_flag(2)] {
        let mut call = client.open("Echo", &[]);
        call.request.send_data(body.clone().into(), true).unwrap();
        assert_eq!(call.code().await, Code::Internal, "{body:?}");
    }
    assert!(handlers.echoed.is_empty());
}

#[tokio::test]
async fn truncated_upload_is_internal_error() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let encoded = encode_message("hello");
    for truncated_length in 1..encoded.len() {
        let mut chat = client.open("Chat", &[]);
        chat.request
            .send_data([&encoded[..], &encoded[..truncated_length]].concat().into(), true)
            .unwrap();
        assert_eq!(chat.code().await, Code::Internal, "after {truncated_length} bytes");
    }
}

#[tokio::test]
async fn oversize_metadata_fails_only_its_call() {
    let (_server, client, handlers) = start_with_default_handlers(server_builder()).await;
    let large = "x".repeat(20_000);
    let mut call = client.call_with("Echo", &[("large", &large)], "");
    assert!(call.header("grpc-status").await.is_none() && handlers.echoed.is_empty());
    client.assert_serves().await;
}
