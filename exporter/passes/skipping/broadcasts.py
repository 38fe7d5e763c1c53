"""Leaving a mask or a bias at its own size, where the model repeats it only for an op that broadcasts anyway."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, dims_of, integers, present_inputs, same
from exporter.graph.rewriting import rule
from exporter.passes.attention.masks import conditions_of
from exporter.passes.skipping.axes import ELEMENTWISE, REDUCTIONS, has_known_shape


@rule("And", "Expand")
def unrepeated(build: Builder, node: ir.Node, *inputs: ir.Value) -> None:
    """An And with a condition that always holds is a way to expand."""
    result = node.outputs[0]
    sources = inputs[:1] if node.op_type == "Expand" else [v for v in inputs if any(True for _ in conditions_of(v))]
    if len(sources) != 1 or not has_known_shape(result) or not has_known_shape(sources[0]):
        return
    own, dims = dims_of(sources[0]), dims_of(result)
    if len(own) != len(dims):
        return
    repeated = [axis - len(dims) for axis, dim in enumerate(dims) if not same(own[axis], dim)]
    followers = {axis: _repeating(result, axis) for axis in repeated}
    if None in followers.values():
        return
    for axis, values in followers.items():
        for value in values or ():
            shape = list(dims_of(value))
            shape[axis] = 1
            value.shape, value.name = ir.Shape(shape), build.editor.value(None).name  # no longer the step's tensor
    build.editor.forward(result, sources[0])


def _repeating(result: ir.Value, axis: int) -> list[ir.Value] | None:
    """The values that repeat along an axis, counted from the end, because this one does. None if any must."""
    found = {result: None}
    pending = set(result.consumers())
    for node in result.graph or ():
        if not pending:
            break
        if node not in pending:
            continue
        pending.remove(node)
        operands, rank = present_inputs(node), len(dims_of(node.outputs[0]))
        if node.domain or not all(map(has_known_shape, [*operands, node.outputs[0]])):
            return None
        if node.op_type in REDUCTIONS:
            reduced = integers(node.inputs[-1]) if len(operands) == 2 and attribute(node, "keepdims", 1) else None
            if not reduced or {axis, axis + rank} & set(reduced):
                return None
        elif node.op_type not in ELEMENTWISE:
            return None
        others = [dims_of(value)[axis] for value in operands if value not in found and len(dims_of(value)) >= -axis]
        if node.op_type in REDUCTIONS or all(dim == 1 for dim in others):
            found[node.outputs[0]] = None
            pending.update(node.outputs[0].consumers())
        elif not any(same(dim, dims_of(result)[axis]) for dim in others):
            return None
    is_read_in_a_body = bool(pending)
    return None if is_read_in_a_body or any(value.is_graph_output() for value in found) else list(found)
