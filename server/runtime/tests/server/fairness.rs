//! Tests the order in which competing calls start. The simulation tests the resulting rates.

use std::time::Duration;

use raincheck::Hold;
use tonic::Code;

use crate::support::*;

const LIGHT_CALLER: (&str, &str) = ("user", "light");

async fn start_with_named_callers() -> (TestServer, RawClient, DefaultHandlers) {
    start_with_default_handlers(server_builder().identify_by_metadata("user".parse().unwrap()))
        .await
}

#[tokio::test]
async fn other_caller_or_method_overtakes_full_queue() {
    for (method, metadata) in [("Echo", &[][..]), ("Block", &[LIGHT_CALLER])] {
        let (server, client, mut handlers) = start_with_named_callers().await;
        server.update_limits(|limits| limits.queue = 10);
        let _running = client.call("Block", "");
        let block = handlers.blocks.next().await;
        let mut queued: Vec<_> = (0..10).map(|_| client.call("Block", "")).collect();
        server.wait_until(|stats| stats.queued == 10).await;

        let light = client.call_with(method, metadata, "");
        queued.pop().unwrap().response().await.assert_refused("queue-full");
        drop(block);
        if method == "Block" {
            drop(handlers.blocks.next().await);
        }
        assert_eq!(light.code().await, Code::Ok);
    }
}

/// Acts as a serial backend until `Hold` has a concurrency limit. Returns with more calls waiting
/// for that limit than it allows.
async fn fill_backlog(
    server: &TestServer,
    client: &RawClient,
    handlers: &mut DefaultHandlers,
) -> (Vec<RawCall>, Vec<Hold>) {
    loop {
        let calls: Vec<_> = (0..400).map(|_| client.call("Hold", "")).collect();
        server.wait_until(|stats| stats.in_flight == calls.len() && stats.queued == 0).await;
        // The echo is a barrier: it is admitted after every call that started has been queued.
        client.assert_serves().await;
        let mut holds = Vec::new();
        while !handlers.holds.is_empty() {
            holds.push(handlers.holds.next().await);
        }
        if holds.len() < calls.len() / 2 {
            return (calls, holds);
        }
        let started_count = holds.len();
        for (index, hold) in holds.into_iter().enumerate() {
            if index < 80 {
                tokio::time::sleep(Duration::from_millis(4)).await;
            }
            hold.release();
        }
        for _ in started_count..calls.len() {
            handlers.holds.next().await.release();
        }
        server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn light_caller_overtakes_backlog_of_caller_without_deadline() {
    let (server, client, mut handlers) = start_with_named_callers().await;
    let (mut calls, holds) = with_timeout(fill_backlog(&server, &client, &mut handlers)).await;
    let mut cancelled = calls.pop().unwrap();
    cancelled.cancel();
    let light = client.call_with("Hold", &[LIGHT_CALLER, ("grpc-timeout", "1H")], "");
    client.assert_serves().await;

    let waiting_count = calls.len() - holds.len();
    holds.into_iter().for_each(Hold::release);
    let mut light_index = None;
    for index in 0..=waiting_count {
        let hold = handlers.holds.next().await;
        if hold.call().deadline().is_some() {
            light_index = Some(index);
        }
        hold.release();
    }
    assert!(light_index.unwrap() < waiting_count, "{light_index:?} of {waiting_count}");
    for call in calls.into_iter().chain([light]) {
        assert_eq!(call.code().await, Code::Ok);
    }
    server.wait_until_idle().await;
    assert!(handlers.holds.is_empty(), "the cancelled call started");
}

#[tokio::test]
async fn backlog_starts_when_active_calls_never_complete() {
    let (server, client, mut handlers) = start_with_named_callers().await;
    let (_calls, _holds) = with_timeout(fill_backlog(&server, &client, &mut handlers)).await;
    let hold = handlers.holds.next().await;
    assert!(!hold.call().has_caller_left());
}
