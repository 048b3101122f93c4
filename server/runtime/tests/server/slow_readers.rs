//! Tests clients that grant a large window and then do not read their socket.

use std::time::Duration;

use bytes::Bytes;
use raincheck::Server;

use crate::support::*;

/// Within the client's window, and far more than the sockets buffer.
const RESPONSE_BYTES: usize = 15 << 20;

/// Returns once the server has started to send one large response on stream 1.
async fn start_download(server: Server) -> (TestServer, FrameClient) {
    let service = ClosureService::default()
        .unary("Download", |_| async { Ok(Bytes::from(vec![0; RESPONSE_BYTES])) });
    let server = start_server(server.add_closure_service(service));
    let mut client = FrameClient::connect(server.address).await;
    let request = [
        encode_max_size_settings(),
        encode_headers(1, "/test.Probe/Download", &[]),
        encode_data(1, &encode_message(""), true),
    ];
    client.send(&request.concat()).await;
    assert_eq!(client.next().await.kind, HEADERS);
    (server, client)
}

#[tokio::test]
async fn reset_stops_a_large_response() {
    let (server, mut client) = start_download(server_builder()).await;
    assert!(server.control.stats().buffered_bytes >= RESPONSE_BYTES);
    client.send(&encode_reset(1)).await;
    server.wait_until(|stats| stats.in_flight == 0).await;

    client.send(&encode_headers(3, "/no.Such/Method", &[])).await;
    let mut received_bytes = 0;
    while let Frame { stream: 1, payload, .. } = client.next().await {
        received_bytes += payload.len();
    }
    assert!(received_bytes < RESPONSE_BYTES);
    server.wait_until_idle().await;
}

#[tokio::test]
async fn keepalive_closes_a_client_that_sends_but_never_reads() {
    let server = server_builder()
        .http2_keepalive_interval(Some(Duration::from_secs(1)))
        .http2_keepalive_timeout(Some(Duration::from_secs(2)));
    let (server, mut client) = start_download(server).await;
    let mut unknown_frame = Vec::new();
    append_frame(&mut unknown_frame, 0xee, 0, 0, b"");
    let keep_sending = async {
        while client.try_send(&unknown_frame).await.is_ok() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    with_timeout(keep_sending).await;
    server.wait_until_idle().await;
}
