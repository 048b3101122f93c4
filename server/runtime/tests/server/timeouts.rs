//! Tests the server's own timeouts, on a paused clock.

use std::{mem, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use raincheck::{Limits, Mark, RequestExt, Server, testing};
use tokio::time::sleep;
use tonic::{Code, Status, body::Body};
use tower::ServiceExt;

use crate::support::*;

/// The request of each unary method is a number of seconds.
async fn serve_slow_methods(server: Server) -> ProbeClient {
    let parse = |request: &tonic::Request<Message>| {
        seconds(str::from_utf8(&request.get_ref().body).unwrap().parse().unwrap())
    };
    let sleep_for = move |request| async move {
        sleep(parse(&request)).await;
        Ok(Bytes::new())
    };
    let service = ClosureService::default()
        .unary("Sleep", sleep_for)
        .unary("Other", sleep_for)
        .unary("LeakAfter", move |request| async move {
            sleep(parse(&request)).await;
            mem::forget(request.postpone()?);
            Ok(Bytes::new())
        })
        .unary("LeakPromise", async |request| {
            let (promise, answer) = request.defer()?;
            mem::forget(promise);
            answer.await
        })
        .upload("Upload", |_| {})
        .upload("LeakUpload", |request| mem::forget(request.postpone().unwrap()))
        .unary("Large", async |_| Ok(Bytes::from(vec![0; 8 << 20])))
        .streaming("LeakStream", |request| {
            mem::forget(request.postpone()?);
            Ok(request.into_inner().filter_map(async |_| None))
        })
        .streaming("Download", |_| Ok(pace_messages(5, seconds(30)).map(Ok)));
    ProbeClient(testing::serve(server.add_closure_service(service)).await.unwrap())
}

/// Returns the status code of `call`, and its duration in seconds.
async fn measure_call(call: impl Future<Output = Result<Vec<Bytes>, Status>>) -> (Code, u64) {
    measure_seconds(async { call.await.map_or_else(|status| status.code(), |_| Code::Ok) }).await
}

#[tokio::test(start_paused = true)]
async fn call_without_deadline_has_no_time_limit() {
    let client = serve_slow_methods(Server::builder()).await;
    assert_eq!(measure_call(client.call("Sleep", "3600")).await, (Code::Ok, 3600));
    let upload = client.stream("Upload", pace_messages(4, seconds(50)));
    assert_eq!(measure_call(upload).await, (Code::Ok, 200));
    let late_body = pace_messages(1, seconds(90)).map(|_| "0".into());
    assert_eq!(measure_call(client.stream("Sleep", late_body)).await, (Code::Ok, 90));
}

#[tokio::test(start_paused = true)]
async fn leaked_hold_fails_its_call_after_a_minute() {
    let client = serve_slow_methods(Server::builder().timeout(seconds(3600))).await;
    for (method, request, expected) in
        [("LeakAfter", "0", 60), ("LeakAfter", "100", 160), ("LeakPromise", "", 60)]
    {
        let (result, duration) = measure_seconds(client.call(method, request)).await;
        let status = result.unwrap_err();
        assert_eq!((status.code(), duration), (Code::DeadlineExceeded, expected));
        assert!(status.message().contains("hold"), "{status}");
    }
    // A stream may keep a hold for as long as its handler runs.
    let upload = client.stream("LeakUpload", pace_messages(4, seconds(50)));
    assert_eq!(measure_call(upload).await, (Code::DeadlineExceeded, 260));
    let heartbeats = client.stream("LeakStream", pace_messages(100, seconds(25)));
    assert_eq!(measure_call(heartbeats).await, (Code::DeadlineExceeded, 60));
}

#[tokio::test(start_paused = true)]
async fn client_that_stops_in_the_middle_of_a_message_loses_its_permit() {
    let server = Server::builder();
    let control = server.control();
    let client = serve_slow_methods(server).await;
    let start_call = |method: &str, bytes: Bytes, is_complete: bool| {
        let rest = stream::pending().take(usize::from(!is_complete));
        let frames = stream::iter([Ok::<_, Status>(Frame::data(bytes))]).chain(rest);
        let request = http::Request::post(format!("/test.Probe/{method}"))
            .header("content-type", "application/grpc")
            .body(Body::new(StreamBody::new(frames)));
        client.0.clone().oneshot(request.unwrap())
    };
    let (response, duration) = measure_seconds(start_call("Sleep", encode_prefix(9), false)).await;
    let status = Status::from_header_map(response.unwrap().headers()).unwrap();
    assert_eq!((status.code(), duration), (Code::DeadlineExceeded, 61));

    let _unread = start_call("Large", encode_message(""), true).await.unwrap();
    for (delay, expected_count) in [(55, 1), (70, 0)] {
        sleep(seconds(delay)).await;
        assert_eq!(control.stats().in_flight, expected_count);
    }
}

#[tokio::test(start_paused = true)]
async fn timeout_limits_the_time_until_the_response_starts() {
    let client = serve_slow_methods(Server::builder().timeout(seconds(5))).await;
    let expired = (Code::DeadlineExceeded, 5);
    assert_eq!(measure_call(client.call("Sleep", "9")).await, expired);
    let status = client.call("Sleep", "9").await.unwrap_err();
    assert!(
        status.message().starts_with("Timeout expired") && status.message().ends_with("5s"),
        "{status}"
    );
    assert_eq!(measure_call(client.stream("Upload", pace_messages(9, seconds(1)))).await, expired);
    assert_eq!(measure_call(client.stream("Sleep", pace_messages(1, seconds(9)))).await, expired);
    assert_eq!(measure_call(client.call("Download", "")).await, (Code::Ok, 150));
}

#[tokio::test(start_paused = true)]
async fn default_timeout_limits_calls_but_not_streams() {
    let limits = Limits { default_timeout: seconds(5), ..Limits::default() };
    let client = serve_slow_methods(Server::builder().limits(limits).timeout(seconds(20))).await;
    assert_eq!(measure_call(client.call("Sleep", "9")).await, (Code::DeadlineExceeded, 5));
    for (count, expected) in [(9, (Code::Ok, 9)), (30, (Code::DeadlineExceeded, 20))] {
        let upload = client.stream("Upload", pace_messages(count, seconds(1)));
        assert_eq!(measure_call(upload).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn most_specific_timeout_applies() {
    let server = Server::builder()
        .limits(Limits { default_timeout: seconds(1), ..Limits::default() })
        .timeout(seconds(2))
        .method_timeout("test.Probe/Sleep", Duration::MAX)
        .method_timeout("test.Probe/LeakAfter", seconds(300))
        .method_timeout("test.Probe", seconds(7))
        .mark("test.Probe/LeakPromise", Mark::LongLived);
    let client = serve_slow_methods(server).await;
    assert_eq!(measure_call(client.call("Sleep", "500")).await, (Code::Ok, 500));
    for (method, request, expected) in
        [("Other", "500", 7), ("LeakAfter", "0", 300), ("LeakPromise", "", 7)]
    {
        let measured = measure_call(client.call(method, request)).await;
        assert_eq!(measured, (Code::DeadlineExceeded, expected), "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn long_lived_mark_exempts_from_server_timeouts() {
    let server = Server::builder().timeout(seconds(2)).mark("test.Probe/Sleep", Mark::LongLived);
    let client = serve_slow_methods(server).await;
    assert_eq!(measure_call(client.call("Sleep", "500")).await, (Code::Ok, 500));
}

#[tokio::test(start_paused = true)]
async fn overload_control_does_not_refuse_slow_calls() {
    let client = serve_slow_methods(Server::builder()).await;
    let call_after = async |delay| {
        sleep(seconds(delay)).await;
        measure_call(client.call("Sleep", "90")).await
    };
    assert_eq!(join_all((0..400).map(call_after)).await, [(Code::Ok, 90); 400]);
}
