"""Max pools, and their reverse."""

import math
from collections.abc import Sequence
from typing import Any

from onnx_ops.core import FLOAT, INT64, Value, arange, aten, constant, full, lowers, op, reshape, unsqueeze, volume
from onnx_ops.ops.indexing.scattering import scatter_elements
from onnx_ops.ops.nn.spans import Spans, span_maxima, winner
from onnx_ops.ops.nn.windows import (
    Sizes,
    Window,
    are_static,
    attributes_of,
    batched,
    even_windows,
    per_axis,
    pool_windows,
)
from onnx_ops.ops.reductions.extremes import amax


def _maxima(value: Value, windows: Sequence[Window]) -> Value:
    has_kernel = value.dtype.is_floating_point() or value.dtype.bitwidth == 8
    if not has_kernel or not are_static(*windows) or any(max(w.before, w.after) >= w.size for w in windows):
        return span_maxima(value, _sliding(value, windows))[0]

    def pool(images: Value) -> Value:
        return op.MaxPool(images, **attributes_of(windows))[0]

    def exact_pool(images: Value) -> Value:
        """ONNX Runtime skips NaN, and raises -inf to the lowest finite number. A second pool finds both."""
        kinds = pool((images > -math.inf).to(FLOAT) + op.IsNaN(images).to(FLOAT) * 2)
        return op.Where(kinds > 1, math.nan, op.Where(kinds < 1, -math.inf, pool(images)))

    source = value.producer()
    is_finite = not value.dtype.is_floating_point() or (source is not None and source.op_type == "DequantizeLinear")
    return batched(pool if is_finite else exact_pool, value, len(windows))


def _sliding(value: Value, windows: Sequence[Window]) -> list[Spans]:
    return [Spans.sliding(window, value.size(axis)) for axis, window in enumerate(windows, start=-len(windows))]


def _planes(value: Value, rank: int) -> Value:
    sizes = value.sizes()
    return reshape(value, [*sizes[:-rank], volume(sizes[-rank:])])


def write_at(source: Value, indices: Value, lengths: Sizes, reduction: str) -> Value:
    leading, rank = source.sizes()[: -len(lengths)], len(lengths)
    blank = full([*leading, volume(lengths)], 0, source.dtype)
    written = scatter_elements(blank, len(leading), _planes(indices, rank), _planes(source, rank), reduction)
    return reshape(written, [*leading, *lengths])


def _register(rank: int) -> None:
    @lowers(f"aten.max_pool{rank}d")
    def max_pool(self: Value, kernel_size: Sizes, *geometry: Any) -> Value:
        return _maxima(self, pool_windows(self, per_axis(kernel_size, rank), *geometry))

    @lowers(f"aten.max_pool{rank}d_with_indices")
    def max_pool_with_indices(self: Value, kernel_size: Sizes, *geometry: Any) -> tuple[Value, Value]:
        windows = pool_windows(self, per_axis(kernel_size, rank), *geometry)
        return _maxima(self, windows), span_maxima(self, _sliding(self, windows))[1]

    @lowers(f"aten.max_pool{rank}d_with_indices_backward")
    def max_pool_backward(grad_output: Value, self: Value, *geometry_and_indices: Any) -> Value:
        return write_at(grad_output, geometry_and_indices[-1], self.sizes()[-rank:], "add")

    if rank > 1:
        lowers(*(f"aten.{kind}_max_pool{rank}d_backward" for kind in ("adaptive", "fractional")))(max_pool_backward)

    @lowers(f"aten.adaptive_max_pool{rank}d")
    def adaptive_max_pool(self: Value, output_size: Sizes) -> tuple[Value, Value]:
        counts = per_axis(output_size, rank)
        spans = [Spans.adaptive(count, self.size(axis)) for axis, count in enumerate(counts, start=-rank)]
        maxima, indices = span_maxima(self, spans)
        if all(count == 1 for count in counts):
            return amax(self, range(-rank, 0), keepdim=True), indices
        return _maxima(self, windows) if (windows := even_windows(self, counts)) else maxima, indices


for _rank in (1, 2, 3):
    _register(_rank)


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(self: Value, indices: Value, output_size: Sizes, *geometry: object) -> Value:
    return write_at(self, indices, output_size, "none")


@lowers(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def fractional_max_pool(self: Value, kernel_size: Sizes, output_size: Sizes, samples: Value) -> tuple[Value, Value]:
    rank = len(output_size)
    leading, lengths = self.sizes()[:-rank], self.sizes()[-rank:]
    samples = reshape(samples, [*leading, rank])
    starts, offsets = constant(0, INT64), constant(0, INT64)
    for axis, (size, count, length) in enumerate(zip(kernel_size, output_size, lengths, strict=True)):
        sample = op.Gather(samples, [1 - axis if rank == 2 else axis], axis=-1)  # in 2-d, the width's comes first
        step = constant(length - size, self.dtype) / constant(count - 1, self.dtype)
        first = ((arange(count).to(self.dtype) + sample) * step).to(INT64) - (sample * step).to(INT64)
        first = op.Where(arange(count) < count - 1, first, length - size)
        starts = unsqueeze(starts * length, [-1]) + unsqueeze(first, range(len(leading), len(leading) + axis))
        offsets = unsqueeze(offsets * length, [-1]) + arange(size)
    places = unsqueeze(starts, [-1]) + reshape(offsets, [-1])
    taken = op.GatherElements(_planes(self, rank), _planes(places, rank + 1), axis=-1)
    taken = reshape(taken, [*leading, *output_size, volume(kernel_size)])
    choice = winner(taken, -1)
    maxima, indices = (op.Squeeze(op.GatherElements(rows, choice, axis=-1), [-1]) for rows in (taken, places))
    return maxima, indices
