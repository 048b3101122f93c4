//! The client requirements of gRPC's HTTP/2 protocol document.

use std::{pin::pin, time::Duration};

use futures_util::{TryStreamExt, stream};
use h2::Reason;
use raincheck_client::{Channel, StatusExt};
use tokio::{net::TcpListener, time::sleep};
use tonic::Code;

use crate::{mock_server::*, raw_server::*, streams::open_streaming_call};

pub(crate) fn bind_raw_server() -> (TcpListener, Channel) {
    let port = ReservedPort::new();
    (port.listen(), Channel::new(&port.address().to_string()).unwrap())
}

#[tokio::test]
async fn user_agent_identifies_library() {
    let server = MockServer::start(&[MockAction::Echo]);
    call_echo(&Channel::new(&server.target()).unwrap()).await.unwrap();
    assert!(server.header_values("user-agent")[0].starts_with("grpc-rust-raincheck/"));
}

#[tokio::test]
async fn malformed_response_maps_to_descriptive_status() {
    let html = ("content-type", "text/html");
    let page = &b"<html>"[..];
    let message = &[0; 5][..];
    let build_failure_trailers = |field| [("grpc-status", "10"), field];
    for (head, body, trailers, code, expected_text) in [
        (&[STATUS_200, html][..], page, &[][..], Code::Unknown, "text/html"),
        (&[STATUS_200], page, &[], Code::Unknown, "content-type"),
        (&[(":status", "404"), html], page, &[], Code::Unimplemented, "404"),
        (&[STATUS_200, GRPC_CONTENT_TYPE], message, &[], Code::Unknown, "grpc-status"),
        (&[STATUS_200, GRPC_CONTENT_TYPE], message, &[("other", "")], Code::Unknown, "grpc-status"),
        (
            &[STATUS_200, GRPC_CONTENT_TYPE],
            message,
            &build_failure_trailers(("grpc-message", "a%FFb")),
            Code::Aborted,
            "a\u{fffd}b",
        ),
        (
            &[STATUS_200, GRPC_CONTENT_TYPE],
            message,
            &build_failure_trailers(("grpc-status-details-bin", "!")),
            Code::Aborted,
            "",
        ),
    ] {
        let (listener, channel) = bind_raw_server();
        let respond = async {
            let mut peer = RawConnection::accept_call(&listener).await;
            peer.send_headers(0, head).await;
            if trailers.is_empty() {
                peer.send_frame(DATA, END_STREAM, FIRST_STREAM_ID, body).await;
            } else {
                peer.send_frame(DATA, 0, FIRST_STREAM_ID, body).await;
                peer.send_headers(END_STREAM, trailers).await;
            }
            peer.wait_until_read().await;
            peer
        };
        let (result, _peer) = tokio::join!(call_echo(&channel), respond);
        let status = result.unwrap_err();
        assert!(status.code() == code && status.message().contains(expected_text), "{status:?}");
    }
}

#[tokio::test]
async fn cancellation_after_deadline_is_deadline_exceeded() {
    let second = Duration::from_secs(1);
    for (timeout, code) in [(2 * second, Code::DeadlineExceeded), (60 * second, Code::Cancelled)] {
        let (listener, channel) = bind_raw_server();
        let mut call = pin!(call_echo_with_timeout(&channel, timeout));
        let mut peer = tokio::select! {
            peer = RawConnection::accept_call(&listener) => peer,
            result = &mut call => panic!("{result:?}"),
        };
        peer.send_frame(RST_STREAM, 0, FIRST_STREAM_ID, &u32::from(Reason::CANCEL).to_be_bytes())
            .await;
        peer.wait_until_read().await;
        if code == Code::DeadlineExceeded {
            sleep(timeout).await;
        }
        assert_eq!(call.await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn early_trailers_reset_request_with_no_error() {
    for (is_trailers_only, status) in [(true, "0"), (true, "10"), (false, "0"), (false, "10")] {
        let (listener, channel) = bind_raw_server();
        let call =
            async { open_streaming_call(&channel, stream::pending()).await?.try_next().await };
        let respond = async {
            let mut peer = RawConnection::accept_call(&listener).await;
            let fields = [STATUS_200, GRPC_CONTENT_TYPE, ("grpc-status", status)];
            if is_trailers_only {
                peer.send_headers(END_STREAM, &fields).await;
            } else {
                peer.send_headers(0, &fields[..2]).await;
                peer.send_headers(END_STREAM, &fields[2..]).await;
            }
            peer.read_next(RST_STREAM).await
        };
        let (result, reason) = tokio::join!(call, respond);
        assert_eq!(result.is_ok(), status == "0");
        assert_eq!(reason, u32::from(Reason::NO_ERROR).to_be_bytes());
    }
}

#[tokio::test]
async fn call_excluded_by_goaway_retries_transparently() {
    let port = ReservedPort::new();
    let listener = port.listen();
    // A server that closes a new connection counts as unavailable until the next one opens.
    let builder = Channel::builder(&port.address().to_string()).wait_for_ready(true);
    let channel = builder.attempt_limit(1).build().unwrap();
    let replace_server = async {
        let mut peer = RawConnection::accept_call(&listener).await;
        drop(listener);
        let server = MockServer::start_on(&port, 100, &[MockAction::Echo]);
        let last_stream_zero_no_error = [0; 8];
        peer.send_frame(GOAWAY, 0, 0, &last_stream_zero_no_error).await;
        peer.flush().await;
        (peer, server)
    };
    let (result, (_peer, server)) = tokio::join!(call_echo(&channel), replace_server);
    result.unwrap();
    assert_eq!(server.header_values("grpc-previous-rpc-attempts"), [""]);
    assert_eq!(channel.stats().attempts, 2);
}

#[tokio::test]
async fn goaway_with_error_or_lost_connection_may_have_executed() {
    let last_stream_zero_internal_error = [0, 0, 0, 0, 0, 0, 0, 2];
    let last_stream_one_no_error = [0, 0, 0, 1, 0, 0, 0, 0];
    for goaway in [last_stream_zero_internal_error, last_stream_one_no_error] {
        let (listener, channel) = bind_raw_server();
        let call = tokio::spawn({
            let channel = channel.clone();
            async move { call_echo(&channel).await }
        });
        let mut peer = RawConnection::accept_call(&listener).await;
        peer.send_frame(GOAWAY, 0, 0, &goaway).await;
        peer.flush().await;
        drop(peer);
        let status = call.await.unwrap().unwrap_err();
        assert_eq!((status.code(), status.never_ran()), (Code::Unavailable, false), "{status:?}");
        assert_eq!(channel.stats().attempts, 1);
    }
}
