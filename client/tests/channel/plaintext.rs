//! An `authorization` header is not sent in plain text off loopback.

use std::{
    future::pending,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use raincheck_client::{Address, Channel, StatusExt};
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Code, Request, Status};

use crate::mock_server::with_timeout;

/// Starts a server without services on `address`. The counter is its number of received calls.
async fn start_server(address: &str) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind(address).await.unwrap();
    let address = listener.local_addr().unwrap();
    let call_count = Arc::new(AtomicUsize::new(0));
    let server_call_count = call_count.clone();
    let server = raincheck::Server::builder().authenticate(move |_| {
        server_call_count.fetch_add(1, SeqCst);
        Err::<raincheck::Caller, _>(Status::permission_denied("received"))
    });
    tokio::spawn(server.serve_with_incoming_shutdown(TcpListenerStream::new(listener), pending()));
    (address, call_count)
}

async fn send_call(builder: raincheck_client::Builder, authorization: Option<&str>) -> Status {
    use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};

    let mut request = Request::new(EchoRequest::default());
    if let Some(value) = authorization {
        request.metadata_mut().insert("authorization", value.parse().unwrap());
    }
    with_timeout(LabServiceClient::new(builder.build().unwrap()).echo(request)).await.unwrap_err()
}

/// A builder for the target `name`, which resolves to `address`.
fn create_builder(name: &str, address: SocketAddr) -> raincheck_client::Builder {
    Channel::builder(name).resolver(move |_| async move { Ok(vec![Address::Tcp(address)]) })
}

#[tokio::test]
async fn any_name_that_resolves_to_loopback_receives_the_token() {
    let (address, _) = start_server("127.0.0.1:0").await;
    let status =
        send_call(create_builder("store.example:1", address).bearer_token("t"), None).await;
    assert_eq!(status.code(), Code::PermissionDenied, "{status}");
}

#[tokio::test]
#[ignore = "needs the network namespace of .ci/checks/credentials.sh"]
async fn authorization_is_not_sent_off_loopback_unless_allowed() {
    let (address, call_count) = start_server("192.0.2.1:0").await;
    let new_builder = || create_builder("localhost:1", address);
    for status in [
        send_call(new_builder().bearer_token("t"), None).await,
        send_call(new_builder(), Some("Basic dTpw")).await,
    ] {
        assert_eq!(status.code(), Code::Unauthenticated, "{status}");
        assert!(status.never_ran() && status.message().contains("allow_plaintext"), "{status}");
    }
    assert_eq!(call_count.load(SeqCst), 0);

    send_call(new_builder(), None).await;
    send_call(new_builder().allow_plaintext(true).bearer_token("t"), None).await;
    send_call(new_builder().allow_plaintext(true), Some("Basic dTpw")).await;
    assert_eq!(call_count.load(SeqCst), 3);
}
