"""Renders the chart with values that the cluster test does not cover."""

import json
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import yaml
from harness import WORK

POSTGRES_VALUE = "postgres.existingSecret=database"


def run_helm_template(*values: str) -> subprocess.CompletedProcess[str]:
    command = ["helm", "template", "shop", "deploy/helm/raincheck", "--namespace=live"]
    flags = [f"--set={value}" for value in values]
    return subprocess.run(command + flags, capture_output=True, text=True)


def render_chart(*values: str) -> dict[str, Any]:
    """Returns the last rendered manifest of each kind."""
    result = run_helm_template(*values)
    assert result.returncode == 0, result.stderr
    return {
        manifest["kind"]: manifest for manifest in yaml.safe_load_all(result.stdout) if manifest
    }


def render_settings(*values: str) -> dict[str, object]:
    return tomllib.loads(render_chart(*values)["ConfigMap"]["data"]["raincheck.toml"])


def check_invalid_values() -> None:
    for value, expected_error in [
        ("replicas=2", "its own data"),
        ("autoscaling.enabled=true", "its own data"),
        (f"{POSTGRES_VALUE},postgres.url=postgres://db", "not both"),
        ("tls.enabled=false", "allowPlaintext=true"),
        ("replica=2", "replica"),
        ("resources.limits.memory=lots", "memory"),
        ("restore.file=../etc/passwd", "file"),
    ]:
        result = run_helm_template(value)
        assert result.returncode != 0 and expected_error in result.stderr, (value, result.stderr)


def check_removed_values(values: dict[str, Any], prefix: str = "") -> None:
    """A null value removes the default. The chart must render, or name the missing key."""
    for key, value in values.items():
        for engine in "backup.enabled=true", f"{POSTGRES_VALUE},autoscaling.enabled=true":
            result = run_helm_template(
                engine, "loadTest.enabled=true,alerts.enabled=true", f"{prefix}{key}=null"
            )
            is_expected_error = (
                f"missing property '{key}'" in result.stderr or "its own data" in result.stderr
            )
            assert result.returncode == 0 or is_expected_error, (prefix, key, result.stderr)
            assert "%!" not in result.stdout, (prefix, key)
        if isinstance(value, dict):
            check_removed_values(value, f"{prefix}{key}.")


def check_settings() -> None:
    derived = render_settings("resources.limits.cpu=1500m,resources.limits.memory=0.5Gi")
    assert (derived["io-threads"], derived["max-buffered-bytes"]) == (2, f"{128 << 20} B"), derived
    overridden = render_settings(
        "resources.limits.cpu=4,settings.max-in-flight=2000000,settings.quota={rate=5/s}"
    )
    assert overridden["io-threads"] == 4
    assert overridden["max-in-flight"] == 2_000_000
    assert overridden["quota"] == ["rate=5/s"]
    assert "max-in-flight" not in render_settings("resources=null")
    assert render_settings("settings=null") == render_settings()
    assert "tls-cert" in render_settings() and "allow-plaintext" not in render_settings()
    plaintext = render_settings("tls.enabled=false,allowPlaintext=true")
    assert "tls-cert" not in plaintext and plaintext["allow-plaintext"] is True

    def render_pod_template(*values: str) -> object:
        return render_chart(*values)["StatefulSet"]["spec"]["template"]

    default_template = render_pod_template()
    assert render_pod_template("settings.queue=5") == default_template
    assert render_pod_template("settings.handlers=5") != default_template


def check_options() -> None:
    assert "Secret" not in render_chart(
        POSTGRES_VALUE, "auth.existingSecret=a,tls.existingSecret=b"
    )

    scaled = render_chart(POSTGRES_VALUE, "autoscaling.enabled=true")
    assert "replicas" not in scaled["Deployment"]["spec"]
    assert scaled.keys() >= {"HorizontalPodAutoscaler", "PodDisruptionBudget"}

    no_peers = render_chart("networkPolicy.monitoring=null,networkPolicy.clients=null")
    [rule] = no_peers["NetworkPolicy"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": "grpc"}] and len(rule["from"]) == 1, rule

    monitored = render_chart("alerts.enabled=true,serviceMonitor.enabled=true,alerts.labels.team=a")
    assert monitored["PrometheusRule"]["metadata"]["labels"]["team"] == "a"
    assert monitored["ServiceMonitor"]["spec"]["endpoints"][0]["port"] == "admin"
    rules_path = WORK / "rules.json"
    rules = json.dumps(monitored["PrometheusRule"]["spec"])
    assert "job=~" not in rules and "shop-raincheck-headless" in rules
    rules_path.write_text(rules)
    subprocess.run(["promtool", "check", "rules", rules_path], check=True)


def check_postgres_connection() -> None:
    """The restore Job must reach the same database and schema as the servers."""
    objects = render_chart(
        POSTGRES_VALUE, "postgres.caSecret=authority,postgres.schema=shop,restore.file=a"
    )
    for kind in "Deployment", "Job":
        pod = objects[kind]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        assert {item["name"]: item["value"] for item in container["env"]} == {
            "RAINCHECK_POSTGRES_FILE": "/postgres/url",
            "RAINCHECK_POSTGRES_SCHEMA": "shop",
            "PGSSLROOTCERT": "/postgres/ca.crt",
        }, kind
        [mount] = [item for item in container["volumeMounts"] if item["mountPath"] == "/postgres"]
        [volume] = [item for item in pod["volumes"] if item["name"] == mount["name"]]
        secret_names = [item["secret"]["name"] for item in volume["projected"]["sources"]]
        assert secret_names == ["database", "authority"], kind


def check_bind_job() -> None:
    def get_job_name(*values: str) -> object:
        return render_chart("backup.enabled=true", *values)["Job"]["metadata"]["name"]

    assert get_job_name() == get_job_name("settings.queue=5") != get_job_name("image.tag=next")
    assert "Job" not in render_chart("backup.enabled=true,backup.persistence.existingClaim=own")


def check_documented_values() -> None:
    page = Path("docs/operations.md").read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^helm (?:install|upgrade) .*", page)
    assert commands
    for command in commands:
        render_chart(*re.findall(r"--set (\S+)", command))


if __name__ == "__main__":
    check_invalid_values()
    check_removed_values(yaml.safe_load(Path("deploy/helm/raincheck/values.yaml").read_text()))
    check_settings()
    check_options()
    check_postgres_connection()
    check_bind_job()
    check_documented_values()
    print("The chart refuses bad values, and derives its settings.")
