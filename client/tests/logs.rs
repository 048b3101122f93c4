//! The channel's debug logs. This is a separate binary because it installs a global subscriber.

use std::{fs, future::pending, time::Duration};

use raincheck_client::{Channel, RetryPolicy, Throttling};
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Status};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[tokio::test]
async fn state_changes_are_logged_without_secrets() {
    let log_file = tempfile::NamedTempFile::new().unwrap();
    let layer = fmt::layer().with_ansi(false).with_writer(log_file.reopen().unwrap());
    let filter = Targets::new().with_target("raincheck_client", Level::DEBUG);
    tracing_subscriber::registry().with(layer.with_filter(filter)).init();

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = listener.local_addr().unwrap().to_string();
    let server = raincheck::Server::builder()
        .authenticate(|_| Err::<raincheck::Caller, _>(Status::aborted("s3cret-message")));
    tokio::spawn(server.serve_with_incoming_shutdown(TcpListenerStream::new(listener), pending()));

    let policy = RetryPolicy {
        initial_backoff: Duration::from_millis(1),
        retryable_codes: vec![tonic::Code::Aborted],
        ..RetryPolicy::default()
    };
    let channel = Channel::builder(&target)
        .retry(policy)
        .throttling(Throttling { max_tokens: 4.0, token_ratio: 0.1 })
        .timeout(Duration::from_secs(60))
        .bearer_token("s3cret-token");
    let mut request = Request::new(EchoRequest::default());
    request.metadata_mut().insert("api-key", "s3cret-metadata".parse().unwrap());
    LabServiceClient::new(channel.build().unwrap()).echo(request).await.unwrap_err();

    let log = fs::read_to_string(log_file.path()).unwrap();
    for expected in [
        &format!("name resolved target={target} address_count=1"),
        &format!("endpoint added target={target} address={target}"),
        &format!("connected address={target}"),
        "attempt failed; retry scheduled",
        "attempt=1 code=\"ABORTED\"",
        "delay=",
        "retry throttle engaged",
        "attempt failed; no further attempt scheduled",
    ] {
        assert!(log.contains(expected), "{expected:?} is missing from:\n{log}");
    }
    assert!(!log.contains("s3cret"), "{log}");
}
