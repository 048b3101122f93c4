"""Checks that no OTEL_* value is fatal, and that the OTLP certificate variables work."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from collector import Collector, MutualTls, run_grpc_collector, run_http_collector
from harness import BIN, STORE, WORK, Server, build_load_command, run_server, wait_until

INVALID_VALUES = {
    "OTEL_TRACES_EXPORTER": "OTLP,console",
    "OTEL_METRICS_EXPORTER": "prometheus",
    "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "thrift",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "brotli",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
    "OTEL_TRACES_SAMPLER": "xray",
    "OTEL_BSP_MAX_QUEUE_SIZE": "99999999999999",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "0",
    "OTEL_SDK_DISABLED": "yes",
}
EMPTY_VALUES = {"OTEL_SERVICE_NAME": "", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": ""}


def add_prefix(**options: str | Path) -> dict[str, str]:
    return {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in options.items()}


def create_certificate(name: str) -> tuple[Path, Path]:
    """Returns the paths of a self-signed certificate and its key."""
    certificate = WORK / f"{name}.pem"
    key = WORK / f"{name}.key"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256".split()
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def run_command(command: list[str], env: Mapping[str, str]) -> str:
    """Asserts that `command` succeeds, and returns its standard error."""
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, timeout=60)
    assert result.returncode == 0, result
    return result.stderr.decode()


def run_cli(store: Server, env: Mapping[str, str]) -> str:
    arguments = ["--server", store.address, "--timeout", "30s", "increment", "visits"]
    return run_command([str(BIN / "raincheck-cli"), *arguments], env)


def check_invalid_values(collector: Collector) -> None:
    env = collector.env | INVALID_VALUES | EMPTY_VALUES
    with run_server("raincheck-lab", env=env) as lab:
        lab.stop()
    with run_server("raincheck-store", "--log-format", "json", env=env) as store:
        flags = ["--total", "1", "--trace-sample", "1"]
        load_command = build_load_command(
            store, f"{STORE}/Increment", {"key": "visits", "delta": 1}, *flags
        )
        logs = [lab.log_path.read_text(), run_cli(store, env), run_command(load_command, env)]
        store.stop()
    events = [json.loads(line) for line in store.log_path.read_text().splitlines()]
    logs.append("\n".join(event["message"] for event in events if event["level"] == "WARN"))
    for log in logs:
        assert all(log.count(f"{name}:") == 1 for name in INVALID_VALUES), log
        assert not any(name in log for name in EMPTY_VALUES), log
    services = {service for service, _ in collector.spans}
    assert services == {"raincheck-store", "raincheck-cli", "raincheck-load"}, services
    assert not collector.metrics


def assert_exported(
    collector: Collector, store: Server, env: Mapping[str, str], expected_signals: set[str]
) -> str:
    """Returns the CLI's standard error."""
    collector.spans.clear()
    collector.metrics.clear()
    stderr = run_cli(store, collector.env | dict(env))
    received = {"traces": collector.spans, "metrics": collector.metrics}
    assert {signal for signal, data in received.items() if data} == expected_signals, (env, stderr)
    return stderr


def check_insecure(collector: Collector, store: Server) -> None:
    address = collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"].removeprefix("http://")
    env = add_prefix(ENDPOINT=address, INSECURE="true")
    assert_exported(collector, store, env, {"traces", "metrics"})


def check_certificates(collector: Collector, store: Server, tls_env: dict[str, str]) -> None:
    assert not assert_exported(collector, store, tls_env, {"traces", "metrics"})
    untrusted, untrusted_key = create_certificate("untrusted")
    env = tls_env | add_prefix(TRACES_CERTIFICATE=untrusted)
    assert_exported(collector, store, env, {"metrics"})
    env = tls_env | add_prefix(
        METRICS_CLIENT_CERTIFICATE=untrusted, METRICS_CLIENT_KEY=untrusted_key
    )
    assert_exported(collector, store, env, {"traces"})
    env = tls_env | add_prefix(TRACES_CLIENT_KEY=WORK / "missing.key")
    stderr = assert_exported(collector, store, env, {"metrics"})
    assert "traces are not exported" in stderr and "missing.key" in stderr, stderr


def check_certificate_reload(collector: Collector, tls_env: dict[str, str]) -> None:
    ca_path, _ = create_certificate("replaced")
    env = collector.env | tls_env | add_prefix(CERTIFICATE=ca_path)
    collector.metrics.clear()
    with run_server("raincheck-lab", env=env | {"OTEL_METRIC_EXPORT_INTERVAL": "100"}) as lab:
        wait_until("a TLS error", lambda: "certificate" in lab.log_path.read_text())
        assert not collector.metrics
        shutil.copyfile(tls_env["OTEL_EXPORTER_OTLP_CERTIFICATE"], ca_path)
        wait_until("metrics after the reload", lambda: collector.metrics)


def main() -> None:
    certificate, key = create_certificate("collector")
    client_certificate, client_key = create_certificate("client")
    tls_env = add_prefix(
        CERTIFICATE=certificate, CLIENT_CERTIFICATE=client_certificate, CLIENT_KEY=client_key
    )
    with run_server("raincheck-store") as store:
        for run_collector in run_grpc_collector, run_http_collector:
            with run_collector() as collector:
                check_invalid_values(collector)
                check_insecure(collector, store)
            with run_collector(MutualTls(certificate, key, client_certificate)) as collector:
                check_certificates(collector, store, tls_env)
                check_certificate_reload(collector, tls_env)
            protocol = collector.env["OTEL_EXPORTER_OTLP_PROTOCOL"]
            print(f"By {protocol}, invalid values only warn, and mutual TLS works and reloads.")


if __name__ == "__main__":
    main()
