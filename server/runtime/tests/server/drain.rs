//! Tests graceful shutdown.

use std::{io::Write, sync::mpsc, time::Duration};

use raincheck::Mark;
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::*;

#[tokio::test]
async fn drain_finishes_calls_and_streams_and_updates_health() {
    let (mut server, client, mut handlers) =
        start_with_default_handlers(server_builder().drain_grace(TEST_TIMEOUT)).await;
    let mut health = HealthClient::new(server.channel().await);
    let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status, 1);
    let mut chat = client.open("Chat", &[]);
    let held = client.call("Hold", "");
    let running = client.call("Block", "");
    let queued = client.call("Echo", "");
    let hold = handlers.holds.next().await;
    let block = handlers.blocks.next().await;
    server.wait_until(|stats| (stats.queued, stats.long_lived) == (1, 2)).await;

    server.begin_drain();
    assert_eq!(with_timeout(watch.message()).await.unwrap().unwrap().status, 2);
    assert_eq!(with_timeout(watch.message()).await.unwrap_err().code(), Code::Unavailable);
    assert!(TcpStream::connect(server.address).await.is_err());
    drop(block);
    chat.request.send_data(encode_message("last"), true).unwrap();
    hold.release();
    for call in [chat, held, running, queued] {
        assert_eq!(call.code().await, Code::Ok);
    }
    with_timeout(client.connection).await.unwrap().unwrap();
    server.wait_for_exit().await;
}

#[tokio::test]
async fn call_racing_goaway_is_served_unless_long_lived() {
    let server =
        server_builder().mark("test.Probe/Chat", Mark::LongLived).drain_grace(2 * TEST_TIMEOUT);
    let (mut server, _, mut handlers) = start_with_default_handlers(server).await;
    let mut peer = FrameClient::connect(server.address).await;
    peer.send(&encode_call(1, "Hold")).await;
    let _hold = handlers.holds.next().await;
    server.begin_drain();
    // Do not acknowledge the accompanying PING, as if it and the GOAWAY were still in flight.
    peer.next_goaway().await;

    peer.send(&encode_call(3, "Chat")).await;
    let refusal = peer.next().await;
    assert_eq!((refusal.stream, refusal.kind, refusal.flags & END_STREAM), (3, HEADERS, 1));
    peer.send(&encode_call(5, "Echo")).await;
    assert_eq!(peer.next().await.flags & END_STREAM, 0, "the Echo call was refused");
    assert_eq!(peer.next().await.payload, encode_message("hi"));
}

#[tokio::test]
async fn final_goaway_reports_last_stream_id() {
    let (mut server, _, mut handlers) =
        start_with_default_handlers(server_builder().drain_grace(TEST_TIMEOUT)).await;
    let mut peer = FrameClient::connect(server.address).await;
    peer.send(&encode_call(7, "Echo")).await;
    handlers.echoed.next().await;
    server.begin_drain();
    assert_eq!([peer.next_goaway().await, peer.next_goaway().await], [i32::MAX as u32, 7]);
}

#[tokio::test]
async fn drain_reaches_connection_in_mid_iteration() {
    let (send_to_test, mut blocks) = output_channel();
    let server = server_builder().io_threads(2).drain_grace(2 * TEST_TIMEOUT).identify(move |_| {
        let (unblock, unblocked) = mpsc::channel::<()>();
        send_to_test(unblock);
        let _ = unblocked.recv();
        None
    });
    let (service, _handlers) = default_service();
    let mut server = start_server(server.add_closure_service(service));
    let mut busy = FrameClient::connect(server.address).await;
    let mut idle = FrameClient::connect(server.address).await;
    idle.send_and_ping(Vec::new()).await;
    let header_frame = encode_headers(1, "/test.Probe/Hold", &[("grpc-timeout", "1H")]);
    busy.send(&[header_frame, encode_data(1, &encode_message("hi"), true)].concat()).await;
    let blocked_iteration = blocks.next().await;
    server.begin_drain();
    idle.next_goaway().await;
    drop(blocked_iteration);
    busy.next_goaway().await;
}

#[tokio::test]
async fn drain_serves_connections_in_accept_queue() {
    let (mut server, client, _handlers) =
        start_with_default_handlers(server_builder().drain_grace(TEST_TIMEOUT)).await;
    client.assert_serves().await;
    // Connect without awaiting, so that the server, which shares this thread, cannot accept yet.
    let connect = |_| {
        let mut socket = std::net::TcpStream::connect(server.address).unwrap();
        socket.write_all(&[PREFACE, &encode_call(1, "Echo")].concat()).unwrap();
        socket.set_nonblocking(true).unwrap();
        FrameClient::from_io(TcpStream::from_std(socket).unwrap())
    };
    let peers: Vec<_> = (0..300).map(connect).collect();
    server.begin_drain();
    for mut peer in peers {
        assert_eq!([peer.next().await.kind, peer.next().await.kind], [HEADERS, DATA]);
    }
}

#[tokio::test]
async fn drain_flushes_response_to_slow_reader() {
    // The first size fits in the socket buffers. Most of the second waits in the server.
    for response_bytes in [900_000, 15_000_000] {
        let (report_start, mut starts) = output_channel();
        let service = ClosureService::default().unary("Large", move |_| {
            report_start(());
            async move { Ok(vec![7; response_bytes].into()) }
        });
        let mut server =
            start_server(server_builder().drain_grace(TEST_TIMEOUT).add_closure_service(service));
        let mut peer = FrameClient::connect(server.address).await;
        peer.send(&[encode_max_size_settings(), encode_call(1, "Large")].concat()).await;
        starts.next().await;
        server.begin_drain();
        sleep(Duration::from_millis(2500)).await;

        // If the server had closed its socket, this byte would trigger a TCP reset.
        peer.send(&encode_max_size_settings()[..1]).await;
        let mut received_bytes = 0;
        while let Frame { flags: 0 | END_HEADERS, payload, .. } = peer.next().await {
            received_bytes += payload.len();
        }
        assert!(received_bytes > response_bytes);
    }
}

#[tokio::test]
async fn grace_expiry_refuses_queued_call_and_aborts_running_call() {
    let server = server_builder().max_connection_age(Duration::from_secs(4));
    let (_server, client, mut handlers) =
        start_with_default_handlers(server.max_connection_age_grace(Duration::ZERO)).await;
    let running = client.call("Block", "");
    let _block = handlers.blocks.next().await;
    client.call("Echo", "").response().await.assert_refused("shutting-down");
    let aborted = running.response().await;
    assert_eq!(aborted.code, Code::Unavailable);
    assert_eq!(
        ["raincheck-refused", "grpc-retry-pushback-ms"].map(|name| aborted.trailer(name)),
        [None; 2]
    );
}

fn encode_call(stream: u32, method: &str) -> Vec<u8> {
    [
        encode_headers(stream, &format!("/test.Probe/{method}"), &[]),
        encode_data(stream, &encode_message("hi"), true),
    ]
    .concat()
}

#[tokio::test]
async fn drain_does_not_wait_for_long_poll_or_idle_sockets() {
    let server =
        server_builder().mark("test.Probe/Hold", Mark::LongLived).drain_grace(2 * TEST_TIMEOUT);
    let (mut server, client, mut handlers) = start_with_default_handlers(server).await;
    let poll = client.call("Hold", "");
    let _hold = handlers.holds.next().await;
    let _idle_socket = TcpStream::connect(server.address).await.unwrap();
    let mut unresponsive_socket = TcpStream::connect(server.address).await.unwrap();
    unresponsive_socket.write_all(PREFACE).await.unwrap();
    server.wait_until(|stats| stats.connections == 3).await;
    server.begin_drain();
    assert_eq!(poll.code().await, Code::Unavailable);
    server.wait_for_exit().await;
}

#[tokio::test]
async fn grace_expiry_ends_leaked_hold_and_blocked_handler() {
    let (mut server, client, mut handlers) =
        start_with_default_handlers(server_builder().drain_grace(Duration::from_millis(500))).await;
    let calls = [client.open("Chat", &[]), client.call("Hold", ""), client.call("Block", "")];
    std::mem::forget(handlers.holds.next().await);
    let _block = handlers.blocks.next().await;
    let _idle_socket = TcpStream::connect(server.address).await.unwrap();
    server.begin_drain();
    let default_grace = Duration::from_secs(10);
    tokio::time::timeout(default_grace.mul_f32(0.9), server.wait_for_exit()).await.unwrap();
    for call in calls {
        // On a busy machine the connection may close before the status is written.
        assert_eq!(
            call.try_response().await.map_or(Code::Unavailable, |response| response.code),
            Code::Unavailable
        );
    }
}

#[tokio::test]
async fn drain_delay_serves_while_not_ready() {
    let (mut server, client, _handlers) =
        start_with_default_handlers(server_builder().drain_delay(2 * TEST_TIMEOUT)).await;
    client.assert_serves().await;
    assert!(server.control.is_serving());
    server.begin_drain();
    server.wait_until(|_| !server.control.is_serving()).await;
    server.connect().await.assert_serves().await;
}
