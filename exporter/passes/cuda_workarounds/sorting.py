"""TopK on keys that are finite, and in a long row distinct, for which CUDA and the CPU agree."""

from __future__ import annotations

import sys

import onnx_ir as ir

from exporter.cuda.limits import DISTINCT_KEYS, LONGEST_STABLE_SORT, sorts_unlike_cpu
from exporter.graph.formulas import formula_rule
from exporter.graph.matching import attribute
from onnx_ops.core import DOUBLE, FLOAT, INT64, Value, axis_of, narrow, op, positions

_PAST_FLOAT32 = 1e39
_BELOW_FLOAT32 = 1e-60


@formula_rule("TopK")
def _topk_by_keys(node: ir.Node, x: Value, k: Value) -> list[Value]:
    return topk_of_keys(x, k, attribute(node, "axis", -1), attribute(node, "largest", 1))


def topk_of_keys(x: Value, k: Value, axis: int, largest: int) -> list[Value]:
    """As in eager, NaN is the greatest, and of equal elements the earlier comes first."""
    axis = axis_of(x, axis)
    later = -1 if largest else 1  # the side on which a later element belongs
    if x.dtype.bitwidth < 64:
        indices = _topk(_narrow_keys(x, axis, later), k, axis, largest)[1]
    elif x.dtype == INT64 and k.known is not None and k.known.item() == 1:
        is_best = op.Equal(x, _topk(x, k, axis, largest)[0])
        indices = op.ArgMax(is_best.to(FLOAT), axis=axis, keepdims=1)
    else:
        ranks, order = _ranks(x, axis)
        chosen = _topk(ranks * x.size(axis) + order * later, k, axis, largest)[1]
        indices = op.GatherElements(order, chosen, axis=axis)
    return [op.GatherElements(x, indices, axis=axis), indices]


def _topk(keys: Value, k: Value | list[Value | int], axis: int, largest: int) -> tuple[Value, Value]:
    values, indices = op.TopK(keys, k, axis=axis, largest=largest)
    values.producer().metadata_props[DISTINCT_KEYS] = "1"
    return values, indices


def _narrow_keys(x: Value, axis: int, later: int) -> Value:
    """Each element's place goes into the low bits that 64 have to spare: 31 of an integer, and 26 of a float."""
    if not x.dtype.is_floating_point():
        return x.to(INT64) * 2**31 + positions(x, axis) * later
    finite = op.Where(op.IsNaN(x), 2 * _PAST_FLOAT32, op.Clip(x.to(DOUBLE), -_PAST_FLOAT32, _PAST_FLOAT32))
    if isinstance(length := x.dims[axis], int) and length <= LONGEST_STABLE_SORT:
        return finite
    return finite + op.Max(abs(finite), _BELOW_FLOAT32) * (positions(x, axis).to(DOUBLE) * (later * 2.0**-51))


def _ranks(x: Value, axis: int) -> tuple[Value, Value]:
    """Small integers that are ordered as the elements are, and which element each stands for.

    The dtype's two ends, with which CUDA pads a row, and whatever lies beyond are kept out of the first sort.
    """
    if x.dtype == DOUBLE:
        ends = [x >= sys.float_info.max, x > sys.float_info.max], [x <= -sys.float_info.max, x < -sys.float_info.max]
        beyond = op.IsNaN(x).to(INT64) * 3
    else:
        ends, beyond = ([x >= int(x.dtype.max)], [x <= int(x.dtype.min)]), 0
    above, below = (sum(test.to(INT64) for test in tests) for tests in ends)
    outside = above - below + beyond
    length = x.size(axis)
    ordinary, order = _topk(op.Where(op.Equal(outside, 0), x, 0), [length], axis, largest=0)
    ordinary.shaped_like(x)
    previous = narrow(op.Concat(narrow(ordinary, axis, 0, 1), ordinary, axis=axis), axis, 0, -1)
    distinct_before = op.CumSum((ordinary > previous).to(INT64), axis)
    return op.GatherElements(outside, order, axis=axis) * length + distinct_before, order


topk_by_keys = _topk_by_keys.only_if(sorts_unlike_cpu)
