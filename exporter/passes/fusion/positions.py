"""Tensors made from `arange`, as attention masks are: what can be proved of them, and cheaper ways to compute them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, either_way, integers, made_by, number, operands, same
from exporter.graph.rewriting import rule

_LONGEST_SUM = 16  # terms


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
        start, stop, step = operands(value if source is None else source, "Range", 3)
        if number(step) != 1 or start.dtype != ir.DataType.INT64:
            return None
        if source is None:
            return cls(-1, start, stop, value)  # type: ignore[arg-type]
        if (added := integers(axes)) is None:
            return None
        rank = len(added) + 1
        (axis,) = set(range(rank)) - {at % rank for at in added}
        return cls(axis - rank, start, stop, source)


def conditions_of(mask: ir.Value) -> Iterator[ir.Value]:
    """The conditions that must all hold where a mask is true, less those that always do."""
    pending, seen = [mask], set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if (node := made_by(value, "And", "Expand")) is not None:
            pending += node.inputs[: 2 if node.op_type == "And" else 1]  # type: ignore[arg-type]
        elif not _always_holds(value):
            yield value


def _always_holds(condition: ir.Value) -> bool:
    if (array := elements(condition)) is not None:
        return bool(array.all())
    index, bound = operands(condition, "GreaterOrEqual", 2)
    positions = Positions.of(index)
    return positions is not None and number(positions.start) == number(bound) == 0


def causal_key_count(condition: ir.Value) -> ir.Value | None:
    """The number of keys, if the condition lets the last query see all of them and each earlier one a key less."""
    keys, queries = operands(condition, "LessOrEqual", 2)
    if keys is None:
        queries, keys = operands(condition, "GreaterOrEqual", 2)
    columns, rows = Positions.of(keys), Positions.of(queries)
    if columns is None or rows is None or (rows.axis, columns.axis, number(columns.start)) != (-2, -1, 0):
        return None
    return columns.stop if _terms(rows.stop) == _terms(columns.stop) else None


def _terms(size: ir.Value) -> collections.Counter[ir.Value | None]:
    """A sum of sizes as the factor of each. None stands for 1."""
    factors, pending = collections.Counter[ir.Value | None](), [(size, 1)]
    opened = itertools.count()
    while pending:
        value, sign = pending.pop()
        node = made_by(value, "Add", "Sub") if next(opened) < _LONGEST_SUM else None
        if node is not None:
            pending += zip(node.inputs, (sign, sign if node.op_type == "Add" else -sign), strict=True)  # type: ignore[arg-type]
        elif (constant := number(value)) is not None:
            factors[None] += sign * constant
        else:
            factors[value] += sign
    return factors


def _is_size(term: ir.Value | None) -> bool:
    (vector,) = operands(term, "Squeeze", 1)
    return term is None or (made_by(vector, "Shape") is not None and dims_of(vector) == (1,))


@rule("Add")
def shifted_range(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """`arange(n) + k` as one Range, which CUDA computes without copying a size `k` from the host."""
    for vector, shift in either_way(node.outputs[0], "Add"):
        start, stop, step = operands(vector, "Range", 3)
        if number(step) == 1 and vector.dtype == ir.DataType.INT64 and all(map(_is_size, _terms(shift))):
            first = shift if number(start) == 0 else build("Add", start, shift, dims=())
            return build("Range", first, build("Add", stop, shift, dims=()), step)
    return None


@rule("GatherND")
def columns_of_every_row(build: Builder, node: ir.Node, table: ir.Value, grid: ir.Value) -> ir.Value | None:
    """`x[arange(len(x))[:, None, ...], columns]` is a Gather, and needs no grid of indices."""
    stack, dims = made_by(grid, "Concat"), dims_of(node.outputs[0])
    if stack is None or len(stack.inputs) != 2 or len(dims_of(table)) != 2 or attribute(node, "batch_dims"):
        return None
    parts = [operands(part, "Unsqueeze", 2) for part in stack.inputs]
    if attribute(stack, "axis") != -1 or any(integers(axes) != [-1] for _, axes in parts):
        return None
    rows, columns = (Positions.of(operands(part, "Expand", 1)[0]) for part, _ in parts)
    if rows is None or columns is None or len(dims) < 2 or (rows.axis, columns.axis) != (-len(dims), -1):
        return None
    batch = dims_of(table)[0]
    if number(rows.start) != 0 or not all(same(batch, dim) for dim in (dims[0], *dims_of(rows.vector))):
        return None
    if any(dim != 1 for dim in dims[1:-1]) or not same(dims[-1], dims_of(columns.vector)[0]):
        return None
    gathered = build("Gather", table, columns.vector, axis=1)
    return build("Unsqueeze", gathered, list(range(1, len(dims) - 1))) if len(dims) > 2 else gathered
