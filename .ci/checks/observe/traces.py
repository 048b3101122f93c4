"""Reads back from Jaeger the traces of a Python client, of the CLI and of the load tester."""

from pathlib import Path

import grpc
from collector import Collector, format_attributes, run_grpc_collector
from harness import (
    BIN,
    LAB,
    SCREENSHOT_DIRECTORY,
    STORE,
    WORK,
    build_load_command,
    open_browser_page,
    run_process,
    run_server,
)
from jaeger import Jaeger, SpanNode, run_jaeger
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import inject
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace import SpanKind, format_trace_id
from playwright.sync_api import FloatRect
from raincheck.lab.v1 import lab_pb2, lab_pb2_grpc

STATUS_ATTRIBUTE = "rpc.status_code"
TIMELINE_AREA = FloatRect(x=0, y=118, width=1400, height=330)


def call_from_python(address: str, collector: Collector) -> str:
    """Exhausts the quota with one call, then makes a traced call and returns its trace ID."""
    provider = TracerProvider(resource=Resource.create({"service.name": "python-client"}))
    exporter = OTLPSpanExporter(collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"])
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    config = Path("client/service-config.json").read_text().replace(STORE, LAB)
    with grpc.insecure_channel(address, [("grpc.service_config", config)]) as channel:
        lab = lab_pb2_grpc.LabServiceStub(channel)
        lab.Work(lab_pb2.WorkRequest(), timeout=30)
        tracer = provider.get_tracer("example")
        with tracer.start_as_current_span(f"{LAB}/Work", kind=SpanKind.CLIENT) as span:
            metadata: dict[str, str] = {}
            inject(metadata)
            request = lab_pb2.WorkRequest(block_micros=150_000, hold_micros=700_000)
            lab.Work(request, timeout=30, metadata=tuple(metadata.items()))
    provider.shutdown()
    return format_trace_id(span.get_span_context().trace_id)


def check_python_trace(collector: Collector, jaeger: Jaeger) -> None:
    with run_server("raincheck-lab", "--quota", "rate=1/3s,burst=1", env=collector.env) as server:
        trace_id = call_from_python(server.address, collector)
        server.stop()
    call_span = jaeger.round_trip_trace(collector.spans, trace_id)
    assert call_span.service == "python-client"
    *refused_spans, server_span = call_span.children
    assert refused_spans, call_span
    for refused_span in refused_spans:
        assert refused_span.tags["raincheck.refused"] == "quota", refused_span
        assert not refused_span.children, refused_span
        assert refused_span.tags[STATUS_ATTRIBUTE] == "RESOURCE_EXHAUSTED", refused_span
    assert server_span.service == "raincheck-lab", server_span
    assert server_span.name == call_span.name, server_span
    assert server_span.tags[STATUS_ATTRIBUTE] == "OK", server_span
    child_names = [span.name for span in server_span.children]
    assert child_names == ["queued", "running", "hold timer"], server_span
    _, running_span, hold_span = server_span.children
    assert running_span.duration_micros >= 150_000, server_span
    assert hold_span.duration_micros >= 700_000, server_span
    assert server_span.duration_micros >= 850_000, server_span
    print("Jaeger has a Python client's call: refused, retried, queued, running and held.")

    if SCREENSHOT_DIRECTORY:
        with open_browser_page(1400, 460) as page:
            page.goto(f"http://{jaeger.query_address}/trace/{trace_id}")
            page.get_by_text("hold timer").first.wait_for()
            page.screenshot(path=f"{SCREENSHOT_DIRECTORY}/trace.png", clip=TIMELINE_AREA)


def get_only_child(node: SpanNode) -> SpanNode:
    [child] = node.children
    return child


def check_cli_trace(collector: Collector, jaeger: Jaeger) -> None:
    with run_server("raincheck-store", env=collector.env) as server:
        command = ["--server", server.address, "--timeout", "30s", "increment", "visits"]
        with run_process(BIN / "raincheck-cli", *command, env=collector.env) as cli:
            assert cli.process.wait(60) == 0
        server.stop()
    [trace_id] = {
        span.trace_id.hex() for service, span in collector.spans if service == "raincheck-cli"
    }
    call_span = jaeger.round_trip_trace(collector.spans, trace_id)
    attempt_span = get_only_child(call_span)
    server_span = get_only_child(attempt_span)
    assert call_span.name == f"{STORE}/Increment", call_span
    assert attempt_span.service == "raincheck-cli", call_span
    assert server_span.name == call_span.name, server_span
    assert server_span.service == "raincheck-store", server_span
    assert any(span.name.startswith("hold") for span in server_span.children), server_span
    for span in call_span, attempt_span, server_span:
        assert f"{span.tags['server.address']}:{span.tags['server.port']}" == server.address, span
    print("Jaeger has the CLI's call, its attempt, and the store's hold as nested spans.")


def check_load_tester_traces(collector: Collector, jaeger: Jaeger) -> None:
    env = collector.env | {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}
    report_path = WORK / "report.json"
    with run_server("raincheck-lab", env=env) as server:
        flags = ["--total", "200", "--concurrency", "2", "--trace-sample", "0.25"]
        command = build_load_command(server, f"{LAB}/Echo", {}, *flags, "--json", str(report_path))
        with run_process(*command, env=collector.env) as load_tester:
            assert load_tester.process.wait(60) == 0
        server.stop()
    trace_ids = {span.trace_id.hex() for _, span in collector.spans if span.name == f"{LAB}/Echo"}
    assert 10 < len(trace_ids) < 100, len(trace_ids)
    spans = [span for service, span in collector.spans if service == "raincheck-load"]
    attributes = format_attributes(spans[0].attributes)
    assert f"{attributes['server.address']}:{attributes['server.port']}" == server.address
    assert attributes[STATUS_ATTRIBUTE] == "OK", attributes
    report = report_path.read_text()
    assert any(trace_id in report for trace_id in trace_ids), "the report contains no trace ID"
    print(f"The load tester traced {len(trace_ids)} of 200 calls and reported their slowest.")


if __name__ == "__main__":
    with run_grpc_collector() as collector, run_jaeger() as jaeger:
        check_python_trace(collector, jaeger)
        check_cli_trace(collector, jaeger)
        check_load_tester_traces(collector, jaeger)
