"""Nodes that do nothing, or that undo or repeat the node before them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from exporter.graph.constants import elements, new_constant
from exporter.graph.matching import integers, number

_KEEP_ORDER = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_NEUTRAL = {"Add": 0, "And": True, "Div": 1, "Mul": 1, "Or": False, "Sub": 0}


def shorten(node: ir.Node) -> ir.Value | None:
    """A value that the node's output always equals. The node may instead be rewired to skip its predecessor."""
    rule = None if node.domain else _RULES.get(node.op_type)
    source = node.inputs[0] if rule and node.inputs else None
    return None if rule is None or source is None else rule(node, source)


def _producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return False
    return not first.shape.has_unknown_dim() and first.shape == second.shape


def _cast(node: ir.Node, source: ir.Value) -> ir.Value | None:
    target = node.attributes.get_int("to")
    if source.dtype == target:
        return source
    earlier = _producer(source, "Cast")
    original = None if earlier is None else earlier.inputs[0]
    if original is not None and original.dtype == target and _holds(source.dtype, original.dtype):
        return original
    return None


def _holds(wide: ir.DataType | None, narrow: ir.DataType | None) -> bool:
    if wide is None or narrow is None:
        return False
    if wide.is_floating_point() and narrow.is_floating_point():
        return wide.bitwidth > narrow.bitwidth >= 16
    return narrow == ir.DataType.BOOL or (
        wide.is_integer() and narrow.is_integer() and wide.bitwidth >= narrow.bitwidth
    )


def _transpose(node: ir.Node, source: ir.Value) -> ir.Value | None:
    order, earlier = node.attributes.get_ints("perm"), _producer(source, "Transpose")
    first = None if earlier is None else earlier.attributes.get_ints("perm")
    if order is not None and earlier is not None and first is not None:
        order = [first[axis] for axis in order]
        node.attributes["perm"] = ir.AttrInt64s("perm", order)
        node.replace_input_with(0, earlier.inputs[0])
    return node.inputs[0] if order is not None and list(order) == sorted(order) else None


def _reshape(node: ir.Node, source: ir.Value) -> ir.Value | None:
    """Also for Squeeze and Unsqueeze: a run of these that ends in the shape it began with does nothing."""
    sizes = elements(node.inputs[1]) if node.op_type == "Reshape" else None
    stands_alone = node.attributes.get_int("allowzero") or (sizes is not None and 0 not in sizes)
    origin: ir.Value | None = source
    for _ in range(3):
        if origin is None or _same_shape(origin, node.outputs[0]):
            return origin
        earlier = _producer(origin, *_KEEP_ORDER)
        origin = None if earlier is None else earlier.inputs[0]
        if origin is not None and stands_alone:
            node.replace_input_with(0, origin)
    return None


def _unsqueeze(node: ir.Node, source: ir.Value) -> ir.Value | None:
    earlier, shape = _producer(source, "Unsqueeze"), node.outputs[0].shape
    first, second = (None if one is None else integers(one.inputs[1]) for one in (earlier, node))
    if earlier is not None and first is not None and second is not None and shape is not None:
        added = {axis % len(shape) for axis in second}
        kept = [axis for axis in range(len(shape)) if axis not in added]
        node.replace_input_with(0, source := earlier.inputs[0])  # type: ignore[assignment]
        node.replace_input_with(1, new_constant(np.array(sorted(added | {kept[axis] for axis in first}), np.int64)))
    return _reshape(node, source)


def _neutral(node: ir.Node, source: ir.Value) -> ir.Value | None:
    """x * 1 and its like. A float plus 0 is not among them, as that turns -0.0 into 0.0."""
    op, other = node.op_type, node.inputs[1]
    if op in ("Add", "Sub") and (source.dtype is None or not source.dtype.is_integer()):
        return None
    if number(other) == _NEUTRAL[op]:
        return source
    return other if op in ("Add", "And", "Mul", "Or") and number(source) == _NEUTRAL[op] else None


def _remainder(node: ir.Node, source: ir.Value) -> ir.Value | None:
    is_size = source.dtype == ir.DataType.INT64 and source.shape is not None and not len(source.shape)
    return new_constant(np.zeros((), np.int64)) if is_size and number(node.inputs[1]) == 1 else None


def _shape(node: ir.Node, source: ir.Value) -> ir.Value | None:
    if source.shape is None:
        return None
    sizes = source.shape.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return new_constant(np.array(sizes, np.int64)) if all(isinstance(size, int) for size in sizes) else None


def _arithmetic(node: ir.Node, source: ir.Value) -> ir.Value | None:
    first, second = (elements(value) if value is not None and value.shape == () else None for value in node.inputs)
    is_float = source.dtype is not None and source.dtype.is_floating_point()
    if node.op_type == "Div" and is_float and first == 1:  # ONNX Runtime fuses this form wrongly with a Mul
        node.op_type = "Reciprocal"
        node.replace_input_with(0, node.inputs[1])
        node.resize_inputs(1)
        return None
    if node.op_type in ("Mul", "Div"):
        return source if second == 1 else node.inputs[1] if first == 1 and node.op_type == "Mul" else None
    return source if second == 0 and not is_float else None  # -0.0 + 0.0 is 0.0


def _concat(node: ir.Node, source: ir.Value) -> ir.Value | None:
    return source if len(node.inputs) == 1 else None


_RULES: dict[str, Callable[[ir.Node, ir.Value], ir.Value | None]] = {
    "Identity": lambda _, source: source,
    "Cast": _cast,
    "Concat": _concat,
    "Expand": lambda node, source: source if _same_shape(source, node.outputs[0]) else None,
    "Shape": _shape,
    "Transpose": _transpose,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(_KEEP_ORDER, _reshape),
    **dict.fromkeys(_NEUTRAL, _neutral),
    "Mod": _remainder,
    "Unsqueeze": _unsqueeze,
}
