"""Ops that treat each vector of the last axis by itself, and so can move across a change to the other axes."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.cleanup import is_read
from exporter.graph.constants import is_constant
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import attribute, behind, dims_of, integers, present_inputs, same_dims
from exporter.passes.attention.heads import HEADS_FIRST, TOKENS_FIRST, Heads

LAST_TOKEN = "onnx_ops.last_token"  # in the metadata of a node that keeps each row's last token

_ELEMENTWISE = frozenset(
    "Add Cast Clip Div Erf Exp Gelu Identity Max Min Mul Neg Pow Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh".split()  # noqa: SIM905
)


def variable_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in present_inputs(node) if not _is_weight(value)]


def is_per_token(node: ir.Node) -> bool:
    if node.domain or not (variables := variable_inputs(node)):
        return False
    leading = dims_of(node.outputs[0])[:-1]
    if not leading or not all(same_dims(dims_of(value)[:-1], leading) for value in variables):
        return False
    last = ([-1], [len(leading)])
    constants = [value for value in node.inputs if value is not None and value not in variables]
    match node.op_type:
        case "MatMul":
            return constants == [node.inputs[1]] and len(dims_of(constants[0])) == 2
        case "ReduceMean":
            return len(node.inputs) == 2 and integers(node.inputs[1]) in last
        case "Slice":
            return len(node.inputs) > 3 and integers(node.inputs[3]) in last
        case "Split":
            return [attribute(node, "axis")] in last
        case "LayerNormalization":
            return [attribute(node, "axis", -1)] in last
    return node.op_type in _ELEMENTWISE and all(dim == 1 for value in constants for dim in dims_of(value)[:-1])


def tokens_first(build: Builder, heads: Heads) -> Heads:
    """The same heads, with what was computed after their transpose, such as a norm, computed before it."""
    twins: dict[ir.Value, ir.Value] = {}

    def twin(value: ir.Value) -> ir.Value:
        if value not in twins:
            node, (batch, count, length, width) = value.producer(), dims_of(value)
            dims = ir.Shape([batch, length, count, width])
            if node is None or len(node.outputs) > 1 or not is_per_token(node):
                twins[value] = build("Transpose", value, perm=TOKENS_FIRST, dims=dims)
            else:
                inputs = [twin(operand) if operand in variable_inputs(node) else operand for operand in node.inputs]
                twins[value] = build.editor.value(value.dtype, dims)
                build.add(node.op_type, inputs, [twins[value]], **node.attributes)
                build.nodes[-1].metadata_props.update(node.metadata_props)
        return twins[value]

    return Heads(twin(heads.base), TOKENS_FIRST) if heads.order == HEADS_FIRST else heads


def keep_last_token(editor: Editor, logits: ir.Value, index: ir.Value) -> None:
    """Drop the other tokens as early as can be, which is after the last attention. `index` is [batch, 1, 1]."""
    graph, tail = editor.model.graph, set[ir.Node]()
    for node in reversed(graph):
        is_private = all(
            (value is logits or not value.is_graph_output()) and all(use.node in tail for use in value.uses())
            for value in node.outputs
        )
        if is_private and any(map(is_read, node.outputs)) and is_per_token(node) and len(dims_of(node.outputs[0])) == 3:
            tail.add(node)
    batch = dims_of(logits)[0]
    last: dict[ir.Value, ir.Value] = {}
    shapes = {value: ir.Shape([batch, 1, dims_of(value)[2]]) for node in tail for value in node.outputs}
    for node in [node for node in graph if node in tail]:
        for at, value in enumerate(node.inputs):
            if value in variable_inputs(node) and value not in shapes:
                if value not in last:
                    last[value] = _last_token(Builder(editor, node), value, index)
                node.replace_input_with(at, last[value])
    for value, shape in shapes.items():
        value.shape = shape
    if logits not in shapes:
        kept = _last_token(Builder(editor, graph[-1], after=True), logits, index)
        editor.take_over_output(logits, kept)
        kept.shape = ir.Shape([batch, 1, dims_of(logits)[2]])


def _last_token(build: Builder, value: ir.Value, index: ir.Value) -> ir.Value:
    batch, _, width = dims_of(value)
    indices = build("Expand", index, [build.size(value, 2)])
    kept = build("GatherElements", value, indices, axis=1, dims=[batch, 1, width])
    build.nodes[-1].metadata_props[LAST_TOKEN] = "1"
    return kept


def _is_weight(value: ir.Value) -> bool:
    """A weight that is also an embedding keeps its Transpose."""
    source = behind(value, "Cast", "Transpose")
    return source.producer() is None and is_constant(source)
