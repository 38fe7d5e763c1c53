"""The bias of a fused attention in half precision, though it may hide keys with numbers far beyond float16."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, made_by, number, operands
from exporter.passes.precision.analysis import LARGEST, Analysis
from exporter.passes.precision.roles import MOVES, float_inputs

_SMALL = 64  # a bias that is no larger keeps its differences when it is rounded
_FLOOR = -1e29
_ABSORBING = -(2.0**27)  # float32 adds a score to such a bias without a trace


@dataclasses.dataclass(frozen=True)
class NarrowBias:
    bias: ir.Value
    counts_scores: ir.Value | None = None  # [batch, 1, queries, 1]: 0 for a query whose bias absorbs every score

    def give_to(self, build: Builder, attention: ir.Node, index: int) -> None:
        attention.replace_input_with(index, self.bias)
        query, factor = attention.inputs[0], self.counts_scores
        if factor is not None and query is not None:
            factor = build("Squeeze", factor, [1]) if len(dims_of(query)) == 3 else factor
            attention.replace_input_with(0, build("Mul", query, factor, dims=query.shape))


def narrow_bias(build: Builder, bias: ir.Value | None, half: ir.DataType, analysis: Analysis) -> NarrowBias:
    """A softmax is the same with each row's largest bias taken off. What is then below float16 has no weight."""
    assert bias is not None
    bias, dims, counts_scores = _without_floor(bias), bias.shape, None
    if not _is_small_or_hidden(bias, analysis):
        top = build("ReduceMax", bias, [-1])
        counts_scores = build.cast(build("Greater", build("ReduceMax", top, [1]), _ABSORBING), half)
        bias = build("Sub", bias, top)
    return NarrowBias(build.cast(build("Max", bias, -LARGEST, dims=dims), half), counts_scores)


def _without_floor(bias: ir.Value) -> ir.Value:
    """Before the Max by which a float32 attention for CUDA is kept from -inf."""
    source, floor = operands(bias, "Max", 2)
    return source if number(floor) is not None and number(floor) < _FLOOR else bias


def _is_small_or_hidden(bias: ir.Value, analysis: Analysis) -> bool:
    """Whether each element is small or -inf. A lowered attention has seen to it that no row is all -inf."""
    bias = _without_floor(bias)
    if (move := made_by(bias, *MOVES)) is not None and (parts := float_inputs(move)):
        return all(_is_small_or_hidden(part, analysis) for part in parts.values())
    return analysis.range_of(bias).peak <= _SMALL
