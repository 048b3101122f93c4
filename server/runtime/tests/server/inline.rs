//! Tests handlers that run on an I/O thread, and the takeover when one blocks.
//!
//! A method's first call runs inline on an idle server, however slow the machine is.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use raincheck::{Handlers, Mark, Server};
use tonic::{Code, body::Body};
use tower::util::MapRequestLayer;

use crate::support::*;

const IO_THREAD: &str = "rc-io-0";

fn default_builder() -> Server {
    Server::builder().io_threads(1)
}

/// Adds `Block`, which reports its thread and then blocks until the sender is dropped.
fn add_blocking_method(
    service: ClosureService,
) -> (ClosureService, HandlerOutputs<(Bytes, mpsc::Sender<()>)>) {
    let (send_block, blocks) = output_channel();
    let service = service.unary("Block", move |_| {
        let (unblock, unblocked) = mpsc::channel();
        send_block((get_thread_name(), unblock));
        let _ = unblocked.recv();
        async { Ok(Bytes::new()) }
    });
    (service, blocks)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn blocking_primitives_and_timers_work_on_either_thread() {
    let service = ClosureService::default().unary("Wait", |_| async {
        let thread_name = get_thread_name();
        let runtime = tokio::runtime::Handle::current();
        let sleep = || tokio::time::sleep(Duration::from_millis(1));
        runtime.block_on(sleep());
        tokio::task::block_in_place(|| runtime.block_on(tokio::spawn(sleep()))).unwrap();
        let (sender, receiver) = tokio::sync::oneshot::channel();
        tokio::spawn(async { sender.send(()) });
        receiver.blocking_recv().unwrap();
        sleep().await;
        Ok(thread_name)
    });
    for (handlers, expected_thread) in
        [(Handlers::default(), IO_THREAD), (Handlers::Fixed(1), "rc-handler-0")]
    {
        let server =
            start_server(default_builder().handlers(handlers).add_closure_service(service.clone()));
        let client = server.connect().await;
        assert_eq!(client.call("Wait", "").response().await.messages, [expected_thread]);
        server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn connections_are_served_while_an_inline_handler_blocks() {
    for mark in [None, Some(Mark::Inline)] {
        let (service, mut blocks) = add_blocking_method(default_service().0);
        let server = mark
            .into_iter()
            .fold(default_builder(), |server, mark| server.mark("test.Probe", mark));
        let server = start_server(server.add_closure_service(service));
        let client = server.connect().await;
        let blocked = client.call("Block", "");
        let behind = client.call("Echo", "");
        let (thread_name, unblock) = blocks.next().await;
        assert_eq!(thread_name, IO_THREAD);
        assert_eq!(behind.code().await, Code::Ok);
        server.connect().await.assert_serves().await;

        // Further calls that block must not each take an I/O thread.
        let second = client.call("Block", "");
        assert!(blocks.next().await.0.starts_with(b"rc-handler-"));
        assert_eq!(second.code().await, Code::Ok);
        drop(unblock);
        assert_eq!(blocked.code().await, Code::Ok);
        server.wait_until_idle().await;
    }
}

#[tokio::test]
async fn replacement_thread_runs_handlers_and_is_replaced_in_turn() {
    let (service, mut blocks) = add_blocking_method(default_service().0);
    let server = start_server(
        default_builder().mark("test.Probe", Mark::Inline).add_closure_service(service),
    );
    let client = server.connect().await;
    let mut takeover_count = 0;
    with_timeout(async {
        while takeover_count < 3 {
            let blocked = client.call("Block", "");
            // It runs on a handler thread if the previous I/O thread has yet to exit.
            let (thread_name, unblock) = blocks.next().await;
            takeover_count += usize::from(thread_name == IO_THREAD);
            client.assert_serves().await;
            drop(unblock);
            assert_eq!(blocked.code().await, Code::Ok);
        }
    })
    .await;
}

#[tokio::test]
async fn method_that_has_blocked_runs_on_a_handler_thread() {
    let service = ClosureService::default().unary("Sleep", |_| async {
        std::thread::sleep(Duration::from_millis(3));
        Ok(get_thread_name())
    });
    let server = start_server(default_builder().add_closure_service(service));
    let client = server.connect().await;
    assert_eq!(client.call("Sleep", "").response().await.messages, [IO_THREAD]);
    for _ in 0..3 {
        assert!(client.call("Sleep", "").response().await.messages[0].starts_with(b"rc-handler-"));
    }
}

#[tokio::test]
async fn hold_that_a_blocked_handler_has_released_is_responded_to() {
    let (service, mut handlers) = default_service();
    let hold_slot = Arc::new(parking_lot::Mutex::new(None::<raincheck::Hold>));
    let (send_block, mut blocks) = output_channel();
    let slot = hold_slot.clone();
    let service = service.unary("Release", move |_| {
        slot.lock().take().unwrap().release();
        let (unblock, unblocked) = mpsc::channel::<()>();
        send_block(unblock);
        let _ = unblocked.recv();
        async { Ok(Bytes::new()) }
    });
    let server = start_server(default_builder().add_closure_service(service));
    let clients = [server.connect().await, server.connect().await];
    let held = clients[0].call("Hold", "");
    let hold = handlers.holds.next().await;
    *hold_slot.lock() = Some(hold);
    let _releasing = clients[1].call("Release", "");
    let _unblock = blocks.next().await;
    assert_eq!(held.code().await, Code::Ok);
}

#[tokio::test]
async fn deadline_applies_while_an_inline_handler_blocks() {
    let (service, mut blocks) = add_blocking_method(ClosureService::default());
    let server = start_server(default_builder().add_closure_service(service));
    let client = server.connect().await;
    let call = client.call_with("Block", &[("grpc-timeout", "1S")], "");
    let (_, unblock) = blocks.next().await;
    assert_eq!(call.code().await, Code::DeadlineExceeded);
    assert_eq!(server.control.stats().in_flight, 1);
    drop(unblock);
    server.wait_until_idle().await;
}

#[tokio::test]
async fn inline_response_is_not_sent_after_its_deadline() {
    let service = ClosureService::default().unary("Sleep", |_| async {
        std::thread::sleep(Duration::from_millis(3));
        Ok(Bytes::new())
    });
    let server = start_server(default_builder().add_closure_service(service));
    let client = server.connect().await;
    let call = client.call_with("Sleep", &[("grpc-timeout", "2m")], "");
    assert_eq!(call.code().await, Code::DeadlineExceeded);
}

#[tokio::test]
async fn connections_close_at_shutdown_while_an_inline_handler_blocks() {
    let (service, mut blocks) = add_blocking_method(ClosureService::default());
    let server = default_builder().drain_grace(Duration::from_millis(50));
    let mut server = start_server(server.add_closure_service(service));
    let client = server.connect().await;
    let _call = client.call("Block", "");
    let _block = blocks.next().await;
    server.begin_drain();
    server.wait_for_exit().await;
    let _closed = with_timeout(client.connection).await.unwrap();
}

#[tokio::test]
async fn handler_that_keeps_waking_itself_starves_nothing_and_is_dropped_when_cancelled() {
    let (send_token, mut tokens) = output_channel();
    let service = default_service().0.unary("Yield", move |_| {
        let token = Arc::new(());
        send_token(Arc::downgrade(&token));
        async move {
            let _token = token;
            loop {
                tokio::task::yield_now().await;
            }
        }
    });
    let server = start_server(
        default_builder().mark("test.Probe", Mark::Inline).add_closure_service(service),
    );
    for closes_connection in [false, true] {
        let client = server.connect().await;
        let mut call = client.call("Yield", "");
        let token = tokens.next().await;
        client.assert_serves().await;
        server.connect().await.assert_serves().await;
        if closes_connection {
            client.connection.abort()
        } else {
            call.cancel()
        }
        server.wait_until_idle().await;
        assert_eq!(token.strong_count(), 0);
    }
}

#[tokio::test]
async fn services_are_dropped_before_serve_returns() {
    let token = Arc::new(());
    let weak_token = Arc::downgrade(&token);
    let service = ClosureService::default().unary("Count", move |_| {
        std::future::ready(Ok(Arc::strong_count(&token).to_string().into()))
    });
    let mut server = start_server(default_builder().add_closure_service(service));
    assert_eq!(server.connect().await.call("Count", "").code().await, Code::Ok);
    server.begin_drain();
    server.wait_for_exit().await;
    assert_eq!(weak_token.strong_count(), 0);
}

#[tokio::test]
async fn decoder_takes_each_part_of_a_large_message_as_it_arrives() {
    const PART_BYTES: usize = 10_000;
    let (send_count, mut byte_counts) = output_channel();
    let count_bytes = MapRequestLayer::new(move |request: http::Request<Body>| {
        let send_count = send_count.clone();
        request.map(|body| {
            Body::new(body.map_frame(move |frame| {
                send_count(frame.data_ref().map_or(0, Bytes::len));
                frame
            }))
        })
    });
    let server =
        start_server(default_builder().layer(count_bytes).add_service(default_service().0));
    let client = server.connect().await;
    let payload = Bytes::from(vec![7; 3 * PART_BYTES]);
    let mut call = client.open("Echo", &[]);
    let mut unsent = encode_message(payload.clone());
    while unsent.len() > PART_BYTES {
        call.request.send_data(unsent.split_to(PART_BYTES), false).unwrap();
        let mut taken_bytes = 0;
        while taken_bytes < PART_BYTES {
            taken_bytes += byte_counts.next().await;
        }
    }
    call.request.send_data(unsent, true).unwrap();
    assert_eq!(call.response().await.messages, [payload]);
}
