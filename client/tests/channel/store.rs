//! The typed store client's retries and timeouts.

use std::time::Duration;

use raincheck_client::{
    Builder, Channel, ServiceConfig, Throttling,
    store::{Store, proto::WaitRequest},
};
use tonic::Code;

use crate::mock_server::*;

const OVERLOADED: MockAction =
    MockAction::Fail(Code::Unavailable, &[("grpc-retry-pushback-ms", "1")]);

/// An encoded `LockResponse` with the revision 7, and encoded `RenewResponse`s of one key.
const ACQUIRED: &[u8] = &[0x08, 1, 0x10, 7];
const RENEWED: &[u8] = &[0x0a, 2, 0x08, 1];
const NOT_RENEWED: &[u8] = &[0x0a, 0];

#[tokio::test]
async fn lock_returns_when_every_call_takes_over_half_its_ttl() {
    let ttl = Duration::from_millis(100);
    let actions = [ACQUIRED, RENEWED].map(|message| MockAction::RespondAfter(ttl * 3 / 5, message));
    let server = MockServer::start(&actions);
    let store = Store::new(&server.target()).unwrap();
    let lock = tokio::select! {
        lock = store.lock("lock", "", ttl) => lock.unwrap(),
        () = wait_until(async || server.attempt_count() > 2) => panic!("the lock was renewed twice"),
    };
    assert_eq!((lock.token(), server.attempt_count()), (7, 2));
}

#[tokio::test]
async fn lock_retries_a_failed_renewal_and_reports_a_rejected_one() {
    let respond = |message| MockAction::RespondAfter(Duration::ZERO, message);
    let failure = MockAction::Fail(Code::Internal, &[]);
    let server =
        MockServer::start(&[respond(ACQUIRED), failure, respond(RENEWED), respond(NOT_RENEWED)]);
    let store = Store::new(&server.target()).unwrap();
    let lock = store.lock("lock", "", Duration::from_secs(9)).await.unwrap();
    let cause = lock.wait_until_lost().await;
    assert!(cause.message().contains("has expired, changed or been deleted"), "{cause}");
    assert_eq!(server.attempt_count(), 4);
}

#[tokio::test]
async fn retried_wait_does_not_restart_max_wait() {
    let server = MockServer::start(&[MockAction::Disconnect, STALL, MockAction::Echo]);
    let store = Store::new(&server.target()).unwrap();
    let result = store.wait(WaitRequest { max_wait_millis: 2000, ..WaitRequest::default() }).await;
    // An echo of `max_wait_millis` reads as `revision`, which has its field number.
    assert_eq!(result.unwrap().revision, 1);
}

#[tokio::test]
async fn wait_survives_process_suspension() {
    let server = MockServer::start(&[STALL, MockAction::Echo]);
    let store = Store::new(&server.target()).unwrap().with_timeout(Duration::from_secs(5));
    let pause = async {
        wait_until(async || server.attempt_count() == 1).await;
        std::thread::sleep(Duration::from_secs(7));
    };
    let wait = store.wait(WaitRequest { max_wait_millis: 1000, ..WaitRequest::default() });
    assert_eq!(tokio::join!(wait, pause).0.unwrap().revision, 1);
}

#[tokio::test]
async fn store_client_retries_outage_but_not_overload() {
    let count_attempts = async |failure: MockAction| {
        let actions = [vec![failure; 7], vec![MockAction::Fail(Code::NotFound, &[])]].concat();
        let server = MockServer::start(&actions);
        let builder = Channel::builder(&server.target()).retry(fast_retry_policy());
        let is_ok = Store::from_builder(builder).unwrap().get("a").await.is_ok();
        (is_ok, server.attempt_count() == 8)
    };
    assert_eq!(count_attempts(UNAVAILABLE).await, (true, true));
    assert_eq!(count_attempts(OVERLOADED).await, (false, false));
}

#[tokio::test]
async fn persistent_outage_uses_long_backoff() {
    let server = MockServer::start(&[UNAVAILABLE; 20]);
    let builder = Channel::builder(&server.target()).service_config(ServiceConfig::default());
    let store = Store::from_builder(builder).unwrap().with_timeout(Duration::from_secs(2));
    store.get("a").await.unwrap_err();
    assert!(server.attempt_count() <= 3, "{}", server.attempt_count());
}

#[tokio::test]
async fn builder_setting_overrides_only_its_part_of_service_config() {
    let count_attempts = async |configure: fn(Builder) -> Builder| {
        let server = MockServer::start(&[OVERLOADED, MockAction::Fail(Code::NotFound, &[])]);
        let store = Store::from_builder(configure(Channel::builder(&server.target()))).unwrap();
        assert_eq!(store.get("a").await.is_ok(), server.attempt_count() == 2);
        server.attempt_count()
    };
    assert_eq!(count_attempts(|builder| builder.throttling(Throttling::default())).await, 2);
    assert_eq!(count_attempts(|builder| builder.wait_for_ready(false)).await, 2);
    const ONE_TOKEN: Throttling = Throttling { max_tokens: 1., token_ratio: 1. };
    assert_eq!(count_attempts(|builder| builder.throttling(ONE_TOKEN)).await, 1);
    assert_eq!(count_attempts(|builder| builder.service_config(ServiceConfig::default())).await, 1);

    let closed = ReservedPort::new();
    let builder = Channel::builder(&closed.address().to_string()).retry(fast_retry_policy());
    let store = Store::from_builder(builder).unwrap().with_timeout(Duration::from_millis(100));
    assert_eq!(store.get("a").await.unwrap_err().code(), Code::DeadlineExceeded);
    assert_eq!(store.channel().stats().attempts, 0, "wait_for_ready must still apply");
}
