"""Proving that an attention's mask says no more than lengths and a window do."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import onnx_ir as ir
import sympy

from exporter.graph.constants import elements
from exporter.graph.matching import attribute, dims_of, integers, made_by, operands, same, same_dims
from exporter.passes.fusion.positions import conditions_of
from exporter.passes.serving.step import DecodingStep

NO_WINDOW = -1

_BATCH, _NEW = sympy.symbols("batch new", integer=True, positive=True)
_PAST = sympy.Symbol("past", integer=True, nonnegative=True)
_ROW, _HEAD, _QUERY, _KEY = _INDICES = sympy.symbols("row head query key", integer=True, nonnegative=True)
_UNKNOWN = sympy.nan  # which every formula passes on

_ARITHMETIC: dict[str, Callable[..., sympy.Expr]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Max": sympy.Max,
    "Min": sympy.Min,
}
# For each comparison of integers, what is at least 0 just where it holds.
_MARGINS: dict[str, Callable[..., sympy.Expr]] = {
    "LessOrEqual": lambda a, b: b - a,
    "Less": lambda a, b: b - a - 1,
    "GreaterOrEqual": lambda a, b: a - b,
    "Greater": lambda a, b: a - b - 1,
}


class Masks:
    """Reads integer tensors as formulas of the step's sizes and of an element's index in [row, head, query, key]."""

    def __init__(self, step: DecodingStep) -> None:
        self._mask = step.mask
        (batch, new), total, past = dims_of(step.tokens), dims_of(step.mask)[1], dims_of(step.caches[0])[2]
        self._sizes = [(batch, _BATCH), (new, _NEW), (past, _PAST), (total, _PAST + _NEW), (past + new, _PAST + _NEW)]
        self._formula = functools.cache(self._derive)

    def window_of(self, mask: ir.Value) -> int | None:
        """How many keys a query sees, if the mask hides just later keys, padding and keys before a window."""
        distance = _PAST + _QUERY - _KEY
        conditions = list(conditions_of(mask))
        margins = [self._margin(one) for one in conditions if not self._is_padding(one)]
        if len(margins) == len(conditions) or distance not in margins:
            return None
        limits = [margin + distance for margin in margins if margin != distance and not margin.is_nonnegative]
        if not all(limit.is_Integer and limit >= 0 for limit in limits):
            return None
        return int(min(limits)) + 1 if limits else NO_WINDOW

    def _margin(self, condition: ir.Value) -> sympy.Expr:
        node = made_by(condition, *_MARGINS)
        return _UNKNOWN if node is None else _MARGINS[node.op_type](*map(self._formula, node.inputs))

    def _is_padding(self, condition: ir.Value | None) -> bool:
        """Whether it is attention_mask[row, key]."""
        dims = dims_of(condition)
        if len(dims) != 4 or dims[1:3] != (1, 1) or not same(dims[0], dims_of(self._mask)[0]):
            return False
        while node := made_by(condition, "Cast", "Gather", "GatherND", "Reshape", "Unsqueeze"):
            condition, *rest = node.inputs
            if node.op_type == "Reshape" and not same_dims(dims_of(node.outputs[0])[:-1], dims[:1]):
                return False
            if node.op_type == "Gather" and (attribute(node, "axis"), self._formula(rest[0])) != (1, _KEY):
                return False
            if node.op_type == "GatherND" and self._coordinates(rest[0]) != [_ROW, _KEY]:
                return False
        return condition is self._mask

    def _coordinates(self, grid: ir.Value | None) -> list[sympy.Expr]:
        stack = made_by(grid, "Concat")
        parts = [operands(part, "Unsqueeze", 2) for part in (stack.inputs if stack else ())]
        return [self._formula(part) if integers(axes) == [-1] else _UNKNOWN for part, axes in parts]

    def _derive(self, value: ir.Value | None) -> sympy.Expr:
        if value is None or value.dtype != ir.DataType.INT64:
            return _UNKNOWN
        if (array := elements(value)) is not None:
            return sympy.Integer(array.item()) if array.size == 1 else _UNKNOWN
        node = made_by(value, "Expand", "Identity", "Range", "Reshape", "Shape", "Squeeze", "Unsqueeze", *_ARITHMETIC)
        if node is None:
            return _UNKNOWN
        if node.op_type == "Shape":
            dims = dims_of(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]
            return next((size for dim, size in self._sizes if len(dims) == 1 and same(dim, dims[0])), _UNKNOWN)
        if node.op_type in _ARITHMETIC:
            terms = list(map(self._formula, node.inputs))
            return _UNKNOWN if _UNKNOWN in terms else _ARITHMETIC[node.op_type](*terms)
        first = self._formula(node.inputs[0])
        if node.op_type == "Range":
            return first + _KEY * self._formula(node.inputs[2])
        if node.op_type in ("Expand", "Identity") or not first.has(*_INDICES):
            return first
        return _with_axes_moved(first, node) if node.op_type == "Unsqueeze" else _UNKNOWN


def _with_axes_moved(formula: sympy.Expr, unsqueeze: ir.Node) -> sympy.Expr:
    """Axes are counted from the end, as broadcasting does."""
    added, rank = integers(unsqueeze.inputs[1]), len(dims_of(unsqueeze.outputs[0]))
    if added is None or not 0 < rank <= len(_INDICES):
        return _UNKNOWN
    kept = [axis - rank for axis in range(rank) if axis not in added and axis - rank not in added]
    return formula.xreplace({_INDICES[old]: _INDICES[new] for old, new in enumerate(kept, -len(kept))})
