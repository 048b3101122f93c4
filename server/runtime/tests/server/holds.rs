//! Tests holds and promises.

use bytes::Bytes;
use futures_util::stream;
use raincheck::{CallError, Promise, RequestExt};
use tonic::{Code, Status};

use crate::support::*;

#[tokio::test]
async fn response_waits_for_all_holds_without_blocking_thread() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let mut call = client.call("Hold", "kept");
    let first = handlers.holds.next().await;
    let second = first.fork();
    client.assert_serves().await;
    first.release();
    assert!(call.stays_unanswered().await);
    std::thread::spawn(|| second.release());
    let response = call.response().await;
    assert_eq!((response.code, response.messages), (Code::Ok, vec![Bytes::from("kept")]));
    server.wait_until_idle().await;
}

#[tokio::test]
async fn handler_error_waits_for_holds_and_overrides_their_failure() {
    let (_server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let mut call = client.call("Hold", "fail");
    let hold = handlers.holds.next().await;
    hold.fork().fail(Status::aborted(""));
    assert!(call.stays_unanswered().await);
    hold.release();
    assert_eq!(call.code().await, Code::NotFound);
}

#[tokio::test]
async fn first_hold_failure_responds_and_last_hold_releases_permit() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let call = client.call("Hold", "secret");
    let last = handlers.holds.next().await;
    let first = last.fork();
    let second = last.fork();
    first.fail(Status::data_loss("first"));
    second.fail(Status::aborted("second"));
    let response = call.response().await;
    assert_eq!((response.code, response.trailer("grpc-message")), (Code::DataLoss, Some("first")));
    assert!(response.is_trailers_only);
    assert_eq!(server.control.stats().in_flight, 1);
    last.release();
    server.wait_until_idle().await;
}

#[tokio::test]
async fn hold_dropped_or_failed_with_ok_is_internal() {
    let (_server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    for end_hold in [drop, |hold: raincheck::Hold| hold.fail(Status::ok(""))] {
        let call = client.call("Hold", "");
        end_hold(handlers.holds.next().await);
        assert_eq!(call.code().await, Code::Internal);
    }
}

#[tokio::test]
async fn hold_observes_cancellation() {
    let (server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let mut call = client.call("Hold", "");
    let hold = handlers.holds.next().await;
    assert!(!hold.call().has_caller_left());
    call.cancel();
    with_timeout(hold.call().caller_left()).await;
    assert_eq!(server.control.stats().in_flight, 1);
    hold.release();
    server.wait_until_idle().await;
}

#[tokio::test]
async fn postpone_fails_outside_server_and_after_response() {
    assert_eq!(tonic::Request::new(()).postpone().unwrap_err(), CallError::NoCall);
    let (_server, client, mut handlers) = start_with_default_handlers(server_builder()).await;
    let call = client.call("Hold", "");
    let hold = handlers.holds.next().await;
    let handle = hold.call().clone();
    hold.release();
    assert_eq!(call.code().await, Code::Ok);
    assert_eq!(handle.postpone().unwrap_err(), CallError::Answered);
}

#[tokio::test]
async fn promise_delivers_value_or_failure() {
    let (send_to_test, mut promises) = output_channel::<Promise<Bytes>>();
    let service = ClosureService::default().unary("Defer", move |request| {
        let (promise, answer) = request.defer().unwrap();
        send_to_test(promise);
        answer
    });
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    let calls = [(); 3].map(|()| client.call("Defer", ""));
    let fulfilled = promises.next().await;
    let failed = promises.next().await;
    let dropped = promises.next().await;
    raincheck::batch(|| {
        fulfilled.fulfil("later".into());
        failed.fail(Status::aborted(""));
        drop(dropped);
    });
    let [fulfilled, failed, dropped] = calls;
    assert_eq!(fulfilled.response().await.messages, ["later"]);
    assert_eq!((failed.code().await, dropped.code().await), (Code::Aborted, Code::Internal));
    server.wait_until_idle().await;
}

#[tokio::test]
async fn hold_delays_entire_stream() {
    let (send_to_test, mut holds) = output_channel();
    let service = ClosureService::default().streaming("Stream", move |request| {
        send_to_test(request.postpone()?);
        Ok(stream::iter((0..50).map(|_| Ok(Bytes::from(vec![1; 10_000])))))
    });
    let server = start_server(server_builder().add_closure_service(service));
    let mut call = server.connect().await.call("Stream", "");
    let hold = holds.next().await;
    assert!(call.stays_unanswered().await);
    hold.release();
    assert_eq!(call.response().await.messages.len(), 50);
}

#[tokio::test]
async fn handler_panic_fails_only_its_call() {
    let (service, _handlers) = default_service();
    let service = service
        .unary("Panic", |request| async move {
            let _hold = request.postpone()?;
            panic!("injected panic")
        })
        .streaming("PanicLater", |_| Ok(stream::poll_fn(|_| panic!("injected panic"))));
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    for method in ["Panic", "PanicLater"] {
        assert_eq!(client.call(method, "").code().await, Code::Internal);
        client.assert_serves().await;
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn forwarded_status_loses_refusal_trailer() {
    let downstream_status = || {
        let mut status = Status::unavailable("");
        status.metadata_mut().insert("raincheck-refused", "queue-full".parse().unwrap());
        status
    };
    let (service, mut handlers) = default_service();
    let service = service
        .unary("Unary", move |_| async move { Err(downstream_status()) })
        .streaming("Stream", move |_| {
            Ok(stream::iter([Ok(Bytes::new()), Err(downstream_status())]))
        });
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    let calls = ["Unary", "Stream", "Hold"].map(|method| client.call(method, ""));
    handlers.holds.next().await.fail(downstream_status());
    for call in calls {
        let response = call.response().await;
        assert_eq!(
            (response.code, response.trailer("raincheck-refused")),
            (Code::Unavailable, None)
        );
    }
}

#[tokio::test]
async fn stalled_reader_blocks_neither_releases_nor_other_clients() {
    let (server, stalled_reader, mut handlers) =
        start_with_default_handlers(server_builder()).await;
    let _unread: Vec<_> = (0..40).map(|_| stalled_reader.call("Hold", vec![0; 500_000])).collect();
    for _ in 0..40 {
        handlers.holds.next().await.release();
    }
    server.connect().await.assert_serves().await;
    server.wait_until(|stats| stats.in_flight == 40).await;
}
