"""Counting values by bin."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    INT64,
    Scalar,
    Size,
    Value,
    arange,
    aten,
    constant,
    flatten,
    full,
    full_like,
    lowers,
    narrow,
    op,
    reshape,
    static,
    unsqueeze,
    volume,
)
from onnx_ops.ops.indexing.scattering import scatter_elements
from onnx_ops.ops.joining import cat
from onnx_ops.ops.ordering.searching import searchsorted
from onnx_ops.ops.reductions.extremes import amax, amin
from onnx_ops.ops.reductions.sums import sum_

Bins = Sequence[int | Value]  # for each coordinate, how many bins or their edges


def _tally(count: Size, bins: Value, inside: Value, weights: Value) -> Value:
    """The total weight in each bin. What lies outside goes to a spare one."""
    totals = scatter_elements(full([count + 1], 0, weights.dtype), 0, op.Where(inside, bins, count), weights, "add")
    return narrow(totals, 0, 0, count)


def _outer_edges(values: Value, given: Sequence[Scalar] | None, margin: float) -> tuple[Value, Value]:
    """The given range, else that of the values; widened by a margin if it is one point."""
    if given is None:
        low, high = amin(values), amax(values)
        nothing = low > high
        low, high = op.Where(nothing, 0, low), op.Where(nothing, 0 if margin == 1 else 1, high)
    else:
        low, high = (constant(edge, values.dtype) for edge in given)
    point = op.Equal(low, high)
    return op.Where(point, low - margin, low), op.Where(point, high + margin, high)


@lowers(aten.bincount)
def bincount(self: Value, weights: Value | None, minlength: Size) -> Value:
    places = self.to(INT64)
    count = amax(cat([places + 1, constant([minlength], INT64)])).as_number()
    terms = full_like(places, 1) if weights is None else weights.to(FLOAT if weights.dtype == FLOAT else DOUBLE)
    return scatter_elements(full([count], 0, terms.dtype), 0, places, terms, "add")


@lowers(aten.histc)
def histc(self: Value, bins: int, min: Scalar, max: Scalar) -> Value:
    values = flatten(self if self.dtype.is_floating_point() else self.to(DOUBLE))
    bounds = static(min, "the least value"), static(max, "the greatest value")
    low, high = _outer_edges(values, None if bounds[0] == bounds[1] else bounds, 1)
    places = op.Min(((values - low) * bins / (high - low)).to(FLOAT if bins < 2**24 else DOUBLE), bins - 1)
    inside = (values >= low) & (values <= high)
    return _tally(bins, places.to(INT64), inside, full_like(values, 1, INT64)).to(self.dtype)


def _even_edges(values: Value, count: int, given: Sequence[float] | None) -> Value:
    """As linspace: each half is measured from its own end, so both ends are exact."""
    low, high = _outer_edges(values, given, 0.5)
    step, steps = ((high - low) / count).to(DOUBLE), arange(count + 1).to(DOUBLE)
    edges = op.Where(steps < (count + 1) // 2, low.to(DOUBLE) + step * steps, high.to(DOUBLE) - step * (count - steps))
    return edges.to(values.dtype)


@lowers(aten.histogramdd)
def histogramdd(
    self: Value, bins: int | Bins, range: Sequence[float] | None, weight: Value | None, density: bool
) -> tuple[Value, list[Value]]:
    each = [bins] * self.static_size(-1) if isinstance(bins, int) else bins
    cell: Any = 0
    edges, counts, within = [], [], []
    for axis, spec in enumerate(each):
        column = flatten(op.Gather(self, axis, axis=-1))
        edge = spec if isinstance(spec, Value) else _even_edges(column, spec, range and range[2 * axis : 2 * axis + 2])
        edges.append(edge)
        counts.append(edge.size(0) - 1)
        cell = searchsorted(narrow(edge, 0, 1, -1), column, right=True) + cell * counts[-1]
        within.append((column >= op.Gather(edge, 0)) & (column <= op.Gather(edge, -1)))
    weights = full_like(cell, 1, self.dtype) if weight is None else flatten(weight)
    cells = volume(counts)
    totals = reshape(_tally(cells, cell, functools.reduce(operator.and_, within), weights), counts)
    return _as_density(totals, edges) if density else totals, edges


@lowers(aten._histogramdd_bin_edges)
def bin_edges(
    self: Value, bins: Bins, *, range: Sequence[float] | None, weight: Value | None, density: bool
) -> list[Value]:
    return histogramdd(self, bins, range, weight, density)[1]


@lowers(aten._histogramdd_from_bin_cts, aten._histogramdd_from_bin_tensors)
def bin_totals(
    self: Value, bins: Bins, *, range: Sequence[float] | None = None, weight: Value | None, density: bool
) -> Value:
    return histogramdd(self, bins, range, weight, density)[0]


def _as_density(totals: Value, edges: Sequence[Value]) -> Value:
    shares = totals / sum_(totals)
    for axis, edge in enumerate(edges):
        shares /= unsqueeze(narrow(edge, 0, 1) - narrow(edge, 0, 0, -1), range(1, len(edges) - axis))
    return shares


@lowers(aten.histogram)
def histogram(
    self: Value, bins: int | Value, *, range: Sequence[float] | None = None, weight: Value | None, density: bool
) -> tuple[Value, Value]:
    totals, (edges,) = histogramdd(unsqueeze(flatten(self), [1]), [bins], range, weight, density)
    return totals, edges
