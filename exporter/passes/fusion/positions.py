"""Cheaper ways to compute the tensors that are made from `arange`, as attention masks are."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, either_way, made_by, number, operands, same
from exporter.graph.rewriting import rule
from exporter.passes.attention.masks import Positions, coordinates_of, terms_of


def _is_size(term: ir.Value | None) -> bool:
    (vector,) = operands(term, "Squeeze", 1)
    return term is None or (made_by(vector, "Shape") is not None and dims_of(vector) == (1,))


@rule("Add")
def shifted_range(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """`arange(n) + k` as one Range, which CUDA computes without copying a size `k` from the host."""
    for vector, shift in either_way(node.outputs[0], "Add"):
        start, stop, step = operands(vector, "Range", 3)
        if number(step) == 1 and vector.dtype == ir.DataType.INT64 and all(map(_is_size, terms_of(shift))):
            first = shift if number(start) == 0 else build("Add", start, shift, dims=())
            return build("Range", first, build("Add", stop, shift, dims=()), step)
    return None


@rule("GatherND")
def columns_of_every_row(build: Builder, node: ir.Node, table: ir.Value, grid: ir.Value) -> ir.Value | None:
    """`x[arange(len(x))[:, None, ...], columns]` is a Gather, and needs no grid of indices."""
    parts, dims = coordinates_of(grid), dims_of(node.outputs[0])
    if not parts or len(dims_of(table)) != 2 or attribute(node, "batch_dims"):
        return None
    rows, columns = (Positions.of(operands(part, "Expand", 1)[0]) for part in parts)
    if rows is None or columns is None or len(dims) < 2 or (rows.axis, columns.axis) != (-len(dims), -1):
        return None
    batch = dims_of(table)[0]
    if number(rows.start) != 0 or not all(same(batch, dim) for dim in (dims[0], *dims_of(rows.vector))):
        return None
    if any(dim != 1 for dim in dims[1:-1]) or not same(dims[-1], dims_of(columns.vector)[0]):
        return None
    gathered = build("Gather", table, columns.vector, axis=1)
    return build("Unsqueeze", gathered, list(range(1, len(dims) - 1))) if len(dims) > 2 else gathered
