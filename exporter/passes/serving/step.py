"""The inputs and outputs of a graph that is one decoding step."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.errors import Problem, UnsupportedError
from exporter.graph.matching import dims_of
from exporter.graph.origin import Origin
from exporter.interface.caches import PAST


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
        if any(isinstance(dims_of(one)[1], int) for one in (tokens, mask)):
            raise cannot_serve("the lengths of input_ids and attention_mask must be dynamic")
        if any(one is not None and one.dtype != ir.DataType.INT64 for one in (mask, positions)):
            raise cannot_serve("attention_mask and position_ids must be int64")
        return cls(tokens, mask, positions, caches, logits)


def cannot_serve(cause: str, node: ir.Node | None = None) -> UnsupportedError:
    origin = Origin() if node is None else Origin.of(node)
    return UnsupportedError([Problem("serving", f"{cause}; export it without serving", origin.source)])
