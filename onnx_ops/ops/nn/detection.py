"""torchvision's operators for detection, registered by name so that torchvision need not be installed."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx_ops.core import (
    BOOL,
    DOUBLE,
    END,
    FLOAT,
    INT32,
    INT64,
    Size,
    Value,
    arange,
    constant,
    expand,
    loop,
    lowers,
    narrow,
    op,
    opset_version,
    reshape,
    unsqueeze,
)
from onnx_ops.ops.nn.filters import LINEAR
from onnx_ops.ops.nn.spans import Spans, areas, span_maxima, span_sums


@lowers("torchvision.nms", widen=True)
def nms(dets: Value, scores: Value, iou_threshold: float) -> Value:
    near = narrow(dets, 1, 0, 2)
    far = op.Max(narrow(dets, 1, 2), near)  # an inverted box overlaps nothing, where ONNX would turn it round
    if dets.dtype == DOUBLE or not 0 <= iou_threshold <= 1:
        return _suppress_in_turn(near, far, scores, iou_threshold)
    threshold = np.float32(iou_threshold)
    if float(threshold) > iou_threshold:  # eager compares float32 overlaps with the unrounded threshold
        threshold = np.nextafter(threshold, np.float32(0))
    boxes = unsqueeze(op.Concat(near, far, axis=1), [0])
    kept = op.NonMaxSuppression(boxes, unsqueeze(scores.to(FLOAT), [0, 1]), [END], constant([threshold], FLOAT))
    return op.Gather(kept, 2, axis=1)


def _suppress_in_turn(near: Value, far: Value, scores: Value, threshold: float) -> Value:
    def area(sides: Value) -> Value:
        return op.Gather(sides, 0, axis=1) * op.Gather(sides, 1, axis=1)

    def keep_best(_: Value, waiting: Value) -> list[Value]:
        best = op.ArgMax(op.Where(waiting, scores, -np.inf), keepdims=0)
        best = op.Where(op.Gather(waiting, best), best, op.ArgMax(waiting.to(FLOAT), keepdims=0))
        shared = area(op.Max(op.Min(far, op.Gather(far, best)) - op.Max(near, op.Gather(near, best)), 0))
        overlap = shared / (op.Gather(sizes, best) + sizes - shared)
        return [waiting & ~(overlap > threshold) & ~op.Equal(arange(scores.size(0)), best), best]

    sizes, everything = area(far - near), expand(constant(True, BOOL), scores.sizes())
    return loop(None, [everything], keep_best, proceed=lambda waiting: op.ReduceSum(waiting.to(INT64)) > 0)[1]


@lowers("torchvision.roi_align", widen=True)
def roi_align(
    input: Value, rois: Value, spatial_scale: float, height: Size, width: Size, sampling_ratio: int, aligned: bool
) -> Value:
    if opset_version() >= 22:  # where the CPU has no kernel
        return _align_in_turn(input, rois, spatial_scale, [height, width], sampling_ratio, aligned)
    return op.RoiAlign(
        input,
        narrow(rois, 1, 1),
        op.Gather(rois, 0, axis=1).to(INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
    )


def _each_region(
    input: Value, rois: Value, bins: Sequence[Size], pool: Callable[[Value, Value, Value], Sequence[Value]]
) -> list[Value]:
    """Stack `pool(image, near corner, far corner)` over the regions. Corners are (y, x)."""

    def step(index: Value) -> Sequence[Value]:
        roi = op.Gather(rois, index, axis=0)
        return pool(op.Gather(input, op.Gather(roi, 0).to(INT64)), op.Gather(roi, [2, 1]), op.Gather(roi, [4, 3]))

    sizes = [rois.size(0), input.size(1), *bins]
    return [op.Reshape(stacked, sizes, allowzero=1).shaped(sizes) for stacked in loop(rois.size(0), [], step)]


def _align_in_turn(
    input: Value, rois: Value, scale: float, bins: Sequence[Size], sampling_ratio: int, aligned: bool
) -> Value:
    def pool(image: Value, near: Value, far: Value) -> list[Value]:
        near, far = (corner * scale - 0.5 * aligned for corner in (near, far))
        sides = (far - near if aligned else op.Max(far - near, 1)) / constant(list(bins), rois.dtype)
        for axis, count in enumerate(bins):
            side, length = op.Gather(sides, axis), input.size(axis + 2)
            samples = constant(sampling_ratio, side.dtype) if sampling_ratio > 0 else op.Max(op.Ceil(side), 0)
            within = (arange(samples.to(INT64).as_number()).to(side.dtype) + 0.5) * side / samples
            places = unsqueeze(op.Gather(near, axis) + arange(count).to(side.dtype) * side, [1]) + within
            taps, weights = LINEAR.taps(op.Clip(places, 0, length - 1))
            weights = weights * unsqueeze((places >= -1) & (places <= length), [2]).to(side.dtype) / samples
            taken = op.Gather(image, op.Min(taps.to(INT64), length - 1), axis=axis + 1)
            image = op.ReduceSum(taken * unsqueeze(weights, [] if axis else [3]), [axis + 2, axis + 3], keepdims=0)
        return [image]

    return _each_region(input, rois, bins, pool)[0]


def _bins(input: Value, near: Value, sides: Value, bins: Sequence[Size], margin: int = 0) -> list[Spans]:
    """Whole pixels for each bin of a region, kept `margin` from the image's far edge."""
    spans = []
    for axis, count in enumerate(bins):
        side, limit = op.Gather(sides, axis) / count, input.size(axis + 2) - margin
        edges = arange(count).to(side.dtype)
        bounds = op.Floor(edges * side), op.Ceil((edges + 1) * side)
        firsts, stops = (op.Clip(bound + op.Gather(near, axis), 0, limit).to(INT64) for bound in bounds)
        spans.append(Spans(firsts, stops, op.Max(op.ReduceMax(stops - firsts, keepdims=0), 1).as_number()))
    return spans


def _round(value: Value) -> Value:
    """Halves away from zero, as C does."""
    return op.Sign(value) * op.Floor(abs(value) + 0.5)


@lowers("torchvision.roi_pool", widen=True)
def roi_pool(input: Value, rois: Value, spatial_scale: float, *bins: Size) -> list[Value]:
    def pool(image: Value, near: Value, far: Value) -> list[Value]:
        near, far = _round(near * spatial_scale), _round(far * spatial_scale)
        spans = _bins(input, near, op.Max(far - near + 1, 1), bins)
        (maxima, indices), filled = span_maxima(image, spans), areas([s.stops - s.firsts for s in spans]) > 0
        return [op.Where(filled, maxima, 0), op.Where(filled, indices, -1).to(INT32)]

    return _each_region(input, rois, bins, pool)


@lowers("torchvision.ps_roi_pool", widen=True)
def ps_roi_pool(input: Value, rois: Value, spatial_scale: float, *bins: Size) -> list[Value]:
    def pool(image: Value, near: Value, far: Value) -> list[Value]:
        near, far = _round(near * spatial_scale), _round(far * spatial_scale)
        spans = _bins(input, near, op.Max(far - near, 1), bins, margin=1)
        return [span_sums(image, spans) / op.Max(areas([s.stops - s.firsts for s in spans]), 1).to(image.dtype)]

    return _own_channels(*_each_region(input, rois, bins, pool))


@lowers("torchvision.ps_roi_align", widen=True)
def ps_roi_align(
    input: Value, rois: Value, spatial_scale: float, height: Size, width: Size, sampling_ratio: int
) -> list[Value]:
    pooled = roi_align(input, rois, spatial_scale, height, width, sampling_ratio, aligned=True)
    if sampling_ratio <= 0:  # a region without area gets no samples, and here their mean is NaN
        sides = (narrow(rois, 1, 3) - narrow(rois, 1, 1, 3)) * spatial_scale
        samples = op.ReduceProd(op.Ceil(sides / constant([width, height], rois.dtype)), [1])
        pooled = op.Where(unsqueeze(op.Equal(samples, 0), [2, 3]), np.nan, pooled).shaped_like(pooled)
    return _own_channels(pooled)


def _own_channels(pooled: Value) -> list[Value]:
    """In a position-sensitive pool each bin reads a channel of its own. Gives the result, and those channels."""
    regions, channels, height, width = pooled.sizes()
    bins, counting = height * width, arange(channels)
    sizes = [regions, channels // bins, height, width]
    picked = op.Gather(reshape(pooled, [regions, channels * bins]), counting * bins + counting % bins, axis=1)
    return [reshape(picked, sizes), expand(reshape(counting.to(INT32), sizes[1:]), sizes)]


@lowers("torchvision.deform_conv2d")
def deform_conv2d(input: Value, weight: Value, offset: Value, mask: Value, bias: Value, *geometry: int) -> Value:
    strides, padding, dilations = (list(geometry[start : start + 2]) for start in (0, 2, 4))
    groups, offset_groups, use_mask = geometry[6:]
    attributes = {"strides": strides, "pads": padding * 2, "dilations": dilations, "offset_group": offset_groups}
    return op.DeformConv(input, weight, offset, bias, mask if use_mask else None, group=groups, **attributes)
