//! Spans, trace context, metrics and tokens.

use std::time::Duration;

use opentelemetry::{KeyValue, metrics::MeterProvider, trace::TracerProvider};
use opentelemetry_sdk::{
    metrics::{
        InMemoryMetricExporter, SdkMeterProvider,
        data::{AggregatedMetrics, MetricData},
    },
    trace::{InMemorySpanExporter, SdkTracerProvider},
};
use raincheck_client::{Channel, Sampler};
use tonic::Code;
use tracing::{Instrument, Level, info_span};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::mock_server::*;

/// Sorted `key=value` pairs, in the namespaces that the RPC conventions use.
fn format_attributes<'a>(attributes: impl IntoIterator<Item = &'a KeyValue>) -> String {
    let pairs = attributes.into_iter().map(|pair| format!("{}={}", pair.key, pair.value));
    let namespaces = ["error.", "network.", "rpc.", "server."];
    let mut pairs: Vec<_> = pairs
        .filter(|pair| namespaces.iter().any(|namespace| pair.starts_with(namespace)))
        .collect();
    pairs.sort();
    pairs.join(" ")
}

#[tokio::test]
async fn call_and_attempt_spans_nest_under_application_span() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry()
        .with(layer.with_filter(Targets::new().with_default(Level::INFO)))
        .init();

    let server = MockServer::start(&[REFUSE, MockAction::Echo]);
    call_echo(&Channel::new(&server.target()).unwrap())
        .instrument(info_span!("checkout"))
        .await
        .unwrap();
    let [refused, succeeded, call, application] = &exporter.get_finished_spans().unwrap()[..]
    else {
        panic!("expected four spans")
    };
    assert_eq!(
        (&*call.name, call.parent_span_id),
        ("raincheck.lab.v1.LabService/Echo", application.span_context.span_id())
    );
    let port = server.target().replace("127.0.0.1:", "");
    let expected = format!(
        "network.peer.address=127.0.0.1 network.peer.port={port} \
         rpc.method=raincheck.lab.v1.LabService/Echo rpc.status_code=OK rpc.system.name=grpc \
         server.address=127.0.0.1 server.port={port}"
    );
    assert_eq!(format_attributes(&call.attributes), expected);
    assert_eq!(format_attributes(&succeeded.attributes), expected);
    assert!(format_attributes(&refused.attributes).contains("error.type=UNAVAILABLE"));
    for ((attempt, expected_text), traceparent) in [(refused, "queue-full"), (succeeded, "\"OK\"")]
        .into_iter()
        .zip(server.header_values("traceparent"))
    {
        assert_eq!(attempt.parent_span_id, call.span_context.span_id());
        assert!(format!("{:?}", attempt.attributes).contains(expected_text));
        assert_eq!(
            traceparent,
            format!(
                "00-{}-{}-01",
                application.span_context.trace_id(),
                attempt.span_context.span_id()
            )
        );
    }
}

#[tokio::test]
async fn unsampled_call_propagates_flag_and_records_metrics() {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    let server = MockServer::start(&[REFUSE, MockAction::Echo]);
    let channel =
        Channel::builder(&server.target()).trace(Sampler::AlwaysOff).meter(provider.meter("test"));
    call_echo(&channel.build().unwrap()).await.unwrap();
    assert!(
        server.header_values("traceparent").iter().all(|traceparent| traceparent.ends_with("-00"))
    );
    provider.force_flush().unwrap();
    let metrics = format!("{:?}", exporter.get_finished_metrics().unwrap());
    assert!(
        metrics.contains("rpc.client.call.duration")
            && metrics.contains("raincheck.client.retries")
    );
}

#[tokio::test]
async fn failure_after_headers_records_its_status() {
    for (action, expected_status) in [
        (MockAction::FailAfterHeaders(Code::Aborted), "\"ABORTED\""),
        (MockAction::Stall { sends_headers: true }, "\"DEADLINE_EXCEEDED\""),
    ] {
        let exporter = InMemoryMetricExporter::default();
        let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
        let server = MockServer::start(&[action]);
        let channel = Channel::builder(&server.target()).meter(provider.meter("test"));
        let timeout = Duration::from_secs(if matches!(action, MockAction::FailAfterHeaders(_)) {
            30
        } else {
            1
        });
        call_echo_with_timeout(&channel.build().unwrap(), timeout).await.unwrap_err();
        provider.force_flush().unwrap();
        let metrics = format!("{:?}", exporter.get_finished_metrics().unwrap());
        assert!(metrics.contains(expected_status) && !metrics.contains("\"OK\""), "{metrics}");
    }
}

#[tokio::test]
async fn metrics_include_target_and_error_type() {
    let server = MockServer::start(&[MockAction::FailAfterHeaders(Code::Aborted); 2]);
    let target = server.target();
    let list = join_targets(&[&server, &server]);
    for (target, expected_server) in
        [(&target, target.replace(':', " server.port=")), (&list, list.clone())]
    {
        let exporter = InMemoryMetricExporter::default();
        let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
        let channel = Channel::builder(target).meter(provider.meter("test"));
        call_echo(&channel.build().unwrap()).await.unwrap_err();
        provider.force_flush().unwrap();
        let batches = exporter.get_finished_metrics().unwrap();
        let metric = batches[0].scope_metrics().flat_map(|scope| scope.metrics()).next().unwrap();
        let AggregatedMetrics::F64(MetricData::Histogram(histogram)) = metric.data() else {
            panic!("{} is not a histogram", metric.name())
        };
        assert_eq!(
            format_attributes(histogram.data_points().flat_map(|point| point.attributes())),
            format!(
                "error.type=ABORTED rpc.method=raincheck.lab.v1.LabService/Echo \
                 rpc.status_code=ABORTED rpc.system.name=grpc server.address={expected_server}"
            )
        );
    }
}

#[tokio::test]
async fn every_attempt_sends_bearer_token() {
    let server = MockServer::start(&[REFUSE, MockAction::Echo]);
    call_echo(&Channel::builder(&server.target()).bearer_token("s3cret\n").build().unwrap())
        .await
        .unwrap();
    assert_eq!(server.header_values("authorization"), ["Bearer s3cret"; 2]);
    assert_eq!(server.header_values("traceparent"), [""; 2]);
}
