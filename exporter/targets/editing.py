"""Adding nodes to a finished graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Operand = ir.Value | None


class Editor:
    """Makes the nodes and constants of one pass, under names that the model does not use yet."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model = model
        self._names = (name for number in itertools.count() if (name := f"{prefix}{number}") not in self._taken)
        self._constants: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}
        self._orphans: list[ir.Value] = []

    @functools.cached_property
    def _taken(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in self.model.graphs():
            names.update(graph.initializers, (value.name for value in graph.inputs))
            names.update(value.name for node in graph for value in node.outputs)
        return names

    def value(self, dtype: ir.DataType | None, shape: ir.Shape | None = None) -> ir.Value:
        return ir.Value(name=next(self._names), type=None if dtype is None else ir.TensorType(dtype), shape=shape)

    def constant(self, elements: Any, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        array = np.asarray(elements).astype(dtype.numpy())
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = value = self.value(dtype, ir.Shape(array.shape))
            value.const_value = ir.Tensor(array, dtype, name=value.name)
            self.model.graph.register_initializer(value)
            self._orphans.append(value)
        return self._constants[key]

    def node(
        self, like: ir.Node, op: str, inputs: Sequence[Operand], outputs: Sequence[ir.Value], **of: Any
    ) -> ir.Node:
        """A node with the origin of another, not yet in a graph. `op` may be "domain::Name"."""
        domain, _, op_type = op.rpartition("::")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        attributes = ir.convenience.convert_attributes(of)
        version = self.model.opset_imports[domain]
        origin = dict(like.metadata_props)
        return ir.Node(domain, op_type, inputs, attributes, outputs=outputs, version=version, metadata_props=origin)

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give a new value the name, the readers and the place among the graph's outputs of an old one."""
        old.name, new.name = new.name, old.name
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.may_be_unused(old)

    def may_be_unused(self, value: ir.Value) -> None:
        self._orphans.append(value)

    def remove_unused(self) -> None:
        """Remove what this pass left without readers."""
        while self._orphans:
            value = self._orphans.pop()
            node = value.producer()
            if node is None:
                if value.is_initializer() and not is_read(value) and not value.is_graph_input():
                    del value.graph.initializers[value.name]  # type: ignore[union-attr, arg-type]
            elif node.graph is not None and not any(map(is_read, node.outputs)):
                self._orphans += [operand for operand in node.inputs if operand is not None]
                node.graph.remove(node, safe=True)


class Builder:
    """Writes a replacement for one node, in front of it: `build("Add", x, 1)`."""

    def __init__(self, editor: Editor, anchor: ir.Node) -> None:
        self.editor = editor
        self.anchor = anchor
        self.nodes: list[ir.Node] = []

    def __call__(self, op: str, *operands: Any, like: ir.Value | None = None, **attributes: Any) -> ir.Value:
        """Numbers take the dtype of the values, as does the result unless the op or `like` says otherwise.

        Lists are int64 vectors.
        """
        values = [operand for operand in operands if isinstance(operand, ir.Value)]
        dtype = values[-1 if op == "Where" else 0].dtype
        inputs = [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else self.editor.constant(operand, ir.DataType.INT64 if isinstance(operand, list) else dtype)
            for operand in operands
        ]
        if op == "Cast":
            dtype = attributes["to"]
        result = self.editor.value(_RESULT_OF.get(op, dtype) if like is None else like.dtype)
        self.add(op, inputs, [result], **attributes)
        return result

    def add(self, op: str, inputs: Sequence[Operand], outputs: Sequence[ir.Value], **attributes: Any) -> None:
        self.nodes.append(self.editor.node(self.anchor, op, inputs, outputs, **attributes))
        self.anchor.prepend(self.nodes[-1])

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, to=dtype)


_RESULT_OF = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"], ir.DataType.BOOL),
    **dict.fromkeys(["ArgMax", "ArgMin", "NonZero", "Shape", "Size"], ir.DataType.INT64),
}


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def constant_of(value: Operand) -> np.ndarray | None:
    """The elements of a value that no caller can override."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value
