"""One pass in graph order that takes shortcuts, folds constants and merges repeated nodes."""

from __future__ import annotations

import collections
from collections.abc import Hashable, MutableMapping, Sequence

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import remove, subgraphs_of
from exporter.graph.constants import elements, new_constant
from exporter.passes.simplify import constant_folding
from exporter.passes.simplify.peephole import shorten

_RANDOM = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_SHARED_UP_TO = 16  # elements; equal constants this small become one, so that their readers can merge


def simplify(graph: ir.Graph) -> None:
    _Simplification().run(graph, collections.ChainMap())


class _Simplification:
    def __init__(self) -> None:
        self._constants: dict[Hashable, ir.Value] = {}

    def run(self, graph: ir.Graph, seen: collections.ChainMap[Hashable, ir.Node]) -> None:
        for node in graph:
            subgraphs = list(subgraphs_of(node))
            for subgraph in subgraphs:
                self.run(subgraph, seen.new_child())
            if (same := shorten(node)) is not None:
                _replace(node, [self._shared(same)])
            elif (arrays := constant_folding.evaluate(node)) is not None:
                _replace(node, [self._folded(node, *pair) for pair in zip(node.outputs, arrays, strict=True)])
            elif not subgraphs and not node.domain and node.op_type not in _RANDOM:
                self._merge(node, seen)

    def _merge(self, node: ir.Node, seen: MutableMapping[Hashable, ir.Node]) -> None:
        inputs = tuple(value if value is None else self._shared(value) for value in node.inputs)
        attributes = tuple((name, _comparable(attribute)) for name, attribute in node.attributes.items())
        earlier = seen.setdefault((node.op_type, inputs, attributes, len(node.outputs)), node)
        if earlier is not node:
            _replace(node, earlier.outputs)

    def _folded(self, node: ir.Node, output: ir.Value, array: np.ndarray) -> ir.Value:
        weight = next((v for v in node.inputs if v is not None and "." in (v.name or "")), None)
        name = (
            f"{weight.name}.{node.op_type.lower()}"
            if weight is not None and array.size > _SHARED_UP_TO
            else output.name
        )
        return self._shared(new_constant(array, name, output.dtype))

    def _shared(self, value: ir.Value) -> ir.Value:
        if value.const_value is None or value.const_value.size > _SHARED_UP_TO or (array := elements(value)) is None:
            return value
        return self._constants.setdefault((value.dtype, array.shape, array.tobytes()), value)


def _comparable(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.value.dtype, tuple(attribute.value.shape), attribute.value.tobytes()
    return repr(attribute.value)  # tells 0.0 from -0.0


def _replace(node: ir.Node, values: Sequence[ir.Value]) -> None:
    graph = node.graph
    assert graph is not None
    for old, new in zip(node.outputs, values, strict=True):
        for reader, index in list(old.uses()):
            reader.replace_input_with(index, new)
        if new.shape is None:
            new.shape = old.shape
        if old.is_graph_output():
            _replace_output(graph, node, old, new)
    remove(node)


def _replace_output(graph: ir.Graph, node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    """An output must be the result of a node in its own graph, and no other output."""
    producer = new.producer()
    if producer is None or producer.graph is not graph or new.is_graph_output():
        copy = ir.Node("", "Identity", [new], metadata_props=dict(node.metadata_props), version=node.version)
        graph.insert_before(node, copy)
        new = copy.outputs[0]
    new.name, new.type, new.shape = old.name, old.type, old.shape
    for index in [index for index, output in enumerate(graph.outputs) if output is old]:
        graph.outputs[index] = new
