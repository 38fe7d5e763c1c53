"""Guards as nodes that raise in plain ONNX Runtime."""

from __future__ import annotations

from exporter.graph.guards import GUARD_PREFIX
from onnx_ops.core import INT64, Value, constant, op, reshape


def no_guards() -> Value:
    return constant([0], INT64)


def guard(condition: Value, text: str, *, is_on_values: bool) -> Value:
    """A zero, if the condition holds."""
    fails = reshape(op.Not(condition).to(INT64), [1])
    # On the device Gather does not raise. Reshape reads its sizes on the host, wherever they come from.
    token = op.Reshape(no_guards(), fails + 1) if is_on_values else op.Gather(no_guards(), fails)
    token.producer().name = GUARD_PREFIX + text
    return token.shaped([1])
