"""The module that a node belongs to, by whatever names its exporter left in the file."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable

import onnx_ir as ir

from exporter.graph.origin import Origin

_PEER_SCOPES = "pkg.torch.onnx.name_scopes"  # "['', 'encoder', 'encoder.dense', 'linear']", which ends with the call


def module_of(node: ir.Node) -> str | None:
    """A path with dots, which is empty for the model itself. None if nothing tells."""
    if (origin := Origin.of(node)).op or origin.module:
        return origin.module
    if scopes := _peer_scopes(node):
        return scopes[-2]
    if "/" in (name := node.name or ""):  # TorchScript's exporter and tf2onnx: "/encoder/layer.0/dense/MatMul"
        return _joined(filter(None, name.split("/")[:-1]))
    weights = (value.name or "" for value in node.inputs if value is not None and value.is_initializer())
    return next((name.rpartition(".")[0] for name in weights if name.endswith((".weight", ".bias"))), None)


def common_module(modules: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    levels = zip(*(module.split(".") for module in modules), strict=False)
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _peer_scopes(node: ir.Node) -> list[str] | None:
    try:
        scopes = ast.literal_eval(node.metadata_props.get(_PEER_SCOPES, "None"))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None
    return list(map(str, scopes)) if isinstance(scopes, list) and len(scopes) > 1 else None


def _joined(scopes: Iterable[str]) -> str:
    """A member of a Sequential repeats its parent's name, as in "/layer1/layer1.0/conv"."""
    path: list[str] = []
    for scope in scopes:
        if path and scope.startswith(path[-1] + "."):
            path.pop()
        path.append(scope)
    return ".".join(path)
