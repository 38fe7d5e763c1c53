"""The inputs and outputs of a graph that is one decoding step."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir
import sympy

from exporter.errors import Problem, UnsupportedError
from exporter.graph.matching import attribute, dims_of, made_by, same
from exporter.graph.origin import Origin
from exporter.interface.caches import PAST

PAST_TOKENS = sympy.Symbol("past", integer=True, nonnegative=True)
_BATCH, _NEW = sympy.symbols("batch new", integer=True, positive=True)


@dataclasses.dataclass(frozen=True)
class DecodingStep:
    tokens: ir.Value  # [batch, new]
    mask: ir.Value  # [batch, past + new]
    positions: ir.Value | None  # [batch, new]
    caches: tuple[ir.Value, ...]  # each [batch, heads, past, width]
    logits: ir.Value

    @classmethod
    def of(cls, graph: ir.Graph) -> DecodingStep:
        inputs = {str(value.name): value for value in graph.inputs}
        logits = next((value for value in graph.outputs if value.name == "logits"), None)
        caches = tuple(inputs.pop(name) for name in list(inputs) if name.startswith(PAST))
        tokens, mask, positions = (inputs.pop(name, None) for name in ("input_ids", "attention_mask", "position_ids"))
        if tokens is None or mask is None or logits is None or not caches:
            raise cannot_serve(f"it takes a decoder from input_ids, attention_mask and {PAST}* to logits")
        if inputs:
            raise cannot_serve(f"it takes a decoder of text alone, and this one also reads {next(iter(inputs))}")
        if odd := [cache.name for cache in caches if len(dims_of(cache)) != 4]:
            raise cannot_serve(f"{odd[0]} is not an attention's keys or values")
        if any(isinstance(dims_of(value)[1], int) for value in (tokens, mask)):
            raise cannot_serve("the lengths of input_ids and attention_mask must be dynamic")
        if any(value is not None and value.dtype != ir.DataType.INT64 for value in (mask, positions)):
            raise cannot_serve("attention_mask and position_ids must be int64")
        return cls(tokens, mask, positions, caches, logits)

    @property
    def size_axes(self) -> list[tuple[ir.Value, int]]:
        """Where to read the batch, the number of new tokens, and that of all."""
        return [(self.tokens, 0), (self.tokens, 1), (self.mask, 1)]

    def size_of(self, value: ir.Value) -> sympy.Expr | None:
        """As a formula, if it is the Shape of one axis that is as long as one of the step's."""
        if (node := made_by(value, "Shape")) is None:
            return None
        dims = dims_of(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]
        batch, new, total, past = (dims_of(value)[axis] for value, axis in (*self.size_axes, (self.caches[0], 2)))
        formulas = _BATCH, _NEW, PAST_TOKENS, PAST_TOKENS + _NEW, PAST_TOKENS + _NEW
        sizes = zip((batch, new, past, total, past + new), formulas, strict=True)
        return next((size for dim, size in sizes if len(dims) == 1 and same(dim, dims[0])), None)


def cannot_serve(cause: str, node: ir.Node | None = None) -> UnsupportedError:
    origin = Origin() if node is None else Origin.of(node)
    return UnsupportedError([Problem("serving", f"{cause}; export it without serving", origin.source)])
