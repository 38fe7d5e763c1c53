"""Resizing an image of bytes by products with banded matrices, and only at the places that a crop keeps.

The op library takes the axes in turn, and for each gathers every tap of every result. Here a few neighbouring results
share one window of the image, so the work stays linear in the image and runs in the runtime's matrix kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from exporter.graph import patterns
from exporter.graph.constants import has_one_reader
from exporter.graph.editing import Builder
from exporter.graph.formulas import build_formula
from exporter.graph.matching import attribute, dims_of, integers, present_inputs, same_dims
from exporter.graph.origin import Origin
from exporter.graph.rewriting import rule
from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    INT64,
    UINT8,
    Size,
    Value,
    arange,
    constant,
    full,
    largest,
    narrow,
    op,
    permute,
    reshape,
    smallest,
    unsqueeze,
    volume,
)

_RESULTS_IN_A_WINDOW = 8
_UNIT = 2**14

_IMAGE, _PLACES, _WEIGHTS, _AXES = patterns.variables(4)
_TAKEN = patterns.op.Gather(_IMAGE, _PLACES)
_SUM = patterns.op.ReduceSum(patterns.op.Cast(_TAKEN) * _WEIGHTS, _AXES)
_ONE_AXIS = patterns.op.Cast(patterns.op.Clip(patterns.op.Floor(_SUM + 0.5), 0, 255))


class _Taps(NamedTuple):
    """For each result along an axis, a row of ascending places and their weights."""

    places: Value
    weights: Value
    length: Size  # of the axis, before it is resized
    first: Value  # of the results that are kept
    kept: Size

    def span(self, results: Size) -> Size:
        """At most how many places so many neighbouring results read."""
        return (results - 1) * self.length // largest(self.places.size(0) - 1, 1) + self.places.size(1) + 2


@rule("Cast")
def banded_resize(build: Builder, node: ir.Node, _: ir.Value) -> None:
    image, tables = _resize_ending_at(node.outputs[0])
    step = Origin.of(node).step
    if not tables or any(Origin.of(reader).step == step for reader in node.outputs[0].consumers()):
        return
    crops = _crops_of(node.outputs[0])
    last = crops[-1][1] if crops else node
    bounds = [bound for _, crop in crops for bound in present_inputs(crop)[1:3]]
    formula = functools.partial(_resize_and_crop, list(tables), [axis for axis, _ in crops])
    operands = [table for pair in tables.values() for table in pair]
    build, leading = Builder(build.editor, last), dims_of(last.outputs[0])[:-2]
    sizes = [dim for dim in leading if isinstance(dim, int)]
    if results := build_formula(build, formula, image, *operands, *bounds):
        (result,) = results
        if len(sizes) == len(leading) and leading != dims_of(result)[:-2]:  # a Reshape stood before the crop
            result = build("Reshape", result, [*sizes, build.size(result, 2), build.size(result, 3)], allowzero=1)
        build.editor.take_over(last.outputs[0], result)


def _resize_ending_at(value: ir.Value) -> tuple[ir.Value, dict[int, tuple[ir.Value, ir.Value]]]:
    """The image, and the places and weights of each axis that one call resizes."""
    tables: dict[int, tuple[ir.Value, ir.Value]] = {}
    origin = None
    while (found := _ONE_AXIS.match(value)) is not None and (gather := found[_TAKEN].producer()) is not None:
        origin = origin or Origin.of(gather)
        is_bytes = value.dtype == found[_IMAGE].dtype == UINT8 and len(dims_of(found[_IMAGE])) == 4
        if "upsample" not in origin.op or Origin.of(gather) != origin or not is_bytes:
            break
        tables[attribute(gather, "axis")], value = (found[_PLACES], found[_WEIGHTS]), found[_IMAGE]
    return value, tables


def _crops_of(value: ir.Value) -> list[tuple[int, ir.Node]]:
    """The run of Slices that alone reads an image's planes, each with its axis."""
    crops = []
    while has_one_reader(value) and (node := value.consumers()[0]).graph is value.graph:
        before, value = dims_of(value), node.outputs[0]
        is_static = all(isinstance(dim, int) for dim in dims_of(value)[:-2])
        if node.op_type in ("Reshape", "Squeeze") and is_static and same_dims(before[-2:], dims_of(value)[-2:]):
            continue
        axes = integers(node.inputs[3]) if node.op_type == "Slice" and len(present_inputs(node)) == 4 else None
        if axes is None or len(axes) != 1 or (from_end := axes[0] % len(before) - len(before)) < -2:
            break
        crops.append((4 + from_end, node))
    return crops


def _resize_and_crop(resized: Sequence[int], cropped: Sequence[int], image: Value, *operands: Value) -> Value:
    rest = iter(operands)
    tables = {axis: (next(rest), next(rest)) for axis in resized}
    kept = {axis: arange(places.size(0)) for axis, (places, _) in tables.items()}
    for axis in cropped:
        if axis in kept:
            kept[axis] = op.Slice(kept[axis], next(rest), next(rest), [0])
        else:
            image = op.Slice(image, next(rest), next(rest), [axis])
    taps = {}
    for axis, (places, weights) in tables.items():
        first = op.Gather(op.Concat(kept[axis], constant([0], INT64), axis=0), 0)  # a crop may keep nothing
        taps[axis] = _Taps(places, reshape(weights, places.sizes()), image.size(axis), first, kept[axis].size(0))
    if len(taps) == 2 and 2 in cropped:
        image, taps[2] = _rows_that_are_read(image, taps[2])
    sizes = image.sizes()
    for axis in (3, 2):  # in eager's order, as each rounds. The last axis moves to the front.
        *others, length = sizes
        image = permute(reshape(image, [volume(others), length]), [1, 0])
        image = _product(image, taps[axis]) if axis in taps else image
        sizes = [taps[axis].kept if axis in taps else length, *others]
    planes = permute(reshape(image, [volume(sizes[:2]), volume(sizes[2:])]), [1, 0])
    return reshape(planes, [*sizes[2:], *sizes[:2]])


def _rows_that_are_read(image: Value, taps: _Taps) -> tuple[Value, _Taps]:
    top = op.Gather(op.Gather(taps.places, taps.first, axis=0), 0, axis=0)
    rows = top + arange(smallest(taps.span(largest(taps.kept, 1)), taps.length))
    return op.Gather(image, op.Min(rows, taps.length - 1), axis=2), taps._replace(places=taps.places - top)


def _product(rows: Value, taps: _Taps) -> Value:
    """Resize the first axis of a matrix.

    Eager's weights have up to 22 bits. Taken as a whole part and a fraction, each part's sums are exact in float32.
    """
    windows = (largest(taps.kept, 1) + _RESULTS_IN_A_WINDOW - 1) // _RESULTS_IN_A_WINDOW
    width, total = taps.span(_RESULTS_IN_A_WINDOW) + 1, windows * _RESULTS_IN_A_WINDOW
    results = reshape(op.Min(taps.first + arange(total), taps.places.size(0) - 1), [windows, _RESULTS_IN_A_WINDOW])
    places, weights = (op.Gather(table, results, axis=0) for table in (taps.places, taps.weights))
    starts = op.Gather(op.Gather(places, 0, axis=1), [0], axis=1)
    blank = full([windows, _RESULTS_IN_A_WINDOW, width], 0, DOUBLE)
    # Only taps of no weight repeat a place. They go to a spare column, as a scatter that adds needs opset 16.
    columns = op.Where(op.Equal(weights, 0), width - 1, places - unsqueeze(starts, [1]))
    bands = op.ScatterElements(blank, columns, weights * _UNIT, axis=2)
    parts = op.Concat(op.Round(bands), bands - op.Round(bands), axis=1).to(FLOAT)
    taken = op.Gather(rows, op.Min(starts + arange(width), rows.size(0) - 1), axis=0).to(FLOAT)
    whole, fraction = op.Split(parts @ taken, axis=1, num_outputs=2)
    rounded = op.Clip((whole + op.Floor(fraction)) * (1 / _UNIT) + 0.5, 0, 255).to(UINT8)
    return narrow(reshape(rounded, [total, rows.size(1)]), 0, 0, taps.kept).shaped([taps.kept, rows.dims[1]])
