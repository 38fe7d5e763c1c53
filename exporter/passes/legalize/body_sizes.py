"""Reading sizes again inside the body of an If or a Loop.

ONNX Runtime keeps arithmetic on the host only if it descends from a Shape in the same graph. On a size from outside
it would compute on the device, and wait for the result to be copied back.
"""

from __future__ import annotations

import onnx_ir as ir

from exporter.cuda.partitioning import LONGEST_SHAPE
from exporter.graph.cleanup import subgraphs_of
from exporter.graph.editing import Builder, Operand
from exporter.graph.guards import is_guard
from exporter.graph.rewriting import rule
from onnx_ops.kernels.registry import operator_of

_ARITHMETIC = frozenset(
    {"Abs", "Add", "Ceil", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "ReduceProd", "Sqrt", "Sub"}
    | {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where"}
    | {"Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
)
_MOST_STEPS = 32  # in the arithmetic for one size


@rule()
def read_sizes_in_body(build: Builder, node: ir.Node, *inputs: Operand) -> None:
    model = build.editor.model
    if node.graph is model.graph or (operator := operator_of(node, model.opset_imports)) is None:
        return
    for index, value in enumerate(inputs):
        is_outer = value is not None and value.producer() is not None and value.graph is not node.graph
        if is_outer and index not in operator.host_inputs and (steps := _steps_to(value)):
            build.editor.rewire(node, index, _repeated(build, steps))


@rule("Loop")
def count_on_host(build: Builder, loop: ir.Node, *_: Operand) -> None:
    """Add to the iteration's number the length of an empty Range, so that it descends from a Shape too."""
    (body,) = subgraphs_of(loop)
    number = body.inputs[0]
    readers = [use for use in number.uses() if use.node.graph is body]
    if not any(_computes_for_host(use.node, build.editor.model, _MOST_STEPS // 4) for use in readers):
        return
    build = Builder(build.editor, body[0])
    zero = build("Squeeze", build("Shape", build("Range", number, number, 1), dims=[1]), dims=())
    on_host = build("Add", number, zero, dims=number.shape)
    for node, index in readers:
        build.editor.rewire(node, index, on_host)


def _computes_for_host(node: ir.Node, model: ir.Model, steps: int) -> bool:
    """Whether, within so many steps of arithmetic, its result becomes a size, a bound or a condition."""
    if not steps or node.op_type not in _ARITHMETIC:
        return False
    for reader, index in node.outputs[0].uses():
        operator = operator_of(reader, model.opset_imports)
        if (operator is not None and index in operator.host_inputs) or _computes_for_host(reader, model, steps - 1):
            return True
    return False


def _steps_to(size: Operand) -> list[ir.Node] | None:
    """The nodes that make a value from shapes and small constants alone, each after those that it reads."""
    steps: dict[ir.Node, None] = {}

    def visit(value: Operand, depth: int) -> bool:
        if value is None:
            return True
        if value.const_value is not None and not value.is_graph_input():
            return value.const_value.size <= LONGEST_SHAPE
        node = value.producer()
        if node is None or node.domain or is_guard(node) or max(depth, len(steps)) > _MOST_STEPS:
            return False
        is_size = node in steps or node.op_type in ("Shape", "Size")
        is_size = is_size or (node.op_type in _ARITHMETIC and all(visit(operand, depth + 1) for operand in node.inputs))
        steps.setdefault(node)
        return is_size

    return list(steps) if visit(size, 0) else None


def _repeated(build: Builder, steps: list[ir.Node]) -> ir.Value:
    twins, body = build.editor.in_scope, build.anchor.graph
    for step in steps:
        (result,) = step.outputs
        if (result, body) not in twins:
            inputs = [twins.get((value, body), [value])[0] for value in step.inputs]
            twins[result, body] = outputs = [build.editor.value(result.dtype, result.shape)]
            build.add(step.op_type, inputs, outputs, **step.attributes)
    return twins[steps[-1].outputs[0], body][0]
