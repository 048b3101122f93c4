//! The limits that a server sets on a connection, and changes while it is open.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{future::join_all, stream};
use raincheck_client::{Channel, StatusExt};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use tokio::{task::JoinHandle, time::sleep};
use tonic::{Code, Request, Status};

use crate::{mock_server::*, raw_server::*, streams::open_streaming_call};

/// Returns a channel with one connection, on which a first call stays open.
async fn connect_with_open_call() -> (Channel, RawConnection) {
    let listener = ReservedPort::new().listen();
    let builder = Channel::builder(&listener.local_addr().unwrap().to_string());
    let channel = builder.max_connections_per_server(1).build().unwrap();
    spawn_call(&channel);
    (channel, RawConnection::accept_call(&listener).await)
}

fn spawn_call(channel: &Channel) -> JoinHandle<Result<(), Status>> {
    let channel = channel.clone();
    tokio::spawn(async move { call_echo(&channel).await })
}

async fn assert_call_waits_until_deadline(channel: &Channel) {
    let status = call_echo_with_timeout(channel, Duration::from_millis(30)).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::DeadlineExceeded, true), "{status:?}");
}

#[tokio::test]
async fn calls_wait_while_stream_limit_is_lowered() {
    let (channel, mut peer) = connect_with_open_call().await;
    for max_streams in [1, 0] {
        peer.change_setting(MAX_CONCURRENT_STREAMS, max_streams).await;
        assert_call_waits_until_deadline(&channel).await;
    }
    let _waiting_calls = [spawn_call(&channel), spawn_call(&channel)];
    assert_call_waits_until_deadline(&channel).await;
    assert_eq!(channel.stats().attempts, 1);

    // A higher limit admits one waiting call, and the end of a stream admits the other.
    peer.send_frame(SETTINGS, 0, 0, &[0, MAX_CONCURRENT_STREAMS as u8, 0, 0, 0, 2]).await;
    peer.read_next(HEADERS).await;
    assert_call_waits_until_deadline(&channel).await;
    assert_eq!(channel.stats().attempts, 2);
    peer.send_frame(RST_STREAM, 0, FIRST_STREAM_ID, CANCEL).await;
    peer.read_next(HEADERS).await;
    assert_eq!(channel.stats().attempts, 3);
}

#[tokio::test]
async fn callers_take_turns_on_one_stream() {
    let server = MockServer::start_on(&ReservedPort::new(), 1, &[MockAction::Echo]);
    let channel = Channel::builder(&server.target()).max_connections_per_server(1).build().unwrap();
    let call_repeatedly = async |caller: usize| {
        for _ in 0..10 {
            let mut request = Request::new(EchoRequest::default());
            request.metadata_mut().insert("caller", caller.into());
            LabServiceClient::new(channel.clone()).echo(request).await.unwrap();
        }
    };
    with_timeout(join_all((0..4).map(call_repeatedly))).await;
    assert_eq!(server.header_values("caller"), ["0", "1", "2", "3"].repeat(10));
}

#[tokio::test]
async fn metadata_above_header_list_limit_is_not_sent() {
    let (channel, mut peer) = connect_with_open_call().await;
    peer.change_setting(MAX_HEADER_LIST_SIZE, 1000).await;
    let mut request = Request::new(EchoRequest::default());
    request.metadata_mut().insert("large", "a".repeat(1000).parse().unwrap());
    let call = async { LabServiceClient::new(channel.clone()).echo(request).await };
    let status = with_timeout(call).await.unwrap_err();
    assert_eq!((status.code(), status.never_ran()), (Code::ResourceExhausted, true));
    assert!(status.message().ends_with("exceeds the server's limit of 1000"), "{status:?}");
    spawn_call(&channel);
    peer.read_next(HEADERS).await;
}

#[tokio::test]
async fn upload_is_bounded_when_server_grants_window_but_does_not_read() {
    const MESSAGE_BYTES: usize = 1 << 20;
    let (channel, mut peer) = connect_with_open_call().await;
    peer.send_frame(WINDOW_UPDATE, 0, 0, &(1_u32 << 30).to_be_bytes()).await;
    peer.change_setting(INITIAL_WINDOW_SIZE, 1 << 30).await;
    let produced_count = Arc::new(AtomicUsize::new(0));
    let counter = produced_count.clone();
    let messages = stream::repeat_with(move || {
        counter.fetch_add(1, SeqCst);
        EchoRequest { body: vec![0; MESSAGE_BYTES].into() }
    });
    tokio::spawn(async move { open_streaming_call(&channel, messages).await });
    wait_until(async || produced_count.load(SeqCst) > 0).await;
    sleep(Duration::from_millis(100)).await;
    // The kernel's socket buffers hold most of these.
    assert!(produced_count.load(SeqCst) < 64, "{produced_count:?}");
    let blocked_count = produced_count.load(SeqCst);
    while produced_count.load(SeqCst) < blocked_count + 2 {
        peer.read_next(DATA).await;
    }
}
