"""Recorded nodes as plain ones that need none of our exporter's passes."""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from onnx_ops.core import Unsupported
from onnx_ops.kernels.registry import find_operator, tensor_dtypes
from onnx_ops.kernels.widening import Form

_TAKES_ANY_DTYPE = frozenset({"Cast", "CastLike", "If", "Loop", "Scan"})
# A wider dtype would change what these mean, or their attributes name the dtype.
_NEVER_WIDENED = frozenset({"BitShift", "BitwiseNot", "ConstantOfShape", "EyeLike"})


class Handover:
    """Copies nodes, with Constant nodes for their constants, and casts around each dtype that has no CPU kernel."""

    def __init__(self, inputs: Mapping[ir.Value, ir.Value], opset: int, names: Iterator[str]) -> None:
        self.constants: list[ir.Node] = []
        self._copies = dict(inputs)
        self._opset = opset
        self._names = names

    def value_for(self, recorded: ir.Value) -> ir.Value:
        if recorded not in self._copies:
            assert recorded.const_value is not None
            attribute = ir.AttrTensor("value", recorded.const_value)
            self._copies[recorded] = self._add(self.constants, "Constant", [], [attribute], [recorded.dtype])[0]
        return self._copies[recorded]

    def copy(self, recorded: Iterable[ir.Node]) -> list[ir.Node]:
        nodes: list[ir.Node] = []

        def cast(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
            if dtype is None or dtype == value.dtype:
                return value
            return self._add(nodes, "Cast", [value], [ir.AttrInt64("to", dtype)], [dtype])[0]

        for node in recorded:
            input_dtypes, output_dtypes = self._runnable_dtypes(node)
            inputs = [
                None if value is None else cast(self.value_for(value), dtype)
                for value, dtype in zip(node.inputs, input_dtypes, strict=True)
            ]
            outputs = self._add(
                nodes, node.op_type, inputs, map(self._attribute, node.attributes.values()), output_dtypes
            )
            for original, output in zip(node.outputs, outputs, strict=True):
                self._copies[original] = cast(output, original.dtype)
        return nodes

    def _runnable_dtypes(self, node: ir.Node) -> tuple[Iterable[ir.DataType | None], Iterable[ir.DataType | None]]:
        inputs, outputs = tensor_dtypes(node.inputs), tensor_dtypes(node.outputs)
        operator = find_operator(node.domain, node.op_type, self._opset)
        if operator is None or node.op_type in _TAKES_ANY_DTYPE:
            return inputs, outputs
        reduction = node.attributes.get_string("reduction", "") if node.op_type.startswith("Scatter") else ""
        given = operator.bind(inputs, outputs)
        chosen = Form(operator, reduction).choose(given, ["cpu"])
        if chosen is None or (chosen != given and node.op_type in _NEVER_WIDENED):
            raise Unsupported(f"ONNX Runtime has no kernel for {node.op_type} on {', '.join(map(str, given.values()))}")
        return (
            [chosen.get(operator.input_variable(index)) for index in range(len(inputs))],
            [chosen.get(operator.output_variable(index)) for index in range(len(outputs))],
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        body = attribute.as_graph()
        self._copies |= {formal: self._new_value(formal.dtype, formal.shape) for formal in body.inputs}
        nodes = self.copy(body)
        inputs, outputs = ([self._copies[value] for value in values] for values in (body.inputs, body.outputs))
        return ir.AttrGraph(attribute.name, ir.Graph(inputs, outputs, nodes=nodes, name=next(self._names)))

    def _add(
        self,
        nodes: list[ir.Node],
        op_type: str,
        inputs: Iterable[ir.Value | None],
        attributes: Iterable[ir.Attr],
        dtypes: Iterable[ir.DataType | None],
    ) -> list[ir.Value]:
        outputs = [self._new_value(dtype) for dtype in dtypes]
        node = ir.Node(
            "", op_type, inputs, list(attributes), outputs=outputs, version=self._opset, name=next(self._names)
        )
        nodes.append(node)
        return outputs

    def _new_value(self, dtype: ir.DataType | None, shape: ir.Shape | None = None) -> ir.Value:
        return ir.Value(name=next(self._names), type=None if dtype is None else ir.TensorType(dtype), shape=shape)
