//! Tests the settings that tonic's builder implements as middleware.

use raincheck::Server;
use tokio::sync::oneshot;
use tonic::Code;
use tracing::{Dispatch, Span};

use crate::support::*;

/// `Wait` returns when the test drops the sender that it outputs.
fn start_waiting_server(server: Server) -> (TestServer, HandlerOutputs<oneshot::Sender<()>>) {
    let (send_output, outputs) = output_channel();
    let service = ClosureService::default().unary("Wait", move |_| {
        let (resume, resumed) = oneshot::channel();
        send_output(resume);
        async { Ok(resumed.await.map_or_default(|()| "resumed".into())) }
    });
    (start_server(server.add_closure_service(service)), outputs)
}

#[tokio::test]
async fn concurrency_limit_delays_calls_of_one_connection() {
    let (server, mut handlers) =
        start_waiting_server(server_builder().concurrency_limit_per_connection(1));
    let client = server.connect().await;
    let first_call = client.call("Wait", "");
    let first_handler = handlers.next().await;
    let second_call = client.call("Wait", "");
    assert!(stays_pending(handlers.next()).await);

    let other_client = server.connect().await;
    let other_call = other_client.call("Wait", "");
    drop(handlers.next().await);
    assert_eq!(other_call.code().await, Code::Ok);

    drop(first_handler);
    drop(handlers.next().await);
    assert_eq!([first_call.code().await, second_call.code().await], [Code::Ok; 2]);
}

#[tokio::test]
async fn load_shed_fails_calls_above_the_concurrency_limit() {
    let (server, mut handlers) =
        start_waiting_server(server_builder().concurrency_limit_per_connection(1).load_shed(true));
    let client = server.connect().await;
    let first_call = client.call("Wait", "");
    let first_handler = handlers.next().await;
    assert_eq!(client.call("Wait", "").code().await, Code::ResourceExhausted);
    drop(first_handler);
    assert_eq!(first_call.code().await, Code::Ok);
}

#[tokio::test]
async fn handler_runs_in_span_of_trace_fn() {
    let dispatch = Dispatch::new(tracing_subscriber::registry());
    let handler_dispatch = dispatch.clone();
    let service = ClosureService::default().unary("Span", move |_| {
        let span = tracing::dispatcher::with_default(&handler_dispatch, Span::current);
        async move { Ok(span.metadata().map_or("none", |metadata| metadata.name()).into()) }
    });
    let server = server_builder().trace_fn(move |request| {
        assert_eq!(request.uri().path(), "/test.Probe/Span");
        tracing::dispatcher::with_default(&dispatch, || tracing::info_span!("custom"))
    });
    let server = start_server(server.add_closure_service(service));
    let response = server.connect().await.call("Span", "").response().await;
    assert_eq!(response.messages, ["custom"]);
}
