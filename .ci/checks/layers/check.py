"""Fails on an import that goes against layers.toml, up to a parent module, or round a cycle."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from imports import find_imports

Rules = dict[str, dict[str, Any]]


def check_layers(importer: str, imported: str, rules: Rules) -> Iterator[str]:
    if importer not in rules or imported not in rules:
        yield f"{importer} or {imported} has no layer"
        return
    rule = rules[importer]
    if rules[imported]["layer"] > rule.get("up_to", -1) and imported not in rule.get("also", []):
        yield f"{importer} may not import {imported}"


def check_modules(source_directory: Path, rules: Rules) -> Iterator[str]:
    graph: dict[str, set[str]] = {}
    for module, imports in find_imports(source_directory).items():
        name = "::".join(module)
        for imported in sorted(imports):
            imported_name = "::".join(imported) or "the crate's root"
            if module[0] == "fuzz":
                continue
            if module[: len(imported)] == imported:
                yield f"{name} imports from its parent, {imported_name}"
                continue
            graph.setdefault(name, set()).add(imported_name)
            if rules and imported[0] != module[0]:
                yield from (f"{name}: {it}" for it in check_layers(module[0], imported[0], rules))
            # Sibling directories must not import each other through different files either.
            depth = len(os.path.commonprefix([module, imported]))
            if depth < len(module):
                first, second = ("::".join(it[: depth + 1]) + "::*" for it in (module, imported))
                graph.setdefault(first, set()).add(second)
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        yield "import cycle: " + " -> ".join(reversed(error.args[1]))


def check_workspace(config: dict[str, Any]) -> Iterator[str]:
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    for package in json.loads(subprocess.check_output(command))["packages"]:
        crate = package["name"]
        if package["publish"] == []:
            continue
        for dependency in package["dependencies"]:
            is_checked = "path" in dependency and dependency["kind"] != "dev"
            if is_checked and dependency["name"] not in config["crates"][crate]:
                yield f"{crate} may not depend on {dependency['name']}"
        source_directory = Path(package["manifest_path"]).with_name("src")
        rules = config["modules"].get(crate, {})
        for violation in check_modules(source_directory, rules):
            yield f"{crate}: {violation}"


def test_planted_violations() -> None:
    files = {
        "lib.rs": "pub use high::{Item, other::Other};",
        "low.rs": "use crate::{Item as Renamed};\n// use crate::Missing;",
        "high/mod.rs": "fn run() { crate::low::run() }",
        "high/other.rs": "use super::Item;",
    }
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "high").mkdir()
        for name, code in files.items():
            Path(directory, name).write_text(code)
        rules: Rules = {"low": {"layer": 0}, "high": {"layer": 1, "up_to": 0}}
        parent, layer, cycle = check_modules(Path(directory), rules)
    assert parent == "high::other imports from its parent, high", parent
    assert layer == "low: low may not import high", layer
    assert cycle.startswith("import cycle: "), cycle


if __name__ == "__main__":
    test_planted_violations()
    layers = tomllib.loads(Path(__file__).with_name("layers.toml").read_text())
    sys.exit("\n".join(check_workspace(layers)) or None)
