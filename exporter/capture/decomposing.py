"""Tracing PyTorch's decomposition of one op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from exporter.capture.modes import tracing
from exporter.capture.patches import patched
from exporter.capture.tracer import Tracer
from exporter.program.statements import Block
from exporter.torch_internals import without_autocast
from onnx_ops.core.arguments import map_leaves


def trace_decomposition(
    tracer: Tracer, decomposition: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Block, Any]:
    """A block that reads the variables among the arguments, and its results, nested as they were returned."""
    block = Block(tracer.symbols.scope.child())
    tracer.is_decomposing, tracer.plan.differentiates = True, False
    tracer.locate = lambda: ("", "")  # the op's own origin stands for its parts
    tracer.known.history.clear()
    with tracer.inside(block), without_autocast(), patched(), tracing(tracer):
        wrapped_args, wrapped_kwargs = map_leaves(tracer.wrapped, [args, dict(kwargs)])
        return block, map_leaves(tracer.operand, decomposition(*wrapped_args, **wrapped_kwargs))
