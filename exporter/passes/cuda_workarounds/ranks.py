"""Ops on more axes than CUDA's kernels take, done on views with neighbouring axes merged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from exporter.cuda.limits import BROADCASTING, MOST_AXES, MOST_AXES_OF_BATCH_NORM, REDUCTIONS
from exporter.graph.formulas import Formula, formula_rule
from exporter.graph.matching import attribute, dims_of
from exporter.graph.rewriting import Rule
from onnx_ops.core import Size, Value, axis_of, emit, flatten, op, reshape, same_size, static, unsqueeze
from onnx_ops.ops.indexing.gathering import broadcast_sizes

_REDUCED_AGAIN_BY = {"ReduceLogSum": "ReduceLogSumExp", "ReduceSumSquare": "ReduceSum"}  # the others by themselves
_RULES: list[Rule] = []


def rank_rules(graph: ir.Graph) -> Sequence[Rule]:
    """None for most graphs, as the rules would infer every shape that is missing."""
    values = itertools.chain(graph.inputs, (value for node in graph.all_nodes() for value in node.outputs))
    if not any(value.shape is not None and len(value.shape) > MOST_AXES_OF_BATCH_NORM for value in values):
        return ()
    return _RULES


def _beyond_limit(*ops: str, most_axes: int = MOST_AXES) -> Callable[[Formula], None]:
    """Adds a formula for the nodes of these ops that have more axes."""

    def has_too_many(node: ir.Node) -> bool:
        return any(len(dims_of(value)) > most_axes for value in (*node.inputs, node.outputs[0]))

    return lambda formula: _RULES.append(formula_rule(*ops)(formula).only_if(has_too_many))


def _product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)


def _around(x: Value, axis: int) -> Value:
    """As [before, axis, after]."""
    sizes = x.sizes()
    return reshape(x, [_product(sizes[:axis]), sizes[axis], _product(sizes[axis + 1 :])])


def _restored(middle: Value, like: Value, axis: int) -> Value:
    """The reverse, with whichever length the axis now has."""
    sizes = like.sizes()
    sizes[axis] = middle.size(1)
    return reshape(middle, sizes)


@_beyond_limit("Transpose")
def _transpose(node: ir.Node, x: Value) -> Value:
    """Each step brings as many more axes into place as one Transpose can."""
    wanted, sizes = list(attribute(node, "perm", range(x.rank)[::-1])), x.sizes()
    final = [sizes[axis] for axis in wanted]
    current = [axis for axis in range(x.rank) if x.dims[axis] != 1]
    wanted = [axis for axis in wanted if axis in current]
    while current != wanted:
        steps = (
            wanted[:count] + [a for a in current if a not in wanted[:count]] for count in range(len(wanted), 0, -1)
        )
        order = next(order for order in steps if len(_runs(current, order)) <= MOST_AXES)
        runs = _runs(current, order)
        before = sorted(runs, key=lambda run: current.index(run[0]))
        x = reshape(x, [_product([sizes[axis] for axis in run]) for run in before])
        x, current = op.Transpose(x, perm=[before.index(run) for run in runs]), order
    return reshape(x, final)


def _runs(current: list[int], order: list[int]) -> list[list[int]]:
    """The new order, in runs of axes that stay together."""
    runs = itertools.groupby(order, lambda axis: order.index(axis) - current.index(axis))
    return [list(run) for _, run in runs]


def _expanded(x: Value, sizes: Sequence[Size]) -> Value:
    """Broadcast the first axes, one at a time."""
    for axis, size in enumerate(sizes):
        if not same_size(x, axis, size) and size != 1:
            x = _restored(op.Expand(_around(x, axis), [size, 1]), x, axis)
    return x


@_beyond_limit(*BROADCASTING)
def _broadcast(node: ir.Node, *operands: Value) -> Value:
    sizes = broadcast_sizes(*operands)
    merged = len(sizes) - MOST_AXES + 1

    def view(operand: Value) -> Value:
        x = unsqueeze(operand, range(len(sizes) - operand.rank))
        if all(dim == 1 for dim in x.dims[:merged]):
            return operand if operand.rank <= MOST_AXES else reshape(x, x.sizes()[merged:])
        return reshape(_expanded(x, sizes[:merged]), [_product(sizes[:merged]), *x.sizes()[merged:]])

    views = [view(operand) for operand in operands]
    return reshape(emit(node.op_type, *views, **_attributes(node))[0], sizes)


@_beyond_limit("Expand")
def _expand(node: ir.Node, x: Value, target: Value) -> Value:
    rank = max(x.rank, target.static_size(0))
    return _expanded(unsqueeze(x, range(rank - x.rank)), [*[1] * (rank - target.static_size(0)), *_sizes(target)])


def _sizes(vector: Value) -> Sequence[Size]:
    if vector.known is not None:
        return vector.known.tolist()
    return [op.Gather(vector, index).as_number() for index in range(vector.static_size(0))]


def _attributes(node: ir.Node, **changed: int) -> dict[str, object]:
    return {name: given.value for name, given in node.attributes.items()} | changed


@_beyond_limit("ArgMax", "ArgMin", "LogSoftmax", "Softmax", "TopK")
def _along_one_axis(node: ir.Node, x: Value, *others: Value) -> list[Value]:
    is_arg = node.op_type.startswith("Arg")
    axis = axis_of(x, attribute(node, "axis", 0 if is_arg else -1))
    attributes = _attributes(node, axis=1, **({"keepdims": 1} if is_arg else {}))
    results = emit(node.op_type, _around(x, axis), *others, **attributes)
    if (twin := results[0].producer()) is not None:
        twin.metadata_props.update(node.metadata_props)
    results = [_restored(result, x, axis) for result in results]
    return results if attribute(node, "keepdims", 1) else [op.Squeeze(results[0], [axis])]


@_beyond_limit("GatherElements", "ScatterElements")
def _by_index(node: ir.Node, x: Value, indices: Value, updates: Value | None = None) -> Value:
    """On other axes the indices may be shorter than the data, so the elements are addressed by their numbers."""
    axis, sizes = axis_of(x, attribute(node, "axis", 0)), x.sizes()
    strides = [_product(sizes[at + 1 :]) for at in range(x.rank)]
    numbers = flatten(indices).to(ir.DataType.INT64) % op.Max(sizes[axis], 1) * strides[axis]
    for other, size in enumerate(indices.sizes()):
        if other != axis and size != 1:
            offsets = op.Unsqueeze(op.Range(0, size, 1) * strides[other], [1])
            numbers = flatten(_around(reshape(numbers, indices.sizes()), other) + offsets)
    if updates is None:
        return reshape(op.Gather(flatten(x), numbers), indices.sizes())
    return reshape(op.ScatterElements(flatten(x), numbers, flatten(updates), **_attributes(node, axis=0)), sizes)


@_beyond_limit("GatherND", "ScatterND")
def _by_coordinates(node: ir.Node, x: Value, indices: Value, updates: Value | None = None) -> Value | None:
    if attribute(node, "batch_dims"):
        return None
    depth, sizes = indices.static_size(-1), x.sizes()
    count, width = _product(indices.sizes()[:-1]), _product(sizes[depth:])
    rows, coordinates = reshape(x, [_product(sizes[:depth]), width]), reshape(indices, [count, depth])
    numbers = sum(
        op.Gather(coordinates, axis, axis=1) % op.Max(sizes[axis], 1) * _product(sizes[axis + 1 : depth])
        for axis in range(depth)
    )
    if updates is None:
        return reshape(op.Gather(rows, numbers), [*indices.sizes()[:-1], *sizes[depth:]])
    written = op.ScatterND(rows, op.Unsqueeze(numbers, [1]), reshape(updates, [count, width]), **_attributes(node))
    return reshape(written, sizes)


@_beyond_limit(*REDUCTIONS)
def _reduce(node: ir.Node, x: Value, axes: Value | None = None) -> Value | None:
    chosen = _axes(x, axes, 0)
    if not chosen and attribute(node, "noop_with_empty_axes"):
        return None
    chosen, op_type = chosen or list(range(x.rank)), node.op_type
    for axis in chosen:
        x = _restored(emit(op_type, _around(x, axis), [1])[0], x, axis)
        op_type = _REDUCED_AGAIN_BY.get(op_type, op_type)
    return x if attribute(node, "keepdims", 1) else op.Squeeze(x, chosen)


def _axes(x: Value, axes: Value | None, count: int) -> list[int]:
    return list(range(count)) if axes is None else [axis_of(x, axis) for axis in static(_sizes(axes), "axes")]


@_beyond_limit("Slice")
def _slice(
    node: ir.Node, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    for at, axis in enumerate(_axes(x, axes, starts.static_size(0))):
        start, end, step = (None if bound is None else [_sizes(bound)[at]] for bound in (starts, ends, steps))
        x = _restored(op.Slice(_around(x, axis), start, end, [1], step).shaped([None] * 3), x, axis)
    return x


@_beyond_limit("Pad")
def _pad(node: ir.Node, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None) -> Value:
    widths, chosen = _sizes(pads), _axes(x, axes, x.rank)
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        if before != 0 or after != 0:
            padded = op.Pad(_around(x, axis), [0, before, 0, 0, after, 0], fill, **_attributes(node))
            x = _restored(padded, x, axis)
    return x


@_beyond_limit("Tile")
def _tile(node: ir.Node, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(_sizes(repeats)):
        if count != 1:
            x = _restored(op.Tile(_around(x, axis), [1, count, 1]).shaped([None] * 3), x, axis)
    return x


@_beyond_limit("NonZero")
def _non_zero(node: ir.Node, x: Value) -> Value:
    numbers, sizes = op.NonZero(flatten(x)), x.sizes()
    strides = [op.Max(_product(sizes[axis + 1 :]), 1) for axis in range(x.rank)]
    return op.Concat(*(op.Div(numbers, by) % op.Max(size, 1) for by, size in zip(strides, sizes, strict=True)), axis=0)


@_beyond_limit("BatchNormalization", most_axes=MOST_AXES_OF_BATCH_NORM)
def _batch_norm(node: ir.Node, x: Value, *statistics: Value) -> list[Value]:
    result, *others = emit(node.op_type, _around(x, 1), *statistics, **_attributes(node))
    return [reshape(result, x.sizes()), *others]
