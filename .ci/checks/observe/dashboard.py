"""Runs every dashboard and alert query on a Prometheus that scrapes servers under load."""

import json
import math
import re
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from harness import (
    LAB,
    STORE,
    WORK,
    build_load_command,
    find_free_address,
    get_bytes,
    get_json,
    run_process,
    run_server,
    wait_until,
)

MONITORING_DIRECTORY = Path("deploy/monitoring").resolve()
DASHBOARD_VARIABLES = {"$__rate_interval": "10s", "$job": "raincheck", "$instance": ".*"}


def read_dashboard_queries() -> list[str]:
    dashboard = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [
        variable["query"]
        for variable in dashboard["templating"]["list"]
        if variable["type"] == "query"
    ]
    queries += [
        re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", variable)
        for variable in variables
    ]
    return [re.sub(r"\$\w+", lambda name: DASHBOARD_VARIABLES[name[0]], query) for query in queries]


def read_alert_selectors() -> list[str]:
    """The rules' unit tests use synthetic series, so they cannot detect a misspelt metric name."""
    rules = (MONITORING_DIRECTORY / "alerts.yaml").read_text()
    return sorted(set(re.findall(r"\w+\{job=[^}]*\}", rules)))


def has_finite_value(prometheus_address: str, query: str) -> bool:
    response = get_json(f"http://{prometheus_address}/api/v1/query?{urlencode({'query': query})}")
    return any(math.isfinite(float(series["value"][1])) for series in response["data"]["result"])


def check_metrics_documented(metrics: str) -> None:
    documentation = Path("docs/tracing.md").read_text()
    missing = [
        name for name in re.findall(r"# TYPE (\w+)", metrics) if f"`{name}`" not in documentation
    ]
    assert not missing, f"docs/tracing.md does not document {missing}"


def main() -> None:
    with ExitStack() as stack:
        store = stack.enter_context(run_server("raincheck-store"))
        lab = stack.enter_context(run_server("raincheck-lab"))
        load_flags = ["--rate", "200", "--duration", "2m", "--timeout", "500ms", "--retries", "1"]
        for command in [
            build_load_command(
                store, f"{STORE}/Increment", {"key": "visits", "delta": 1}, *load_flags
            ),
            # Twice the back end's capacity, so that calls are limited, refused and retried.
            build_load_command(lab, f"{LAB}/Work", {"backend_micros": 10_000}, *load_flags),
        ]:
            stack.enter_context(run_process(*command))

        prometheus_address = find_free_address()
        config = WORK / "prometheus.json"
        job = {
            "job_name": "raincheck",
            "static_configs": [{"targets": [store.admin_address, lab.admin_address]}],
        }
        config.write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        )
        flags = [f"--config.file={config}", f"--web.listen-address={prometheus_address}"]
        stack.enter_context(run_process("prometheus", *flags, "--storage.tsdb.path=data"))

        queries = read_dashboard_queries() + read_alert_selectors()
        for query in queries:
            wait_until(
                f"a finite value from {query}", partial(has_finite_value, prometheus_address, query)
            )
        for server in store, lab:
            metrics = get_bytes(f"http://{server.admin_address}/metrics")
            subprocess.run(["promtool", "check", "metrics"], input=metrics, check=True)
            check_metrics_documented(metrics.decode())
        print(f"Prometheus returned a value for all {len(queries)} queries.")


if __name__ == "__main__":
    main()
