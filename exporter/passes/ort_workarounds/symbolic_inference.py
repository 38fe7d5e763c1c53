"""Forms that ONNX Runtime's symbolic shape inference can follow. Its `quant_pre_process` fails on any other."""

from __future__ import annotations

import re
from collections.abc import Collection

import onnx_ir as ir

from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import attribute, dims_of, made_by, number, operands
from exporter.graph.naming import register_constants
from exporter.graph.rewriting import apply_rules, rule
from exporter.interface.metadata import Interface

_SUM = re.compile(r"(\w+) == (\w+) \+ (\w+)")
_CLAMPED = re.compile(r"min\((\w+), (\d+)\)")


def help_symbolic_inference(model: ir.Model) -> None:
    """It knows nothing of the conditions that make two sizes equal, so a Reshape states each. That copies nothing."""
    conditions = {assumption.condition for assumption in Interface.of(model).assumptions}
    apply_rules(model, [_any_by_sum, _norm_by_sum])
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "Slice"]:
        _state_unclamped_length(editor, node, conditions)
    for match in filter(None, map(_SUM.fullmatch, sorted(conditions))):
        _state_sum(editor, *match.groups())
    register_constants(model.graph)


# Of the reductions that take their axes as an input, it knows only the sum, the mean and the product.


@rule("Greater")
def _any_by_sum(build: Builder, node: ir.Node, peak: ir.Value, bound: ir.Value) -> ir.Value | None:
    maximum = made_by(peak, "ReduceMax")
    if maximum is None or len(maximum.inputs) < 2 or number(bound) != 0 or peak.dtype != ir.DataType.INT32:
        return None
    (flags,) = operands(maximum.inputs[0], "Cast", 1)
    if flags is None or flags.dtype != ir.DataType.BOOL:
        return None
    count = build("ReduceSum", *maximum.inputs, keepdims=attribute(maximum, "keepdims", 1), dims=peak.shape)
    return build("Greater", count, bound, dims=node.outputs[0].shape)


@rule("ReduceL2")
def _norm_by_sum(build: Builder, node: ir.Node, x: ir.Value, axes: ir.Value | None = None) -> ir.Value | None:
    if axes is None or x.dtype != ir.DataType.FLOAT:
        return None
    squares, dims = build("Mul", x, x, dims=x.shape), node.outputs[0].shape
    return build(
        "Sqrt", build("ReduceSum", squares, axes, keepdims=attribute(node, "keepdims", 1), dims=dims), dims=dims
    )


def _state_unclamped_length(editor: Editor, node: ir.Node, conditions: Collection[str]) -> None:
    """A slice of a table of positions is as long as the text, which may not be longer than the table."""
    piece, build = node.outputs[0], Builder(editor, node, after=True)
    for axis, dim in enumerate(dims_of(piece)):
        match = _CLAMPED.fullmatch(str(dim))
        if match and f"{match[1]} <= {match[2]}" in conditions and (length := _input_size(build, match[1])):
            _reshape_for_readers(build, piece, axis, length)
            return


def _state_sum(editor: Editor, total: str, *terms: str) -> None:
    """A decoder's mask is as long as its cache and its new tokens."""
    graph = editor.model.graph
    names = {str(dim) for value in graph.inputs for dim in value.shape or ()}
    for value in graph.inputs:
        labels = list(map(str, value.shape or ()))
        if total in labels and value.uses() and names.issuperset(terms):
            build = Builder(editor, graph[0])
            length = build("Add", *(_input_size(build, term) for term in terms), dims=[1])
            _reshape_for_readers(build, value, labels.index(total), length)


def _input_size(build: Builder, name: str) -> ir.Value | None:
    for value in build.editor.model.graph.inputs:
        if name in (labels := list(map(str, value.shape or ()))):
            return build.length(value, labels.index(name))
    return None


def _reshape_for_readers(build: Builder, value: ir.Value, axis: int, length: ir.Value) -> None:
    readers = [use for use in value.uses() if use.node not in build.nodes]
    sizes = [length if at == axis else build.size(value, at) for at in range(len(dims_of(value)))]
    stated = build("Reshape", value, sizes, allowzero=1, dims=value.shape)
    for node, index in readers:
        build.editor.rewire(node, index, stated)
