//! Tests which threads run handlers and connections, and how the handler pool is sized.

use std::{cell::Cell, collections::HashSet};

use bytes::Bytes;
use raincheck::{Handlers, Mark, Server};
use tonic::Code;

use crate::support::*;

/// Awaits a timer and a spawned task, which both need the application's Tokio runtime, and
/// responds with the name of the thread that resumed the handler.
async fn report_thread(_: tonic::Request<Message>) -> Result<Bytes, tonic::Status> {
    tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    assert!(!tokio::spawn(async { get_thread_name() }).await.unwrap().starts_with(b"rc-"));
    Ok(get_thread_name())
}

#[tokio::test]
async fn mark_selects_thread_within_application_runtime() {
    let service = ClosureService::default()
        .unary("Plain", report_thread)
        .unary("Inline", report_thread)
        .unary("Critical", report_thread);
    let server = server_builder()
        .mark("test.Probe/Inline", Mark::Inline)
        .mark("/test.Probe/Critical", Mark::Critical);
    let server = start_server(server.add_closure_service(service));
    let client = server.connect().await;
    for (method, thread) in
        [("Plain", "rc-handler-0"), ("Inline", "rc-io-0"), ("Critical", "rc-critical-0")]
    {
        assert_eq!(client.call(method, "").response().await.messages, [thread]);
    }
    server.wait_until_idle().await;
}

#[tokio::test]
async fn connections_are_distributed_evenly() {
    let service = ClosureService::default().unary("Inline", report_thread);
    let server = start_server(
        server_builder()
            .io_threads(3)
            .mark("test.Probe", Mark::Inline)
            .add_closure_service(service),
    );
    let mut clients = Vec::new();
    let mut threads = Vec::new();
    for _ in 0..6 {
        let client = server.connect().await;
        threads.extend(client.call("Inline", "").response().await.messages);
        clients.push(client);
    }
    assert_eq!(threads[..3], threads[3..]);
    assert_eq!(threads.iter().collect::<HashSet<_>>().len(), 3);
}

#[tokio::test]
async fn blocking_call_does_not_delay_earlier_response() {
    let (_server, client, _handlers) = start_with_default_handlers(server_builder()).await;
    let echo = client.call("Echo", "");
    let _blocked = client.call("Block", "");
    let _queued = client.call("Echo", "");
    assert_eq!(echo.code().await, Code::Ok);
}

#[tokio::test]
async fn pool_grows_to_maximum_while_handlers_block() {
    let server = Server::builder().handlers(Handlers::Auto { max: Some(20) });
    let (server, client, mut handlers) = start_with_default_handlers(server).await;
    let calls: Vec<_> = (0..25).map(|_| client.call("Block", "")).collect();
    let mut blocks = Vec::new();
    for _ in 0..20 {
        blocks.push(handlers.blocks.next().await);
    }
    assert!(stays_pending(handlers.blocks.next()).await);
    assert_eq!(server.control.stats().handler_threads, 20);
    drop((blocks, handlers));
    for call in calls {
        assert_eq!(call.code().await, Code::Ok);
    }
    server
        .wait_until(|stats| {
            stats.handler_threads <= std::thread::available_parallelism().unwrap().get()
        })
        .await;
}

#[tokio::test]
async fn spinning_handlers_do_not_starve_other_calls() {
    let (service, _handlers) = default_service();
    let (send_to_test, mut spinning) = output_channel();
    let service = service.unary("Spin", move |_| {
        let running = std::sync::Arc::new(());
        send_to_test(running.clone());
        while std::sync::Arc::strong_count(&running) > 1 {
            std::hint::spin_loop();
        }
        async { Ok(Bytes::new()) }
    });
    let server = start_server(Server::builder().add_closure_service(service));
    let client = server.connect().await;
    let mut spinners = Vec::new();
    for _ in 0..std::thread::available_parallelism().unwrap().get() {
        spinners.push((client.call("Spin", ""), spinning.next().await));
    }
    client.assert_serves().await;
}

/// Uses at least `byte_count` bytes of the stack.
fn recurse(byte_count: usize) {
    let frame = [0_u8; 64 << 10];
    if let Some(remaining) = byte_count.checked_sub(frame.len()) {
        recurse(remaining);
    }
    std::hint::black_box(&frame);
}

#[tokio::test]
async fn every_handler_thread_has_the_stack_size_and_the_start_hook() {
    thread_local!(static HAS_RUN_HOOK: Cell<bool> = const { Cell::new(false) });
    for (stack_bytes, used_bytes) in [(None, 6 << 20), (Some(64 << 20), 24 << 20)] {
        let handler = move |_| async move {
            recurse(used_bytes);
            assert!(HAS_RUN_HOOK.get());
            Ok(get_thread_name())
        };
        let methods =
            [("Plain", "rc-handler-0"), ("Inline", "rc-io-0"), ("Critical", "rc-critical-0")];
        let service = methods
            .iter()
            .fold(ClosureService::default(), |service, (name, _)| service.unary(name, handler));
        let server = stack_bytes.into_iter().fold(server_builder(), Server::thread_stack_size);
        let server = server
            .add_closure_service(service)
            .mark("test.Probe/Inline", Mark::Inline)
            .mark("test.Probe/Critical", Mark::Critical)
            .on_thread_start(|| {
                HAS_RUN_HOOK.set(true);
                panic!("a panic in the hook must not end the thread");
            });
        let server = start_server(server);
        let client = server.connect().await;
        for (method, thread) in methods {
            assert_eq!(client.call(method, "").response().await.messages, [thread]);
        }
    }
}
