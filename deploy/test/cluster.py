"""Installs the chart in a cluster, then upgrades, disrupts, scales and restores it under load.

Run it on a node, or on any host that can resolve and reach the cluster's Services, with kubectl,
helm, psql and grpcio. The cluster must be able to bind three volumes, and must serve pod metrics.
The test deletes the namespaces that it creates.
"""

import argparse
import contextlib
import json
import secrets
import shlex
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import grpc
from release import Release, call_list, log_progress, run_command

SCHEMA = "cluster_test"


def replace_by_upgrade(release: Release, replicas: int) -> None:
    old_uids = release.get_pod_uids()
    release.upgrade("settings.slow-call=2s", reuse_flag="--reset-then-reuse-values")
    release.wait_for_replicas(replicas, replaced_uids=old_uids)


def replace_by_deletion(release: Release, replicas: int, *flags: str) -> None:
    pod = release.list_pods()[0]["metadata"]
    release.run_kubectl("delete", "pod", pod["name"], *flags)
    release.wait_for_replicas(replicas, replaced_uids={pod["uid"]})


def wait_for_balanced_calls(release: Release, start_time: float) -> None:
    """raincheck-client makes the Increment calls, and Python the List calls."""
    for method, client in ("Increment", "raincheck-client"), ("List", "Python"):
        current_counts = release.count_calls_by_pod(method)
        while True:
            time.sleep(3)
            previous_counts = current_counts
            current_counts = release.count_calls_by_pod(method)
            calls = [current_counts[pod] - previous_counts[pod] for pod in current_counts]
            elapsed_seconds = time.monotonic() - start_time
            assert elapsed_seconds < 60, f"after 60 s, {client}'s calls per pod were {calls}"
            if min(calls) >= 0.15 * sum(calls) > 0:
                break
        log_progress(
            f"scaling: {client}'s calls per pod were {calls} after {elapsed_seconds:.0f} s"
        )


def apply_secret(release: Release, name: str, key: str, value: str) -> None:
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}}
    manifest = release.temporary_directory / f"{name}.json"
    manifest.write_text(json.dumps(secret | {"stringData": {key: value}}))
    release.run_kubectl("apply", "-f", str(manifest))


def check_secret_rotation(release: Release, url: str, ca_file: Path | None) -> None:
    """The rotated URL differs in `application_name`, which the database reports."""

    def run_query(query: str) -> str:
        environment = [f"PGSSLROOTCERT={ca_file}"] if ca_file else []
        return run_command("env", *environment, "psql", "-XAt", url, "-c", query).strip()

    def get_containers() -> list[str]:
        return [pod["status"]["containerStatuses"][0]["containerID"] for pod in release.list_pods()]

    containers = get_containers()
    separator = "&" if "?" in url else "?"
    apply_secret(release, "database", "url", f"{url}{separator}application_name=rotated")
    sessions = "pg_stat_activity WHERE datname = current_database() AND usename = current_user"
    stale_sessions = f"{sessions} AND application_name NOT IN ('rotated', 'psql')"
    deadline = time.monotonic() + 150
    while (
        run_query(f"SELECT count(pg_terminate_backend(pid)) FROM {stale_sessions}") != "0"
        or run_query(f"SELECT count(*) FROM {sessions} AND application_name = 'rotated'") == "0"
    ):
        assert time.monotonic() < deadline, "connections still use the previous URL after 150 s"
        # A changed pod makes the kubelet refresh its volumes before the periodic sync.
        for pod in release.list_pods():
            name = pod["metadata"]["name"]
            release.run_kubectl("annotate", "--overwrite", "pod", name, f"refresh={time.time()}")
        time.sleep(2)
    release.run_cli("put", "rotated", "yes")
    assert get_containers() == containers
    assert run_query(f"SELECT count(*) FROM pg_tables WHERE schemaname = '{SCHEMA}'") != "0"
    log_progress("a rotated database Secret applied without a restart")


def check_postgres(release: Release, values: list[str], url: str, ca_file: Path | None) -> None:
    apply_secret(release, "database", "url", url)
    if ca_file:
        apply_secret(release, "database-ca", "ca.crt", ca_file.read_text())
        values = [*values, "postgres.caSecret=database-ca"]
    release.upgrade(
        *values, f"postgres.existingSecret=database,postgres.schema={SCHEMA},replicas=3"
    )
    release.wait_for_replicas(3)
    check_secret_rotation(release, url, ca_file)
    release.wait_for_replicas(3)
    with (
        release.run_increment_load("rolling upgrade"),
        release.run_increment_load("rolling upgrade, headless", "-headless"),
    ):
        replace_by_upgrade(release, 3)
    with release.run_increment_load("forced deletion", "-headless"):
        replace_by_deletion(release, 3, "--force", "--grace-period=0")

    release.upgrade("replicas=2")
    release.wait_for_replicas(2)
    with release.run_increment_load("scaling", "-headless"), release.run_list_load():
        start_time = time.monotonic()
        release.upgrade("replicas=4")
        release.wait_for_replicas(4)
        wait_for_balanced_calls(release, start_time)

    check_disruption_budget(release)
    release.run_cli("export", str(release.temporary_directory / "postgres.backup"))
    for pod in release.list_pods():
        assert "TMPDIR" not in (log := release.run_kubectl("logs", pod["metadata"]["name"])), log

    with release.run_increment_load("autoscaling", "-headless"):
        release.upgrade(
            "autoscaling.enabled=true,autoscaling.maxReplicas=5,autoscaling.cpuPercent=1"
        )
        release.wait_for_replicas(5)


def check_disruption_budget(release: Release) -> None:
    """Evicts two pods, as a node drain does. The budget must refuse the second eviction."""
    # The PodDisruptionBudget's status lags behind pod readiness.
    release.run_kubectl(
        "wait", "--for=jsonpath={.status.disruptionsAllowed}=1", f"pdb/{release.name}"
    )
    responses = []
    for pod in release.list_pods()[:2]:
        name = pod["metadata"]["name"]
        body = release.temporary_directory / "eviction.json"
        body.write_text(
            json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        )
        path = f"/api/v1/namespaces/{release.namespace}/pods/{name}/eviction"
        try:
            responses.append(release.run_kubectl("create", "--raw", path, "-f", str(body)))
        except AssertionError as refusal:
            responses.append(str(refusal))
    assert "Success" in responses[0] and "disruption budget" in responses[1], responses
    release.wait_for_replicas(4)
    log_progress("the disruption budget allows one eviction at a time")


def check_network_policy(release: Release, image: str) -> None:
    """Requires a network plug-in that enforces NetworkPolicy."""
    address = release.list_pods()[0]["status"]["podIP"]
    probe_command = f"nc -w 3 {address} $port </dev/null &>/dev/null && echo $port"
    script = f"for port in 50051 9464; do {probe_command}; done; :"
    unrelated = replace(release, namespace=f"{release.namespace}-unrelated")
    monitoring = replace(release, namespace=f"{release.namespace}-monitoring")
    release.upgrade(
        rf"networkPolicy.monitoring[0].namespaceSelector.matchLabels.kubernetes\.io/metadata\.name={monitoring.namespace}"
    )
    container_security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    container = {
        "name": "probe",
        "image": image,
        "command": ["sh", "-c", f"sleep 5; {script}"],
        "securityContext": container_security,
    }
    pod_security = release.list_pods()[0]["spec"]["securityContext"]
    overrides = json.dumps({"spec": {"securityContext": pod_security, "containers": [container]}})
    for source, expected_ports in (release, ["50051"]), (unrelated, []), (monitoring, ["9464"]):
        with source.create_namespace() if source is not release else contextlib.nullcontext():
            source.run_kubectl(
                "run", "probe", f"--image={image}", "--restart=Never", f"--overrides={overrides}"
            )
            source.run_kubectl(
                "wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=120s", "pod/probe"
            )
            open_ports = source.run_kubectl("logs", "probe").split()
            assert open_ports == expected_ports, (source, open_ports)
    log_progress("only the release's namespace reaches gRPC, and only monitoring the admin port")


def check_authentication(release: Release) -> None:
    with release.open_python_channel() as channel:
        for metadata in (), (("authorization", "Bearer invalid-token"),):
            try:
                call_list(channel, metadata)
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAUTHENTICATED, error
            else:
                raise AssertionError(f"a call with the metadata {metadata} was served")
    log_progress("a call without the token is refused")


def check_load_test(release: Release) -> None:
    release.upgrade(
        "loadTest.enabled=true",
        "loadTest.pods=2",
        "loadTest.resources=null",
        "loadTest.args[0]=--call=raincheck.store.v1.StoreService/Increment",
        r'loadTest.args[1]=--data=\{"key": "loaded"\, "delta": 1\}',
        "loadTest.args[2]=--total=100",
    )
    jobs = release.run_kubectl("get", "jobs", "-o", "name").split()
    [job] = [job.split("/")[1] for job in jobs if f"{release.name}-load-" in job]
    release.wait_for_job(job)
    assert release.run_cli("increment", "loaded", "0").strip() == "200"
    release.upgrade("loadTest.enabled=false")
    log_progress("the load-test Job ran on two pods")


def check_backup(release: Release) -> None:
    """Runs the CronJob's job with an init container that creates two old files."""
    create = ["create", "job", "now", f"--from=cronjob/{release.name}-backup"]
    job = json.loads(release.run_kubectl(*create, "--dry-run=client", "-o", "json"))
    pod = job["spec"]["template"]["spec"]
    expired_file = f"{release.name}-backup-1.backup"
    script = f"cd /backups; touch -t 200101010000 {expired_file} manual.backup"
    pod["initContainers"].append(pod["containers"][0] | {"name": "age", "args": [script]})
    manifest = release.temporary_directory / "job.json"
    manifest.write_text(json.dumps(job))
    release.run_kubectl("create", "-f", str(manifest))
    release.wait_for_job("now")
    files = release.run_kubectl("logs", "job/now").split()
    assert {"now.backup", "manual.backup"} <= set(files) and expired_file not in files, files


def check_restore(release: Release, values: list[str]) -> None:
    """The restored release also covers the values that the other releases do not set."""
    reader_token = "a-token-that-may-only-read"
    access = f'[principals.reader]\ntoken = "{reader_token}"\nread = [""]'
    release.run_kubectl(
        "create", "secret", "generic", "access", f"--from-literal=access.toml={access}"
    )
    restored_release = replace(release, name="raincheck-restored")
    restored_release.upgrade(
        *values,
        f"backup.persistence.existingClaim={release.name}-backups,restore.file=now.backup",
        f"auth.existingSecret={release.name}-token,auth.accessSecret=access,tls.enabled=false",
        "allowPlaintext=true",
        "otlp.endpoint=http://127.0.0.1:4317",
    )
    restored_release.wait_for_job(f"{restored_release.name}-restore-1")
    restored_release.upgrade("restore.file=")
    restored_release.wait_for_replicas(1)
    restored_release.run_helm("test", restored_release.name)
    (release.temporary_directory / "reader").write_text(reader_token)
    for token in release.download_secret("token", "token"), release.temporary_directory / "reader":
        flags = [
            f"--server={restored_release.get_target()}",
            "--timeout=30s",
            f"--token-file={token}",
        ]
        restored_keys = run_command(
            release.binary_directory / "raincheck-cli", *flags, "--allow-plaintext", "list"
        )
        assert restored_keys == release.run_cli("list") != ""
    log_progress("a backup from the CronJob was restored")


def check_embedded(release: Release, values: list[str]) -> None:
    notes = release.upgrade(*values, "backup.enabled=true", wait=True)
    release.wait_for_replicas(1)
    [first_command] = [shlex.split(line) for line in notes.splitlines() if " exec " in line]
    assert release.run_kubectl(*first_command[1:]).strip() == "1"
    release.run_helm("test", release.name)
    log_progress("the notes' first command and `helm test` work")
    check_authentication(release)

    # The load generator reads the token and the CA once, so an upgrade must preserve both.
    with release.run_increment_load("embedded deletion", max_latency_seconds=90):
        replace_by_deletion(release, 1)
    with release.run_increment_load("embedded upgrade", max_latency_seconds=90):
        replace_by_upgrade(release, 1)
    assert release.run_cli("increment", "visits").strip() == "2"
    check_load_test(release)
    check_backup(release)
    check_restore(release, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--postgres", required=True, help="an empty database that pods can reach")
    parser.add_argument("--postgres-ca", type=Path, help="the CA certificate of the database")
    parser.add_argument(
        "--binaries",
        type=Path,
        required=True,
        dest="binary_directory",
        help="the directory of binaries, such as target/debug",
    )
    parser.add_argument(
        "--set", action="append", default=[], help="a chart value, such as image.tag=test"
    )
    parser.add_argument(
        "--knock-with",
        dest="probe_image",
        metavar="IMAGE",
        help="a busybox image, to test the network policy where the cluster enforces it",
    )
    args = parser.parse_args()
    # With an empty path, kubectl and helm would fall back to the current context.
    if not args.kubeconfig.is_file():
        parser.error(f"--kubeconfig: {args.kubeconfig} is not a file")

    namespace = f"raincheck-test-{secrets.token_hex(3)}"
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor() as pool:
        embedded = Release(
            args.kubeconfig,
            namespace,
            "raincheck-one",
            args.binary_directory,
            Path(temporary_directory),
        )
        replicated = replace(embedded, name="raincheck-many")
        with embedded.create_namespace():
            checks = [
                pool.submit(check_embedded, embedded, args.set),
                pool.submit(check_postgres, replicated, args.set, args.postgres, args.postgres_ca),
            ]
            if errors := [error for check in checks if (error := check.exception())]:
                print(embedded.run_kubectl("get", "pods,jobs,pvc,hpa"))
                print(embedded.run_kubectl("events", "--types=Warning"))
                print(embedded.run_kubectl("get", "pods", "-o", "jsonpath={..terminated.message}"))
                raise BaseExceptionGroup("the cluster test failed", errors)
            if args.probe_image:
                check_network_policy(embedded, args.probe_image)
            else:
                log_progress("NOT RUN: the network policy test, because --knock-with is not set")


if __name__ == "__main__":
    main()
