"""Adding nodes to a finished graph."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from exporter.graph.constants import new_constant
from exporter.graph.guards import GUARD_PREFIX
from exporter.graph.matching import dims_of, same

Operand = ir.Value | None
Argument = Operand | float | np.ndarray | Sequence[int | ir.Value]
Attribute = ir.Attr | float | str | Sequence[int] | None

_RESULT_OF = {
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"], ir.DataType.BOOL),
    **dict.fromkeys(["ArgMax", "ArgMin", "NonZero", "Shape", "Size"], ir.DataType.INT64),
}


class Editor:
    """Makes the values and nodes of one pass. `register_constants` then stores its constants and settles its names."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.in_scope: collections.ChainMap[Hashable, Sequence[ir.Value]] = collections.ChainMap()  # a rule's memo
        self.has_replaced = False
        self._names = (f"w{number}" for number in itertools.count())
        self._constants: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}

    def value(self, dtype: ir.DataType | None, shape: ir.Shape | None = None) -> ir.Value:
        return ir.Value(name=next(self._names), type=None if dtype is None else ir.TensorType(dtype), shape=shape)

    def constant(self, elements: npt.ArrayLike, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        array = np.asarray(elements).astype(dtype.numpy())
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = new_constant(array, next(self._names), dtype)
        return self._constants[key]

    def node(
        self, like: ir.Node, op: str, inputs: Sequence[Operand], outputs: Sequence[ir.Value], **of: Attribute
    ) -> ir.Node:
        """A node with the origin of another, not yet in a graph. `op` may be "domain::Name"."""
        domain, _, op_type = op.rpartition("::")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        attributes = ir.convenience.convert_attributes(of) if of else ()
        version = self.model.opset_imports[domain]
        origin = dict(like.metadata_props)
        return ir.Node(domain, op_type, inputs, attributes, outputs=outputs, version=version, metadata_props=origin)

    def rewire(self, node: ir.Node, index: int, value: Operand) -> None:
        node.replace_input_with(index, value)
        self.has_replaced = True

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Give a new value the name, the readers and the place among the graph's outputs of an old one."""
        old.name, new.name = new.name, old.name
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.has_replaced = True

    def take_over_output(self, old: ir.Value, new: ir.Value) -> None:
        """The same for the graph's outputs alone. Nodes go on reading the old value, as they may come earlier."""
        readers = list(old.uses())
        if old.is_graph_output() and old.graph is new.graph:
            self.take_over(old, new)
            for node, index in readers:
                node.replace_input_with(index, old)

    def forward(self, old: ir.Value, equal: ir.Value) -> None:
        """Send the readers of a node's result to a constant, or to a value that the graph has already."""
        node, source = old.producer(), equal.producer()
        assert node is not None
        is_local = source is not None and source.graph is node.graph
        for reader, index in old.uses():
            reader.replace_input_with(index, equal)
        if equal.shape is None and is_local:  # what is known in a branch need not hold outside it
            equal.shape = old.shape
        if old.is_graph_output():
            if not is_local or equal.is_graph_output():  # an output is made in its own graph, and is no other output
                node.prepend(self.node(node, "Identity", [equal], [equal := self.value(old.dtype)]))
            self.take_over(old, equal)
        self.has_replaced = True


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

    def __call__(self, op: str, *operands: Argument, dims: Any = None, **attributes: Attribute) -> ir.Value:
        """Numbers take the dtype of the values that they meet. Lists are int64 vectors, and may hold `size`s."""
        values = [operand for operand in operands if isinstance(operand, ir.Value)]
        dtype = values[-1 if op == "Where" else 0].dtype if values else ir.DataType.INT64
        inputs = [self._operand(operand, dtype) for operand in operands]
        dtype = target if isinstance(target := attributes.get("to"), ir.DataType) else _RESULT_OF.get(op, dtype)
        result = self.editor.value(dtype, None if dims is None else ir.Shape(dims))
        self.add(op, inputs, [result], **attributes)
        return result

    def add(self, op: str, inputs: Sequence[Operand], outputs: Sequence[ir.Value], **attributes: Attribute) -> None:
        """Optional inputs that are left out at the end are not written: an older runtime may not know them."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        self.insert(self.editor.node(self.anchor, op, inputs, outputs, **attributes))

    def insert(self, node: ir.Node) -> None:
        if self._after:
            (self.nodes[-1] if self.nodes else self.anchor).append(node)
        else:
            self.anchor.prepend(node)
        self.nodes.append(node)

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return value if value.dtype == dtype else self("Cast", value, to=dtype, dims=value.shape)

    def guard(self, condition: str, fails: ir.Value) -> ir.Value:
        """A zero that cannot be computed if the condition fails."""
        zero = self("Gather", [0], self.cast(fails, ir.DataType.INT64), dims=())
        self.nodes[-1].name = GUARD_PREFIX + condition
        return zero

    def size(self, value: ir.Value, axis: int) -> int | ir.Value:
        """The length of an axis, as an int or a vector of one. Read from an input if possible, to be shared."""
        dim = dims_of(value)[axis]
        if isinstance(dim, int):
            return dim
        inputs = self.editor.model.graph.inputs
        places = ((given, at) for given in inputs for at, other in enumerate(given.shape or ()) if same(dim, other))
        return self.length(*next(places, (value, axis % len(dims_of(value)))))

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Shape", value, start=axis, end=axis + 1, dims=[1])

    def vector(self, sizes: Sequence[int | ir.Value]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.editor.constant(np.array(sizes), ir.DataType.INT64)
        return self("Concat", *([size] if isinstance(size, int) else size for size in sizes), axis=0, dims=[len(sizes)])

    def _operand(self, operand: Argument, dtype: ir.DataType | None) -> Operand:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        return self.vector(operand) if isinstance(operand, Sequence) else self.editor.constant(operand, dtype)
