"""The gradients of sampling an image at the places that a grid gives."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from onnx_ops.core import (
    INT64,
    Size,
    Value,
    aten,
    constant,
    expand,
    full,
    full_like,
    largest,
    lowers,
    op,
    reshape,
    unsqueeze,
    volume,
)
from onnx_ops.ops.indexing.scattering import scatter_elements
from onnx_ops.ops.nn.filters import CUBIC

_LINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


class _Tap(NamedTuple):
    """One of the pixels that each point reads along an axis."""

    place: Value
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, widen=True)
def grid_sample_backward(
    grad_output: Value, input: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> list[Value | None]:
    (batch, channels, *lengths), count = input.sizes(), volume(grid.sizes()[1:-1])
    points, planes = reshape(grid, [batch, 1, count, len(lengths)]), reshape(input, [batch, channels, volume(lengths)])
    grad, for_input = reshape(grad_output, [batch, channels, count]), full(planes.sizes(), 0, input.dtype)
    coordinates = [op.Gather(points, axis, axis=3) for axis in reversed(range(len(lengths)))]
    by_axis = [_taps(*pair, mode, padding, align_corners) for pair in zip(coordinates, lengths, strict=True)]
    for_grid = [full_like(coordinate, 0) for coordinate in coordinates]
    for taps in itertools.product(*by_axis):
        index = constant(0, INT64)
        for tap, length in zip(taps, lengths, strict=True):
            index = index * length + tap.place
        index, weights = expand(index, grad.sizes()), [tap.weight for tap in taps]
        for_input = scatter_elements(for_input, 2, index, functools.reduce(operator.mul, weights, grad), "add")
        pull = op.ReduceSum(op.GatherElements(planes, index, axis=2) * grad, [1])
        for axis, tap in enumerate(taps):
            for_grid[axis] += functools.reduce(operator.mul, [*weights[:axis], tap.slope, *weights[axis + 1 :]], pull)
    joined = op.Concat(*(unsqueeze(gradient, [3]) for gradient in reversed(for_grid)), axis=3)
    return [reshape(for_input, input.sizes()) if wanted[0] else None, reshape(joined, grid.sizes())]


def _taps(coordinate: Value, length: Size, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    scale = constant(length - 1 if align_corners else length, coordinate.dtype) / 2
    place = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode in (_LINEAR, _NEAREST):
        place, direction = _padded(place, length, padding, align_corners)
        slope, share = direction * scale, place - op.Floor(place)
        taps = [_Tap(op.Floor(place), 1 - share, -slope), _Tap(op.Floor(place) + 1, share, slope)]
        taps = taps if mode == _LINEAR else [_Tap(op.Round(place), full_like(place, 1), full_like(place, 0))]
    else:
        taps = []
        for offset in range(-1, 3):
            pixel = op.Floor(place) + offset
            x = abs(place - pixel)
            slope = op.Where(x < 1, (x * 3.75 - 4.5) * x, (7.5 - x * 2.25) * x - 6) * (scale if offset <= 0 else -scale)
            taps.append(_Tap(_padded(pixel, length, padding, align_corners)[0], CUBIC.weight(x), slope))
    inside = [(tap.place >= 0) & (tap.place < length) for tap in taps]
    masked = ([op.Where(valid, part, 0) for part in tap] for valid, tap in zip(inside, taps, strict=True))
    return [_Tap(place.to(INT64), weight, slope) for place, weight, slope in masked]


def _padded(place: Value, length: Size, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """The place inside the image, and how it moves with the given one: by 1, by -1 or not at all."""
    direction = constant(1, place.dtype)
    if padding == _ZEROS:
        return place, direction
    if padding == _REFLECTION:
        edge, span = (0.0, largest(length - 1, 1)) if align_corners else (-0.5, length)
        distance = place - edge - op.Round((place - edge) / (span * 2)) * (span * 2)
        place, direction = abs(distance) + edge, op.Where(distance < 0, -direction, direction)
    return op.Clip(place, 0, length - 1), op.Where((place > 0) & (place < length - 1), direction, 0)
