"""`interpolate`: ONNX's Resize where it reads the same pixels as eager, else gathers along one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    INT64,
    UINT8,
    DType,
    Size,
    Value,
    arange,
    constant,
    largest,
    lowers,
    move_axis,
    op,
    reshape,
    same_size,
    smallest,
    squeeze,
    unsqueeze,
    volume,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.nn.filters import CUBIC, LANCZOS, LINEAR, SMOOTH_CUBIC, Filter
from onnx_ops.ops.nn.windows import along, are_static

_LONGEST_FOR_RESIZE = 128  # beyond this a pixel can be off by 2e-5 of the step to its neighbour

FILTERS = {
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), LINEAR),
    "_upsample_bilinear2d_aa": LINEAR,
    "upsample_bicubic2d": CUBIC,
    "_upsample_bicubic2d_aa": SMOOTH_CUBIC,
    "_upsample_lanczos2d_aa": LANCZOS,
}
Factors = Sequence[float | None] | None


class ResizedAxis(NamedTuple):
    """An axis that goes from `length` to `size`. A factor, if given, places the samples, not the ratio of the two."""

    length: Size
    size: Size
    factor: float | Value | None

    @property
    def is_proportional(self) -> bool:
        if isinstance(self.factor, Value):
            return False
        if self.factor is None or float(self.factor).is_integer():
            return True
        return are_static(self[:2]) and self.length * self.factor == self.size

    def is_placed_alike(self, align_corners: bool) -> bool:
        """Whether Resize's rounding of the samples' places, which grows with the length, can be overlooked.

        Two dynamic sizes count as alike: they are those of feature maps, where one quick node matters more.
        """
        if isinstance(self.factor, (int, float)) and not align_corners and math.log2(self.factor).is_integer():
            return True
        if not isinstance(self.length, int):
            return not isinstance(self.size, int) or self.size == 1
        if self.length <= _LONGEST_FOR_RESIZE or not isinstance(self.size, int):
            return self.length <= _LONGEST_FOR_RESIZE
        spans = (self.length - align_corners, self.size - align_corners)
        return not all(spans) or math.log2(spans[0] / spans[1]).is_integer()

    def step(self, dtype: DType, align_corners: bool = False) -> Value:
        """The distance between two samples, rounded as in eager."""
        if align_corners:
            span = (self.length - 1) * smallest(self.size - 1, 1)
            return constant(span, dtype) / constant(largest(self.size - 1, 1), dtype)
        if self.factor is None:
            return constant(self.length, dtype) / constant(self.size, dtype)
        return constant(1 / self.factor, dtype)

    def step_or_ratio(
        self, dtype: DType, align_corners: bool, multiples: Sequence[int], when: Value | bool = True
    ) -> Value:
        """Some of eager's kernels ignore the factor where the size comes to one of these multiples of the length."""
        step = self.step(dtype, align_corners)
        for multiple in [] if align_corners or self.is_proportional else multiples:
            step = op.Where(op.Equal(constant(self.length * multiple, INT64), self.size) & when, 1 / multiple, step)
        return step


def _axes(image: Value, sizes: Sequence[Size] | None, factors: Sequence[Any] | None) -> list[ResizedAxis]:
    lengths = image.sizes()[2:]
    factors = factors or [None] * len(lengths)
    sizes = sizes or list(map(_scaled, lengths, factors))
    return list(map(ResizedAxis, lengths, sizes, factors))


def _scaled(length: Size, factor: float | Value) -> Size:
    if isinstance(factor, Value):
        return (factor * length).to(INT64).as_number()
    if isinstance(length, int):
        return int(length * factor)
    return length * int(factor) if float(factor).is_integer() else (length * factor).to(INT64).as_number()


def _nearest(image: Value, axes: Sequence[ResizedAxis], exact: bool) -> Value:
    factors = [_whole_factor(axis) for axis in axes]
    if all(factors) and image.dtype != DOUBLE:
        placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(image, None, constant([1, 1, *factors], FLOAT), mode="nearest", **placing)
    for index, axis in reversed(list(enumerate(axes, start=2))):  # the slowest gather first, while the image is small
        if axis.is_proportional and same_size(image, index, axis.size):
            continue
        counting, step = arange(axis.size).to(FLOAT), axis.step(FLOAT)
        if len(axes) == 2 and not exact:  # small images have a kernel of their own
            step = axis.step_or_ratio(FLOAT, False, [1, 2], when=axes[0].size + axes[1].size <= 128)
        places = ((counting + 0.5 if exact else counting) * step).to(INT64)
        image = op.Gather(image, op.Min(places, axis.length - 1), axis=index)
    return image


def _whole_factor(axis: ResizedAxis) -> int | None:
    """How many times each pixel is repeated, if all are alike. They are not if 1 / factor rounds down in float32."""
    if isinstance(axis.factor, Value):
        return None
    length, size, factor = axis.length, axis.size, axis.factor
    factor = factor or (size / length if isinstance(size, int) and isinstance(length, int) else 0.5)
    return int(factor) if float(factor).is_integer() and float(np.float32(1 / factor)) >= 1 / factor else None


def _interpolate(
    image: Value, axes: Sequence[ResizedAxis], align_corners: bool, filter: Filter, antialias: bool
) -> Value:
    has_kernel = widened(image.dtype) == FLOAT and filter is not LANCZOS and not (antialias and align_corners)
    is_photograph = antialias and not are_static([axis.length for axis in axes])
    is_precise = not is_photograph and all(axis.is_placed_alike(align_corners) for axis in axes)
    if has_kernel and is_precise and (target := _native_target(image, axes, align_corners, antialias)):
        placing = "align_corners" if align_corners else "half_pixel"
        smoothing = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if antialias else {}
        mode = "linear" if filter is LINEAR else "cubic"
        return op.Resize(image, None, *target, mode=mode, coordinate_transformation_mode=placing, **smoothing)
    is_bytes = image.dtype == UINT8
    dtype = DOUBLE if is_bytes else widened(image.dtype)
    result, order = image if is_bytes else image.to(dtype), list(enumerate(axes, start=2))
    # The last axis costs the most, so it is resized while the image is small. For bytes, the order is eager's.
    shrinks = isinstance(size := axes[0].size, int) and (not isinstance(length := axes[0].length, int) or size < length)
    for index, axis in order if shrinks and not is_bytes else reversed(order):
        kept = [] if filter is CUBIC and not is_bytes else [1]
        if same_size(image, index, axis.size) and (kept or axis.is_proportional):
            continue
        step = axis.step_or_ratio(dtype, align_corners, kept)
        places, weights = smoothing_taps(axis, step, filter) if antialias else taps(axis, step, filter, align_corners)
        if is_bytes:
            weights = _in_fixed_point(weights if antialias else _merged(places, weights))
        result = (_weighted_bytes if is_bytes else _weighted_sums)(result, index, places.to(INT64), weights)
    return result.to(image.dtype)


def _weighted_sums(image: Value, axis: int, places: Value, weights: Value) -> Value:
    """A product for each result. ONNX Runtime is slow to gather along the last axis, so that one moves to the front."""
    weights = unsqueeze(weights, [1])
    if axis == image.rank - 2:
        dims = [*image.dims[:axis], places.dims[0], image.dims[-1]]
        return squeeze(weights @ op.Gather(image, places, axis=axis), [-2]).shaped(dims)
    rows = move_axis(image, axis, 0)
    length, *others = rows.sizes()
    sums = weights @ op.Gather(reshape(rows, [length, volume(others)]), places, axis=0)
    return move_axis(reshape(sums, [places.size(0), *others]), 0, axis)


def _weighted_bytes(image: Value, axis: int, places: Value, weights: Value) -> Value:
    taken = op.Gather(image, places, axis=axis).to(DOUBLE)
    sums = op.ReduceSum(taken * along(weights, axis, taken), [axis + 1], keepdims=0)
    return op.Clip(op.Floor(sums + 0.5), 0, 255).to(UINT8)


def _native_target(
    image: Value, axes: Sequence[ResizedAxis], align_corners: bool, antialias: bool
) -> list[object] | None:
    """Resize's `scales` and `sizes`, if with them it places the samples as eager does."""
    factors = [axis.factor for axis in axes]
    # Under other factors a length could round differently in float32, or stay as it is, which eager treats apart.
    exact = all(
        isinstance(factor, (int, float)) and (factor * 16) % 1 == 0 and not 1 < factor < 1.5 for factor in factors
    )
    if exact and not align_corners and not antialias:
        return [constant([1, 1, *factors], FLOAT)]
    if align_corners or all(axis.is_proportional for axis in axes):
        return [None, [image.size(0), image.size(1), *(axis.size for axis in axes)]]
    return None


def taps(axis: ResizedAxis, step: Value, filter: Filter, align_corners: bool) -> tuple[Value, Value]:
    counting, wide = arange(axis.size).to(DOUBLE), step.to(DOUBLE)  # eager multiplies and adds with one rounding
    places, weights = filter.taps((counting * wide if align_corners else (counting + 0.5) * wide - 0.5).to(step.dtype))
    return op.Clip(places, 0, axis.length - 1), weights


def smoothing_taps(axis: ResizedAxis, step: Value, filter: Filter) -> tuple[Value, Value]:
    """When shrinking, the filter widens to cover every pixel."""
    dtype = step.dtype
    widening = op.Max(step, 1)
    reach, centres = widening * filter.radius, unsqueeze((arange(axis.size).to(dtype) + 0.5) * step, [1])
    first, stop = op.Max(op.Floor(centres - reach + 0.5), 0), op.Min(op.Floor(centres + reach + 0.5), axis.length)
    # As many taps as fit within the reach on both sides, and a little for rounding.
    places = first + arange((reach * 2 + 1.01).to(INT64).as_number()).to(dtype)
    distances = abs((places - centres + 0.5) / widening)
    weights = op.Where((places < stop) & (distances < filter.radius), filter.weight(distances), 0)
    return op.Min(places, stop - 1), weights / op.ReduceSum(weights, [1])


def _merged(places: Value, weights: Value) -> Value:
    """Where taps meet at an edge, the first gets all their weight."""
    same = op.Equal(unsqueeze(places, [2]), unsqueeze(places, [1])).to(DOUBLE)
    is_first = op.Equal(op.ArgMax(same, axis=2, keepdims=0), arange(places.size(1)))
    return op.Where(is_first, squeeze(same @ unsqueeze(weights, [2]), [2]), 0)


def _in_fixed_point(weights: Value) -> Value:
    """For uint8, eager keeps as many of the weights' bits as fit in an int16."""
    powers = constant(2.0 ** np.arange(23), DOUBLE)
    unit = op.ReduceMax(op.Where(op.ReduceMax(weights) * powers + 0.5 < 2**15, powers, 1))
    return op.Sign(weights) * op.Floor(abs(weights) * unit + 0.5) / unit


def _register_nearest(name: str, exact: bool) -> None:
    @lowers(f"aten.{name}.vec")
    def by_sizes_or_factors(input: Value, output_size: Sequence[Size] | None, scale_factors: Factors) -> Value:
        return _nearest(input, _axes(input, output_size, scale_factors), exact)

    @lowers(f"aten.{name}")
    def by_sizes(self: Value, output_size: Sequence[Size], *scales: float | None) -> Value:
        return by_sizes_or_factors(self, output_size, scales)


def _register_filtered(name: str, filter: Filter) -> None:
    @lowers(f"aten.{name}.vec")
    def by_sizes_or_factors(
        input: Value, output_size: Sequence[Size] | None, align_corners: bool, scale_factors: Factors
    ) -> Value:
        axes = _axes(input, output_size, scale_factors)
        if len(axes) > 1:
            return _interpolate(input, axes, align_corners, filter, antialias=name.endswith("_aa"))
        # Resize would take three axes for a volume, and let NaN spread between channels.
        return squeeze(
            _interpolate(unsqueeze(input, [2]), [ResizedAxis(1, 1, 1.0), *axes], align_corners, filter, False), [2]
        )

    @lowers(f"aten.{name}")
    def by_sizes(self: Value, output_size: Sequence[Size], align_corners: bool, *scales: float | None) -> Value:
        return by_sizes_or_factors(self, output_size, align_corners, scales)


for _rank in (1, 2, 3):
    _register_nearest(f"upsample_nearest{_rank}d", exact=False)
    _register_nearest(f"_upsample_nearest_exact{_rank}d", exact=True)
for _name, _filter in FILTERS.items():
    _register_filtered(_name, _filter)
