"""Walks over an ONNX protobuf message."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """The main graph, the functions, and every graph inside them."""
    pending: list[Body] = [*model.functions, model.graph]
    while pending:
        body = pending.pop()
        yield body
        pending += (graph for node in body.node for graph in subgraphs(node))


def inner_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor but the main graph's dense initializers."""
    for index, body in enumerate(bodies(model)):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer if index else ()
            yield from _parts(body.sparse_initializer)
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            if attribute.HasField("sparse_tensor"):
                yield from _parts([attribute.sparse_tensor])


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _parts(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    return (part for tensor in tensors for part in (tensor.values, tensor.indices))


def set_external(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
