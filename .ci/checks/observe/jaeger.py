"""Runs Jaeger. Conda-forge's build predates OTLP, so spans are sent in Zipkin format."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from collector import format_attributes
from harness import find_free_addresses, get_json, run_process, wait_until
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

ZIPKIN_KINDS = {Span.SPAN_KIND_CLIENT: "CLIENT", Span.SPAN_KIND_SERVER: "SERVER"}


def to_zipkin(service: str, span: Span) -> dict[str, object]:
    start_micros = span.start_time_unix_nano // 1000
    end_micros = span.end_time_unix_nano // 1000
    error_tags = {"error": "true"} if span.status.code == Status.STATUS_CODE_ERROR else {}
    fields = {
        "localEndpoint": {"serviceName": service},
        "traceId": span.trace_id.hex(),
        "parentId": span.parent_span_id.hex(),
        "id": span.span_id.hex(),
        "name": span.name,
        "kind": ZIPKIN_KINDS.get(span.kind),
        "timestamp": start_micros,
        "duration": end_micros - start_micros,
        "tags": format_attributes(span.attributes) | error_tags,
    }
    return {name: value for name, value in fields.items() if value}


@dataclass
class SpanNode:
    """A span returned by Jaeger's query API, with its children sorted by start time."""

    service: str
    name: str
    duration_micros: int
    tags: dict[str, object]
    children: list["SpanNode"] = field(default_factory=list)


@dataclass
class Jaeger:
    zipkin_address: str
    query_address: str

    def round_trip_trace(self, spans: list[tuple[str, Span]], trace_id: str) -> SpanNode:
        """Stores the spans of one trace, and reads them back as a tree."""
        zipkin_spans = [
            to_zipkin(service, span) for service, span in spans if span.trace_id.hex() == trace_id
        ]
        body = json.dumps(zipkin_spans).encode()
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(
            f"http://{self.zipkin_address}/api/v2/spans", body, headers
        )
        wait_until("Jaeger to accept spans", lambda: urllib.request.urlopen(request, timeout=30))
        url = f"http://{self.query_address}/api/traces/{trace_id}"
        wait_until("the trace", lambda: len(get_json(url)["data"][0]["spans"]) == len(zipkin_spans))

        [trace] = get_json(url)["data"]
        stored_spans = sorted(trace["spans"], key=lambda span: span["startTime"])
        nodes = {
            span["spanID"]: SpanNode(
                trace["processes"][span["processID"]]["serviceName"],
                span["operationName"],
                span["duration"],
                {tag["key"]: tag["value"] for tag in span["tags"]},
            )
            for span in stored_spans
        }
        for span in stored_spans:
            for parent in span["references"]:
                nodes[parent["spanID"]].children.append(nodes[span["spanID"]])
        [root] = [nodes[span["spanID"]] for span in stored_spans if not span["references"]]
        return root


@contextmanager
def run_jaeger() -> Iterator[Jaeger]:
    unused_listeners = [
        "admin.http",
        "collector.http-server",
        "collector.grpc-server",
        "query.grpc-server",
        "http-server",
        "processor.zipkin-compact.server-",
        "processor.jaeger-binary.server-",
        "processor.jaeger-compact.server-",
    ]
    zipkin_address, query_address, *unused_addresses = find_free_addresses(
        2 + len(unused_listeners)
    )
    jaeger = Jaeger(zipkin_address=zipkin_address, query_address=query_address)
    ports = dict(zip(unused_listeners, unused_addresses, strict=True))
    ports |= {"collector.zipkin": jaeger.zipkin_address, "query.http-server": jaeger.query_address}
    flags = [f"--{name}.host-port={port}".replace("-.", "-") for name, port in ports.items()]
    with run_process("jaeger-all-in-one", *flags, env={"JAEGER_DISABLED": "true"}):
        wait_until("Jaeger", lambda: get_json(f"http://{jaeger.query_address}/api/services"))
        yield jaeger
