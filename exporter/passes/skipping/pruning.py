"""Computing only the token that a model picks at its end, such as the class token or the last of a prompt."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.constants import has_one_reader
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import dims_of, made_by
from exporter.passes.attention.matching import LAST_OPS, attention_ending_at
from exporter.passes.skipping.axes import PRODUCTS, RESHAPES, has_known_shape, operand_axes, sizes_of
from exporter.passes.skipping.copying import Plumbing, copy_node, cut, read_sizes_from_inputs
from exporter.passes.skipping.demand import Demands, Reads, Window, find_demands, results_of
from exporter.passes.skipping.sizes import ONE, Size, Sizes

_VIEWS = (*RESHAPES, "Gather", "Slice", "Split", "Transpose")


@dataclasses.dataclass(frozen=True)
class _Kept:
    window: Window
    length: Size


def prune_unread_places(model: ir.Model) -> None:
    graph, sizes = model.graph, Sizes(model.graph)
    picked = {node: kept for node in graph if (kept := _picked_by(node, sizes)) is not None}
    if not picked:
        return

    def through(node: ir.Node, kept: _Kept) -> Reads[_Kept] | None:
        is_end = (node in picked and has_one_reader(_source(node))) or _ends_attention_with_cache(node)
        return None if is_end else _operand_parts(node, kept, sizes)

    def as_sink(node: ir.Node) -> Reads[_Kept] | None:
        return [picked[node], *[None] * (len(node.inputs) - 1)] if node in picked else None

    demands = find_demands(graph, sizes, through, as_sink)
    if nodes := _worth_pruning(graph, demands):
        _prune(Editor(model), sizes, demands, nodes)
        remove_dead_nodes(graph)


def _operand_parts(node: ir.Node, kept: _Kept, sizes: Sizes) -> Reads[_Kept] | None:
    axes = operand_axes(node, kept.window.axis, sizes)
    if axes is None:
        return None
    return [None if axis is None else _Kept(dataclasses.replace(kept.window, axis=axis), kept.length) for axis in axes]


def _source(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _picked_by(node: ir.Node, sizes: Sizes) -> _Kept | None:
    window = Window.taken_by(node)
    if window is None or not has_known_shape(node.outputs[0]):
        return None
    length = ONE if node.op_type == "Gather" else Size.of(dims_of(node.outputs[0])[window.axis.index])
    return _Kept(window, length) if sizes.knows(length) else None


def _ends_attention_with_cache(node: ir.Node) -> bool:
    """Its fused op takes one query for each new key, and gains more in decoding than is saved here."""
    attention = attention_ending_at(node) if node.op_type in LAST_OPS else None
    return attention is not None and attention.cache_update(attention.with_shared_heads().key) is not None


def _worth_pruning(graph: ir.Graph, demands: Demands[_Kept]) -> list[ir.Node]:
    """The matrix products, what follows them, and the arithmetic that leads to them."""
    chosen = set(demands.downstream_of(graph, lambda node: node.op_type in PRODUCTS))
    for node in reversed(graph) if chosen else ():
        for value, _ in demands.read_by(node) if node in chosen else ():
            producer = value.producer()
            if producer is not None and producer in demands.partial and value.dtype and value.dtype.is_floating_point():
                chosen.add(producer)
    return [node for node in graph if node in chosen]


def _prune(editor: Editor, sizes: Sizes, demands: Demands[_Kept], nodes: list[ir.Node]) -> None:
    pruned: dict[tuple[ir.Value, _Kept], ir.Value] = {}

    def copy(build: Builder, node: ir.Node, kept: _Kept, reads: Reads[_Kept]) -> None:
        operands = zip(node.inputs, reads, strict=True)
        inputs = [value if value is None or part is None else part_of(build, value, part) for value, part in operands]
        results = copy_node(build, sizes, node, inputs, {kept.window.axis: kept.length})
        pruned.update({(value, kept): result for value, result in zip(node.outputs, results, strict=True)})

    def part_of(build: Builder, value: ir.Value, kept: _Kept) -> ir.Value:
        """The cut goes before any views, where the tokens are still plain vectors."""
        if (value, kept) not in pruned:
            view, axis = made_by(value, *_VIEWS), kept.window.axis
            reads = None if view is None else _operand_parts(view, kept, sizes)
            if view and reads and reads[0] and sizes_of(_source(view))[reads[0].window.axis.index] == axis.size:
                copy(build, view, kept, reads)
            else:
                bounds = {axis: (kept.window.start, kept.window.stop)}
                pruned[value, kept] = cut(build, sizes, value, bounds, {axis: kept.length})
        return pruned[value, kept]

    read_sizes_from_inputs(editor, sizes, results_of(nodes))
    for node in nodes:
        wanted = demands.part_of(node)
        assert wanted is not None
        copy(Plumbing(editor, node), node, wanted, demands.partial[node])
    chosen = set(nodes)
    for sink in demands.sinks:
        ((value, kept),) = demands.read_by(sink)
        if value.producer() not in chosen:
            continue
        if sink.op_type == "Gather":
            editor.rewire(sink, 0, pruned[value, kept])
            editor.rewire(sink, 1, editor.constant(0, ir.DataType.INT64))
        else:
            editor.take_over(sink.outputs[0], Builder(editor, sink)("Identity", pruned[value, kept]))
