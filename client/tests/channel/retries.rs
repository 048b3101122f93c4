mod middle_tier;
#[cfg(feature = "store")]
mod store_writes;

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures_util::future::join_all;
use h2::Reason;
use raincheck_client::{Channel, MethodConfig, RetryPolicy, ServiceConfig, StatusExt};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use raincheck_wire::timeout;
use tonic::Code;

use crate::mock_server::*;

fn build_retrying_channel(server: &MockServer) -> Channel {
    Channel::builder(&server.target()).retry(fast_retry_policy()).build().unwrap()
}

#[tokio::test]
async fn default_policy_retries_unexecuted_attempts() {
    let server = MockServer::start(&[
        MockAction::Reset(Reason::REFUSED_STREAM),
        REFUSE,
        REFUSE,
        MockAction::Echo,
    ]);
    call_echo(&Channel::new(&server.target()).unwrap()).await.unwrap();
    assert_eq!(server.header_values("grpc-previous-rpc-attempts"), [""; 4]);
}

#[tokio::test]
async fn default_policy_does_not_retry_possibly_executed_attempts() {
    for (action, code) in [
        (UNAVAILABLE, Code::Unavailable),
        (MockAction::Disconnect, Code::Unavailable),
        (
            MockAction::Fail(Code::Unavailable, &[("raincheck-refused", "queue-full")]),
            Code::Unavailable,
        ),
        (
            MockAction::Fail(Code::Unavailable, &[("grpc-retry-pushback-ms", "1")]),
            Code::Unavailable,
        ),
        (MockAction::Http(503), Code::Unavailable),
        (MockAction::Reset(Reason::INTERNAL_ERROR), Code::Internal),
    ] {
        let server = MockServer::start(&[action, MockAction::Echo]);
        let status = call_echo(&Channel::new(&server.target()).unwrap()).await.unwrap_err();
        assert_eq!(
            (status.code(), status.never_ran(), server.attempt_count()),
            (code, false, 1),
            "{action:?}"
        );
    }
}

#[tokio::test]
async fn policy_retries_listed_codes_and_counts_attempts() {
    let server = MockServer::start(&[
        UNAVAILABLE,
        MockAction::Disconnect,
        MockAction::Http(503),
        MockAction::Echo,
    ]);
    call_echo(&build_retrying_channel(&server)).await.unwrap();
    assert_eq!(server.header_values("grpc-previous-rpc-attempts"), ["", "1", "2", "3"]);
}

#[tokio::test]
async fn previous_attempts_exclude_unexecuted_ones() {
    let reset = MockAction::Reset(Reason::REFUSED_STREAM);
    let server = MockServer::start(&[reset, reset, REFUSE, UNAVAILABLE, REFUSE, MockAction::Echo]);
    call_echo(&build_retrying_channel(&server)).await.unwrap();
    assert_eq!(server.header_values("grpc-previous-rpc-attempts"), ["", "", "", "", "1", "1"]);
    assert_eq!(server.header_values("raincheck-unexecuted-attempts"), ["", "", "1", "2", "2", "3"]);
}

#[tokio::test]
async fn refusal_is_proven_with_custom_user_agent() {
    let server = MockServer::start(&[REFUSE, MockAction::Echo]);
    let mut request = tonic::Request::new(EchoRequest::default());
    request.metadata_mut().insert("user-agent", "app/1".parse().unwrap());
    LabServiceClient::new(Channel::new(&server.target()).unwrap()).echo(request).await.unwrap();
    assert!(server.header_values("user-agent")[1].starts_with("app/1 raincheck-hop/"));
}

#[tokio::test]
async fn fatal_code_stop_pushback_or_headers_prevent_retry() {
    let stop_pushback = MockAction::Fail(Code::Unavailable, &[("grpc-retry-pushback-ms", "-1")]);
    for action in [
        MockAction::Fail(Code::Aborted, &[]),
        stop_pushback,
        MockAction::FailAfterHeaders(Code::Unavailable),
    ] {
        let server = MockServer::start(&[action, MockAction::Echo]);
        call_echo(&build_retrying_channel(&server)).await.unwrap_err();
        assert_eq!(server.attempt_count(), 1, "{action:?}");
    }
}

#[tokio::test]
async fn retry_honors_pushback_and_sends_remaining_timeout() {
    let pushback = MockAction::Fail(Code::Unavailable, &[("grpc-retry-pushback-ms", "200")]);
    let server = MockServer::start(&[pushback, MockAction::Echo]);
    call_echo_with_timeout(&build_retrying_channel(&server), Duration::from_secs(20))
        .await
        .unwrap();
    let times: Vec<_> = server.state.attempts.lock().iter().map(|(time, _)| *time).collect();
    assert!(times[1] - times[0] >= Duration::from_millis(200));
    let remaining_timeout =
        timeout::parse(server.header_values("grpc-timeout")[1].as_bytes()).unwrap();
    assert!(remaining_timeout <= Duration::from_millis(19_800), "{remaining_timeout:?}");
}

#[tokio::test]
async fn never_ran_covers_all_attempts() {
    let refusing = MockServer::start(&[REFUSE]);
    let status = call_echo(&build_retrying_channel(&refusing)).await.unwrap_err();
    assert!(status.never_ran() && status.metadata().contains_key("raincheck-refused"));
    assert_eq!(refusing.attempt_count(), 5);

    let disconnecting = MockServer::start(&[MockAction::Disconnect, REFUSE]);
    let status = call_echo(&build_retrying_channel(&disconnecting)).await.unwrap_err();
    assert!(!status.never_ran() && !status.metadata().contains_key("raincheck-refused"));
}

#[tokio::test]
async fn deadline_cancels_call_in_any_phase() {
    let long_pushback =
        MockAction::Fail(Code::Unavailable, &[("grpc-retry-pushback-ms", "2000000000")]);
    for (action, expected_cancellations) in
        [(STALL, 1), (MockAction::Stall { sends_headers: true }, 1), (long_pushback, 0)]
    {
        let server = MockServer::start(&[MockAction::Echo, action]);
        let channel = build_retrying_channel(&server);
        call_echo(&channel).await.unwrap();
        let status =
            call_echo_with_timeout(&channel, Duration::from_millis(300)).await.unwrap_err();
        assert_eq!(
            (status.code(), status.never_ran()),
            (Code::DeadlineExceeded, false),
            "{action:?}"
        );
        wait_until(async || server.state.cancelled_count.load(SeqCst) == expected_cancellations)
            .await;
    }
}

#[tokio::test]
async fn expired_call_is_not_sent() {
    let server = MockServer::start(&[MockAction::Echo]);
    let channel = build_retrying_channel(&server);
    call_echo(&channel).await.unwrap();
    let status = call_echo_with_timeout(&channel, Duration::ZERO).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::DeadlineExceeded, true));
    assert_eq!(channel.stats().attempts, 1);
}

#[tokio::test]
async fn method_timeout_and_size_limits_apply() {
    let default_config = MethodConfig::default;
    for (action, config, code) in [
        (
            STALL,
            MethodConfig { timeout: Some(Duration::from_millis(20)), ..default_config() },
            Code::DeadlineExceeded,
        ),
        (
            STALL,
            MethodConfig { max_request_message_bytes: Some(6), ..default_config() },
            Code::ResourceExhausted,
        ),
        (
            MockAction::Echo,
            MethodConfig { max_response_message_bytes: Some(6), ..default_config() },
            Code::ResourceExhausted,
        ),
    ] {
        let server = MockServer::start(&[action]);
        let config = ServiceConfig::default().method("raincheck.lab.v1.LabService/Echo", config);
        let channel = Channel::builder(&server.target()).service_config(config).build().unwrap();
        let call = call_echo_with_timeout(&channel, Duration::from_secs(3600));
        assert_eq!(call.await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn goaway_neither_fails_nor_duplicates_calls() {
    let server = MockServer::start(&[MockAction::Echo]);
    let channel = Channel::new(&server.target()).unwrap();
    let workers = (0..20).map(async |worker_index| {
        for call in 0..100 {
            call_echo(&channel).await.unwrap();
            if worker_index == 0 && call % 10 == 0 {
                server.state.goaway_trigger.send_replace(());
            }
        }
    });
    join_all(workers).await;
    assert_eq!(server.attempt_count(), 2000);
    assert!(server.state.connection_count.load(SeqCst) > 5);
}

#[tokio::test]
async fn throttle_limits_retry_amplification_to_ten_percent() {
    let overloaded = MockServer::start(&[REFUSE]);
    let closed = ReservedPort::new();
    for target in [overloaded.target(), closed.address().to_string()] {
        let policy = RetryPolicy { max_backoff: Duration::from_millis(1), ..fast_retry_policy() };
        for channel in [Channel::new(&target), Channel::builder(&target).retry(policy).build()] {
            let channel = channel.unwrap();
            let workers = (0..50).map(async |_| {
                for _ in 0..20 {
                    assert!(call_echo(&channel).await.unwrap_err().never_ran());
                }
            });
            join_all(workers).await;
            assert!((1001..1100).contains(&channel.stats().attempts), "{channel:?}");
        }
    }
}

#[tokio::test]
async fn forbidden_metadata_fails_only_its_call() {
    let server = MockServer::start(&[MockAction::Echo]);
    let channel = build_retrying_channel(&server);
    let mut request = tonic::Request::new(EchoRequest::default());
    request.metadata_mut().insert("connection", "close".parse().unwrap());
    let status = LabServiceClient::new(channel.clone()).echo(request).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::Internal, true));
    call_echo(&channel).await.unwrap();
    assert_eq!(server.state.connection_count.load(SeqCst), 1);
}

#[test]
fn builder_rejects_invalid_settings() {
    let get_build_error =
        |builder: raincheck_client::Builder| builder.build().unwrap_err().to_string();
    assert!(
        get_build_error(Channel::builder("a:1, b"))
            .starts_with("invalid target \"b\": the port is missing")
    );
    assert_eq!(
        get_build_error(Channel::builder("a:1").max_in_flight(0)),
        "max_in_flight must be above 0"
    );
    let policy = RetryPolicy { backoff_multiplier: f64::NAN, ..RetryPolicy::default() };
    assert!(get_build_error(Channel::builder("a:1").retry(policy)).contains("backoffMultiplier"));
    assert!(get_build_error(Channel::builder("a:1")).contains("Tokio runtime"));
}
