"""Sampling an image at the places that a grid gives, which run from -1 to 1 along each axis."""

from collections.abc import Sequence

from onnx_ops.core import (
    BOOL,
    DOUBLE,
    INT64,
    Size,
    Value,
    arange,
    aten,
    constant,
    expand,
    full,
    largest,
    lowers,
    move_axis,
    op,
    opset_version,
    reshape,
    unsqueeze,
    volume,
)
from onnx_ops.ops.nn.filters import CUBIC, LINEAR

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback, widen=True)
def grid_sample(input: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Value:
    mode, padding = _MODES[interpolation_mode], _PADDINGS[padding_mode]
    # ONNX Runtime's kernel for float64 computes in float32.
    if input.dtype == DOUBLE or (input.rank == 5 and (opset_version() < 20 or mode == "cubic")):
        return _gather_samples(input, grid, mode, padding, align_corners)
    if opset_version() < 20 and mode != "nearest":
        mode = f"bi{mode}"
    return op.GridSample(input, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners))


def _gather_samples(image: Value, grid: Value, mode: str, padding: str, align_corners: bool) -> Value:
    (batch, channels, *lengths), sizes = image.sizes(), grid.sizes()[1:-1]
    points = reshape(grid, [batch, volume(sizes), len(lengths)])
    index, weights, inside = constant(0, INT64), constant(1, grid.dtype), constant(True, BOOL)
    for axis, length in enumerate(lengths):  # each adds an axis of taps
        share = op.Gather(points, len(lengths) - 1 - axis, axis=2) + 1
        place = share / 2 * (length - 1) if align_corners else (share * length - 1) / 2
        place = unsqueeze(place, range(2, 2 + axis))
        if mode == "nearest":
            taps = unsqueeze(op.Round(_pad(place, length, padding, align_corners)), [-1])
            factors = constant(1, grid.dtype)
        else:
            taps, factors = (LINEAR if mode == "linear" else CUBIC).taps(place)
            taps = _pad(taps, length, padding, align_corners)
        valid = (taps >= 0) & (taps < length)
        index = unsqueeze(index * length, [-1]) + op.Where(valid, taps, 0).to(INT64)
        weights, inside = unsqueeze(weights, [-1]) * factors, unsqueeze(inside, [-1]) & valid
    count = volume(index.sizes()[2:])
    wanted = expand(reshape(index, [batch, 1, volume(sizes) * count]), [batch, channels, volume(sizes) * count])
    taken = op.GatherElements(reshape(image, [batch, channels, volume(lengths)]), wanted, axis=2)
    taken = move_axis(reshape(taken, [batch, channels, volume(sizes), *index.sizes()[2:]]), 1, 0)
    total = op.ReduceSum(op.Where(inside, taken * weights, 0), list(range(3, taken.rank)), keepdims=0)
    return reshape(move_axis(total, 0, 1), [batch, channels, *sizes])


def _pad(place: Value, length: Size, padding: str, align_corners: bool) -> Value:
    """Bring a place that lies outside the image back in, as the padding mode says."""
    if padding == "reflection":
        edge, span = (0.0, largest(length - 1, 1)) if align_corners else (-0.5, length)
        distance = place - edge
        place = abs(distance - op.Round(distance / (span * 2)) * (span * 2)) + edge
    return place if padding == "zeros" else op.Clip(place, 0, length - 1)


@lowers(aten.affine_grid_generator, widen=True)
def affine_grid(theta: Value, size: Sequence[Size], align_corners: bool) -> Value:
    """By a product, as AffineGrid is missing from CUDA and from the older opsets."""
    batch, _, *lengths = size
    columns = [full([*lengths, 1], 1, theta.dtype)]
    for axis, length in enumerate(lengths):
        spread = (arange(length) * 2 - (length - 1)).to(theta.dtype) / (
            largest(length - 1, 1) if align_corners else length
        )
        columns.insert(0, expand(unsqueeze(spread, range(1, len(lengths) - axis + 1)), [*lengths, 1]))
    points = reshape(op.Concat(*columns, axis=-1), [volume(lengths), len(columns)])
    return reshape(points @ move_axis(theta, 1, 2), [batch, *lengths, len(lengths)])
