"""The range of every float32 value in a graph, and from it the powers of two by which float16 can hold the value."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import subgraphs_of
from exporter.graph.constants import elements
from exporter.graph.matching import attribute, dims_of
from exporter.interface.caches import PAST, PRESENT
from exporter.passes.precision.bounds import largest_score, ranges_after
from exporter.passes.precision.magnitudes import Magnitude
from exporter.passes.precision.ranges import UNBOUNDED, ZERO, Range, union
from exporter.passes.precision.roles import PRODUCTS, constant_behind, float_outputs, is_float32, op_of

HEADROOM = 1024  # where a bound is assumed, it is this many times the example's peak
LARGEST = 65504.0

_LIMIT = 2.0**15  # half of float16's range, which leaves room for rounded and quantized weights
_SMALLEST_MEAN, _COMFORTABLE_MEAN = -14, -10  # as powers of two; below 2**-14, float16 loses bits
_BOUND_OVER_MEAN = 64  # taken where nothing was measured
_HEADROOM_OF_SCORES = 1024  # times the score of a query and a key of mean size that point the same way
_FURTHEST = 60  # exponent; an epsilon times the square of such a factor is still a float32


@dataclasses.dataclass(frozen=True)
class Window:
    """The exponents k at which value / 2**k cannot overflow, and does not mostly vanish."""

    lowest: int
    highest: int

    def __bool__(self) -> bool:
        return self.lowest <= self.highest

    def __contains__(self, exponent: int) -> bool:
        return self.lowest <= exponent <= self.highest

    def __and__(self, other: Window) -> Window:
        return Window(max(self.lowest, other.lowest), min(self.highest, other.highest))

    def __add__(self, other: Window) -> Window:
        """Of a product."""
        return Window(self.lowest + other.lowest, self.highest + other.highest) if self and other else NOWHERE

    def nearest(self, exponent: int) -> int:
        return max(self.lowest, min(self.highest, exponent))

    @property
    def preferred(self) -> int:
        return self.nearest(min(0, self.highest + _SMALLEST_MEAN - _COMFORTABLE_MEAN))

    @property
    def without_overflow(self) -> Window:
        """For a term, which may vanish beside the others."""
        return Window(self.lowest, _FURTHEST)


ANYWHERE, NOWHERE, UNSCALED = Window(-_FURTHEST, _FURTHEST), Window(_FURTHEST + 1, -_FURTHEST - 1), Window(0, 0)


def window_for(peak: float, mean: float) -> Window:
    if not peak < math.inf:
        return NOWHERE
    if not peak:
        return ANYWHERE
    return Window(math.ceil(math.log2(peak / _LIMIT)), math.floor(math.log2(mean)) - _SMALLEST_MEAN) & ANYWHERE


class Analysis:
    """Values go by name, so it serves every copy of the graph."""

    def __init__(self, graph: ir.Graph, measured: Mapping[str, Magnitude], most_slack: float | None = None) -> None:
        """With `most_slack`, it assumes bounds from the example where it has to: of the inputs, of the products that
        follow them, and of any product whose proved bound is more than that many times its mean."""
        self._measured, self._most_slack = measured, most_slack
        self._ranges: dict[str | None, Range] = {}
        self._means: dict[str | None, float] = {name: magnitude.mean for name, magnitude in measured.items()}
        for value in filter(is_float32, graph.inputs):
            self._ranges[value.name] = self._range_of_input(value)
        self._visit(graph)

    def range_of(self, value: ir.Value | None) -> Range:
        if value is None:
            return ZERO
        if value.name not in self._ranges and is_float32(value) and (array := elements(value)) is not None:
            self._ranges[value.name], self._means[value.name] = Range.holding(array), _mean_size(array)
        return self._ranges.get(value.name, UNBOUNDED)

    def window_of(self, value: ir.Value) -> Window:
        value = constant_behind(value) or value
        peak = self.range_of(value).peak
        return window_for(peak, min(peak, self._means.get(value.name) or peak / _BOUND_OVER_MEAN))

    def scores_are_proved(self, attention: ir.Node) -> bool:
        """MultiHeadAttention has a kernel that stores its scores in the dtype of its operands."""
        query, key = (self.range_of(operand) for operand in attention.inputs[:2])
        return op_of(attention) != "MultiHeadAttention" or largest_score(attention, query, key) <= LARGEST

    def scores_fit(self, attention: ir.Node) -> bool:
        if self.scores_are_proved(attention):
            return True
        query, key = (Range.within(self._means.get(x.name, math.inf)) for x in attention.inputs[:2] if x is not None)
        return self._most_slack is not None and largest_score(attention, query, key) * _HEADROOM_OF_SCORES <= LARGEST

    def _range_of_input(self, value: ir.Value) -> Range:
        if _only_grows(value):
            return ZERO
        if self._most_slack is None or not self._measured:
            return UNBOUNDED
        peak = self._measured[str(value.name)].peak if value.name in self._measured else 1
        return dataclasses.replace(Range.within(peak * HEADROOM), follows_input=True, is_assumed=True)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs_of(node):
                self._visit(body)
            if not float_outputs(node) or constant_behind(node.outputs[0]) is not None:
                continue
            if op_of(node) == "If":
                sides = zip(*(body.outputs for body in subgraphs_of(node)), strict=True)
                found = [union([self.range_of(result).overall() for result in side]) for side in sides]
            else:
                found = ranges_after(node, [self._operand(value) for value in node.inputs])
            for value, bound in zip(node.outputs, found, strict=True):
                if value.name and is_float32(value):
                    self._ranges[value.name] = self._tightened(value, bound) if op_of(node) in PRODUCTS else bound

    def _operand(self, value: ir.Value | None) -> Range:
        constant = constant_behind(value)
        return self.range_of(value) if constant is None or constant is value else self.range_of(constant).overall()

    def _tightened(self, result: ir.Value, proved: Range) -> Range:
        """Bounds multiply along a chain of layers without a norm, far beyond anything that it computes."""
        seen, product = self._measured.get(str(result.name)), result.producer()
        if self._most_slack is None or seen is None or product is None or not proved.is_bounded:
            return proved
        if not all(self.window_of(operand) for operand in product.inputs[:2] if operand is not None):
            return proved
        is_loose = proved.follows_input or proved.peak > max(_LIMIT, seen.mean * self._most_slack)
        if not is_loose or proved.peak <= seen.peak * HEADROOM:
            return proved
        return dataclasses.replace(Range.within(seen.peak * HEADROOM, proved), is_assumed=True)


def _only_grows(cache: ir.Value) -> bool:
    """Whether it is a cache that the graph appends to and returns. Then it holds only what the graph once appended."""
    readers = [reader for reader in cache.consumers() if reader.op_type != "Shape"]
    present = PRESENT + str(cache.name).removeprefix(PAST)
    if not str(cache.name).startswith(PAST) or len(readers) != 1:
        return False
    is_appended = op_of(readers[0]) == "Concat" and attribute(readers[0], "axis") in (-2, len(dims_of(cache)) - 2)
    is_returned = any(result.name == present for result in readers[0].outputs)
    return is_returned and (is_appended or op_of(readers[0]) == "GroupQueryAttention")


def _mean_size(array: np.ndarray) -> float:
    """Of the elements that are not zero, in some of the rows."""
    sample = np.abs(array[:: len(array) // 64 + 1] if array.ndim > 1 else array)
    sample = sample[(sample > 0) & (sample < np.inf)]
    return float(sample.mean(dtype=np.float64)) if sample.size else 0.0


class FullRange(Analysis):
    """For bfloat16, which holds whatever float32 does."""

    def __init__(self) -> None:
        self._ranges, self._means = {}, {}

    def window_of(self, value: ir.Value) -> Window:
        return UNSCALED

    def scores_are_proved(self, attention: ir.Node) -> bool:
        return True
