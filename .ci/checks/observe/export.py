"""Checks OTLP export to healthy, unreachable and stalled collectors, and trace IDs in logs."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from collector import (
    Collector,
    build_exporter_env,
    format_attributes,
    run_grpc_collector,
    run_http_collector,
)
from harness import LAB, STORE, WORK, build_load_command, run_process, run_server, wait_until
from raincheck.lab.v1 import lab_pb2, lab_pb2_grpc
from raincheck.store.v1 import store_pb2, store_pb2_grpc

TRACE_ID = "4f1d6c0e9a7b4c25b3e8d21f60a95c77"
TRACE_METADATA = (("traceparent", f"00-{TRACE_ID}-1c2d3e4f5a6b7c8d-01"),)
ONE_HOUR_MILLIS = "3600000"


def check_flushed_on_sigterm(collector: Collector) -> None:
    interval_variables = ["OTEL_BSP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"]
    env = collector.env | dict.fromkeys(interval_variables, ONE_HOUR_MILLIS)
    with run_server("raincheck-store", env=env) as server:
        with grpc.insecure_channel(server.address) as channel:
            request = store_pb2.PutRequest(key="a", value=b"a private value")
            store_pb2_grpc.StoreServiceStub(channel).Put(
                request, timeout=30, metadata=TRACE_METADATA
            )
        assert not collector.spans and not collector.metrics
        server.stop()

    spans_by_name = {
        span.name: span for _, span in collector.spans if span.trace_id.hex() == TRACE_ID
    }
    assert {f"{STORE}/Put", "queued", "running"} <= spans_by_name.keys(), spans_by_name.keys()
    assert {service for service, _ in collector.spans} == {"raincheck-store"}
    assert "a private value" not in str(collector.spans) + server.log_path.read_text()
    linked_trace_ids = [link.trace_id.hex() for _, span in collector.spans for link in span.links]
    assert TRACE_ID in linked_trace_ids, "the commit span has no link to the call's trace"

    [data_point] = collector.metrics["rpc.server.call.duration"].histogram.data_points
    assert data_point.count == 1
    assert collector.metrics["raincheck.store.commit.batch_size"].histogram.data_points
    print(f"SIGTERM flushed spans and histograms by {env['OTEL_EXPORTER_OTLP_PROTOCOL']}.")


def check_periodic_metrics(collector: Collector) -> None:
    collector.metrics.clear()
    with run_server("raincheck-lab", env=collector.env | {"OTEL_METRIC_EXPORT_INTERVAL": "200"}):

        def is_serving() -> bool:
            metric = collector.metrics.get("raincheck.server.serving")
            return metric is not None and metric.gauge.data_points[0].as_double == 1

        wait_until("the raincheck.server.serving gauge", is_serving)
        assert collector.metrics["raincheck.server.refusals"].sum.is_monotonic


def check_load_tester_metrics(collector: Collector) -> None:
    """Half of the calls fail a check. Each is held, so that some are always in flight."""
    report_path = WORK / "live.json"
    flags = ["-r", "100", "-z", "2m", "--cpus", "2", "--name", "nightly"]
    flags += ["--check", "response.sequence % 2u == 0u"]
    data = {"hold_micros": 300_000}

    def count_calls() -> dict[str, int]:
        metric = collector.metrics.get("raincheck.load.calls")
        points = metric.sum.data_points if metric else []
        return {format_attributes(point.attributes)["outcome"]: point.as_int for point in points}

    with run_server("raincheck-lab") as server:
        command = build_load_command(server, f"{LAB}/Work", data, *flags)
        with run_process(*command, "--json", report_path, env=collector.env) as load:
            wait_until("live counts", lambda: {"ok", "failed"} <= count_calls().keys(), 30)
            [in_flight] = collector.metrics["raincheck.load.calls.in_flight"].sum.data_points
            load.process.terminate()
            assert load.process.wait(30) == 130 and in_flight.as_int > 0

    report = json.loads(report_path.read_text())
    counts = count_calls()
    assert [counts["ok"], counts["failed"]] == [report["calls"]["ok"], report["calls"]["failed"]]
    for point in collector.metrics["raincheck.load.call.duration"].histogram.data_points:
        attributes = format_attributes(point.attributes)
        assert (attributes["rpc.method"], attributes["run.name"]) == (f"{LAB}/Work", "nightly")
        assert {"ok": "OK", "failed": "CHECK_FAILED"}[attributes["outcome"]] in attributes.values()
        expected = report[f"{attributes['outcome']}_latency_ms"]
        assert point.count == expected["count"], point
        assert abs(1000 * point.sum / point.count / expected["mean"] - 1) < 0.01, point
    [send_lag] = collector.metrics["raincheck.load.send_lag"].histogram.data_points
    assert send_lag.count == report["generator"]["send_lag_ms"]["count"]
    assert collector.metrics["raincheck.load.calls.in_flight"].sum.data_points[0].as_int == 0
    print("The load tester's metrics arrived during its run, and their totals match its report.")


def check_failing_collector(protocol: str, state: str) -> None:
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if state == "stalled":
            collector.listen()
        port = collector.getsockname()[1]
        env = build_exporter_env(port, protocol) | {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
        with run_server("raincheck-lab", env=env) as server:
            # At three spans a call, 1,500 calls overflow the exporter's queue.
            call_count = 1500
            report_path = WORK / f"{port}.json"
            flags = ["--concurrency", "2", "--total", str(call_count), "--json", str(report_path)]
            subprocess.run(
                build_load_command(server, f"{LAB}/Echo", {}, *flags),
                check=True,
                capture_output=True,
            )
            assert json.loads(report_path.read_text())["calls"]["ok"] == call_count
            start_time = time.monotonic()
            server.stop()
            exit_seconds = time.monotonic() - start_time
    # The flush timeout is 3 s, and the timeout of a single export is 10 s.
    assert exit_seconds < 7, (
        f"the {state} {protocol} collector delayed the exit by {exit_seconds} s"
    )
    print(f"The {state} {protocol} collector failed no call; the exit took {exit_seconds:.1f} s.")


def capture_slow_call_line(log_format: str) -> str:
    with run_server("raincheck-lab", "--slow-call", "50ms", "--log-format", log_format) as server:
        with grpc.insecure_channel(server.address) as channel:
            request = lab_pb2.WorkRequest(hold_micros=500_000)
            lab_pb2_grpc.LabServiceStub(channel).Work(request, timeout=30, metadata=TRACE_METADATA)
        server.stop()
    [line] = [line for line in server.log_path.read_text().splitlines() if "slow call" in line]
    return line


def check_logs() -> None:
    text = capture_slow_call_line("text")
    fields = json.loads(capture_slow_call_line("json"))
    assert text.endswith(f" trace_id={TRACE_ID}"), text
    assert (fields["trace_id"], fields["method"]) == (TRACE_ID, f"{LAB}/Work"), fields
    assert 0 < fields["held_ms"] <= fields["total_ms"], fields
    print(f"Text and JSON logs carry trace ids:\n{text}")


def main() -> None:
    for run_collector in run_grpc_collector, run_http_collector:
        with run_collector() as collector:
            check_flushed_on_sigterm(collector)
            check_periodic_metrics(collector)
            check_load_tester_metrics(collector)
    with ThreadPoolExecutor(4) as pool:
        protocols = ["grpc", "http/protobuf"] * 2
        states = ["unreachable", "unreachable", "stalled", "stalled"]
        list(pool.map(check_failing_collector, protocols, states))
    check_logs()


if __name__ == "__main__":
    main()
