"""Pooling by gathers, one axis at a time: for the windows, dtypes and results that ONNX's pools lack."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from onnx_ops.core import (
    FLOAT,
    INT64,
    Size,
    Value,
    arange,
    constant,
    flatten,
    full,
    largest,
    op,
    reshape,
    squeeze,
    unsqueeze,
)
from onnx_ops.ops.indexing.scattering import scatter_slices
from onnx_ops.ops.nn.windows import Window, along


class Spans(NamedTuple):
    """Along one axis, result `i` pools `range(firsts[i], stops[i], step)`: at most `width` elements."""

    firsts: Value
    stops: Value
    width: Size
    step: Size = 1

    @classmethod
    def sliding(cls, window: Window, length: Size) -> "Spans":
        starts = window.starts(window.steps(length)) - window.before
        firsts = op.Where(starts < 0, starts % window.dilation, starts)
        return cls(firsts, op.Min(starts + window.extent, length), window.size, window.dilation)

    @classmethod
    def adaptive(cls, count: Size, length: Size) -> "Spans":
        edges, parts = arange(count) * length, largest(count, 1)
        return cls(edges // parts, (edges + (length + parts - 1)) // parts, (length + 2 * parts - 2) // parts)

    def places(self, length: Size) -> tuple[Value, Value]:
        """A row of valid indices for each result, and which of them belong to it."""
        places = unsqueeze(self.firsts, [1]) + arange(self.width) * self.step
        return op.Min(places, length - 1), places < unsqueeze(self.stops, [1])


def areas(sides: Sequence[Value]) -> Value:
    """The outer product of one vector for each axis."""
    return functools.reduce(operator.mul, (unsqueeze(v, range(1, len(sides) - axis)) for axis, v in enumerate(sides)))


def _take(value: Value, axis: int, spans: Spans, filler: float) -> Value:
    """Replace an axis by two: the results, and the elements of each."""
    places, inside = spans.places(value.size(axis))
    taken = op.Gather(value, places, axis=axis)
    return op.Where(along(inside, axis, taken), taken, constant(filler, value.dtype))


def span_sums(value: Value, spans: Sequence[Spans]) -> Value:
    for axis, span in enumerate(spans, start=value.rank - len(spans)):
        value = op.ReduceSum(_take(value, axis, span, 0), [axis + 1], keepdims=0)
    return value


def spread_over_spans(value: Value, spans: Sequence[Spans], lengths: Sequence[Size]) -> Value:
    """The transpose of `span_sums`: each element is added to every place in its span."""
    for axis, (span, length) in enumerate(zip(spans, lengths, strict=True), start=value.rank - len(spans)):
        (places, inside), sizes, column = span.places(length), value.sizes(), unsqueeze(value, [axis + 1])
        terms = op.Where(along(inside, axis, column), column, 0)
        terms = reshape(terms, [*sizes[:axis], sizes[axis] * span.width, *sizes[axis + 1 :]])
        blank = full([*sizes[:axis], length, *sizes[axis + 1 :]], 0, value.dtype)
        value = scatter_slices(blank, axis, flatten(places), terms, "add")
    return value


def span_maxima(value: Value, spans: Sequence[Spans]) -> tuple[Value, Value]:
    """The maxima, and their indices in the flattened pooled axes."""
    lowest = -math.inf if value.dtype.is_floating_point() else int(value.dtype.min)
    indices, stride = None, constant(1, INT64)
    for axis, span in reversed(list(enumerate(spans, start=value.rank - len(spans)))):
        length, taken = value.size(axis), _take(value, axis, span, lowest)
        choice = winner(taken, axis + 1)
        value = squeeze(op.GatherElements(taken, choice, axis=axis + 1), [axis + 1])
        place = along(span.firsts, axis, value) + squeeze(choice, [axis + 1]) * span.step
        inner = 0 if indices is None else op.GatherElements(indices, op.Min(place, length - 1), axis=axis)
        indices, stride = place * stride + inner, stride * length
    assert indices is not None
    return value, indices


def winner(candidates: Value, axis: int) -> Value:
    """Which candidate a pool picks: the last NaN, or else the first maximum. The axis stays."""
    first = op.ArgMax(candidates, axis=axis)
    if not candidates.dtype.is_floating_point():
        return first
    counting = along((arange(candidates.size(axis)) + 1).to(FLOAT), axis, candidates)
    last_nan = op.ReduceMax(op.IsNaN(candidates).to(FLOAT) * counting, [axis]).to(INT64)
    return op.Where(last_nan > 0, last_nan - 1, first)
