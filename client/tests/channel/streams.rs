use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use raincheck_client::{Channel, HedgingPolicy};
use raincheck_proto::lab::EchoRequest;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Status, Streaming, client::Grpc};
use tonic_prost::ProstCodec;

use crate::{mock_server::*, protocol::bind_raw_server, raw_server::*};

const MESSAGE_BYTES: usize = 40_000;

fn build_message(index: u8) -> EchoRequest {
    EchoRequest { body: vec![index; MESSAGE_BYTES].into() }
}

pub(crate) async fn open_streaming_call(
    channel: &Channel,
    messages: impl Stream<Item = EchoRequest> + Send + 'static,
) -> Result<Streaming<EchoRequest>, Status> {
    let path = "/test.Test/Stream".parse().unwrap();
    let mut client = Grpc::new(channel.clone());
    Ok(client.streaming(Request::new(messages), path, ProstCodec::new()).await?.into_inner())
}

/// Sends `count` messages, and checks that they are all echoed in order.
async fn round_trip(channel: &Channel, count: u8) -> Result<(), Status> {
    let responses: Vec<_> = open_streaming_call(channel, stream::iter(0..count).map(build_message))
        .await?
        .try_collect()
        .await?;
    assert!(responses.into_iter().eq((0..count).map(build_message)));
    Ok(())
}

#[tokio::test]
async fn retry_replays_stream_from_start() {
    let server = MockServer::start(&[
        MockAction::FailAfter(3 * MESSAGE_BYTES, Code::Unavailable),
        MockAction::Echo,
    ]);
    let channel = Channel::builder(&server.target()).retry(fast_retry_policy()).build().unwrap();
    round_trip(&channel, 200).await.unwrap();
    assert_eq!(server.attempt_count(), 2);
}

#[tokio::test]
async fn call_exceeding_replay_budget_is_sent_but_not_retried() {
    let fail = MockAction::FailAfter(5 * MESSAGE_BYTES, Code::Unavailable);
    let small_budget_bytes = 3 * MESSAGE_BYTES;
    for (bytes_per_call, total_bytes) in
        [(small_budget_bytes, usize::MAX), (usize::MAX, small_budget_bytes)]
    {
        let server = MockServer::start(&[fail, MockAction::Echo, UNAVAILABLE, MockAction::Echo]);
        let builder = Channel::builder(&server.target()).retry(fast_retry_policy());
        let channel = builder.replay_buffer(bytes_per_call, total_bytes).build().unwrap();
        assert_eq!(round_trip(&channel, 9).await.unwrap_err().code(), Code::Unavailable);
        round_trip(&channel, 9).await.unwrap();
        // The earlier calls have released their replay reservations.
        round_trip(&channel, 2).await.unwrap();
        assert_eq!(server.attempt_count(), 4);
    }
}

#[tokio::test]
async fn exceeding_replay_budget_commits_to_leading_hedge() {
    let server =
        MockServer::start(&[STALL, MockAction::FailAfter(50 * MESSAGE_BYTES, Code::Aborted)]);
    let builder = Channel::builder(&server.target()).hedge(HedgingPolicy::after(Duration::ZERO));
    let channel = builder.replay_buffer(20 * MESSAGE_BYTES, usize::MAX).build().unwrap();
    assert_eq!(round_trip(&channel, 60).await.unwrap_err().code(), Code::Aborted);
    wait_until(async || server.state.cancelled_count.load(SeqCst) == 1).await;
}

#[tokio::test]
async fn request_streams_while_response_is_unread() {
    let server = MockServer::start(&[MockAction::Echo]);
    let (sender, receiver) = mpsc::channel(1);
    let channel = Channel::new(&server.target()).unwrap();
    let responses = open_streaming_call(&channel, ReceiverStream::new(receiver)).await.unwrap();
    drop(channel);
    for index in 0..20 {
        sender.send(build_message(index)).await.unwrap();
    }
    drop(sender);
    assert_eq!(responses.try_collect::<Vec<_>>().await.unwrap().len(), 20);
}

#[tokio::test]
async fn flow_control_applies_backpressure_to_request() {
    let server = MockServer::start(&[MockAction::Stall { sends_headers: true }]);
    let produced_count = Arc::new(AtomicUsize::new(0));
    let counter = produced_count.clone();
    let endless = stream::repeat_with(move || build_message(counter.fetch_add(1, SeqCst) as u8));
    let _replies =
        open_streaming_call(&Channel::new(&server.target()).unwrap(), endless).await.unwrap();
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert!((1..10).contains(&produced_count.load(SeqCst)), "{produced_count:?}");
}

#[tokio::test]
async fn trailers_stop_request_and_release_permit() {
    let server =
        MockServer::start(&[MockAction::FailAfterHeaders(Code::Aborted), MockAction::Echo]);
    let channel = Channel::builder(&server.target()).max_in_flight(1).build().unwrap();
    let (sender, receiver) = mpsc::channel(1);
    let mut responses = open_streaming_call(&channel, ReceiverStream::new(receiver)).await.unwrap();
    assert_eq!(responses.message().await.unwrap_err().code(), Code::Aborted);
    with_timeout(sender.closed()).await;
    call_echo(&channel).await.unwrap();
}

#[tokio::test]
async fn small_messages_are_buffered_for_slow_reader() {
    const MESSAGE_COUNT: usize = 50_000;
    let (listener, channel) = bind_raw_server();
    let respond = async {
        let mut peer = RawConnection::accept_call(&listener).await;
        peer.send_headers(0, &[STATUS_200, GRPC_CONTENT_TYPE]).await;
        for _ in 0..MESSAGE_COUNT {
            peer.send_frame(DATA, 0, FIRST_STREAM_ID, &[0; 5]).await;
        }
        peer.send_headers(END_STREAM, &[("grpc-status", "0")]).await;
        peer.wait_until_read().await;
        peer
    };
    let (responses, _peer) = tokio::join!(open_streaming_call(&channel, stream::empty()), respond);
    assert_eq!(responses.unwrap().try_collect::<Vec<_>>().await.unwrap().len(), MESSAGE_COUNT);
}
