"""Imports go one way, and PyTorch's private names stay in a few modules."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each imports only from those before it. "shared" stands for the small modules that are not named here.
ORDER = [
    *("shared", "isolation", "interface", "graph", "program", "capture", "lowering", "files", "runtime", "cuda"),
    *("passes", "targets", "validation", "profiling", "reports", "api", "hub", "generation", "cli", "__main__"),
]
MAY_USE_PRIVATE_NAMES = {
    "onnx_ops.torch_internals",
    "exporter.torch_internals",
    "exporter.capture.overrides.torch_internals",
    "exporter.capture.symbolic",
    "exporter.isolation.patches",
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text(encoding="utf-8")
    for package in ("exporter", "onnx_ops")
    for path in sorted((ROOT / package).rglob("*.py"))
}


def imports_of(name):
    """Those in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(MODULES[name])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in MODULES else node.module


def rank(name):
    part = [*name.split("."), "shared"][1]
    return -1 if name.startswith("onnx_ops") else ORDER.index(part if part in ORDER else "shared")


def test_packages_import_one_way():
    upward = [
        (name, other) for name in MODULES for other in imports_of(name) if other in MODULES and rank(other) > rank(name)
    ]
    assert [pair for pair in upward if pair[0] != "exporter"] == []


def test_no_files_import_each_other():
    graph = {name: set(imports_of(name)) & MODULES.keys() - {name} for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("package", ["exporter", "onnx_ops"])
def test_private_names_are_confined(package):
    private = re.compile(r"\btorch(?:\.\w+)*?\._(?!_)\w+|from torch\S* import .*\b_\w+")
    found = {
        name: uses
        for name, text in MODULES.items()
        if name.startswith(package) and name not in MAY_USE_PRIVATE_NAMES
        if (uses := [use for use in private.findall(re.sub(r'"[^"\n]*"|`[^`\n]*`', "", text)) if ".ops." not in use])
    }
    assert found == {}
