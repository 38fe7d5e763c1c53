"""The nodes of an attention that change nothing when the input has no padding.

A call that leaves them out gains what it spends on looking for padding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, either_way, operands, present_inputs, same_dims
from exporter.passes.skipping.tokens import TokenDemands


@dataclasses.dataclass(frozen=True)
class Neutral:
    """That every element of a value is this number."""

    value: ir.Value
    number: int


@dataclasses.dataclass(frozen=True)
class Idle:
    """A node gives its `operand` unchanged if this holds."""

    operand: ir.Value
    condition: Neutral


def idle_nodes(block: Sequence[ir.Node], tokens: TokenDemands) -> dict[ir.Node, Idle]:
    """Those that apply the mask, and those that zero a query which sees no key. Empty without the former."""
    masking: dict[ir.Node, Idle] = {}
    zeroing: dict[ir.Node, Idle] = {}
    softmaxes = [tokens.means[node].softmax for node in block if node in tokens.means]
    for node in block:
        result = node.outputs[0]
        for softmax in softmaxes:
            if softmax.fill is None:
                if terms := [term for term, bias in either_way(result, "Add") if bias is softmax.mask]:
                    masking[node] = Idle(terms[0], Neutral(softmax.mask, 0))
            elif result in present_inputs(softmax.node):
                masking[node] = Idle(softmax.scores[0], Neutral(softmax.mask, int(softmax.shown)))
        for factor, flags in either_way(result, "Mul"):
            (source,) = operands(flags, "Cast", 1)
            if source is not None and source.dtype == ir.DataType.BOOL and flags not in tokens.encoder.late:
                zeroing[node] = Idle(factor, Neutral(flags, 1))
    found = masking | zeroing
    keep_shape = all(same_dims(dims_of(node.outputs[0]), dims_of(idle.operand)) for node, idle in found.items())
    return found if masking and keep_shape else {}


def all_hold(build: Builder, conditions: Iterable[Neutral]) -> ir.Value:
    """False for a NaN, and true of no elements."""
    distances = []
    for condition in conditions:
        value = build.cast(condition.value, ir.DataType.FLOAT)
        offsets = build("Sub", value, condition.number) if condition.number else value
        distances.append(build("ReduceL1", offsets, keepdims=0))
    return build("Equal", build("Sum", *distances) if distances[1:] else distances[0], 0, dims=())
