//! Tests refusals at each limit, and the marks that exempt calls from limits.

use std::time::Duration;

use futures_util::StreamExt;
use raincheck::Mark;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::support::*;

#[tokio::test]
async fn queue_limit_is_shared_across_connections() {
    for connection_count in [1, 100] {
        let (server, first, mut handlers) = start_with_default_handlers(server_builder()).await;
        server.update_limits(|limits| limits.queue = 10);
        let _running = first.call("Block", "");
        let block = handlers.blocks.next().await;
        let mut clients = Vec::new();
        for _ in 0..connection_count {
            clients.push(server.connect().await);
        }
        let calls =
            clients.iter().cycle().take(100).map(|client| client.call("Echo", "").response());
        let mut responses: futures_util::stream::FuturesUnordered<_> = calls.collect();
        let mut next_response = async || responses.next().await.unwrap();
        let mut pushbacks = std::collections::HashSet::new();
        for _ in 0..90 {
            pushbacks.insert(next_response().await.assert_refused("queue-full"));
        }
        assert!(pushbacks.len() > 5, "no jitter in {pushbacks:?}");
        drop(block);
        for _ in 0..10 {
            assert_eq!(next_response().await.code, Code::Ok);
        }
    }
}

#[tokio::test]
async fn sustained_overload_stops_retries_but_not_first_attempts() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.max_in_flight = 1);
    let _held = client.call_with("Hold", &[("grpc-timeout", "1H")], "");
    let _hold = handlers.holds.next().await;
    let has_stop_pushback = async |metadata: &[_]| {
        let response = client.call_with("Echo", metadata, "").response().await;
        response.trailer("grpc-retry-pushback-ms").unwrap() == "-1"
    };
    let retry = [("grpc-previous-rpc-attempts", "1")];
    assert!(!has_stop_pushback(&retry).await);
    with_timeout(async { while !has_stop_pushback(&retry).await {} }).await;
    assert!(!has_stop_pushback(&[]).await);
}

#[tokio::test]
async fn lowering_queue_limit_keeps_queued_calls() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let queued: Vec<_> = (0..20).map(|_| client.call("Echo", "")).collect();
    server.wait_until(|stats| stats.queued == 20).await;
    server.update_limits(|limits| limits.queue = 2);
    client.call("Echo", "").response().await.assert_refused("queue-full");
    drop(block);
    for call in queued {
        assert_eq!(call.code().await, Code::Ok);
    }
}

#[tokio::test]
async fn cancelled_held_calls_count_as_in_flight() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.max_in_flight = 2);
    let mut cancelled = client.call("Hold", "");
    let _waiting = client.call("Hold", "");
    let first = handlers.holds.next().await;
    let _second = handlers.holds.next().await;
    cancelled.cancel();
    with_timeout(first.call().caller_left()).await;
    client.call("Echo", "").response().await.assert_refused("in-flight");
    first.release();
    client.assert_serves().await;
}

#[tokio::test]
async fn held_requests_count_against_memory_budget() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.max_buffered_bytes = 100_000);
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let calls: Vec<_> = (0..7).map(|_| client.call("Hold", vec![0; 10_000])).collect();
    server.wait_until(|stats| stats.buffered_bytes > 70_000).await;
    client.call("Echo", vec![0; 10_000]).response().await.assert_refused("buffered-bytes");
    drop((block, calls, handlers));
    server.wait_until_idle().await;
}

#[tokio::test]
async fn declared_length_is_reserved_before_allocation() {
    let (server, high_usage_client, _handlers) =
        start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.max_buffered_bytes = 50 << 20);
    let _incomplete_calls: Vec<_> = (0..500)
        .map(|_| {
            let mut call = high_usage_client.open("Echo", &[]);
            call.request.send_data(encode_prefix(4_000_000), false).unwrap();
            call
        })
        .collect();
    high_usage_client.assert_serves().await;
    server.wait_until(|stats| stats.in_flight == 10 && stats.buffered_bytes < 40 << 20).await;
    let unrelated_call = server.connect().await.call("Echo", vec![0; 1 << 20]);
    assert_eq!(unrelated_call.code().await, Code::Ok);
}

#[tokio::test]
async fn oversize_message_is_resource_exhausted_without_pushback() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    for (length, sent_bytes) in [(5 << 20, 0), (5 << 20, 5 << 20), (u32::MAX as usize, 0)] {
        let mut call = client.open("Echo", &[]);
        call.request
            .send_data([&encode_prefix(length)[..], &vec![0; sent_bytes]].concat().into(), false)
            .unwrap();
        let response = call.response().await;
        assert_eq!(
            (response.code, response.trailer("grpc-retry-pushback-ms")),
            (Code::ResourceExhausted, None)
        );
    }
}

#[tokio::test]
async fn connection_over_limit_is_closed() {
    let (server, first, _handlers) = start_with_default_handlers(server_builder()).await;
    first.assert_serves().await;
    server.update_limits(|limits| limits.max_connections = 1);
    let _closed = with_timeout(server.connect().await.connection).await.unwrap();
    first.assert_serves().await;
    first.connection.abort();
    server.wait_until(|stats| stats.connections == 0).await;
    server.connect().await.assert_serves().await;
}

#[tokio::test]
async fn long_polls_have_separate_limit_and_no_default_timeout() {
    let (server, client, mut handlers) =
        start_with_default_handlers(server_builder().mark("test.Probe/Hold", Mark::LongLived))
            .await;
    server.update_limits(|limits| {
        limits.max_in_flight = 1;
        limits.max_long_lived = 3;
        limits.default_timeout = Duration::from_millis(10);
    });
    let mut polls: Vec<_> = (0..3).map(|_| client.call("Hold", "")).collect();
    client.call("Hold", "").response().await.assert_refused("long-lived");
    assert!(polls[0].stays_unanswered().await);
    assert_eq!(client.call_with("Echo", &[("grpc-timeout", "60S")], "").code().await, Code::Ok);
    handlers.holds.next().await.release();
    assert_eq!(polls.remove(0).code().await, Code::Ok);
}

#[tokio::test]
async fn health_and_critical_methods_bypass_overload() {
    let (server, client, mut handlers) =
        start_with_default_handlers(server_builder().mark("test.Probe/Echo", Mark::Critical)).await;
    server.update_limits(|limits| {
        limits.max_in_flight = 1;
        limits.quotas = vec!["rate=2/h".parse().unwrap()];
    });
    let _running = client.call("Block", "");
    let _block = handlers.blocks.next().await;
    client.call("Hold", "").response().await.assert_refused("in-flight");
    for _ in 0..3 {
        client.assert_serves().await;
    }
    let mut health = HealthClient::new(server.channel().await);
    assert_eq!(health.check(HealthCheckRequest::default()).await.unwrap().get_ref().status, 1);
}

#[tokio::test]
async fn quotas_are_per_caller_with_exact_pushback() {
    let (server, client, _handlers) = start_with_default_handlers(
        server_builder().identify_by_metadata("x-user".parse().unwrap()),
    )
    .await;
    server.update_limits(|limits| {
        limits.quotas = vec!["rate=1/h,method=test.Probe/Echo".parse().unwrap()]
    });
    let call = async |user| client.call_with("Echo", &[("x-user", user)], "").response().await;
    assert_eq!(call("ann").await.code, Code::Ok);
    assert!((3_500_000..=3_600_000).contains(&call("forged, ann").await.assert_refused("quota")));
    assert_eq!(call("bob").await.code, Code::Ok);
}

#[tokio::test]
async fn unread_responses_block_admission_on_their_connection() {
    let (server, _, _handlers) = start_with_default_handlers(server_builder()).await;
    let stalled_reader = RawClient::connect_with(server.address, 0).await;
    let _unread: Vec<_> = (0..8192).map(|_| stalled_reader.call("Echo", "x")).collect();
    let refused = async {
        loop {
            let mut call = stalled_reader.call("Echo", "x");
            if let Some(reason) = call.header("raincheck-refused").await {
                break reason;
            }
        }
    };
    assert_eq!(with_timeout(refused).await, "unread-replies");
    server.connect().await.assert_serves().await;
}

#[tokio::test]
async fn health_watch_has_separate_limit_and_no_quota() {
    let (server, client, _handlers) =
        start_with_default_handlers(server_builder().mark("test.Probe/Chat", Mark::LongLived))
            .await;
    server.update_limits(|limits| {
        limits.max_long_lived = 1;
        limits.quotas = vec!["rate=1/h".parse().unwrap()];
    });
    let _chat = client.open("Chat", &[]);
    server.wait_until(|stats| stats.long_lived == 1).await;
    let mut health = HealthClient::new(server.channel().await);
    let mut watch = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status, 1);
}

#[tokio::test]
async fn set_limits_rejects_invalid_quota() {
    let (server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    client.assert_serves().await;
    let quotas = vec!["method=Probe/Echo,rate=1/s".parse().unwrap()];
    let error = server.control.set_limits(raincheck::Limits { quotas, ..Default::default() });
    assert!(error.unwrap_err().to_string().contains("\"Probe\""));
    assert!(server.control.limits().quotas.is_empty());
}
