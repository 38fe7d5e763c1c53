"""Copies of nodes that work on fewer places, and the cuts that feed them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from exporter.graph.editing import Attribute, Builder, Editor, Operand
from exporter.graph.matching import attribute
from exporter.passes.skipping.axes import Axis, sizes_of
from exporter.passes.skipping.sizes import Size, Sizes

MOVES_PLACES = "onnx_ops.skipping"  # marks a node that finds, cuts or joins places, and is none of its op's own work

Lengths = Mapping[Axis, Size]  # the new size of some axes of a value
Bound = int | ir.Value


class Plumbing(Builder):
    def insert(self, node: ir.Node) -> None:
        node.metadata_props[MOVES_PLACES] = "1"
        super().insert(node)


def resized(value: ir.Value, lengths: Lengths) -> list[Size]:
    sizes = sizes_of(value)
    for axis, length in lengths.items():
        sizes[axis.index] = sizes[axis.index] // axis.size * length
    return sizes


def copy_node(
    build: Builder, sizes: Sizes, node: ir.Node, inputs: Sequence[Operand], lengths: Lengths
) -> list[ir.Value]:
    """Its results have new names, since a step's name stands for the whole of its tensor."""
    shapes = [resized(value, lengths) for value in node.outputs]
    attributes: dict[str, Attribute] = dict(node.attributes)
    if lengths and node.op_type == "Expand":
        inputs = [inputs[0], sizes.vector(build, shapes[0])]
    elif lengths and node.op_type == "Reshape":
        shape, attributes["allowzero"] = sizes.target(build, shapes[0])
        inputs = [inputs[0], shape]
    results = [
        build.editor.value(value.dtype, ir.Shape([size.dim for size in shape]))
        for value, shape in zip(node.outputs, shapes, strict=True)
    ]
    Builder.insert(build, build.editor.node(node, node.op_type, inputs, results, **attributes))
    return results


def cut(
    build: Builder, sizes: Sizes, value: ir.Value, bounds: Mapping[Axis, tuple[Bound, Bound]], lengths: Lengths
) -> ir.Value:
    """The places from a start to a stop along each of these axes, one at a time where one is merged with others."""
    whole = sizes_of(value)
    if all(whole[axis.index] == axis.size for axis in bounds):
        starts, stops = (list(side) for side in zip(*bounds.values(), strict=True))
        dims = [size.dim for size in resized(value, lengths)]
        return build("Slice", value, starts, stops, [axis.index for axis in bounds], dims=dims)
    # Outer factors go first, so that the `inner` of those that are left still holds.
    for axis in sorted(bounds, key=lambda axis: (len(axis.inner.names), axis.inner.number), reverse=True):
        whole, at = sizes_of(value), axis.index
        kept = [build.size(value, index) for index in range(len(whole))]
        outer, size = whole[at] // (axis.size * axis.inner), resized(value, {axis: lengths[axis]})
        factors = [sizes.length(build, factor) for factor in (outer, axis.size, axis.inner)]
        apart = build("Reshape", value, [*kept[:at], *factors, *kept[at + 1 :]], allowzero=1)
        piece = build("Slice", apart, [bounds[axis][0]], [bounds[axis][1]], [at + 1])
        kept[at] = sizes.length(build, size[at])
        value = build("Reshape", piece, kept, allowzero=1, dims=[length.dim for length in size])
    return value


def read_sizes_from_inputs(editor: Editor, sizes: Sizes, values: Sequence[ir.Value]) -> None:
    """So that no value is computed whole for the sake of its shape."""
    for value in values:
        for node in [node for node in value.consumers() if node.op_type == "Shape"]:
            asked = sizes_of(value)[attribute(node, "start") : attribute(node, "end")]
            editor.forward(node.outputs[0], sizes.vector(Builder(editor, node), asked))
            node.replace_input_with(0, None)
