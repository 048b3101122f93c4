"""A substitute for metrics-server, which cannot run on a node without cgroups.

`metrics_api.py ADDRESS PEM` serves each pod's CPU usage, read from /proc, to the autoscaler.
"""

import contextlib
import json
import os
import ssl
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

API_VERSION = "metrics.k8s.io/v1beta1"


def read_cpu_ticks_by_pod() -> Counter[str]:
    ticks: Counter[str] = Counter()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            cpu_times = (process / "stat").read_text().rsplit(") ")[-1].split()[11:13]
            ticks[(process / "root/etc/hostname").read_text().strip()] += sum(map(int, cpu_times))
    return ticks


def measure_cpu_usage(namespace: str, selector: str) -> list[object]:
    command = ["kubectl", "get", "pods", "-n", namespace, "-l", selector, "-o", "json"]
    pods = json.loads(subprocess.check_output(command))["items"]
    initial_ticks = read_cpu_ticks_by_pod()
    time.sleep(1)
    used_ticks = read_cpu_ticks_by_pod() - initial_ticks
    return [
        {
            "metadata": {"name": name, "namespace": namespace},
            "timestamp": datetime.now(UTC).isoformat(),
            "window": "1s",
            "containers": [
                {"name": container["name"], "usage": {"cpu": f"{millicores}m"}}
                for container in pod["spec"]["containers"]
            ],
        }
        for pod in pods
        for name in [pod["metadata"]["name"]]
        for millicores in [used_ticks[name] * 1000 // os.sysconf("SC_CLK_TCK")]
    ]


class MetricsHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        response: object
        if url.path.endswith("/pods"):
            items = measure_cpu_usage(
                url.path.split("/")[-2], parse_qs(url.query)["labelSelector"][0]
            )
            response = {"apiVersion": API_VERSION, "kind": "PodMetricsList", "items": items}
        elif url.path.endswith(API_VERSION):
            pods = {"name": "pods", "namespaced": True, "kind": "PodMetrics", "verbs": ["get"]}
            response = {"kind": "APIResourceList", "groupVersion": API_VERSION, "resources": [pods]}
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer((sys.argv[1], 4443), MetricsHandler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[2])
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
