//! Tests deadlines and cancellation in every call phase, with a client that enforces no timeout.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use tonic::Code;

use crate::support::*;

const SHORT_TIMEOUT: &[(&str, &str)] = &[("grpc-timeout", "300m")];

#[tokio::test]
async fn running_and_queued_calls_expire_and_queued_never_starts() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let running = client.call_with("Block", &[("grpc-timeout", "2S")], "");
    let block = handlers.blocks.next().await;
    assert_eq!(
        client.call_with("Echo", SHORT_TIMEOUT, "late").code().await,
        Code::DeadlineExceeded
    );
    assert_eq!(running.code().await, Code::DeadlineExceeded);
    server.wait_until(|stats| stats.in_flight == 1).await;
    drop(block);
    server.wait_until_idle().await;
    assert!(handlers.echoed.is_empty());
}

#[tokio::test]
async fn expired_call_never_starts() {
    let (server, client, handlers) = start_with_default_handlers(server_builder()).await;
    assert_eq!(
        client.call_with("Echo", &[("grpc-timeout", "0n")], "").code().await,
        Code::DeadlineExceeded
    );
    server.wait_until_idle().await;
    assert!(handlers.echoed.is_empty());
}

#[tokio::test]
async fn held_call_expires_at_deadline_or_server_timeout() {
    let short = Duration::from_millis(300);
    let long = Duration::from_secs(3600);
    let max_timeout_header = &[("grpc-timeout", "99999999H")][..];
    for (metadata, default_timeout, server_timeout) in
        [(SHORT_TIMEOUT, long, long), (&[], short, long), (max_timeout_header, long, short)]
    {
        let (server, client, _handlers) =
            start_with_default_handlers(server_builder().timeout(server_timeout)).await;
        server.update_limits(|limits| limits.default_timeout = default_timeout);
        assert_eq!(client.call_with("Hold", metadata, "").code().await, Code::DeadlineExceeded);
    }
}

#[tokio::test]
async fn streams_expire_on_message_boundary() {
    let (service, _handlers) = default_service();
    let service = service
        .streaming("Infinite", |_| Ok(stream::repeat_with(|| Ok(Bytes::from(vec![1; 100_000])))));
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    for method in ["Chat", "Infinite"] {
        assert_eq!(client.open(method, SHORT_TIMEOUT).code().await, Code::DeadlineExceeded);
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn unread_response_releases_permit_at_deadline() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let _unread = client.call_with("Echo", &[("grpc-timeout", "2S")], vec![0; 500_000]);
    handlers.echoed.next().await;
    server.wait_until_idle().await;
}

#[tokio::test]
async fn cancelled_call_is_dequeued_and_never_starts() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let mut queued = client.call("Echo", "cancelled");
    server.wait_until(|stats| stats.queued == 1).await;
    queued.cancel();
    server.wait_until(|stats| (stats.queued, stats.in_flight) == (0, 1)).await;
    drop(block);
    client.assert_serves().await;
    assert_eq!(handlers.echoed.next().await, "alive");
}

#[tokio::test]
async fn cancel_or_disconnect_drops_handler_future() {
    let (send_to_test, mut guards) = output_channel();
    let service = ClosureService::default().unary("Wait", move |_| {
        let (guard, dropped) = tokio::sync::oneshot::channel::<()>();
        send_to_test(dropped);
        async move {
            let _guard = guard;
            std::future::pending().await
        }
    });
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    let mut cancelled = client.call("Wait", "");
    let _disconnected = client.call("Wait", "");
    let first = guards.next().await;
    let mut second = guards.next().await;
    cancelled.cancel();
    with_timeout(first).await.unwrap_err();
    assert!(stays_pending(&mut second).await);
    client.connection.abort();
    with_timeout(second).await.unwrap_err();
    server.wait_until_idle().await;
}

#[tokio::test]
async fn malformed_timeout_error_names_header() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let response = client.call_with("Echo", &[("grpc-timeout", "invalid")], "").response().await;
    assert_eq!(response.code, Code::Internal);
    assert!(response.trailer("grpc-message").unwrap().contains("grpc-timeout"));
}
