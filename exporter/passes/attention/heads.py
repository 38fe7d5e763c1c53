"""Queries, keys and values, in whichever order of axes the graph has them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import Dim, attribute, before_widening, dims_of, integers, made_by, same_dims
from exporter.graph.patterns import Pattern, op, variables

HEADS_FIRST, TOKENS_FIRST, KEYS_LAST = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)

_SHARED, _AXES = variables(2)
_EXPANDED = op.Expand(op.Unsqueeze(_SHARED, _AXES), Pattern())
_REPEATED = op.Reshape(_EXPANDED, Pattern())


@dataclasses.dataclass(frozen=True)
class Heads:
    """A [batch, heads, length, width] tensor: `base`, permuted by `order` and perhaps widened."""

    base: ir.Value
    order: tuple[int, ...]

    @classmethod
    def of(cls, value: ir.Value, order: Sequence[int] = HEADS_FIRST) -> Heads | None:
        while len(dims := dims_of(value)) == 4:
            if (node := made_by(value, "Transpose")) and node.inputs[0] and (perm := attribute(node, "perm")):
                value, order = node.inputs[0], [perm[axis] for axis in order]
            elif before_widening(value) is not value:
                value = before_widening(value)
            else:
                is_usable = isinstance(dims[order[1]], int) and isinstance(dims[order[3]], int) and 0 not in dims
                return cls(value, tuple(order)) if is_usable else None
        return None

    @property
    def dims(self) -> tuple[Dim, int, Dim, int]:
        batch, heads, length, width = (dims_of(self.base)[axis] for axis in self.order)
        assert isinstance(heads, int) and isinstance(width, int)
        return batch, heads, length, width

    def size(self, build: Builder, axis: int) -> int | ir.Value:
        return build.size(self.base, self.order[axis])

    def arranged(self, build: Builder, dtype: ir.DataType | None, axes: Sequence[int] = HEADS_FIRST) -> ir.Value:
        order, value = tuple(self.order[axis] for axis in axes), build.cast(self.base, dtype)
        dims = [self.dims[axis] for axis in axes]
        return value if order == HEADS_FIRST else build("Transpose", value, perm=order, dims=dims)

    def merged(self, build: Builder, dtype: ir.DataType | None) -> ir.Value:
        """As [batch, length, heads * width]. Where the heads were split from such a tensor, the two steps cancel."""
        batch, heads, length, width = self.dims
        tokens = self.arranged(build, self.base.dtype, TOKENS_FIRST)
        return build.cast(build("Reshape", tokens, [0, 0, heads * width], dims=[batch, length, heads * width]), dtype)

    def unrepeated(self) -> Heads:
        """Without the copies that give each of several query heads a key or value head of its own."""
        found = _REPEATED.match(self.base) if self.order == HEADS_FIRST else None
        if found is None or integers(found[_AXES]) != [2] or (shared := Heads.of(found[_SHARED])) is None:
            return self
        batch, heads, *rest = self.dims
        groups = shared.dims[1]
        is_repeat = same_dims(dims_of(found[_EXPANDED]), (batch, groups, heads // groups, *rest))
        return shared if is_repeat and same_dims(shared.dims, (batch, groups, *rest)) else self


def split_heads(build: Builder, merged: ir.Value, dims: tuple[Dim, int, Dim, int]) -> ir.Value:
    """The reverse of `Heads.merged`."""
    batch, heads, length, width = dims
    tokens = build("Reshape", merged, [0, 0, heads, width], dims=[batch, length, heads, width])
    return build("Transpose", tokens, perm=TOKENS_FIRST, dims=dims)
