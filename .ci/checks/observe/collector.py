"""An OTLP collector that records the spans and metrics that it receives by gRPC or HTTP."""

import ssl
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1.trace_pb2 import Span


def format_attributes(attributes: Iterable[KeyValue]) -> dict[str, str]:
    return {pair.key: str(value) for pair in attributes for _, value in pair.value.ListFields()}


@dataclass
class MutualTls:
    """Paths of the PEM files that the collector uses for mutual TLS."""

    certificate: Path
    key: Path
    client_ca: Path


@dataclass
class Collector:
    # Environment variables that make a process export to this collector.
    env: dict[str, str] = field(default_factory=dict)
    # Pairs of service name and span.
    spans: list[tuple[str, Span]] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)

    def record_spans(self, message: bytes) -> None:
        for batch in ExportTraceServiceRequest.FromString(message).resource_spans:
            service = format_attributes(batch.resource.attributes)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]

    def record_metrics(self, message: bytes) -> None:
        for batch in ExportMetricsServiceRequest.FromString(message).resource_metrics:
            self.metrics |= {
                metric.name: metric for scope in batch.scope_metrics for metric in scope.metrics
            }


def build_exporter_env(port: int, protocol: str, scheme: str = "http") -> dict[str, str]:
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
    }


@contextmanager
def run_grpc_collector(tls: MutualTls | None = None) -> Iterator[Collector]:
    collector = Collector()

    def export_spans(message: bytes, _: grpc.ServicerContext) -> bytes:
        collector.record_spans(message)
        return b""

    def export_metrics(message: bytes, _: grpc.ServicerContext) -> bytes:
        collector.record_metrics(message)
        return b""

    services = {"trace.v1.TraceService": export_spans, "metrics.v1.MetricsService": export_metrics}
    handlers = [
        grpc.method_handlers_generic_handler(
            f"opentelemetry.proto.collector.{name}",
            {"Export": grpc.unary_unary_rpc_method_handler(export)},
        )
        for name, export in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    if tls:
        identity = (tls.key.read_bytes(), tls.certificate.read_bytes())
        client_ca = tls.client_ca.read_bytes()
        credentials = grpc.ssl_server_credentials([identity], client_ca, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    collector.env = build_exporter_env(port, "grpc", "https" if tls else "http")
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)


@contextmanager
def run_http_collector(tls: MutualTls | None = None) -> Iterator[Collector]:
    collector = Collector()
    routes = {"/v1/traces": collector.record_spans, "/v1/metrics": collector.record_metrics}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            assert not tls or self.connection.selected_alpn_protocol() == "http/1.1"
            assert self.headers["content-type"] == "application/x-protobuf"
            routes[self.path](self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls.certificate, tls.key)
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
            context.set_alpn_protocols(["h2", "http/1.1"])
            server.socket = context.wrap_socket(server.socket, server_side=True)
        scheme = "https" if tls else "http"
        collector.env = build_exporter_env(server.server_port, "http/protobuf", scheme)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            server.shutdown()
