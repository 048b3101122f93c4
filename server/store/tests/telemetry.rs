//! A group commit's span. This is a separate test binary, since it installs a global subscriber.

use std::time::Duration;

use opentelemetry::trace::{SpanKind, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use raincheck::{Sampler, Server};
use raincheck_proto::store::{PutRequest, store_service_client::StoreServiceClient};
use raincheck_store::{Settings, engine::Embedded};
use tokio::{net::TcpListener, time::sleep};
use tokio_stream::wrappers::TcpListenerStream;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

#[tokio::test]
async fn commit_span_links_sampled_calls_and_contains_no_data() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let filter = Targets::new().with_target("raincheck", Level::INFO);
    tracing_subscriber::registry().with(layer.with_filter(filter)).init();

    let directory = tempfile::tempdir().unwrap();
    let settings =
        Settings { audit_log: Some(directory.path().join("audit")), ..Settings::default() };
    let server = Server::builder().trace(Sampler::ParentBased(Box::new(Sampler::AlwaysOff)));
    let server = raincheck_store::add_to(server, Embedded::open(&directory).unwrap(), settings);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let incoming = TcpListenerStream::new(listener);
    tokio::spawn(server.unwrap().serve_with_incoming_shutdown(incoming, std::future::pending()));

    let mut client = StoreServiceClient::connect(address).await.unwrap();
    for flags in ["00", "01"] {
        let put = PutRequest { key: "sesame".into(), value: "sesame".into(), ..Default::default() };
        let mut request = tonic::Request::new(put);
        let parent = format!("00-{:032x}-{:016x}-{flags}", 1, 1);
        request.metadata_mut().insert("traceparent", parent.parse().unwrap());
        client.put(request).await.unwrap();
    }
    let is_call = |span: &SpanData| span.span_kind == SpanKind::Server;
    let exported = async {
        while !exporter.get_finished_spans().unwrap().iter().any(is_call) {
            sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), exported).await.unwrap();

    let spans = exporter.get_finished_spans().unwrap();
    let call = spans.iter().find(|span| is_call(span)).unwrap();
    let commits: Vec<_> = spans.iter().filter(|span| span.name == "group commit").collect();
    assert_eq!(commits.len(), 1, "the call that was not sampled must create no commit span");
    for (from, to) in [(call, commits[0]), (commits[0], call)] {
        assert!(from.links.iter().map(|link| &link.span_context).eq([&to.span_context]));
    }
    let names: Vec<_> =
        spans.iter().map(|span| &*span.name).filter(|name| *name != "group commit").collect();
    assert!(
        ["commit", "audit"].iter().all(|hold| names.iter().any(|name| name.ends_with(hold))),
        "{names:?}"
    );
    assert!(!format!("{spans:?}").contains("sesame"));
}
