"""Writing a rule's replacement as the op library writes a lowering, with Python's operators and dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.graph.cleanup import nodes_within
from exporter.graph.editing import Builder, Operand
from exporter.graph.rewriting import Replacement, Rule
from onnx_ops.core import Unsupported, Value
from onnx_ops.core.recorder import Recorder
from onnx_ops.kernels.inference import infer_shape

Formula = Callable[..., Value | Sequence[Value] | None]


def build_formula(build: Builder, formula: Formula, *inputs: Operand) -> list[ir.Value] | None:
    """The results of `formula(*inputs)`. None if it returns None, or needs a rank or a constant that is unknown."""
    with Recorder(build.opset).recording() as recorder:
        arguments = [None if value is None else _stand_in(recorder, value) for value in inputs]
        try:
            results = formula(*arguments)
        except Unsupported:
            return None
    if results is None:
        return None
    originals: dict[Operand, Operand] = dict(zip(arguments, inputs, strict=True))
    for argument, original in originals.items():
        if argument is not None and original is not None:
            argument.replace_all_uses_with(original)
    for node in recorder.nodes:
        for inner in nodes_within(node):
            inner.metadata_props.update(build.anchor.metadata_props)
        build.insert(node)
    return [originals.get(result) or result for result in ([results] if isinstance(results, Value) else results)]


def formula_rule(*ops: str) -> Callable[[Formula], Rule]:
    """Like `rule`, for a `formula(node, *inputs)`."""

    def as_rule(formula: Formula) -> Rule:
        def rewrite(build: Builder, node: ir.Node, *inputs: Operand) -> Replacement:
            return build_formula(build, lambda *arguments: formula(node, *arguments), *inputs)

        return Rule(ops, rewrite)

    return as_rule


def _stand_in(recorder: Recorder, value: ir.Value) -> Value:
    stand_in = recorder.new_value(value.dtype, infer_shape(value))
    stand_in.const_value = None if value.is_graph_input() else value.const_value
    return stand_in
