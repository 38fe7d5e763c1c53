"""Adding nodes to a finished graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from exporter.graph.cleanup import all_nodes, is_read
from exporter.graph.matching import dims_of, same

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

    def take_over_output(self, old: ir.Value, new: ir.Value) -> None:
        """The same for the graph's outputs alone. Nodes go on reading the old value, as they may come earlier."""
        readers = list(old.uses())
        if old.is_graph_output() and old.graph is new.graph:
            self.take_over(old, new)
            for node, index in readers:
                node.replace_input_with(index, old)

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
    """Writes a replacement for one node, in front of it unless `after`: `build("Add", x, 1)`."""

    def __init__(self, editor: Editor, anchor: ir.Node, *, after: bool = False) -> None:
        self._after = after
        self.editor = editor
        self.anchor = anchor
        self.nodes: list[ir.Node] = []

    @property
    def opset(self) -> int:
        return self.editor.model.opset_imports[""]

    def __call__(self, op: str, *operands: Any, dims: Any = None, **attributes: Any) -> ir.Value:
        """Numbers take the dtype of the values that they meet. Lists are int64 vectors, and may hold `size`s."""
        values = [operand for operand in operands if isinstance(operand, ir.Value)]
        dtype = values[-1 if op == "Where" else 0].dtype if values else ir.DataType.INT64
        inputs = [self._operand(operand, dtype) for operand in operands]
        dtype = attributes["to"] if op == "Cast" else _RESULT_OF.get(op, dtype)
        result = self.editor.value(dtype, None if dims is None else ir.Shape(dims))
        self.add(op, inputs, [result], **attributes)
        return result

    def add(self, op: str, inputs: Sequence[Operand], outputs: Sequence[ir.Value], **attributes: Any) -> None:
        node = self.editor.node(self.anchor, op, inputs, outputs, **attributes)
        if self._after:
            (self.nodes[-1] if self.nodes else self.anchor).append(node)
        else:
            self.anchor.prepend(node)
        self.nodes.append(node)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, to=dtype, dims=value.shape)

    def size(self, value: ir.Value, axis: int) -> int | ir.Value:
        """The length of an axis, as an int or a vector of one. Read from an input if possible, to be shared."""
        dim = dims_of(value)[axis]
        if isinstance(dim, int):
            return dim
        inputs = (one for one in self.editor.model.graph.inputs if one.shape is not None)
        places = ((one, at) for one in inputs for at, other in enumerate(dims_of(one)) if same(dim, other))
        value, axis = next(places, (value, axis % len(dims_of(value))))
        return self("Shape", value, start=axis, end=axis + 1, dims=[1])

    def vector(self, sizes: Sequence[int | ir.Value]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.editor.constant(sizes, ir.DataType.INT64)
        return self("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0, dims=[len(sizes)])

    def _operand(self, operand: Any, dtype: ir.DataType | None) -> Operand:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        return self.vector(operand) if isinstance(operand, list) else self.editor.constant(operand, dtype)


# Given a builder and a node, a rule builds an equal of the node's first result, or returns None having built nothing.
Rule = Callable[[Builder, ir.Node], ir.Value | None]
Rules = Mapping[str, Sequence[Rule]]  # by op type; the first that applies is taken


def apply_rules(model: ir.Model, rules: Rules) -> None:
    """Replace nodes in graph order, and what replaces them in turn. The old nodes stay, unread."""
    editor = Editor(model, "w")

    def visit(node: ir.Node) -> None:
        for rule in () if node.domain else rules.get(node.op_type, ()):
            build = Builder(editor, node)
            if (result := rule(build, node)) is not None:
                editor.take_over(node.outputs[0], result)
                for added in build.nodes:
                    visit(added)
                return

    for node in list(all_nodes(model.graph)):
        visit(node)


_RESULT_OF = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"], ir.DataType.BOOL),
    **dict.fromkeys(["ArgMax", "ArgMin", "NonZero", "Shape", "Size"], ir.DataType.INT64),
}
