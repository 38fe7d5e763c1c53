"""What a file may declare. Each limit is far above real models, and is checked before anything is allocated."""

from __future__ import annotations

import collections
import graphlib
import math
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from exporter.files import protos

MAX_ELEMENTS = 2**36
MAX_RANK = 64
MAX_NESTING = 30  # protobuf's own limit is reached at 32
MAX_FUNCTION_DEPTH = 100
MAX_NODES = 5_000_000

_SHAPE_OPERAND = {"ConstantOfShape": 0, "Expand": 1}


class Defect(Exception):
    """What is wrong with a file, in words that follow its name."""


TOO_DEEP = f"its graphs or types are nested deeper than the limit of {MAX_NESTING}"


def check_limits(model: onnx.ModelProto) -> None:
    _check_expansion(model)
    for body in protos.bodies(model):
        for name, dims in _declared_shapes(body):
            check_shape(name, dims)


def check_shape(name: str, dims: Sequence[int]) -> None:
    if len(dims) > MAX_RANK:
        raise Defect(f"{name!r} has {len(dims)} axes, over the limit of {MAX_RANK}")
    if math.prod(dims) > MAX_ELEMENTS:
        raise Defect(f"{name!r} has shape {list(dims)}, over the limit of {MAX_ELEMENTS:,} elements")


def declared_bytes(tensor: onnx.TensorProto) -> int:
    if any(size < 0 for size in tensor.dims):
        raise Defect(f"{tensor.name!r} has a negative size: {list(tensor.dims)}")
    check_shape(tensor.name, tensor.dims)
    try:
        return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
    except (TypeError, ValueError):
        raise Defect(f"{tensor.name!r} has the unknown element type {tensor.data_type}") from None


def _declared_shapes(body: protos.Body) -> Iterator[tuple[str, Sequence[int]]]:
    constants = {}
    if isinstance(body, onnx.GraphProto):
        constants = {tensor.name: tensor for tensor in body.initializer}
        for value in (*body.input, *body.output, *body.value_info):
            yield value.name, [max(dim.dim_value, 1) for dim in value.type.tensor_type.shape.dim]
        yield from ((tensor.values.name, tensor.dims) for tensor in body.sparse_initializer)
    for node in body.node:
        if node.op_type == "Constant" and node.output and node.attribute:
            ints = node.attribute[0].ints
            listed = onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=[len(ints)], int64_data=ints)
            constants[node.output[0]] = listed if ints else node.attribute[0].t
        elif len(node.input) > _SHAPE_OPERAND.get(node.op_type, len(node.input)) and node.output:
            shape = constants.get(node.input[_SHAPE_OPERAND[node.op_type]])
            if shape is not None and shape.data_type == shape.INT64 and (shape.raw_data or shape.int64_data):
                yield node.output[0], onnx.numpy_helper.to_array(shape).reshape(-1).tolist()


def _check_expansion(model: onnx.ModelProto) -> None:
    """A few functions that each call the next twice stand for more nodes than any machine holds."""
    uses = {(body.domain, body.name, body.overload): _op_counts(body) for body in model.functions}
    uses["", "", ""] = _op_counts(model.graph)
    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError as error:
        raise Defect(f"its function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[tuple[str, str, str], int] = {}
    depths: dict[tuple[str, str, str], int] = {}
    for caller in filter(uses.__contains__, order):
        sizes[caller] = sum(count * max(sizes.get(op, 1), 1) for op, count in uses[caller].items())
        depths[caller] = 1 + max((depths.get(op, 0) for op in uses[caller]), default=0)
        if sizes[caller] > MAX_NODES:
            raise Defect(f"it expands to more nodes than the limit of {MAX_NODES:,}")
        if depths[caller] > MAX_FUNCTION_DEPTH:
            raise Defect(f"its functions call each other deeper than the limit of {MAX_FUNCTION_DEPTH}")


def _op_counts(body: protos.Body, depth: int = 0) -> collections.Counter[tuple[str, str, str]]:
    if depth > MAX_NESTING:
        raise Defect(TOO_DEEP)
    counts = collections.Counter((node.domain, node.op_type, node.overload) for node in body.node)
    for graph in (graph for node in body.node for graph in protos.subgraphs(node)):
        counts.update(_op_counts(graph, depth + 1))
    return counts
