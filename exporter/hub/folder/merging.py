"""`decoder_model_merged.onnx`: the first step and the later ones as branches of an If, with shared weights."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from exporter.interface.caches import PAST, PRESENT
from exporter.interface.metadata import Interface, Port

USE_CACHE = "use_cache_branch"
_FREE_AXES = {1: "num_heads", 3: "head_size"}
_LARGEST_COPIED = 256  # elements; smaller constants stay in their branch, where shape inference can read them


def merge_steps(cached: ir.Model, first: ir.Model, free_cache_axes: Iterable[int] = ()) -> ir.Model:
    """Takes both models apart. The inputs are those of `cached` and the switch; the outputs are those of `first`."""
    interface = Interface.stored_in(cached)
    inputs, outputs = _in_order(cached.graph.inputs), _in_order(first.graph.outputs)
    for axis, name in itertools.product(free_cache_axes, inputs):
        if name.startswith(PAST) and (shape := inputs[name].shape) is not None:
            inputs[name].shape = ir.Shape([*shape[:axis], _FREE_AXES[axis], *shape[axis + 1 :]])
    inputs[USE_CACHE] = ir.val(USE_CACHE, ir.DataType.BOOL, [1])
    weights: dict[object, ir.Value] = {}
    branches = {
        "then_branch": _as_branch(cached.graph, "cached", inputs, outputs, weights),
        "else_branch": _as_branch(first.graph, "first", inputs, outputs, weights),
    }
    graph = ir.Graph(
        list(inputs.values()),
        list(outputs.values()),
        nodes=[ir.node("If", [inputs[USE_CACHE]], branches, outputs=list(outputs.values()), name="step")],
        initializers=list(weights.values()),
        opset_imports=first.opset_imports | cached.opset_imports,
        name=cached.graph.name,
    )
    graph.meta.update(cached.graph.meta)
    merged = ir.Model(
        graph,
        ir_version=max(cached.ir_version, first.ir_version),
        producer_name=cached.producer_name,
        producer_version=cached.producer_version,
        metadata_props=dict(cached.metadata_props),
    )
    results = {"dict": [[name, {"port": name}] for name in outputs]}
    ports = tuple(map(Port, inputs)), tuple(map(Port, outputs))
    dataclasses.replace(interface, inputs=ports[0], outputs=ports[1], arguments=None, results=results).store_in(merged)
    return merged


def _as_branch(
    graph: ir.Graph,
    label: str,
    inputs: dict[str, ir.Value],
    outputs: dict[str, ir.Value],
    weights: dict[object, ir.Value],
) -> ir.Graph:
    results = {value.name: value for value in graph.outputs}
    graph.outputs.clear()
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[str(value.name)])
    graph.inputs.clear()
    for value in list(graph.initializers.values()):
        if value.const_value is not None and value.const_value.size > _LARGEST_COPIED:
            del graph.initializers[str(value.name)]
            value.replace_all_uses_with(_shared(value, value.const_value, weights))
        else:
            value.name = f"{label}/{value.name}"
    for name in outputs:
        if name not in results:  # clients keep the cross-attention cache of the first step, so none is copied
            results[name] = _emptied(inputs[PAST + name.removeprefix(PRESENT)], graph, name)
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.name):
        value.name = f"{label}/{value.name}"
    graph.outputs.extend(results[name] for name in outputs)
    graph.name = label
    return graph


def _shared(value: ir.Value, tensor: ir.TensorProtocol, weights: dict[object, ir.Value]) -> ir.Value:
    key = tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
    if key not in weights:
        weights[key] = _like(value)
        weights[key].const_value = tensor
        if any(other.name == value.name for other in weights.values() if other is not weights[key]):
            weights[key].name = f"{value.name}.{len(weights)}"
    return weights[key]


def _emptied(cache: ir.Value, graph: ir.Graph, name: str) -> ir.Value:
    bounds = [ir.val(f"{name}.{what}", const_value=ir.tensor(np.array([at]))) for what, at in (("end", 0), ("axis", 2))]
    for bound in bounds:
        graph.register_initializer(bound)
    dims = [None if axis == 2 else dim for axis, dim in enumerate(cache.shape or ())]
    empty = ir.val(name, cache.dtype, ir.Shape(dims))
    graph.append(ir.node("Slice", [cache, bounds[0], *bounds], outputs=[empty]))
    return empty


def _in_order(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {str(value.name): _like(value) for value in sorted(values, key=lambda value: position_of(value.name))}


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def position_of(name: str | None) -> tuple[int, str]:
    """optimum feeds the cache by position: layer by layer, the decoder's key and value and then the encoder's."""
    if not name or not name.startswith((PAST, PRESENT)):
        return -1, ""
    _, layer, rest = name.split(".", 2)
    return int(layer), rest
