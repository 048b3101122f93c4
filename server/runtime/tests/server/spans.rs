//! Tests a call's trace across the queue, the handler and the thread that releases a hold.

use std::{collections::HashMap, sync::LazyLock, time::Duration};

use opentelemetry::{
    Context, SpanId,
    trace::{SpanKind, Status, TraceContextExt, TracerProvider},
};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use raincheck::{RequestExt, Sampler};
use tonic::Code;
use tracing::{Level, info, info_span};
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::{batcher::create_batching_service, support::*};

const PARENT_SPAN_ID: &str = "b7ad6b7169203331";

static SPAN_EXPORTER: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry()
        .with(layer.with_filter(Targets::new().with_default(Level::INFO)))
        .init();
    exporter
});

/// A random trace ID, which separates a test's spans from those of concurrent tests.
struct TestTrace(String);

impl TestTrace {
    fn new() -> Self {
        LazyLock::force(&SPAN_EXPORTER);
        Self(format!("{:032x}", fastrand::u128(1..)))
    }

    fn call(&self, client: &RawClient, method: &str, flags: &str) -> RawCall {
        client.call_with(
            method,
            &[("traceparent", &format!("00-{}-{PARENT_SPAN_ID}-{flags}", self.0))],
            "",
        )
    }

    fn spans(&self) -> HashMap<String, SpanData> {
        let spans = SPAN_EXPORTER.get_finished_spans().unwrap().into_iter();
        let matching = spans.filter(|span| span.span_context.trace_id().to_string() == self.0);
        matching.map(|span| (span.name.to_string(), span)).collect()
    }

    async fn wait_for_spans(&self, span_count: usize) -> HashMap<String, SpanData> {
        while self.spans().len() < span_count {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        self.spans()
    }
}

fn get_attribute(span: &SpanData, key: &str) -> String {
    span.attributes.iter().find(|pair| pair.key.as_str() == key).expect(key).value.to_string()
}

fn has_attribute(span: &SpanData, key: &str) -> bool {
    span.attributes.iter().any(|pair| pair.key.as_str() == key)
}

fn parent_based_server() -> raincheck::Server {
    server_builder().trace(Sampler::ParentBased(Box::new(Sampler::AlwaysOff)))
}

#[tokio::test]
async fn spans_nest_from_caller_to_releasing_thread() {
    let trace = TestTrace::new();
    let (send_to_test, mut holds) = output_channel();
    let service = ClosureService::default().unary("Append", move |request| {
        info_span!("validate").in_scope(|| info!("validated"));
        send_to_test(request.postpone().unwrap().named("journal"));
        async { Ok("".into()) }
    });
    let server = start_server(parent_based_server().add_closure_service(service));
    let mut call = trace.call(&server.connect().await, "Append", "01");
    let hold = holds.next().await;
    with_timeout(trace.wait_for_spans(3)).await;
    assert!(call.stays_unanswered().await);
    std::thread::spawn(|| {
        hold.in_scope(|| drop(info_span!("sync")));
        hold.release();
    });
    assert_eq!(call.code().await, Code::Ok);

    let spans = with_timeout(trace.wait_for_spans(6)).await;
    let call = &spans["test.Probe/Append"];
    assert_eq!(
        (call.parent_span_id, &call.span_kind),
        (SpanId::from_hex(PARENT_SPAN_ID).unwrap(), &SpanKind::Server)
    );
    for (key, expected) in [
        ("rpc.system.name", "grpc"),
        ("rpc.method", "test.Probe/Append"),
        ("rpc.status_code", "OK"),
        ("server.address", "test"),
        ("network.peer.address", "127.0.0.1"),
    ] {
        assert_eq!(get_attribute(call, key), expected);
    }
    assert!(has_attribute(call, "network.peer.port"));
    for key in ["server.port", "error.type", "rpc.method_original"] {
        assert!(!has_attribute(call, key), "{key}");
    }
    for (child, parent) in [
        ("queued", "test.Probe/Append"),
        ("running", "test.Probe/Append"),
        ("hold journal", "test.Probe/Append"),
        ("validate", "running"),
        ("sync", "hold journal"),
    ] {
        assert_eq!(spans[child].parent_span_id, spans[parent].span_context.span_id(), "{child}");
    }
    assert_eq!(spans["validate"].events[0].name, "validated");
    assert!(get_attribute(&spans["hold journal"], "raincheck.source").contains("spans.rs:"));
    assert!(spans["running"].end_time < spans["hold journal"].end_time);
    assert!(spans["hold journal"].end_time <= call.end_time);
}

#[tokio::test]
async fn leaked_hold_does_not_block_span_export() {
    let trace = TestTrace::new();
    let (server, client, mut handlers) = start_with_default_handlers(parent_based_server()).await;
    server.update_limits(|limits| limits.default_timeout = Duration::from_secs(2));
    let call = trace.call(&client, "Hold", "01");
    std::mem::forget(handlers.holds.next().await);
    assert_eq!(call.code().await, Code::DeadlineExceeded);
    let span = &with_timeout(trace.wait_for_spans(3)).await["test.Probe/Hold"];
    assert_eq!(span.status, Status::error(""));
    assert_eq!(get_attribute(span, "error.type"), "DEADLINE_EXCEEDED");
}

#[tokio::test]
async fn unknown_method_is_recorded_as_other_with_truncated_name() {
    let trace = TestTrace::new();
    let method = format!("unknown.Service/{}", "x".repeat(300));
    let (_server, client, _handlers) = start_with_default_handlers(parent_based_server()).await;
    assert_eq!(trace.call(&client, &format!("/{method}"), "01").code().await, Code::Unimplemented);
    with_timeout(async {
        while !trace.spans().contains_key("grpc") {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
    let span = &trace.spans()["grpc"];
    assert_eq!(get_attribute(span, "rpc.method"), "_OTHER");
    assert_eq!(get_attribute(span, "rpc.method_original"), method[..256]);
}

#[tokio::test]
async fn refused_call_span_records_reason() {
    let trace = TestTrace::new();
    let (server, client, _handlers) = start_with_default_handlers(parent_based_server()).await;
    server.update_limits(|limits| limits.quotas = vec!["rate=1/h".parse().unwrap()]);
    client.assert_serves().await;
    trace.call(&client, "Echo", "01").response().await.assert_refused("quota");
    let span = &trace.spans()["test.Probe/Echo"];
    assert_eq!(get_attribute(span, "raincheck.refused"), "quota");
    assert!(span.status == Status::Unset && !has_attribute(span, "error.type"), "{span:?}");
}

#[tokio::test]
async fn unsampled_call_propagates_trace_without_spans() {
    let service = ClosureService::default().unary("GetTraceId", |_| async {
        let _handler_span = info_span!("not sampled").entered();
        Ok(Context::current().span().span_context().trace_id().to_string().into())
    });
    for server in [parent_based_server(), server_builder()] {
        let trace = TestTrace::new();
        let server = start_server(server.add_closure_service(service.clone()));
        assert_eq!(
            trace.call(&server.connect().await, "GetTraceId", "00").response().await.messages,
            [trace.0.as_str()]
        );
        assert!(trace.spans().is_empty());
    }
}

#[tokio::test]
async fn batch_span_is_linked_to_and_from_its_calls() {
    let builder = raincheck::Batcher::builder("traced").max_items(2).linger(TEST_TIMEOUT);
    let batcher = builder.start_blocking(|_| {
        drop(info_span!("batch query"));
        Err(tonic::Status::aborted(""))
    });
    let service = create_batching_service(batcher.unwrap());
    let server = start_server(parent_based_server().add_service(service));
    let client = server.connect().await;
    let traces = [TestTrace::new(), TestTrace::new()];
    for call in traces.each_ref().map(|trace| trace.call(&client, "Batch", "01")) {
        assert_eq!(call.code().await, Code::Aborted);
    }

    let spans = SPAN_EXPORTER.get_finished_spans().unwrap();
    let find_span = |name| spans.iter().find(|span| span.name == name).expect(name);
    let batch = find_span("batch traced");
    assert_eq!(get_attribute(batch, "raincheck.batch.size"), "2");
    assert_eq!(batch.status, Status::error(""));
    assert_eq!(find_span("batch query").parent_span_id, batch.span_context.span_id());
    for trace in traces {
        let call = &with_timeout(trace.wait_for_spans(4)).await["test.Probe/Batch"];
        assert!(call.links.iter().any(|link| link.span_context == batch.span_context));
        assert!(batch.links.iter().any(|link| link.span_context == call.span_context));
    }
}
