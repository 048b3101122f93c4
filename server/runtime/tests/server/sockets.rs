//! Tests overload that queues in socket buffers, because reading requests is the bottleneck.

use std::{
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::join_all,
    stream::{self, FuturesUnordered},
};
use raincheck::Mark;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn standing_socket_backlog_is_refused() {
    for (connection_count, concurrency, request_bytes) in [(1, 2000, 1000), (100, 400, 0)] {
        let slow_to_read = server_builder().identify(|_| {
            thread::sleep(Duration::from_millis(1));
            None
        });
        let (server, _, _handlers) =
            start_with_default_handlers(slow_to_read.mark("test.Probe", Mark::Inline)).await;
        let clients = join_all((0..connection_count).map(|_| server.connect())).await;
        let call = |client: &RawClient| {
            client.call_with("Echo", &[("grpc-timeout", "100m")], vec![0; request_bytes])
        };
        let responses = stream::iter(clients.iter().cycle().map(|client| call(client).response()));
        let is_refusal = |response: &RawResponse| ready(response.code == Code::Unavailable);
        let mut refusals = responses.buffer_unordered(concurrency).filter(is_refusal);
        with_timeout(refusals.next()).await.unwrap().assert_refused("socket-delay");
    }
}

/// Only a lower stream limit on some connections leaves time for the others. The client and the
/// server both sleep, so a busy machine slows them alike.
#[tokio::test]
async fn calls_are_served_when_arrivals_exceed_refusal_capacity() {
    // Every call, refused or not, costs the I/O thread 1 ms. Each sleep also waits for a core, so
    // one sleep covers eight calls.
    let is_overloaded = Arc::new(AtomicBool::new(true));
    let is_slow = is_overloaded.clone();
    let read_count = AtomicUsize::new(0);
    let slow_to_read = server_builder().identify(move |_| {
        if is_slow.load(Relaxed) && read_count.fetch_add(1, Relaxed).is_multiple_of(8) {
            thread::sleep(Duration::from_millis(8));
        }
        None
    });
    let (server, _, _handlers) = start_with_default_handlers(slow_to_read).await;
    // Unlike h2 itself, tonic's channel drops a call that times out while it waits for a stream.
    let channels = join_all((0..12).map(|_| server.channel())).await;
    let mut next_channel = channels.iter().cycle();
    let mut send_call =
        |timeout| tokio::spawn(call_echo(next_channel.next().unwrap().clone(), timeout));
    let mut calls = FuturesUnordered::new();
    let mut sent_count = 0;
    let mut served_count = 0;
    while served_count < 500 {
        // Two calls arrive for each that can be read. The first ones precede the backlog.
        let is_counted = sent_count > 3000;
        let send_counted_call = |_| {
            send_call(Duration::from_millis(400)).map(move |is_ok| is_counted && is_ok.unwrap())
        };
        calls.extend((0..16).map(send_counted_call));
        sent_count += 16;
        tokio::time::sleep(Duration::from_millis(8)).await;
        while let Some(Some(is_served)) = calls.next().now_or_never() {
            served_count += usize::from(is_served);
        }
        assert!(sent_count < 40_000, "{served_count} of {sent_count} calls were served");
    }
    is_overloaded.store(false, Relaxed);

    // No connection was closed or starved during the overload.
    with_timeout(calls.count()).await;
    assert_eq!(
        join_all((0..12).map(|_| send_call(TEST_TIMEOUT).map(Result::unwrap))).await,
        [true; 12]
    );
    server.wait_until_idle().await;
}

/// Returns whether the call succeeded within `timeout`.
async fn call_echo(channel: tonic::transport::Channel, timeout: Duration) -> bool {
    let mut request = tonic::Request::new(Message { body: vec![0; 1000].into() });
    request.set_timeout(timeout);
    let mut client = tonic::client::Grpc::new(channel);
    let call = async {
        client.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<Message, Message>::default();
        client.unary(request, "/test.Probe/Echo".parse().unwrap(), codec).await
    };
    tokio::time::timeout(timeout, call).await.is_ok_and(|result| result.is_ok())
}
