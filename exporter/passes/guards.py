"""Tying guards into a graph, so that each runs, and runs before what it protects."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes, subgraphs_of
from exporter.graph.constants import is_constant
from exporter.graph.editing import Builder, Editor
from exporter.graph.guards import TOKEN, is_named_as_guard
from exporter.graph.matching import behind
from exporter.graph.naming import register_constants
from exporter.interface.metadata import UPDATED, Interface

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def tie_guards(model: ir.Model, *, for_any_runtime: bool = False) -> None:
    """Until this runs, the results of the guards are extra outputs of the graph.

    Other runtimes may drop a node that only raises, or let it pass. For them a failure also turns the results to NaN.
    """
    graph, editor = model.graph, Editor(model)
    places = [
        place
        for place, value in enumerate(graph.outputs)
        if TOKEN in value.metadata_props or is_named_as_guard(value.producer())
    ]
    if not places:
        return
    state = {port.name + UPDATED for port in Interface.of(model).state}
    tensors = [value for value in graph.outputs if not isinstance(value.type, ir.SequenceType)]
    floats = [value for value in tensors if for_any_runtime and value.dtype in _FLOATS and value.name not in state]
    for owner in (graph, *(body for node in graph.all_nodes() for body in subgraphs_of(node))):
        for guard in [node for node in owner if is_named_as_guard(node)]:
            if floats:
                _count_failure(editor, guard)
            _hold_back_readers(editor, owner, guard)
    tokens = [graph.outputs.pop(place) for place in reversed(places)][::-1]
    tokens = [token for token in tokens if behind(token, "Identity").producer() is not None]
    if floats and tokens:
        _spoil_on_failure(editor, floats, tokens)
    else:
        for token in tokens:
            graph.extend(nodes := _gate(editor, graph.outputs[0], token))
            editor.take_over_output(graph.outputs[0], nodes[-1].outputs[0])
    remove_dead_nodes(graph)
    register_constants(graph)


def _count_failure(editor: Editor, guard: ir.Node) -> None:
    """Makes the token 1 where a runtime lets a failed guard pass."""
    build, token = Builder(editor, guard, after=True), guard.outputs[0]
    fails = guard.inputs[1] if guard.op_type == "Gather" else build("Sub", guard.inputs[1], 1, dims=[1])
    counted = build("Add", fails, 0, dims=token.shape)
    editor.take_over(token, counted)
    editor.rewire(build.nodes[-1], 1, token)


def _spoil_on_failure(editor: Editor, outputs: Sequence[ir.Value], tokens: Sequence[ir.Value]) -> None:
    """Multiplies each by 1 or NaN. Slice reads its bounds on the host, so a GPU gets the factor without a copy."""
    build = Builder(editor, editor.model.graph[-1], after=True)
    failures = functools.reduce(functools.partial(build, "Add", dims=[1]), tokens)
    start = build("Min", failures, 1, dims=[1])
    stop = build("Add", start, 1, dims=[1])
    factors: dict[ir.DataType | None, ir.Value] = {}
    for output in outputs:
        if output.dtype not in factors:
            chosen = build("Slice", editor.constant([1, math.nan], output.dtype), start, stop, dims=[1])
            factors[output.dtype] = build("Squeeze", chosen, [0], dims=[])
        editor.take_over_output(output, build("Mul", output, factors[output.dtype], dims=output.shape))


def _hold_back_readers(editor: Editor, graph: ir.Graph, guard: ir.Node) -> None:
    """Or a later node may fail first, with a message that does not name the condition."""
    nodes = list(graph)
    waiting: set[ir.Value] = set()
    from_sizes: set[ir.Value] = set()  # a gate on these could move them off the host
    gated: dict[ir.Value, ir.Value] = {}
    token = guard.outputs[0]
    if guard.op_type == "Reshape":  # or a runtime that infers shapes loses the rank of what is gated
        token = Builder(editor, guard, after=True)("Reshape", token, [1], dims=[1])
    for node in nodes[nodes.index(guard) + 1 :]:
        data = [value for value in node.inputs if value is not None and value not in from_sizes and _holds_data(value)]
        if node.op_type != "Shape" and not waiting.isdisjoint(node.inputs):  # ONNX Runtime may fold a Shape
            waiting.update(node.outputs)
        elif node.op_type == "Shape" or not data:
            from_sizes.update(node.outputs)
        elif not _cannot_fail(node):
            if data[0] not in gated:
                graph.insert_before(node, added := _gate(editor, data[0], token))
                gated[data[0]] = added[-1].outputs[0]
            editor.rewire(node, node.inputs.index(data[0]), gated[data[0]])
            waiting.update(node.outputs)


def _cannot_fail(node: ir.Node) -> bool:
    """It has no index and no dynamic size for a condition to protect, like most of an optimizer's nodes."""
    return all(
        value.shape is not None and value.shape.is_static() and value.dtype and value.dtype.is_floating_point()
        for value in (*node.inputs, *node.outputs)
        if value is not None
    )


def _holds_data(value: ir.Value) -> bool:
    is_size = (
        value.shape is None or not len(value.shape) or (value.dtype == ir.DataType.INT64 and value.shape.is_static())
    )
    return isinstance(value.type, ir.TensorType) and not is_constant(value) and not is_size


def _gate(editor: Editor, value: ir.Value, token: ir.Value) -> Sequence[ir.Node]:
    """The same tensor, once the token exists. Reshape copies nothing."""
    like, rank = token.producer(), None if value.shape is None else len(value.shape)
    assert like is not None
    if isinstance(value.type, ir.SequenceType):  # it takes the token as a last item, and drops that
        item, longer, same = editor.value(value.dtype, token.shape), editor.value(None, None), editor.value(None, None)
        longer.type, same.type, same.shape = value.type, value.type, value.shape
        return [
            editor.node(like, "Cast", [token], [item], to=value.type.dtype),
            editor.node(like, "SequenceInsert", [value, item], [longer]),
            editor.node(like, "SequenceErase", [longer], [same]),
        ]
    sizes, waited = (editor.value(ir.DataType.INT64, ir.Shape([rank])) for _ in range(2))
    return [
        editor.node(like, "Shape", [value], [sizes]),
        editor.node(like, "Add", [sizes, token], [waited]),
        editor.node(like, "Reshape", [value, waited], [editor.value(value.dtype, value.shape)], allowzero=1),
    ]
