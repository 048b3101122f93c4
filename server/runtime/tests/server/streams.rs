//! Tests flow control in both directions, and the reclassification of calls that stream.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use tonic::{Code, Streaming};

use crate::support::*;

/// Adds `Upload`, which sends its request stream to the test and never responds.
fn upload_service() -> (ClosureService, DefaultHandlers, HandlerOutputs<Streaming<Message>>) {
    let (service, handlers) = default_service();
    let (send_to_test, requests) = output_channel();
    let service = service.streaming("Upload", move |request| {
        send_to_test(request.into_inner());
        Ok(stream::pending())
    });
    (service, handlers, requests)
}

#[tokio::test]
async fn reset_fails_request_body_instead_of_ending_it() {
    let (service, _handlers, mut requests) = upload_service();
    let server = start_server(server_builder().add_closure_service(service));
    let mut upload = server.connect().await.open("Upload", &[]);
    upload.send("first half");
    let mut request = requests.next().await;
    assert_eq!(with_timeout(request.message()).await.unwrap().unwrap().body, "first half");
    upload.cancel();
    assert_eq!(with_timeout(request.message()).await.unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn unread_upload_is_bounded_and_arrives_complete() {
    let (service, _handlers, mut requests) = upload_service();
    let server =
        server_builder().initial_stream_window_size(100_000).initial_connection_window_size(65_535);
    let server = start_server(server.add_closure_service(service));
    let client = server.connect().await;
    let mut upload = client.open("Upload", &[]);
    (0..200).for_each(|index| upload.send(vec![index; 10_000]));
    let mut request = requests.next().await;
    server.wait_until(|stats| stats.buffered_bytes > 60_000).await;
    assert_eq!(client.call("Echo", vec![0; 300_000]).code().await, Code::Ok);
    server.wait_until(|stats| stats.buffered_bytes < 130_000).await;
    for index in 0..200 {
        assert_eq!(
            with_timeout(request.message()).await.unwrap().unwrap().body,
            vec![index; 10_000]
        );
    }
}

#[tokio::test]
async fn messages_larger_than_the_window_flow_both_ways() {
    let (server, client, _handlers) =
        start_with_default_handlers(server_builder().initial_stream_window_size(1000)).await;
    let mut chat = client.open("Chat", &[]);
    for size in [5, 100_000, 0, 999, 100_000] {
        chat.send(vec![1; size]);
        assert_eq!(chat.message().await.unwrap().len(), size);
    }
    chat.request.send_data(Bytes::new(), true).unwrap();
    assert_eq!(chat.code().await, Code::Ok);
    server.wait_until_idle().await;
}

#[tokio::test]
async fn infinite_response_is_backpressured_and_yields_thread() {
    let (service, _handlers) = default_service();
    let produced_count = Arc::new(AtomicUsize::new(0));
    let counter = produced_count.clone();
    let service = service.streaming("Infinite", move |_| {
        let counter = counter.clone();
        Ok(stream::repeat_with(move || {
            counter.fetch_add(1, Relaxed);
            Ok(Bytes::from(vec![0; 10_000]))
        }))
    });
    let server = start_server(server_builder().add_closure_service(service));
    let client = server.connect().await;
    let mut call = client.open("Infinite", &[]);
    for read_count in 1..=300 {
        call.message().await.unwrap();
        if read_count % 100 == 0 {
            client.assert_serves().await;
            assert!(produced_count.load(Relaxed) < read_count + 40);
        }
    }
}

#[tokio::test]
async fn streaming_call_is_reclassified_as_long_lived() {
    let (server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let default_timeout = Duration::from_secs(4);
    server.update_limits(|limits| {
        limits.max_in_flight = 1;
        limits.max_long_lived = 2;
        limits.default_timeout = default_timeout;
    });
    let mut chat = client.open("Chat", &[]);
    server.wait_until(|stats| (stats.in_flight, stats.long_lived) == (0, 1)).await;
    let _idle_upload = client.open("Echo", &[]);
    server.wait_until(|stats| (stats.in_flight, stats.long_lived) == (0, 2)).await;

    let over_limit = client.open("Chat", &[]).response().await;
    assert_eq!(
        (over_limit.code, over_limit.trailer("raincheck-refused")),
        (Code::Unavailable, None)
    );
    tokio::time::sleep(default_timeout).await;
    chat.send("still here");
    assert_eq!(chat.message().await.unwrap(), "still here");
}
