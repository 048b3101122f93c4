//! Tests `raincheck::testing::serve`, and with it the drain of streams.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use raincheck::{Batcher, Error, Mark, RequestExt, Server, testing};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use crate::{batcher::create_batching_service, support::*};

#[tokio::test(start_paused = true)]
async fn short_timeout_never_expires_during_a_call() {
    let service = default_service().0.unary("Describe", |request| async move {
        Ok(format!("{} {:?}", request.remote_addr().unwrap().ip(), std::thread::current().id())
            .into())
    });
    let expected = format!("127.0.0.1 {:?}", std::thread::current().id());
    for mark in [None, Some(Mark::Inline), Some(Mark::Critical)] {
        let server = mark
            .into_iter()
            .fold(Server::builder(), |server, mark| server.mark("test.Probe", mark));
        let server = server.timeout(Duration::from_millis(1)).add_closure_service(service.clone());
        let client = ProbeClient(testing::serve(server).await.unwrap());
        let started_at = Instant::now();
        for _ in 0..60 {
            let response = timeout(Duration::from_millis(1), client.call("Describe", "")).await;
            assert_eq!(response.unwrap().unwrap(), [&expected]);
        }
        let large_body = Bytes::from(vec![1; 3 << 20]);
        let echoed = client.stream("Echo", futures_util::stream::iter([large_body.clone()])).await;
        assert!(echoed.unwrap() == [large_body]);
        assert_eq!(started_at.elapsed(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn deadline_follows_the_paused_clock() {
    let (send_to_test, mut remaining_times) = output_channel();
    let service = ClosureService::default().unary("Wait", move |request| {
        send_to_test(request.call().unwrap().deadline().unwrap() - Instant::now().into_std());
        std::future::pending()
    });
    let channel = testing::serve(Server::builder().add_closure_service(service)).await.unwrap();
    sleep(seconds(1000)).await;
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.unwrap();
    let mut request = tonic::Request::new(Message::default());
    request.set_timeout(seconds(7));
    let codec = tonic_prost::ProstCodec::<_, Message>::default();
    let (result, duration) =
        measure_seconds(grpc.unary(request, "/test.Probe/Wait".parse().unwrap(), codec)).await;
    assert_eq!((result.is_err(), duration), (true, 7));
    assert_eq!(remaining_times.next().await, seconds(7));
}

#[tokio::test(start_paused = true)]
async fn async_batcher_lingers_on_the_paused_clock() {
    let count_items =
        async |items: Vec<Message>| Ok(vec![Ok(items.len().to_string().into()); items.len()]);
    let batcher = Batcher::builder("count").linger(seconds(5)).start_async(1, count_items).unwrap();
    let server = Server::builder().add_closure_service(create_batching_service(batcher));
    let client = ProbeClient(testing::serve(server).await.unwrap());
    sleep(seconds(1000)).await;
    let calls = async {
        tokio::join!(
            client.call("Batch", ""),
            sleep(seconds(1)).then(|()| client.call("Batch", ""))
        )
    };
    let ((first, second), duration) = measure_seconds(calls).await;
    assert_eq!(
        (first.unwrap(), second.unwrap(), duration),
        (vec!["2".into()], vec!["2".into()], 5)
    );
}

#[tokio::test]
async fn invalid_setting_is_reported() {
    let server = Server::builder().method_timeout("no.Such/Method", seconds(1));
    let error = testing::serve(server).await.unwrap_err();
    assert!(matches!(&error, Error::InvalidSetting(text) if text.contains("no.Such")), "{error}");
}

#[test]
fn runtime_shutdown_drops_pending_handlers() {
    let guard = Arc::new(());
    let weak_guard = Arc::downgrade(&guard);
    let service = ClosureService::default().unary("Wait", move |_| {
        let guard = weak_guard.upgrade();
        std::future::pending().inspect(move |_| drop(guard))
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let client = ProbeClient(
            testing::serve(Server::builder().add_closure_service(service)).await.unwrap(),
        );
        tokio::spawn(async move { client.call("Wait", "").await });
        sleep(seconds(1)).await;
    });
    assert_eq!(Arc::strong_count(&guard), 2);
    drop(runtime);
    assert_eq!(Arc::strong_count(&guard), 1);
}

#[tokio::test(start_paused = true)]
async fn streams_get_the_drain_grace() {
    let endless = || pace_messages(usize::MAX, Duration::from_millis(300)).map(Ok::<_, Status>);
    let service = default_service()
        .0
        .upload("Upload", |_| {})
        .streaming("Download", |_| Ok(pace_messages(8, seconds(1)).map(Ok)))
        .streaming("Endless", move |_| Ok(endless()))
        .streaming("Marked", move |_| Ok(endless()))
        .streaming("Cooperative", move |request| {
            Ok(endless().take_until(request.call()?.drain_started()))
        });
    let server = Server::builder()
        .add_closure_service(service)
        .mark("test.Probe/Marked", Mark::LongLived)
        .drain_delay(seconds(2))
        .drain_grace(Duration::from_millis(20_500));
    let (channel, serving) = testing::serve_with_shutdown(server, sleep(seconds(3))).await.unwrap();
    let client = ProbeClient(channel);
    let run_stream = async |method, request_count| {
        let (result, duration) =
            measure_seconds(client.stream(method, pace_messages(request_count, seconds(1)))).await;
        (result.map_or_else(|status| status.code(), |_| Code::Ok), duration)
    };
    let cases = [
        ("Upload", 8, (Code::Ok, 8)),
        ("Download", 0, (Code::Ok, 8)),
        ("Chat", 8, (Code::Ok, 8)),
        ("Marked", 0, (Code::Unavailable, 5)),
        ("Cooperative", 0, (Code::Ok, 5)),
        ("Endless", 0, (Code::Unavailable, 25)),
    ];
    let results =
        futures_util::future::join_all(cases.map(|(method, count, _)| run_stream(method, count)))
            .await;
    assert_eq!(results, cases.map(|(_, _, expected)| expected));
    serving.await.unwrap().unwrap();
}

#[tokio::test]
async fn test_call_simulates_a_drain() {
    let test_call = testing::TestCall::new();
    let mut drain_started = std::pin::pin!(test_call.call().drain_started());
    assert!((&mut drain_started).now_or_never().is_none() && !test_call.call().has_drain_started());
    test_call.start_drain();
    assert!(drain_started.now_or_never().is_some() && test_call.call().has_drain_started());
}
