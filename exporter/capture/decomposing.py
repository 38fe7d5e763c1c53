"""Tracing PyTorch's decomposition of one op of a captured program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.capturing import Captured
from exporter.capture.modes import tracing
from exporter.capture.overrides.symbolics import ops_with_symbolics
from exporter.capture.overrides.table import OVERRIDES
from exporter.capture.patches import patched
from exporter.capture.signals import Plan, Refusal
from exporter.capture.tracer import Tracer
from exporter.program.statements import Block, Weight
from exporter.program.tensors import Variable
from exporter.torch_internals import without_autocast
from onnx_ops.core.arguments import map_leaves


@dataclasses.dataclass(frozen=True)
class Decomposition:
    block: Block  # it reads the variables among the arguments
    results: Any  # nested as they were returned
    constants: Mapping[Variable, Weight]


def trace_decomposition(
    captured: Captured, decomposition: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Decomposition:
    tracer = Tracer(torch.nn.Module(), Plan(), OVERRIDES | ops_with_symbolics(), captured.program.symbols)
    tracer.is_decomposing = True
    tracer.locate = lambda: ("", "")  # the op's own origin stands for its parts
    for symbol, size in captured.example_numbers.items():
        tracer.example.add_input(symbol, size)
    block = Block(tracer.symbols.scope.child())
    with tracer.inside(block), without_autocast(), patched(), tracing(tracer):
        wrapped_args, wrapped_kwargs = map_leaves(tracer.wrapped, [args, dict(kwargs)])
        try:
            results = map_leaves(tracer.operand, decomposition(*wrapped_args, **wrapped_kwargs))
        except Refusal as refusal:
            raise RuntimeError(str(refusal)) from refusal
    return Decomposition(block, results, tracer.weights.by_variable)
