"""Proving what an attention's mask hides: later keys, padding, and keys before a window.

An integer tensor is read as a formula of sizes and of an element's index in [row, head, query, key].
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import onnx_ir as ir
import sympy

from exporter.graph.constants import elements
from exporter.graph.matching import attribute, dims_of, integers, joined_pair, made_by, number, operands, same_dims

NO_WINDOW = -1

_LONGEST_SUM = 16  # terms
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


@dataclasses.dataclass(frozen=True)
class Positions:
    """start, start + 1, ..., stop - 1 along one axis, counted from the end. All other axes have length 1."""

    axis: int
    start: ir.Value
    stop: ir.Value
    vector: ir.Value

    @classmethod
    def of(cls, value: ir.Value | None) -> Positions | None:
        source, axes = operands(value, "Unsqueeze", 2)
        vector = source or value
        start, stop, step = operands(vector, "Range", 3)
        added = [] if source is None else integers(axes)
        if vector is None or added is None or number(step) != 1 or start.dtype != ir.DataType.INT64:
            return None
        rank = len(added) + 1
        (axis,) = set(range(rank)) - {at % rank for at in added}
        return cls(axis - rank, start, stop, vector)


def conditions_of(mask: ir.Value) -> Iterator[ir.Value]:
    """The conditions that must all hold where a mask is true, less those that always do."""
    pending, seen = [mask], set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if (node := made_by(value, "And", "Expand")) is not None:
            pending += operands(value, node.op_type, 2 if node.op_type == "And" else 1)
        elif not _always_holds(value):
            yield value


def _always_holds(condition: ir.Value) -> bool:
    if (array := elements(condition)) is not None:
        return bool(array.all())
    index, bound = operands(condition, "GreaterOrEqual", 2)
    positions = Positions.of(index)
    return positions is not None and number(positions.start) == number(bound) == 0


def terms_of(size: ir.Value) -> collections.Counter[ir.Value | None]:
    """A sum of sizes as the factor of each. None stands for 1."""
    factors, pending = collections.Counter[ir.Value | None](), [(size, 1)]
    opened = itertools.count()
    while pending:
        value, sign = pending.pop()
        node = made_by(value, "Add", "Sub") if next(opened) < _LONGEST_SUM else None
        if node is not None:
            first, second = operands(value, node.op_type, 2)
            pending += [(first, sign), (second, sign if node.op_type == "Add" else -sign)]
        elif (constant := number(value)) is not None:
            factors[None] += sign * int(constant)
        else:
            factors[value] += sign
    return factors


def coordinates_of(grid: ir.Value | None) -> list[ir.Value]:
    """The rows and the columns that a GatherND's indices are stacked from, or else nothing."""
    parts = [operands(part, "Unsqueeze", 2) for part in joined_pair(grid, -1) or ()]
    return [part for part, _ in parts] if all(integers(axes) == [-1] for _, axes in parts) else []


def causal_key_count(condition: ir.Value) -> ir.Value | None:
    """The number of keys, if the condition lets the last query see all of them and each earlier one a key less."""
    keys, queries = operands(condition, "LessOrEqual", 2)
    if keys is None:
        queries, keys = operands(condition, "GreaterOrEqual", 2)
    columns, rows = Positions.of(keys), Positions.of(queries)
    if columns is None or rows is None or number(columns.start) != 0:
        return None
    symbols = collections.defaultdict[ir.Value | None, sympy.Expr](sympy.Dummy, {None: sympy.S.One})
    sizes = {
        size: sum(factor * symbols[term] for term, factor in terms_of(size).items())
        for size in (rows.start, rows.stop, columns.stop)
    }
    past = sizes[columns.stop] - (sizes[rows.stop] - sizes[rows.start])
    return columns.stop if MaskProver(sizes.get, past).is_causal(condition) else None


class MaskProver:
    """`size_of` gives the formula of each size that it knows. `past` keys come before that of the first query."""

    def __init__(self, size_of: Callable[[ir.Value], sympy.Expr | None], past: sympy.Expr) -> None:
        self._size_of = size_of
        self._distance = past + _QUERY - _KEY
        self._formula = functools.cache(self._derive)

    def is_causal(self, condition: ir.Value) -> bool:
        """Whether it hides just the keys after each query's own."""
        return bool(self._margin(condition) == self._distance)

    def window_of(self, mask: ir.Value, attention_mask: ir.Value) -> int | None:
        """How many keys a query sees, if the mask hides just later keys, padding and keys before a window."""
        conditions = list(conditions_of(mask))
        bounds = [condition for condition in conditions if not self.is_padding(condition, attention_mask)]
        if len(bounds) == len(conditions) or not any(map(self.is_causal, bounds)):
            return None
        margins = [self._margin(bound) for bound in bounds if not self.is_causal(bound)]
        limits = [margin + self._distance for margin in margins if not margin.is_nonnegative]
        if not all(limit.is_Integer and limit >= 0 for limit in limits):
            return None
        return int(min(limits)) + 1 if limits else NO_WINDOW

    def _margin(self, condition: ir.Value) -> sympy.Expr:
        node = made_by(condition, *_MARGINS)
        return _UNKNOWN if node is None else _MARGINS[node.op_type](*map(self._formula, node.inputs))

    def is_padding(self, condition: ir.Value | None, attention_mask: ir.Value) -> bool:
        """Whether it is attention_mask[row, key]."""
        dims = dims_of(condition)
        if len(dims) != 4 or dims[1:3] != (1, 1) or not same_dims(dims[:1], dims_of(attention_mask)[:1]):
            return False
        while node := made_by(condition, "Cast", "Gather", "GatherND", "Reshape", "Unsqueeze"):
            condition, *rest = node.inputs
            if node.op_type == "Reshape" and not same_dims(dims_of(node.outputs[0])[:-1], dims[:1]):
                return False
            if node.op_type == "Gather" and (attribute(node, "axis"), self._formula(rest[0])) != (1, _KEY):
                return False
            if node.op_type == "GatherND" and [*map(self._formula, coordinates_of(rest[0]))] != [_ROW, _KEY]:
                return False
        return condition is attention_mask

    def _derive(self, value: ir.Value | None) -> sympy.Expr:
        if value is None or value.dtype != ir.DataType.INT64:
            return _UNKNOWN
        if (size := self._size_of(value)) is not None:
            return size
        if (array := elements(value)) is not None:
            return sympy.Integer(array.item()) if array.size == 1 else _UNKNOWN
        node = made_by(value, "Expand", "Identity", "Range", "Reshape", "Squeeze", "Unsqueeze", *_ARITHMETIC)
        if node is None:
            return _UNKNOWN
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
