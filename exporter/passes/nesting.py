"""Flattening Ifs that nest deeper than protobuf reads, as those of a long `elif` chain do."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from exporter.errors import UnsupportedError
from exporter.graph.cleanup import subgraphs_of
from exporter.graph.editing import Builder, Editor
from exporter.graph.naming import register_constants
from exporter.graph.origin import Origin, problem_at

_DEEPEST = 24  # protobuf stops at 100 messages, a graph takes three, and later passes may add Ifs of their own
_THEN, _ELSE = "then_branch", "else_branch"


def flatten_branches(model: ir.Model) -> None:
    if max(map(_depth, model.graph), default=0) > _DEEPEST:
        _flatten(Editor(model), model.graph, _DEEPEST)
        register_constants(model.graph)


def _depth(node: ir.Node) -> int:
    return max((1 + max(map(_depth, body), default=0) for body in subgraphs_of(node)), default=0)


def _flatten(editor: Editor, graph: ir.Graph, allowed: int) -> None:
    pending = list(graph)
    while pending:
        if _depth(node := pending.pop()) <= allowed:
            continue
        side, inner = _deepest_in(node) if node.op_type == "If" else ("", None)
        if inner is not None and inner.op_type == "If" and _depth(inner) > 1:
            pending += [node, *_hoist(editor, node, side, inner)]
        elif allowed <= 0:
            raise UnsupportedError(
                [problem_at(node, "loops nest deeper than a file can hold; move some out of others")]
            )
        else:
            for body in subgraphs_of(node):
                _flatten(editor, body, allowed - 1)


def _deepest_in(branch: ir.Node) -> tuple[str, ir.Node | None]:
    nodes = ((side, node) for side in (_THEN, _ELSE) for node in branch.attributes[side].as_graph())
    return max(nodes, key=lambda found: _depth(found[1]), default=("", None))


def _hoist(editor: Editor, outer: ir.Node, side: str, inner: ir.Node) -> Sequence[ir.Node]:
    """Moves the deep side of the inner If before the outer one, with what precedes it. Each runs only if it did."""
    build, block = Builder(editor, outer), outer.attributes[side].as_graph()
    is_reached = outer.inputs[0] if side == _THEN else build("Not", outer.inputs[0])
    nodes = list(block)
    if earlier := nodes[: nodes.index(inner)]:
        moved = {node for top in earlier for node in (top, *(n for b in subgraphs_of(top) for n in b.all_nodes()))}
        made = (value for node in earlier for value in node.outputs)
        read = [value for value in made if value.is_graph_output() or not moved.issuperset(value.consumers())]
        for place, value in enumerate(block.outputs):
            if value in read:
                block.append(copy := editor.node(inner, "Identity", [value], [_like(editor, value)]))
                block.outputs[place] = copy.outputs[0]
        block.remove(earlier)
        results = _run_if(build, is_reached, ir.Graph([], read, nodes=earlier, name=block.name))
        for value, result in zip(read, results, strict=True):
            for reader, index in value.uses():
                if reader not in moved:
                    reader.replace_input_with(index, result)
    deep, _ = _deepest_in(inner)
    is_taken = build("And", is_reached, inner.inputs[0] if deep == _THEN else build("Not", inner.inputs[0]))
    results = _run_if(build, is_taken, inner.attributes[deep].as_graph())
    copies = [editor.node(inner, "Identity", [result], [_like(editor, result)]) for result in results]
    inner.attributes[deep] = ir.AttrGraph(deep, _graph_of(copies))
    return build.nodes


def _run_if(build: Builder, condition: ir.Value | None, body: ir.Graph) -> Sequence[ir.Value]:
    """The body's results, or values of their types that nothing reads."""
    editor, anchor = build.editor, build.anchor
    results = [_like(editor, value) for value in body.outputs]
    otherwise = _graph_of([_placeholder(editor, anchor, value) for value in body.outputs])
    build.add("If", [condition], results, **{_THEN: ir.AttrGraph(_THEN, body), _ELSE: ir.AttrGraph(_ELSE, otherwise)})
    build.nodes[-1].metadata_props.update(Origin(op="nested cond").as_metadata())  # no branch of the model's
    return results


def _placeholder(editor: Editor, like: ir.Node, value: ir.Value) -> ir.Node:
    if isinstance(value.type, ir.SequenceType):
        return editor.node(like, "SequenceEmpty", [], [_like(editor, value)], dtype=value.dtype)
    sizes = editor.constant([dim if isinstance(dim, int) else 1 for dim in value.shape or ()], ir.DataType.INT64)
    return editor.node(like, "Expand", [editor.constant(0, value.dtype), sizes], [_like(editor, value)])


def _like(editor: Editor, value: ir.Value) -> ir.Value:
    """Without the names of its dynamic sizes, which a placeholder does not have."""
    twin = editor.value(None)
    twin.type = value.type
    twin.shape = (
        None if value.shape is None else ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    )
    return twin


def _graph_of(nodes: Sequence[ir.Node]) -> ir.Graph:
    return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name="skipped")
