"""A Helm release of the chart in a test namespace, with its clients and load generators."""

import base64
import json
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
STORE = "raincheck.store.v1.StoreService"
START_TIME = time.monotonic()


def log_progress(text: str) -> None:
    print(f"[{time.monotonic() - START_TIME:3.0f} s] {text}", flush=True)


def run_command(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


@dataclass
class Release:
    kubeconfig: Path
    namespace: str
    name: str
    binary_directory: Path
    # Receives the downloaded credentials and the generated manifests.
    temporary_directory: Path

    def run_kubectl(self, *arguments: str) -> str:
        return run_command(
            "kubectl", "--kubeconfig", self.kubeconfig, "-n", self.namespace, *arguments
        )

    @contextmanager
    def create_namespace(self) -> Iterator[None]:
        self.run_kubectl("create", "namespace", self.namespace)
        try:
            self.run_kubectl(
                "label", "ns", self.namespace, "pod-security.kubernetes.io/enforce=restricted"
            )
            yield
        finally:
            self.run_kubectl("delete", "namespace", self.namespace, "--wait=false")

    def run_helm(self, *arguments: str | Path) -> str:
        return run_command(
            "helm", "--kubeconfig", self.kubeconfig, "-n", self.namespace, *arguments
        )

    def upgrade(self, *values: str, reuse_flag: str = "--reuse-values", wait: bool = False) -> str:
        """Installs or upgrades the release with `values`, and returns the chart's notes."""
        flags = ["--install", reuse_flag, *(f"--set={value}" for value in values)]
        flags += ["--wait", "--timeout=4m"] if wait else []
        return self.run_helm(
            "upgrade", self.name, REPOSITORY_ROOT / "deploy/helm/raincheck", *flags
        )

    def list_pods(self) -> list[Any]:
        labels = f"app.kubernetes.io/instance={self.name},app.kubernetes.io/component=server"
        pod_list = json.loads(self.run_kubectl("get", "pods", "-l", labels, "-o", "json"))
        return list(pod_list["items"])

    def get_pod_uids(self) -> set[str]:
        return {pod["metadata"]["uid"] for pod in self.list_pods()}

    def wait_for_replicas(self, replicas: int, replaced_uids: set[str] | None = None) -> None:
        """Waits for exactly `replicas` pods, all ready and none in `replaced_uids`."""
        deadline = time.monotonic() + 180
        while time.monotonic() < deadline:
            pods = self.list_pods()
            ready_uids = {
                pod["metadata"]["uid"]
                for pod in pods
                if any(status["ready"] for status in pod["status"].get("containerStatuses", []))
            }
            if len(pods) == len(ready_uids - (replaced_uids or set())) == replicas:
                return
            time.sleep(1)
        raise TimeoutError(f"{self.name} did not reach {replicas} ready replicas in 180 s")

    def wait_for_job(self, job: str) -> None:
        self.run_kubectl("wait", "--for=condition=Complete", "--timeout=120s", f"job/{job}")

    def download_secret(self, suffix: str, key: str) -> Path:
        secret = json.loads(
            self.run_kubectl("get", "secret", f"{self.name}-{suffix}", "-o", "json")
        )
        path = self.temporary_directory / f"{self.name}-{key}"
        path.write_bytes(base64.b64decode(secret["data"][key]))
        return path

    def get_target(self, service_suffix: str = "") -> str:
        return f"{self.name}{service_suffix}.{self.namespace}.svc.cluster.local:50051"

    def get_client_flags(self) -> list[str]:
        token_file = self.download_secret("token", "token")
        ca_file = self.download_secret("tls", "ca.crt")
        return [f"--token-file={token_file}", f"--cacert={ca_file}"]

    def run_cli(self, *arguments: str) -> str:
        flags = [f"--server={self.get_target()}", "--timeout=30s", *self.get_client_flags()]
        return run_command(self.binary_directory / "raincheck-cli", *flags, *arguments)

    def count_calls_by_pod(self, method: str) -> dict[str, int]:
        pattern = rf'(?m)^rpc_server_call_duration_seconds_count.*/{method}".*"OK"}} (\d+)'
        names = [pod["metadata"]["name"] for pod in self.list_pods()]
        path = f"/api/v1/namespaces/{self.namespace}/pods/{{}}:9464/proxy/metrics"
        pages = {name: self.run_kubectl("get", "--raw", path.format(name)) for name in names}
        return {name: sum(map(int, re.findall(pattern, page))) for name, page in pages.items()}

    @contextmanager
    def run_increment_load(
        self, key: str, service_suffix: str = "", max_latency_seconds: int = 30
    ) -> Iterator[None]:
        """Sends keyed increments with raincheck-client. Each must apply exactly once."""
        binary = str(self.binary_directory / "steady-increments")
        command = [binary, self.get_target(service_suffix), key, *self.get_client_flags()]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as load:
            assert load.stdout and load.stdout.readline(), "steady-increments did not start"
            yield
            time.sleep(1)
            summary = json.loads(load.communicate()[0])
        failures = summary["failures"]
        ok_count = summary["ok"]
        assert not failures, f"{key}: {len(failures)} calls failed, such as {failures[0]}"
        assert summary["counter"] == ok_count > 0, f"{key}: {summary}"
        assert summary["slowest_seconds"] < max_latency_seconds, f"{key}: {summary}"
        log_progress(
            f"{key}: {ok_count} calls, all exactly once; slowest {summary['slowest_seconds']:.2f} s"
        )

    def open_python_channel(self, service_suffix: str = "") -> grpc.Channel:
        config = json.loads((REPOSITORY_ROOT / "client/service-config.json").read_text())
        config["loadBalancingConfig"] = [{"round_robin": {}}]
        ca_certificate = self.download_secret("tls", "ca.crt").read_bytes()
        credentials = grpc.ssl_channel_credentials(ca_certificate)
        options = [("grpc.service_config", json.dumps(config))]
        return grpc.secure_channel(
            f"dns:///{self.get_target(service_suffix)}", credentials, options
        )

    @contextmanager
    def run_list_load(self) -> Iterator[None]:
        """Sends List calls with grpcio, and asserts that none fails."""
        token = self.download_secret("token", "token").read_text()
        metadata = (("authorization", f"Bearer {token}"),)
        stop_event = threading.Event()
        failures: list[grpc.RpcError] = []

        def call_until_stopped(channel: grpc.Channel) -> None:
            while not stop_event.wait(0.02):
                try:
                    call_list(channel, metadata)
                except grpc.RpcError as error:
                    failures.append(error)

        with self.open_python_channel("-headless") as channel:
            call_list(channel, metadata)
            thread = threading.Thread(target=call_until_stopped, args=[channel])
            thread.start()
            try:
                yield
            finally:
                stop_event.set()
                thread.join()
        assert not failures, failures[0]


def call_list(channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
    """Sends an empty List request, which needs no generated code."""
    method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{STORE}/List")
    method(b"", timeout=30, metadata=metadata)
