use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use raincheck_client::{Channel, HedgingPolicy, StatusExt};
use tonic::Code;

use crate::mock_server::*;

fn build_hedging_channel(targets: &str, max_attempts: u32, delay: Duration) -> Channel {
    let policy = HedgingPolicy { max_attempts, ..HedgingPolicy::after(delay) };
    Channel::builder(targets).hedge(policy).build().unwrap()
}

#[tokio::test]
async fn first_response_cancels_other_hedges() {
    let server = MockServer::start(&[STALL, STALL, MockAction::Echo]);
    call_echo(&build_hedging_channel(&server.target(), 3, Duration::from_millis(5))).await.unwrap();
    assert_eq!(server.header_values("grpc-previous-rpc-attempts"), ["", "1", "2"]);
    wait_until(async || server.state.cancelled_count.load(SeqCst) == 2).await;
}

#[tokio::test]
async fn success_skips_hedge_and_failure_starts_it_immediately() {
    let server = MockServer::start(&[MockAction::Echo, UNAVAILABLE, MockAction::Echo]);
    let channel = build_hedging_channel(&server.target(), 2, Duration::from_secs(3600));
    call_echo(&channel).await.unwrap();
    assert_eq!(server.attempt_count(), 1);
    call_echo(&channel).await.unwrap();
}

#[tokio::test]
async fn fatal_code_fails_hedged_call_immediately() {
    let server = MockServer::start(&[STALL, MockAction::Fail(Code::NotFound, &[])]);
    let status =
        call_echo(&build_hedging_channel(&server.target(), 2, Duration::ZERO)).await.unwrap_err();
    assert_eq!(status.code(), Code::NotFound);
    wait_until(async || server.state.cancelled_count.load(SeqCst) == 1).await;
}

#[tokio::test]
async fn refused_hedge_does_not_replace_handler_error() {
    let handler_error = MockAction::Fail(Code::Unavailable, &[("grpc-message", "disk%20failed")]);
    let server = MockServer::start(&[handler_error, REFUSE]);
    let status = call_echo(&build_hedging_channel(&server.target(), 3, Duration::from_secs(3600)))
        .await
        .unwrap_err();
    assert_eq!(
        (status.message(), status.never_ran(), server.attempt_count()),
        ("disk failed", false, 3)
    );
}

#[tokio::test]
async fn hedge_uses_another_endpoint() {
    let stalling = MockServer::start(&[MockAction::Echo, STALL]);
    let healthy = MockServer::start(&[MockAction::Echo]);
    let channel =
        build_hedging_channel(&join_targets(&[&stalling, &healthy]), 2, Duration::from_millis(1));
    let call_timeout = Duration::from_millis(200);
    wait_until(async || {
        call_echo_with_timeout(&channel, call_timeout).await.is_ok()
            && stalling.attempt_count().min(healthy.attempt_count()) > 0
    })
    .await;
    for _ in 0..50 {
        call_echo(&channel).await.unwrap();
    }
    assert!(stalling.attempt_count() > 5);
}
