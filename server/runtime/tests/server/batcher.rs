//! Tests `Batcher` with real workers. Its unit tests cover the composition and timing of batches.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{TryFutureExt, future::join_all};
use raincheck::{
    Batcher, Hold, Promise,
    batcher::{BatchResult, Builder, WaitOutcome},
    testing::TestCall,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
};
use tonic::{Code, Response, Status};

use crate::support::*;

type NumberBatcher = Batcher<u32, Promise<u32>>;

/// Longer than `TEST_TIMEOUT`, so a test fails if a batch waits for it.
const LONG_LINGER: Duration = Duration::from_hours(1);

pub(crate) fn create_batching_service(batcher: Batcher<Message, Promise<Bytes>>) -> ClosureService {
    let batcher = Arc::new(batcher);
    ClosureService::default()
        .unary("Batch", move |request| batcher.call(request).map_ok(Response::into_inner))
}

fn double_all(numbers: Vec<u32>) -> BatchResult<u32> {
    Ok(numbers.into_iter().map(|number| Ok(2 * number)).collect())
}

/// Submits `number` immediately, as part of `call`.
fn submit_in(
    batcher: &NumberBatcher,
    call: &TestCall,
    number: u32,
) -> impl Future<Output = Result<u32, Code>> + use<> {
    let response = batcher.call(call.request(number));
    with_timeout(response.map_ok_or_else(|status| Err(status.code()), |ok| Ok(ok.into_inner())))
}

fn submit(batcher: &NumberBatcher, number: u32) -> impl Future<Output = Result<u32, Code>> + use<> {
    submit_in(batcher, &TestCall::new(), number)
}

/// Each batch is reported with a sender, and runs until that is dropped.
type GatedBatches = HandlerOutputs<(Vec<u32>, oneshot::Sender<()>)>;

fn start_gated(
    builder: Builder<u32, Promise<u32>>,
    is_async: bool,
    concurrency: usize,
) -> (NumberBatcher, GatedBatches) {
    let (send_to_test, batches) = output_channel();
    let report_batch = move |numbers: &Vec<u32>| {
        let (sender, receiver) = oneshot::channel();
        send_to_test((numbers.clone(), sender));
        receiver
    };
    let batcher = if is_async {
        builder.start_async(concurrency, move |numbers| {
            let gate = report_batch(&numbers);
            async {
                let _ = gate.await;
                double_all(numbers)
            }
        })
    } else {
        builder.start_blocking_pool(concurrency, move |numbers| {
            let _ = report_batch(&numbers).blocking_recv();
            double_all(numbers)
        })
    };
    (batcher.unwrap(), batches)
}

#[tokio::test]
async fn each_call_gets_its_own_result_and_the_batch_size_is_recorded() {
    let listener = raincheck::listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let admin_address = listener.local_addr().unwrap();
    let server = server_builder().admin(listener);
    let builder = Batcher::builder("upper").max_items(3).linger(LONG_LINGER);
    let batcher = builder.size_metric(&server.control(), "test.batch_size").start_blocking(
        |messages: Vec<Message>| {
            let convert = |Message { body }| match &body[..] {
                b"bad" => Err(Status::invalid_argument("")),
                body => Ok(body.to_ascii_uppercase().into()),
            };
            Ok(messages.into_iter().map(convert).collect())
        },
    );
    let server = start_server(server.add_service(create_batching_service(batcher.unwrap())));
    let client = server.connect().await;
    let [first, bad, last] = ["a", "bad", "c"].map(|body| client.call("Batch", body));
    assert_eq!(first.response().await.messages, ["A"]);
    assert_eq!(bad.code().await, Code::InvalidArgument);
    assert_eq!(last.response().await.messages, ["C"]);
    server.wait_until_idle().await;
    let mut admin = TcpStream::connect(admin_address).await.unwrap();
    admin.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut page = String::new();
    with_timeout(admin.read_to_string(&mut page)).await.unwrap();
    for sample in ["test_batch_size_count 1", "test_batch_size_sum 3"] {
        assert!(page.lines().any(|line| line == sample), "{page}");
    }
}

#[tokio::test]
async fn workers_run_up_to_their_concurrency_and_drain_the_queue_after_a_drop() {
    for is_async in [false, true] {
        let builder = Batcher::builder("test").max_items(2).linger(LONG_LINGER);
        let (batcher, mut batches) = start_gated(builder, is_async, 2);
        let results = join_all((0..7).map(|number| submit(&batcher, number)));
        let running = [batches.next().await, batches.next().await];
        assert!(stays_pending(batches.next()).await);
        drop(running);
        assert_eq!(batches.next().await.0, [4, 5]);
        assert!(stays_pending(batches.next()).await);
        drop(batcher);
        assert_eq!(batches.next().await.0, [6]);
        assert_eq!(results.await, [0, 2, 4, 6, 8, 10, 12].map(Ok));
    }
}

#[tokio::test]
async fn deadline_ends_the_linger_of_earlier_calls() {
    for is_async in [false, true] {
        let builder = Batcher::builder("test").linger(LONG_LINGER);
        let (batcher, mut batches) = start_gated(builder, is_async, 1);
        let _without_deadline = submit(&batcher, 1);
        assert!(stays_pending(batches.next()).await);
        let _with_deadline =
            submit_in(&batcher, &TestCall::with_timeout(Duration::from_millis(20)), 2);
        assert_eq!(batches.next().await.0, [1, 2]);
    }
}

#[tokio::test]
async fn cancelled_calls_are_skipped_unless_that_is_disabled() {
    for (skips_cancelled, expected) in [(true, &[3][..]), (false, &[2, 3])] {
        let builder = Batcher::builder("test").skip_cancelled(skips_cancelled);
        let (batcher, mut batches) = start_gated(builder, false, 1);
        let _first = submit(&batcher, 1);
        let running = batches.next().await;
        let call = TestCall::new();
        let results =
            join_all([submit_in(&batcher, &call, 2), submit_in(&batcher, &TestCall::new(), 3)]);
        call.cancel();
        drop(running);
        assert_eq!(batches.next().await.0, expected);
        assert_eq!(results.await[1], Ok(6));
        assert!(!call.is_held());
    }
}

#[tokio::test]
async fn failed_batch_fails_all_its_calls_and_the_worker_continues() {
    let process = |numbers: Vec<u32>| match numbers[0] {
        0 => Err(Status::data_loss("")),
        1 => panic!("an intended panic"),
        2 => Ok(vec![Ok(0)]),
        _ => double_all(numbers),
    };
    let new_builder = || Batcher::builder("test").max_items(2).linger(LONG_LINGER);
    let async_batcher =
        new_builder().start_async(1, move |numbers| async move { process(numbers) });
    for batcher in [new_builder().start_blocking(process).unwrap(), async_batcher.unwrap()] {
        let expected = [Err(Code::DataLoss), Err(Code::Internal), Err(Code::Internal), Ok(6)];
        for (number, expected) in (0..).zip(expected) {
            let results = join_all([number; 2].map(|number| submit(&batcher, number)));
            assert_eq!(results.await, [expected; 2]);
        }
    }
}

#[tokio::test]
async fn full_queue_refuses_with_a_pushback() {
    let (batcher, mut batches) =
        start_gated(Batcher::builder("test").max_queued_items(1), false, 1);
    let _first = submit(&batcher, 1);
    let running = batches.next().await;
    let _queued = submit(&batcher, 2);
    let status = batcher.call(TestCall::new().request(3)).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
    drop(running);
    assert_eq!(batches.next().await.0, [2]);
}

#[tokio::test]
async fn calls_fail_once_a_custom_worker_has_exited() {
    let (exit, exit_requested) = mpsc::channel::<()>();
    let batcher: Batcher<(), Hold> = Batcher::builder("test")
        .start_thread(move |receiver| {
            assert_eq!(receiver.wait(None), WaitOutcome::Ready);
            let _ = exit_requested.recv();
        })
        .unwrap();
    let [queued, late] = [TestCall::new(), TestCall::new()];
    batcher.submit((), 0, queued.call().postpone().unwrap()).unwrap();
    assert!(!batcher.shut_down(Duration::from_millis(10)));
    drop(exit);
    assert!(batcher.shut_down(TEST_TIMEOUT));
    batcher.submit((), 0, late.call().postpone().unwrap()).unwrap_err();
    for call in [queued, late] {
        let status = call.reply(Ok(())).await.unwrap_err();
        assert_eq!(status.message(), r#"the batcher "test" has stopped"#);
    }
}

#[test]
fn invalid_settings_are_named() {
    let new_builder = || NumberBatcher::builder("test");
    for (result, expected) in [
        (new_builder().max_items(0).start_blocking(double_all), "max_items must be at least 1"),
        (new_builder().linger(Duration::MAX).start_blocking(double_all), "linger must be at most"),
        (new_builder().start_blocking_pool(0, double_all), "concurrency must be at least 1"),
        (new_builder().start_async(1, |_| async { Ok(Vec::new()) }), "Tokio"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
