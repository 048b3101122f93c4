//! Tests connection lifetime, and traffic patterns that make other servers close connections.

use std::time::Duration;

use bytes::Bytes;
use raincheck::Mark;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn cancel_response_race_keeps_other_streams_open() {
    let (server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut unrelated_call = client.open("Chat", &[]);
    for iteration in 0..200 {
        let mut calls: Vec<_> = (0..500).map(|_| client.call("Echo", "racing")).collect();
        for _ in 0..=iteration % 8 {
            tokio::task::yield_now().await;
        }
        calls.iter_mut().for_each(RawCall::cancel);
        unrelated_call.send("ping");
        assert_eq!(unrelated_call.message().await.unwrap(), "ping");
    }
    drop(unrelated_call);
    server.wait_until_idle().await;
}

#[tokio::test]
async fn rapid_resets_leak_no_resources() {
    let (server, unrelated_call, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut peer = FrameClient::connect(server.address).await;
    let calls =
        stream_ids(20_000).map(|id| [encode_headers(id, "/a.B/C", &[]), encode_reset(id)].concat());
    tokio::join!(peer.send_and_ping(calls.flatten().collect()), unrelated_call.assert_serves());
    server.wait_until_idle().await;
}

#[tokio::test]
async fn late_request_bodies_keep_connection_open() {
    let (server, _, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut peer = FrameClient::connect(server.address).await;
    let malformed = |id| encode_headers(id, "/a.B/C", &[("grpc-timeout", "invalid")]);
    peer.send_and_ping(stream_ids(5000).flat_map(malformed).collect()).await;
    peer.send_and_ping(
        stream_ids(5000).flat_map(|id| encode_data(id, &encode_message("late"), true)).collect(),
    )
    .await;
}

#[tokio::test]
async fn queued_requests_release_connection_window() {
    let server = server_builder()
        .initial_connection_window_size(65_535)
        .mark("test.Probe/Chat", Mark::Critical);
    let (server, client, mut handlers) = start_with_default_handlers(server).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let calls: Vec<_> =
        (0..200).map(|_| client.call("Echo", vec![7; 256 << 10]).response()).collect();
    server.wait_until(|stats| stats.queued == 200).await;
    assert_eq!(client.call("Chat", vec![7; 1 << 20]).code().await, Code::Ok);
    drop(block);
    for response in futures_util::future::join_all(calls).await {
        assert_eq!((response.code, response.messages[0].len()), (Code::Ok, 256 << 10));
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn one_byte_data_frames_keep_connection_open() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let calls: Vec<_> = (0..5000)
        .map(|_| {
            let mut call = client.open("Echo", &[]);
            for byte in encode_message("x") {
                call.request.send_data(vec![byte].into(), false).unwrap();
            }
            call.request.send_data(Bytes::new(), true).unwrap();
            call
        })
        .collect();
    server.wait_until(|stats| stats.queued == 5000).await;
    drop(block);
    for call in calls {
        assert_eq!(call.response().await.messages, ["x"]);
    }
}

#[tokio::test]
async fn max_connection_age_closes_after_calls_finish() {
    let (_server, client, mut handlers) =
        start_with_default_handlers(server_builder().max_connection_age(Duration::from_secs(1)))
            .await;
    let mut held = client.call("Hold", "");
    let hold = handlers.holds.next().await;
    tokio::time::sleep(Duration::from_millis(1200)).await;
    assert!(held.stays_unanswered().await);
    hold.release();
    assert_eq!(held.code().await, Code::Ok);
    with_timeout(client.connection).await.unwrap().unwrap();
}

#[tokio::test]
async fn keepalive_closes_only_unresponsive_connection() {
    let server = server_builder()
        .http2_keepalive_interval(Some(Duration::from_millis(50)))
        .http2_keepalive_timeout(Some(Duration::from_secs(2)));
    let (server, responsive_client, _handlers) = start_with_default_handlers(server).await;
    let mut unresponsive_socket = TcpStream::connect(server.address).await.unwrap();
    unresponsive_socket.write_all(PREFACE).await.unwrap();
    with_timeout(unresponsive_socket.read_to_end(&mut Vec::new())).await.unwrap();
    responsive_client.assert_serves().await;
}

#[tokio::test]
async fn client_goaway_closes_an_idle_connection() {
    let (server, _client, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut frames = PREFACE.to_vec();
    append_frame(&mut frames, GOAWAY, 0, 0, &[0; 8]);
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    socket.write_all(&frames).await.unwrap();
    with_timeout(socket.read_to_end(&mut Vec::new())).await.unwrap();
}
