"""Nodes that do nothing, or that undo or repeat the node before them. Some are rewired in place to skip that one."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.cleanup import subgraphs_of
from exporter.graph.editing import Builder, Operand
from exporter.graph.matching import attribute, integers, made_by, number, operands, same_dims
from exporter.graph.rewriting import RuleList

_KEEP_ORDER = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_LONGEST_RUN_OF_RESHAPES = 3
_NEUTRAL = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Sub": 0}
PEEPHOLES = RuleList()


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    return first.shape is not None and second.shape is not None and same_dims(first.shape.dims, second.shape.dims)


@PEEPHOLES.add("Identity", "Concat")
def _copy(build: Builder, node: ir.Node, source: ir.Value, *others: ir.Value) -> ir.Value | None:
    return None if others else source


@PEEPHOLES.add("Cast")
def _idle_cast(build: Builder, node: ir.Node, source: ir.Value) -> ir.Value | None:
    target = attribute(node, "to")
    if source.dtype == target:
        return source
    (original,) = operands(source, "Cast", 1)
    return original if original is not None and original.dtype == target and _holds(source.dtype, target) else None


def _holds(wide: ir.DataType | None, narrow_code: int) -> bool:
    if wide is None:
        return False
    narrow = ir.DataType(narrow_code)
    if wide.is_floating_point() and narrow.is_floating_point():
        return wide.bitwidth > narrow.bitwidth >= 16
    return narrow == ir.DataType.BOOL or (
        wide.is_integer() and narrow.is_integer() and wide.bitwidth >= narrow.bitwidth
    )


@PEEPHOLES.add("Transpose")
def _transposes(build: Builder, node: ir.Node, source: ir.Value) -> ir.Value | None:
    order, earlier = attribute(node, "perm"), made_by(source, "Transpose")
    if order is None:
        return None
    if earlier is not None and (first := attribute(earlier, "perm")) is not None:
        order = tuple(first[axis] for axis in order)
        node.attributes.add(ir.AttrInt64s("perm", order))
        build.editor.rewire(node, 0, earlier.inputs[0])
    return node.inputs[0] if list(order) == sorted(order) else None


@PEEPHOLES.add("Unsqueeze")
def _unsqueezes(build: Builder, node: ir.Node, source: ir.Value, axes: ir.Value) -> None:
    (original, earlier_axes), shape = operands(source, "Unsqueeze", 2), node.outputs[0].shape
    if shape is not None and (first := integers(earlier_axes)) is not None and (second := integers(axes)) is not None:
        added = {axis % len(shape) for axis in second}
        kept = [axis for axis in range(len(shape)) if axis not in added]
        build.editor.rewire(node, 0, original)
        build.editor.rewire(node, 1, build.vector(sorted(added | {kept[axis] for axis in first})))


@PEEPHOLES.add(*_KEEP_ORDER)
def _reshapes(build: Builder, node: ir.Node, source: ir.Value, sizes: Operand = None) -> ir.Value | None:
    """A run of these that ends in the shape it began with does nothing."""
    for _ in range(_LONGEST_RUN_OF_RESHAPES):
        if _same_shape(source, node.outputs[0]):
            return source
        earlier = made_by(source, *_KEEP_ORDER)
        if earlier is None or earlier.inputs[0] is None:
            return None
        source = earlier.inputs[0]
        if node.op_type == "Reshape" and (attribute(node, "allowzero") or 0 not in (integers(sizes) or [0])):
            build.editor.rewire(node, 0, source)
    return None


@PEEPHOLES.add("Expand")
def _idle_expand(build: Builder, node: ir.Node, source: ir.Value, sizes: ir.Value) -> ir.Value | None:
    return source if _same_shape(source, node.outputs[0]) else None


@PEEPHOLES.add(*_NEUTRAL)
def _neutral_operand(build: Builder, node: ir.Node, left: ir.Value, right: ir.Value) -> ir.Value | None:
    """x * 1 and its like. A float plus 0 is not among them, as that turns -0.0 into 0.0."""
    op = node.op_type
    if op in ("Add", "Sub") and (left.dtype is None or not left.dtype.is_integer()):
        return None
    if number(right) == _NEUTRAL[op]:
        return left
    return right if op not in ("Div", "Sub") and number(left) == _NEUTRAL[op] else None


@PEEPHOLES.add("Mod")
def _size_modulo_one(build: Builder, node: ir.Node, size: ir.Value, divisor: ir.Value) -> ir.Value | None:
    is_size = size.dtype == ir.DataType.INT64 and size.shape is not None and not len(size.shape)
    return build.editor.constant(0, size.dtype) if is_size and number(divisor) == 1 else None


@PEEPHOLES.add("Shape")
def _static_shape(build: Builder, node: ir.Node, source: ir.Value) -> ir.Value | None:
    if source.shape is None:
        return None
    dims = source.shape.dims[attribute(node, "start") : attribute(node, "end")]
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return build.vector(sizes) if len(sizes) == len(dims) else None


@PEEPHOLES.add("If")
def _idle_branch(build: Builder, node: ir.Node, condition: ir.Value) -> list[ir.Value] | None:
    """Both sides hand on the same outer values, as where one only changes a layout."""
    first, second = ([operands(output, "Identity", 1)[0] for output in side.outputs] for side in subgraphs_of(node))
    results = [value for value, other in zip(first, second, strict=True) if value is not None and value is other]
    return results if len(results) == len(first) else None
