//! Tests the memory budget for started calls, and messages over the size limit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use raincheck::Mark;
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::support::*;

const MAX_BUFFERED_BYTES: usize = 2_000_000;
const RESPONSE_BYTES: usize = 100_000;
const CALL_COUNT: usize = 100;
const OVERSIZE_BYTES: usize = 300 << 20;

/// Calls that all wait for one event, then produce large responses that the client has not read.
struct FanOut {
    server: TestServer,
    calls: Vec<RawCall>,
    response_count: Arc<AtomicUsize>,
}

impl FanOut {
    async fn start(method: &str, connection_count: usize) -> Self {
        let (trigger, event) = watch::channel(false);
        let response_count = Arc::new(AtomicUsize::new(0));
        let counter = response_count.clone();
        let (report_start, mut starts) = output_channel();
        let respond = move || {
            let mut event = event.clone();
            let counter = counter.clone();
            report_start(());
            async move {
                event.wait_for(|has_fired| *has_fired).await.unwrap();
                counter.fetch_add(1, Relaxed);
                Ok::<_, Status>(Bytes::from(vec![7; RESPONSE_BYTES]))
            }
        };
        let respond_once = respond.clone();
        let service = default_service().0.unary("Poll", move |_| respond_once());
        let service = service.streaming("Subscribe", move |_| Ok(stream::once(respond()).boxed()));
        let server = start_server(
            server_builder().add_closure_service(service).mark("test.Probe/Poll", Mark::LongLived),
        );
        server.update_limits(|limits| limits.max_buffered_bytes = MAX_BUFFERED_BYTES);
        let clients = join_all((0..connection_count).map(|_| server.connect())).await;
        let calls = clients.iter().cycle().take(CALL_COUNT).map(|client| client.call(method, ""));
        let calls = calls.collect();
        for _ in 0..CALL_COUNT {
            starts.next().await;
        }
        // There is one handler thread, so every earlier call is now waiting.
        clients[0].assert_serves().await;
        trigger.send_replace(true);
        Self { server, calls, response_count }
    }

    async fn assert_bounded(&self) {
        self.server.wait_until(|stats| stats.buffered_bytes > MAX_BUFFERED_BYTES / 2).await;
        let max_bytes = MAX_BUFFERED_BYTES + 2 * RESPONSE_BYTES;
        assert!(
            stays_pending(self.server.wait_until(|stats| stats.buffered_bytes > max_bytes)).await
        );
        self.server.connect().await.assert_serves().await;
    }
}

#[tokio::test]
async fn resumed_handlers_cannot_exceed_memory_budget() {
    for connection_count in [1, CALL_COUNT] {
        let fan_out = FanOut::start("Poll", connection_count).await;
        fan_out.server.wait_until(|_| fan_out.response_count.load(Relaxed) == CALL_COUNT).await;
        fan_out.assert_bounded().await;
        let unrelated_call = fan_out.server.connect().await.call("Echo", vec![0; 4096]);
        assert_eq!(unrelated_call.code().await, Code::Ok);

        let responses = join_all(fan_out.calls.into_iter().map(RawCall::response)).await;
        let (sent, shed): (Vec<_>, Vec<_>) =
            responses.iter().partition(|response| response.code == Code::Ok);
        assert!((18..=20).contains(&sent.len()), "{} responses were sent", sent.len());
        for response in shed {
            assert_eq!(
                (response.code, response.trailer("raincheck-refused")),
                (Code::Unavailable, None)
            );
            assert!(response.trailer("grpc-retry-pushback-ms").is_some());
        }
        fan_out.server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn streams_wait_for_memory_budget_without_loss() {
    for connection_count in [1, CALL_COUNT] {
        let fan_out = FanOut::start("Subscribe", connection_count).await;
        fan_out.assert_bounded().await;
        assert!(fan_out.response_count.load(Relaxed) <= 21);
        for response in join_all(fan_out.calls.into_iter().map(RawCall::response)).await {
            assert_eq!((response.code, response.messages[0].len()), (Code::Ok, RESPONSE_BYTES));
        }
        fan_out.server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn oversize_first_message_is_refused_at_prefix() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    for method in ["Echo", "Chat", "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"] {
        for length in [(4 << 20) + 1, OVERSIZE_BYTES] {
            let mut call = client.open(method, &[]);
            client.assert_serves().await;
            call.request.send_data(encode_prefix(length), false).unwrap();
            assert_eq!(call.code().await, Code::ResourceExhausted, "{method}, {length} bytes");
        }
    }
}

#[tokio::test]
async fn oversize_later_message_is_refused_at_prefix() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let mut call = client.open("Chat", &[]);
    call.send("first");
    assert_eq!(call.message().await.unwrap(), "first");
    call.request.send_data(encode_prefix(OVERSIZE_BYTES), false).unwrap();
    assert_eq!(call.code().await, Code::ResourceExhausted);
}

#[tokio::test]
async fn queued_oversize_message_gets_one_window() {
    const WINDOW_BYTES: usize = 65_535;
    let server = server_builder().initial_stream_window_size(WINDOW_BYTES as u32);
    let (_server, client, mut handlers) = start_with_default_handlers(server).await;
    let _running = client.call("Block", "");
    let block = handlers.blocks.next().await;
    let mut call = client.open("Echo", &[]);
    call.request.send_data(encode_prefix(OVERSIZE_BYTES), false).unwrap();
    call.request.send_data(vec![0; WINDOW_BYTES].into(), false).unwrap();
    call.request.reserve_capacity(WINDOW_BYTES);
    assert_eq!(client.call("/grpc.health.v1.Health/Check", "").code().await, Code::Ok);
    let has_window = std::future::poll_fn(|cx| call.request.poll_capacity(cx));
    assert!(stays_pending(has_window).await);
    drop(block);
    assert_eq!(call.code().await, Code::ResourceExhausted);
}

#[tokio::test]
async fn oversized_request_names_the_setting_that_lifts_the_limit() {
    let (server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    server.update_limits(|limits| limits.max_buffered_bytes = 1 << 20);
    let response = client.call("Echo", vec![0; 2 << 20]).response().await;
    assert_eq!(response.code, Code::ResourceExhausted);
    assert!(response.trailer("grpc-message").unwrap().contains("max_buffered_bytes"));
    for limit in [3 << 20, usize::MAX] {
        server.update_limits(|limits| limits.max_buffered_bytes = limit);
        assert_eq!(client.call("Echo", vec![0; 2 << 20]).code().await, Code::Ok);
    }
}
