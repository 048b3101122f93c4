use std::{
    io,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use raincheck_client::{Address, Channel, RetryPolicy, StatusExt};
use tonic::Code;

use crate::mock_server::*;

/// Makes calls, all of which must succeed, until `server` receives one.
async fn call_until_reached(channel: &Channel, server: &MockServer) {
    let previous_count = server.attempt_count();
    wait_until(async || {
        call_echo(channel).await.map(|()| server.attempt_count() > previous_count).unwrap()
    })
    .await;
}

#[tokio::test]
async fn unreachable_endpoint_is_skipped_until_it_recovers() {
    let port = ReservedPort::new();
    let healthy = MockServer::start(&[MockAction::Echo]);
    let channel = Channel::new(&format!("{},{}", port.address(), healthy.address)).unwrap();
    for _ in 0..100 {
        call_echo(&channel).await.unwrap();
    }
    assert_eq!(channel.stats().attempts, 100);
    call_until_reached(&channel, &MockServer::start_on(&port, 100, &[MockAction::Echo])).await;
}

#[tokio::test]
async fn outage_fails_call_unless_wait_for_ready() {
    let port = ReservedPort::new();
    let new_builder = || Channel::builder(&port.address().to_string());
    let status = call_echo(&new_builder().attempt_limit(1).build().unwrap()).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::Unavailable, true));
    assert!(status.message().starts_with(&format!("cannot connect to {}", port.address())));

    let waiting_channel = new_builder().attempt_limit(1).wait_for_ready(true).build().unwrap();
    let status =
        call_echo_with_timeout(&waiting_channel, Duration::from_millis(50)).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::DeadlineExceeded, true));
    let _server = MockServer::start_on(&port, 100, &[MockAction::Echo]);
    call_echo(&waiting_channel).await.unwrap();
}

#[tokio::test]
async fn retry_uses_another_endpoint() {
    let failing = MockServer::start(&[MockAction::Fail(Code::Aborted, &[])]);
    let healthy = MockServer::start(&[MockAction::Echo]);
    let policy = RetryPolicy {
        max_attempts: 2,
        retryable_codes: vec![Code::Aborted],
        ..fast_retry_policy()
    };
    let channel =
        Channel::builder(&join_targets(&[&failing, &healthy])).retry(policy).build().unwrap();
    wait_until(async || call_echo(&channel).await.is_ok()).await;
    let previous_count = failing.attempt_count();
    wait_until(async || {
        call_echo(&channel).await.map(|()| failing.attempt_count() >= previous_count + 15).unwrap()
    })
    .await;
}

#[tokio::test]
async fn refusing_endpoint_is_backed_off_but_stays_connected() {
    let busy = MockServer::start(&[REFUSE]);
    let healthy = MockServer::start(&[MockAction::Echo]);
    let channel = Channel::new(&join_targets(&[&busy, &healthy])).unwrap();
    wait_until(async || call_echo(&channel).await.is_ok()).await;
    let start = std::time::Instant::now();
    let previous_count = busy.attempt_count();
    for _ in 0..3 {
        call_until_reached(&channel, &busy).await;
    }
    assert_eq!(busy.attempt_count() - previous_count, 3);
    assert!(start.elapsed() >= Duration::from_millis(200));
    assert_eq!(busy.state.connection_count.load(SeqCst), 1);
}

#[tokio::test]
async fn stalled_endpoint_receives_no_further_calls() {
    let slow = MockServer::start(&[STALL]);
    let fast = MockServer::start(&[MockAction::Echo]);
    let channel = Channel::new(&join_targets(&[&slow, &fast])).unwrap();
    wait_until(async || {
        let channel = channel.clone();
        let call = tokio::spawn(async move { call_echo(&channel).await });
        let previous_count = slow.attempt_count();
        wait_until(async || call.is_finished() || slow.attempt_count() > previous_count).await;
        slow.attempt_count() > 0 && fast.attempt_count() > 0
    })
    .await;
    for _ in 0..50 {
        call_echo(&channel).await.unwrap();
    }
}

#[tokio::test]
async fn endpoints_track_resolution_and_survive_resolver_outage() {
    let old = MockServer::start(&[MockAction::Echo]);
    let new = MockServer::start(&[MockAction::Echo]);
    let resolved_addresses = Arc::new(Mutex::new(Some(vec![Address::Tcp(old.address)])));
    let resolver_addresses = resolved_addresses.clone();
    let channel = Channel::builder("service.test:1")
        .refresh_interval(Duration::from_millis(5))
        .resolver(move |_| {
            std::future::ready(resolver_addresses.lock().clone().ok_or(io::Error::other("down")))
        })
        .build()
        .unwrap();
    call_until_reached(&channel, &old).await;
    *resolved_addresses.lock() = Some(vec![Address::Tcp(old.address), Address::Tcp(new.address)]);
    call_until_reached(&channel, &new).await;
    let previous_count = new.attempt_count();
    for _ in 0..200 {
        call_echo(&channel).await.unwrap();
    }
    assert!(new.attempt_count() - previous_count >= 50, "{}", new.attempt_count() - previous_count);

    *resolved_addresses.lock() = None;
    tokio::time::sleep(Duration::from_millis(30)).await;
    call_until_reached(&channel, &old).await;
    assert_eq!(old.state.connection_count.load(SeqCst), 1);

    *resolved_addresses.lock() = Some(vec![Address::Tcp(new.address)]);
    // The server's connection task holds the only receiver.
    wait_until(async || old.state.goaway_trigger.is_closed()).await;
    call_until_reached(&channel, &new).await;
}

#[tokio::test]
async fn pending_connect_triggers_resolution() {
    let unresponsive = ReservedPort::new();
    let new = MockServer::start(&[MockAction::Echo]);
    let _listener = unresponsive.listen();
    let addresses = Mutex::new(vec![unresponsive.address(); 2]);
    let long_timeout = Duration::from_secs(3600);
    let new_address = new.address;
    let channel = Channel::builder("service.test:1")
        .refresh_interval(long_timeout)
        .connect_timeout(long_timeout)
        .resolver(move |_| {
            std::future::ready(Ok(vec![Address::Tcp(
                addresses.lock().pop().unwrap_or(new_address),
            )]))
        })
        .build()
        .unwrap();
    call_echo(&channel).await.unwrap();
}

#[tokio::test]
async fn pool_grows_to_connection_limit_then_queues_calls() {
    let server = MockServer::start_on(&ReservedPort::new(), 2, &[MockAction::EchoWhenReleased]);
    let channel = Channel::builder(&server.target()).max_connections_per_server(3).build().unwrap();
    let check_limit = async {
        wait_until(async || server.attempt_count() == 6).await;
        let status = call_echo_with_timeout(&channel, Duration::from_millis(50)).await.unwrap_err();
        assert_eq!((status.code(), status.never_ran()), (Code::DeadlineExceeded, true));
        server.state.may_respond.send_replace(true);
    };
    let (results, ()) = tokio::join!(join_all((0..40).map(|_| call_echo(&channel))), check_limit);
    assert!(results.iter().all(Result::is_ok));
    assert_eq!((server.state.connection_count.load(SeqCst), server.attempt_count()), (3, 40));
}

#[tokio::test]
async fn pool_grows_again_after_idle_connection_closes() {
    let server = MockServer::start_on(&ReservedPort::new(), 1, &[STALL, MockAction::Echo]);
    let interval = Duration::from_millis(20);
    let ping_timeout = Duration::from_secs(60);
    let channel =
        Channel::builder(&server.target()).keepalive(interval, ping_timeout).build().unwrap();
    let second_call = async {
        wait_until(async || server.state.connection_count.load(SeqCst) == 2).await;
        tokio::time::sleep(10 * interval).await;
        call_echo_with_timeout(&channel, Duration::from_secs(10)).await
    };
    tokio::select! {
        stalled = call_echo(&channel) => panic!("{stalled:?}"),
        result = second_call => result.unwrap(),
    }
}

#[tokio::test]
async fn max_in_flight_limits_concurrent_calls() {
    let server = MockServer::start(&[MockAction::EchoWhenReleased]);
    let channel = Channel::builder(&server.target()).max_in_flight(4).build().unwrap();
    let check_limit = async {
        wait_until(async || server.attempt_count() == 4).await;
        assert!(
            call_echo_with_timeout(&channel, Duration::from_millis(50))
                .await
                .unwrap_err()
                .never_ran()
        );
        assert_eq!(server.attempt_count(), 4);
        server.state.may_respond.send_replace(true);
    };
    let (results, ()) = tokio::join!(join_all((0..10).map(|_| call_echo(&channel))), check_limit);
    assert!(results.iter().all(Result::is_ok));
}

#[tokio::test]
async fn keepalive_detects_unresponsive_server() {
    let port = ReservedPort::new();
    let listener = port.listen();
    let keepalive_period = Duration::from_millis(20);
    let channel = Channel::builder(&port.address().to_string())
        .keepalive(keepalive_period, keepalive_period)
        .build()
        .unwrap();
    let mut socket = with_timeout(listener.accept()).await.unwrap().0;
    let empty_settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    tokio::io::AsyncWriteExt::write_all(&mut socket, &empty_settings).await.unwrap();
    let status = call_echo(&channel).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::Unavailable, false));
}

#[tokio::test]
async fn dropping_channel_closes_connections() {
    let server = MockServer::start(&[MockAction::Echo]);
    call_echo(&Channel::new(&server.target()).unwrap()).await.unwrap();
    wait_until(async || server.state.goaway_trigger.is_closed()).await;
}
